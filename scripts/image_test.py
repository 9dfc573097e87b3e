"""Build the container image from docker/Dockerfile, start it with nano, and generate an image from speech.

It needs root, and Debian's buildah and debootstrap, but no container engine and no image registry.
"""

import argparse
import json
import os
import platform
import secrets
import shutil
import ssl
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import httpx
import psutil

from tests.support.server import Server, find_unused_port

ROOT = Path(__file__).parents[1]
DESCRIPTION = "a red seven on a white background"
CA_BUNDLE_PATH = "/run/host-certificates.crt"  # the host's bundle, for networks with a private CA
WHEEL_DIRECTORY = "/run/wheels"
PYTHON_MIRROR = "/run/python"


class Buildah:
    """Runs buildah with its own storage directory, isolated from other images and containers on the machine."""

    def __init__(self, directory: Path) -> None:
        self.command = ["buildah", "--root", str(directory / "storage"), "--runroot", str(directory / "run")]
        self.ca_bundle_mount = f"--volume={ssl.get_default_verify_paths().cafile}:{CA_BUNDLE_PATH}:ro"

    def __call__(self, *arguments: object) -> str:
        return subprocess.check_output([*self.command, *map(str, arguments)], text=True).strip()

    def build_base_image(self, root_directory: Path) -> None:
        subprocess.run(
            ["debootstrap", "--variant=minbase", "trixie", root_directory],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        container = self("from", "scratch")
        self("add", "--quiet", container, root_directory, "/")
        self("config", "--env", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        self("commit", "--quiet", "--rm", container, "base")

    def build(self, device: str, python_mirror: Path | None) -> None:
        """Build with the host's pip index, wheel directory and certificates."""
        arguments = ["BASE=localhost/base", f"DEVICE={device}", f"PIP_CERT={CA_BUNDLE_PATH}"]
        mounts = [self.ca_bundle_mount]
        if index := os.environ.get("PIP_INDEX_URL"):
            arguments.append(f"PIP_INDEX_URL={index}")
        cpu_wheel_pattern = f"torch-{version('torch').partition('+')[0]}+cpu-*.whl"
        if (wheels := os.environ.get("PIP_FIND_LINKS")) and any(Path(wheels).glob(cpu_wheel_pattern)):
            arguments.append(f"CPU_WHEELS={WHEEL_DIRECTORY}")
            mounts.append(f"--volume={wheels}:{WHEEL_DIRECTORY}:ro")
        if python_mirror:
            arguments.append(f"UV_PYTHON_DOWNLOADS_JSON_URL={PYTHON_MIRROR}/downloads.json")
            mounts.append(f"--volume={python_mirror}:{PYTHON_MIRROR}:ro")
        options = [f"--build-arg={argument}" for argument in arguments]
        # The Docker image format is required, because the OCI format does not support HEALTHCHECK.
        build = ["build", "--format=docker", "--pull-never", "--file=docker/Dockerfile", "--tag=omnimask"]
        subprocess.run([*self.command, *build, *options, *mounts, "."], cwd=ROOT, check=True)


def write_python_mirror(directory: Path) -> None:
    """Archive the running interpreter in `directory`, and write a `downloads.json` from which uv can install it."""

    def exclude_absolute_links(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if member.linkname.startswith("/") else member  # absolute links would point to host files

    directory.mkdir(exist_ok=True)
    with tarfile.open(directory / "python.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(Path(sys.base_prefix).resolve(), "python", filter=exclude_absolute_links)
    download = {
        "name": "cpython",
        "arch": {"family": platform.machine()},
        "os": "linux",
        "libc": "gnu",
        "major": sys.version_info.major,
        "minor": sys.version_info.minor,
        "patch": sys.version_info.micro,
        "url": f"file://{PYTHON_MIRROR}/python.tar.gz",
    }
    (directory / "downloads.json").write_text(json.dumps({"host": download}))


def check_condition(condition: object, description: str) -> None:
    print("ok    " if condition else "FAILED", description, flush=True)
    if not condition:
        sys.exit(1)


@contextmanager
def run_server(command: list[str], port: int, key: str) -> Iterator[Server]:
    """Run the server, then send SIGTERM to the container's init process as a container engine does."""
    with subprocess.Popen(command) as process:
        try:
            server = Server(f"http://127.0.0.1:{port}", process.pid, key)
            server.wait_until_ready(process)
            yield server
            descendants = psutil.Process(process.pid).children(recursive=True)
            init_process = next(child for child in descendants if child.name() == "tini")
            start_time = time.monotonic()
            init_process.terminate()
            status = process.wait(60)
            check_condition(
                status == 0, f"SIGTERM ends it with status {status} in {time.monotonic() - start_time:.1f} s"
            )
            check_condition(not any(child.is_running() for child in descendants), "no process is left")
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()


def check_image(buildah: Buildah) -> None:
    config = json.loads(buildah("inspect", "--type=image", "omnimask"))["Docker"]["config"]
    port = find_unused_port()  # the health check connects to OMNIMASK_PORT, so port 0 cannot be used
    key = secrets.token_hex()
    environment = {name: value for name, value in os.environ.items() if name.startswith(("HF_HUB_", "HF_ENDPOINT"))}
    environment |= {"SSL_CERT_FILE": CA_BUNDLE_PATH, "OMNIMASK_MODEL": "nano", "OMNIMASK_PORT": str(port)}
    container = buildah("from", "--pull-never", "omnimask")

    def build_run_command(*command: str, **extra_environment: str) -> list[str]:
        options = [f"--env={name}={value}" for name, value in (environment | extra_environment).items()]
        return [*buildah.command, "run", buildah.ca_bundle_mount, *options, container, "--", *command]

    def run_in_container(*command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(build_run_command(*command), capture_output=True, text=True, timeout=600)

    serve_command = config["Entrypoint"] + config["Cmd"]
    health_command = ["sh", "-c", config["Healthcheck"]["Test"][1]]
    check_condition(run_in_container("id", "-u").stdout.strip() == "10001", "it runs as user 10001")
    python_version = (ROOT / ".python-version").read_text().strip()
    check_condition(
        run_in_container("python", "--version").stdout.startswith(f"Python {python_version}."),
        f"it has Python {python_version}",
    )
    compiled = run_in_container("python", "-c", COMPILE_WITH_TRITON)
    check_condition(compiled.returncode == 0, f"Triton can compile C against Python's headers {compiled.stderr}")
    keyless_result = run_in_container(*serve_command)
    check_condition(
        keyless_result.returncode and "--no-auth" in keyless_result.stderr, "without a key, it does not start"
    )
    check_condition(run_in_container(*health_command).returncode == 1, "the health check fails with no server")
    # Chroot isolation shares the host's network, so the server is bound to loopback.
    with run_server(
        build_run_command(*serve_command, OMNIMASK_HOST="127.0.0.1", OMNIMASK_API_KEY=key), port, key
    ) as server:
        check_condition(run_in_container(*health_command).returncode == 0, "the health check passes")
        check_condition(httpx.get(f"{server.url}/v1/models").status_code == 401, "a request needs the key")
        check_condition("<title>" in httpx.get(server.url).text, "it serves the playground")
        image = server.draw(server.speak(DESCRIPTION, seed=0), seed=0)
        caption = server.ask("describe the picture", image).content
        check_condition(
            caption.startswith("a red seven") and "white" in caption,
            f"it draws '{DESCRIPTION}' from speech: '{caption}'",
        )


COMPILE_WITH_TRITON = """
from triton.runtime.build import compile_module_from_src
compile_module_from_src('''
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "probe"};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&module); }
''', "probe")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="keep the images in this directory, and reuse its base")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="the build of PyTorch in the image")
    parser.add_argument(
        "--host-python",
        action="store_true",
        help="install a copy of this interpreter, which must be a relocatable build, instead of downloading one",
    )
    arguments = parser.parse_args()
    if os.geteuid() or not all(map(shutil.which, ("buildah", "debootstrap"))):
        sys.exit("Run this as root, after: apt-get install buildah debootstrap")
    os.environ.update(BUILDAH_ISOLATION="chroot", STORAGE_DRIVER="vfs")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (arguments.keep or Path(temporary_directory)).resolve()
        buildah = Buildah(directory)
        if "localhost/base" not in buildah("images"):
            buildah.build_base_image(directory / "base")
        python_mirror = directory / "python" if arguments.host_python else None
        if python_mirror:
            write_python_mirror(python_mirror)
        buildah.build(arguments.device, python_mirror)
        check_image(buildah)
        print(buildah("images", "--format={{.Name}} takes {{.Size}}", "omnimask"))


if __name__ == "__main__":
    main()
