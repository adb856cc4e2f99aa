"""Running the command line, and measuring it."""

import os
import subprocess
import sys
import time
from pathlib import Path


def run(*words):
    """Run `atlasweave`. Returns its CPU seconds, wall seconds and peak memory in MB."""
    started = time.perf_counter()
    command = [Path(sys.executable).with_name("atlasweave"), *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return {
        "cpu_s": usage.ru_utime + usage.ru_stime,
        "wall_s": time.perf_counter() - started,
        "peak_mb": usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    }
