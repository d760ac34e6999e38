"""A model of goodput on many GPUs, which measures nothing: python benchmarks/goodput_model.py

docs/scaling.md explains it, and says where each number comes from. Change them for your cluster.
"""

import math

# Measured on a CPU. Times are in seconds.
STALL_PER_GB = 0.041 / 0.4
WRITE_PER_GB = 1.096 / 0.4
RECOVERY_STEPS = 3.6
"""From a kill to the next completed step, under a layout, in the times of a step."""

# Assumed.
HOURS_BETWEEN_FAULTS = 50_000
"""Of one GPU."""
STATE_GB = 4
"""Of one rank."""
STEP = 2
REGROUP = 30
HANGS = 0.1
"""The share of faults that are noticed only after `hang_timeout`."""
RESTART = 600

# The defaults.
HANG_TIMEOUT = 120
VERIFY_STEPS = 200


def goodput(
    between_faults: float, pause: float, interval: float, down: float, lost: float
) -> float:
    """`pause` comes after each `interval` of training. A fault costs `down` and `lost` seconds."""
    fault = HANGS * HANG_TIMEOUT + down + lost
    return interval / (interval + pause) / (1 + fault / between_faults)


def goodputs(gpus: int) -> dict[str, float]:
    between = HOURS_BETWEEN_FAULTS * 3600 / gpus
    stall, moved = STALL_PER_GB * STATE_GB, WRITE_PER_GB * STATE_GB
    down, verify = RECOVERY_STEPS * STEP + REGROUP + moved, VERIFY_STEPS * STEP
    best = math.sqrt(2 * moved * between)  # Young's interval
    return {
        "replicas": goodput(between, 2 * stall, verify, down, STEP),
        "no replicas: a neighbour's snapshot": goodput(
            between, 2 * stall + moved, verify, down, verify / 2
        ),
        "for comparison: blocking saves and a restart": goodput(
            between, moved, best, RESTART + moved, best / 2
        ),
    }


if __name__ == "__main__":
    small, large = goodputs(1_000), goodputs(16_000)
    print("| recovery from | 1,000 GPUs | 16,000 GPUs |\n|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]:.1%} | {large[name]:.1%} |")
