"""From the benchmark's JSON to the figures that the table and the chart show."""

from collections.abc import Iterable
from statistics import median

Rounds = list[float]

SIDES = {
    "Plain loop": ("plain",),
    "Tuned loop": ("tuned", "compiled"),
    "Lightning": ("lightning",),
    "Keras on JAX": ("keras",),
    "train": ("train",),
    "train, eager": ("eager",),
    "train, bf16": ("bf16",),
}
"""Of a side's variants, the fastest counts."""
PEERS = [side for side in SIDES if not side.startswith("train")]


def fastest(entries: Iterable[dict], names: Iterable[str]) -> Rounds | None:
    return max((e["speeds"] for e in entries if e["name"] in names), key=median, default=None)


def speeds(results: dict, workload: str, cores: str, side: str) -> Rounds | None:
    """Given all cores, a peer may leave them idle, as `train` does where that is faster."""
    entries = results.get(f"steady/{workload}", [])
    own = [entry for entry in entries if entry["cores"] == cores]
    return fastest(entries if own and cores == "all" and side in PEERS else own, SIDES[side])


def fastest_peer(results: dict, workload: str, cores: str) -> str | None:
    found = {side: rounds for side in PEERS if (rounds := speeds(results, workload, cores, side))}
    return max(found, key=lambda side: median(found[side]), default=None)


def gigaflops(results: dict, cores: str) -> Rounds | None:
    entries = [entry for entry in results.get("limit", []) if entry["cores"] == cores]
    return fastest(entries, ("blas", "onednn"))


def limit(results: dict, workload: str, cores: str) -> Rounds | None:
    """Steps per second, if a step were only its products, and as efficient as a large one."""
    rounds = gigaflops(results, cores)
    return rounds and [rate * 1e9 / results["flops"][workload] for rate in rounds]


def ratios(ours: Rounds | None, theirs: Rounds | None) -> Rounds | None:
    """Round by round."""
    return [a / b for a, b in zip(ours, theirs, strict=True)] if ours and theirs else None


def lead(results: dict, workload: str, cores: str) -> Rounds | None:
    """`train` over the fastest peer. Below 1, the peer wins."""
    peer = fastest_peer(results, workload, cores)
    ours = speeds(results, workload, cores, "train")
    return ratios(ours, speeds(results, workload, cores, peer)) if peer else None


def cores_title(results: dict, cores: str) -> str:
    return "One core" if cores == "one" else f"All {results['machine']['cores']} cores"


def rounded(value: float) -> str:
    """To three digits, or to a whole number."""
    return f"{value:,.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f}"
