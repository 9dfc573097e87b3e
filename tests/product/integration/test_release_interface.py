"""Every public name of release 1 must still exist. Additions pass; removals and renames fail."""

import pytest

from tests.support import public_interface
from tests.support.public_interface import RELEASE_DIRECTORY


def find_missing_names(fixture_name, current_names):
    released_names = (RELEASE_DIRECTORY / f"interface/{fixture_name}.txt").read_text().splitlines()
    assert released_names
    return sorted(set(released_names) - set(current_names))


def test_openapi_paths_and_fields(nano):
    assert find_missing_names("openapi", public_interface.list_openapi_names(nano)) == []


def test_metric_names_and_labels(nano):
    assert find_missing_names("metrics", public_interface.list_metric_names(nano)) == []


def test_commands_and_flags():
    assert find_missing_names("commands", public_interface.list_command_names()) == []


def test_setting_names():
    assert find_missing_names("settings", public_interface.list_setting_names()) == []


def test_python_api(omni):
    assert find_missing_names("python_api", public_interface.list_python_api_names(omni)) == []


def test_eval_json_keys(tmp_path):
    assert find_missing_names("eval", public_interface.list_eval_keys(tmp_path)) == []


def test_bench_json_keys(tmp_path):
    assert find_missing_names("bench", public_interface.list_bench_keys(tmp_path)) == []


@pytest.mark.parametrize(
    "field",
    [
        "steps",
        "temperature",
        "top_p",
        "top_k",
        "repeat_penalty",
        "position_penalty",
        "block_size",
        "guidance",
        "factor",
        "threshold",
    ],
)
def test_denoise_range_error_names_the_request_field(nano, field):
    response = nano.http.post("/v1/denoise", json={"prompt": [0], "canvas": [None], field: -1})
    assert response.status_code == 400
    assert response.json()["error"]["param"] == field
