"""Measures processes and HTTP throughput, runs peers, and prints result rows."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from tests.installation import CLI_PATH, TEST_KEYS, Installation
from tests.servers import find_free_port, is_listening, wait_until

WARM_UP_SECONDS, LOAD_SECONDS = 1, 5
CONNECTION_COUNT = 8
_WRK_SCRIPT = """
local paths = {}
function init(args)
  for line in io.lines(args[1]) do paths[#paths + 1] = wrk.format("GET", line) end
end
function request() return paths[math.random(#paths)] end
function done(summary, latency) print("p99us " .. latency:percentile(99)) end
"""


@dataclass(frozen=True)
class ResourceUsage:
    seconds: float
    gigabytes: float  # peak resident memory, summed over the command's processes

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.1f} GB"


@dataclass(frozen=True)
class Throughput:
    requests_per_second: float
    p99_ms: float

    def __str__(self) -> str:
        return f"{self.requests_per_second:,.0f}/s, p99 {self.p99_ms:.1f} ms"


def print_result(
    label: str, result: object, reference: str = "", ratio: float | None = None
) -> None:
    """Print one row of the Markdown table."""
    ratio_text = "" if ratio is None else f"{ratio:.2f}"
    print(f"| {label} | {result} | {reference} | {ratio_text} |", flush=True)


def measure_process(*command: object, **popen_options: Any) -> ResourceUsage:
    """Run `command`, and return its duration and peak memory. Exits if it fails."""
    start_time, peak_bytes = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=sys.stderr, **popen_options)
    while True:
        with suppress(psutil.NoSuchProcess):
            tree = (process, *process.children(recursive=True))
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in tree))
        with suppress(psutil.TimeoutExpired):
            if process.wait(0.1):
                sys.exit(f"{command} failed")
            return ResourceUsage(time.perf_counter() - start_time, peak_bytes / 1e9)


def measure_cli(installation: Installation, *arguments: object) -> ResourceUsage:
    """Run the `coterie` command with `arguments` in `installation`."""
    return measure_process(
        CLI_PATH, *arguments, cwd=installation.directory, env=installation.environment
    )


def measure_memory_gigabytes(pid: int) -> float:
    """Return the proportional set size of a process tree, in which a shared page counts once."""
    process = psutil.Process(pid)
    tree = (process, *process.children(recursive=True))
    return sum(member.memory_full_info().pss for member in tree) / 1e9


def measure_throughput(client: httpx.Client, paths: list[str], directory: Path) -> Throughput:
    """Request random `paths` with wrk, after a warm-up. Exits if any measured request fails."""
    (directory / "paths.txt").write_text("\n".join(paths))
    (directory / "paths.lua").write_text(_WRK_SCRIPT)
    header = f"Authorization: Bearer {TEST_KEYS['read']}"
    options = ["-t1", f"-c{CONNECTION_COUNT}", "-H", header, "-s", "paths.lua"]
    for seconds in (WARM_UP_SECONDS, LOAD_SECONDS):
        command = ["wrk", *options, f"-d{seconds}s", str(client.base_url), "--", "paths.txt"]
        output = subprocess.run(
            command, cwd=directory, check=True, capture_output=True, text=True
        ).stdout
    if "Non-2xx" in output or "Socket errors" in output:
        sys.exit(f"some requests failed:\n{output}")
    rate, p99_microseconds = (
        float(re.findall(rf"{name}\s+([\d.]+)", output)[0]) for name in ("Requests/sec:", "p99us")
    )
    return Throughput(rate, p99_microseconds / 1000)


def build_peer_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.speed.peers.{module}", *map(str, arguments)]


@contextmanager
def start_peer_api(database_url: str, ef_search: int = 40) -> Iterator[httpx.Client]:
    """Run the server in `peers.api`, and yield a client of it."""
    port = find_free_port()
    with subprocess.Popen(build_peer_command("api", database_url, port, ef_search)) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        finally:
            process.terminate()


def stop_server(client: Any) -> None:
    """Stop the server of a `client` from `Installation.start_server`."""
    client.process.terminate()
    client.process.wait()
