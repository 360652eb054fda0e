"""Time and memory measurement for the benchmarks."""

import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil


def measure_seconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the median wall time of `repeat_count` calls of `function`."""

    def measure_once() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return median(measure_once() for _ in range(repeat_count))


def run_subprocess(command: Sequence[object]) -> None:
    """Run `command` and discard its output. Raises CalledProcessError if it fails."""
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def measure_peak_megabytes(command: Sequence[object], heap_only: bool = False) -> float:
    """Return the peak total resident memory of `command` and its subprocesses; `heap_only` excludes mapped files."""
    process, peak_bytes = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            usages = [member.memory_info() for member in (process, *process.children(recursive=True))]
            peak_bytes = max(peak_bytes, sum(usage.rss - usage.shared * heap_only for usage in usages))
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return peak_bytes / 1e6


def describe_processor() -> str:
    """Describe the CPU (Linux only). The family and model are included because a VM may report only the vendor."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu_info = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    vector_extension = "AVX-512" if "avx512f" in cpu_info["flags"] else "AVX2"
    model = f"family {cpu_info['cpu family']}, model {cpu_info['model']}"
    return f"{psutil.cpu_count()} cores of {cpu_info['model name']} ({model}, {vector_extension})"
