"""Probe `/health` and the server's memory from a separate process, so that the load clients cannot delay it."""

import http.client
import json
import sys
import time

import psutil

PROBE_INTERVAL_SECONDS = 0.05


def probe_server(port: int, pid: int, duration_seconds: float) -> list[tuple[float, int, float, int]]:
    """Return each probe's elapsed fraction of the run, status code, latency in seconds, and resident bytes."""
    process = psutil.Process(pid)
    run_start = time.perf_counter()
    probes = []
    while (start := time.perf_counter()) < run_start + duration_seconds:
        # Each probe opens a new connection, as a liveness probe does.
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("GET", "/health")
        response = connection.getresponse()
        response.read()
        latency = time.perf_counter() - start
        connection.close()
        probes.append(((start - run_start) / duration_seconds, response.status, latency, process.memory_info().rss))
        time.sleep(PROBE_INTERVAL_SECONDS)
    return probes


if __name__ == "__main__":
    json.dump(probe_server(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])), sys.stdout)
