"""A local mock of the Hugging Face hub, and a way to run a command against it."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class HubRequestHandler(BaseHTTPRequestHandler):
    """The subset of the hub's HTTP API that `hf_hub_download` uses."""

    def do_HEAD(self):
        self.send_file_headers()

    def do_GET(self):
        path = self.send_file_headers()
        if path:
            self.server.fetched_files.add(path.name)
            self.wfile.write(path.read_bytes())

    def send_file_headers(self):
        """Return the requested file's path, or send a 404 and return None."""
        repository, _, revision_and_name = self.path.strip("/").partition("/resolve/")
        directory = self.server.root_directory / self.server.repositories.get(repository, "absent")
        path = directory / revision_and_name.rpartition("/")[2]
        if not path.is_file():
            self.send_error(404)
            return None
        self.send_response(200)
        self.send_header("Content-Length", path.stat().st_size)
        self.send_header("ETag", hashlib.sha1(bytes(path)).hexdigest())
        self.send_header("X-Repo-Commit", "1" * 40)
        self.end_headers()
        return path

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_hub(root_directory, repositories, cache_directory):
    """Run a mock hub. `repositories` maps hub ids to subdirectories of `root_directory`.

    Clients must set the variables in the yielded server's `environment`.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.root_directory = root_directory
        server.repositories = repositories
        server.fetched_files = set()
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_ETAG_TIMEOUT": "120",  # overrides an inherited value, which may be too large for a socket timeout
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
    shutil.rmtree(cache_directory)


def run_omnimask(*arguments, **environment):
    command = [sys.executable, "-m", "omnimask", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
