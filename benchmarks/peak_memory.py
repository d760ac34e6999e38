"""The peak memory of a command, with all its processes."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil


def peak_pss(command: Sequence[str], environment: Mapping[str, object]) -> int:
    """Run a command, and return the most bytes of PSS that it held, sampled every 0.2 s."""
    run, peak = psutil.Popen(command, env=environment), 0
    while run.poll() is None:
        with suppress(psutil.Error):
            family = [run, *run.children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in family))
        time.sleep(0.2)
    if run.returncode:
        raise SystemExit(f"The run ended with status {run.returncode}.")
    return peak
