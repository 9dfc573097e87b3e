import pytest

from scripts.nano_cases import TASKS, build_suites
from scripts.nano_quality import SuiteResult, evaluate_suite


@pytest.mark.parametrize("task", TASKS)
def test_dev_and_test_splits_are_disjoint(task, test_data_directory):
    def collect_inputs(split):
        cases = [case for suite in build_suites(split, task) for case in suite.cases]
        return {
            (
                case.text,
                getattr(case.load_audio, "args", case.load_audio),
                case.image and case.image.tobytes(),
                case.seed,
            )
            for case in cases
        }

    assert collect_inputs("dev") and not collect_inputs("dev") & collect_inputs("test")


def test_passes_are_counted_per_case_when_batched(omni):
    result = evaluate_suite(omni, build_suites("dev", "draw")[0].sample_cases(4), "standard", steps=1)
    assert result.mean_passes == 1 and result.quality >= 0.75


def test_target_requires_both_quality_and_flops():
    standard = SuiteResult(0.94, 50, 100, 0)
    fast_results = [SuiteResult(0.92, 9, 50, 0), SuiteResult(0.915, 9, 10, 0), SuiteResult(1, 9, 51, 0)]
    assert [fast.compare_to(standard).meets_target for fast in fast_results] == [True, False, False]
