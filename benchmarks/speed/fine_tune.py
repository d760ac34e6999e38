"""One epoch of LoRA on conversations, beside TRL: real tokens a second, peak memory and loss.

Both sides have the same model, adapters, conversations, rate and threads, about as many steps, and
float32 arithmetic. Only time within steps counts. Memory is the peak, from command to exit, of the
proportional set sizes of all of a side's processes, so a shared page counts once.
"""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from pathlib import Path

import psutil

from benchmarks.speed.contender import ROOT, BenchmarkError
from benchmarks.speed.stage import Stage

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRL_VARIANTS = ("singly", "singly, tuned malloc", "by length", "padding-free", "packed")
TRL_VARIANTS += ("checkpointed",)
OURS, RECOMPUTING = "train", "train, recompute"
_RANK, _LR, _WARMUP, _CONTEXT = 16, 5e-4, 5, 1024
_MOST_CHARACTERS = 3500
"""Of a conversation, so that none is cut."""
_VALIDATION_CONVERSATIONS = 12
_LOSS_TOLERANCE = 0.02
_SAMPLING_SECONDS = 0.25
_TUNED_MALLOC = ("env", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**31 - 1}")
"""As `train` sets it: freed memory is kept, and need not be faulted in again."""


def against_trl(
    stage: Stage, dolly: Path, count: int, sides: Sequence[str], model: str = MODEL
) -> dict | None:
    """Run `train` and each of the other `sides` once, on the first `count` of dolly's rows."""
    if stage.device != "cpu" or not dolly.is_file():
        return None
    folder, threads = stage.new_folder(), max(map(len, stage.cores.values()))
    lines, files = _conversations(dolly), {}
    for name, size in (("train", count), ("valid", _VALIDATION_CONVERSATIONS)):
        files[name] = str(folder / f"{name}.jsonl")
        Path(files[name]).write_text("".join(islice(lines, size)))
    job = {"model": model, "threads": threads, "rank": _RANK, "lr": _LR, "warmup": _WARMUP}
    job |= files | {"context": _CONTEXT}
    found = {OURS: _ours(stage, job)}
    job |= {"steps": found[OURS]["steps"], "rows": found[OURS]["steps"]}
    for side in sides:
        is_ours = side == RECOMPUTING
        found[side] = _ours(stage, job, "recompute=true") if is_ours else _trl(stage, job, side)
    tokens = _tokens(model, Path(files["train"]))
    for side, entry in found.items():
        if entry.pop("tokens", tokens) != tokens:
            raise BenchmarkError(f"{side} trained on other tokens than the data's {tokens:,}")
        entry["tokens_per_second"] = tokens / entry["seconds"]
    return {"threads": threads, "conversations": count, "tokens": tokens, "sides": found}


def unlike_losses(result: dict) -> list[str]:
    """A complaint about each side whose validation loss is not near that of `train`."""
    ours = result["sides"][OURS]["loss"]
    return [
        f"{side} has a loss of {entry['loss']:.3f}, and train of {ours:.3f}"
        for side, entry in result["sides"].items()
        if not abs(entry["loss"] - ours) <= _LOSS_TOLERANCE * ours
    ]


def table(result: dict) -> str:
    """The sides as Markdown, and `train` over the best of TRL's."""
    sides = result["sides"]
    title = f"LoRA on {result['tokens']:,} tokens, {result['threads']} thread(s)"
    lines = [f"| {title} | Tokens/s | Peak memory, MB | Validation loss |", "|---|--:|--:|--:|"]
    for side, entry in sides.items():
        name = f"TRL, {side}" if side in TRL_VARIANTS else side.replace("train", "`train`")
        cells = f"{entry['tokens_per_second']:,.0f} | {entry['memory'] / 1e6:,.0f}"
        lines.append(f"| {name} | {cells} | {entry['loss']:.3f} |")
    if theirs := [sides[side] for side in TRL_VARIANTS if side in sides]:
        fastest = max(theirs, key=itemgetter("tokens_per_second"))
        for word, peer in (
            ("fastest", fastest),
            ("leanest", min(theirs, key=itemgetter("memory"))),
        ):
            speed, memory = (sides[OURS][k] / peer[k] for k in ("tokens_per_second", "memory"))
            lines.append(f"| `train` ÷ {word} TRL | **{speed:.2f}** | **{memory:.2f}** | |")
    return "\n".join(lines)


def _conversations(dolly: Path) -> Iterator[str]:
    for row in map(json.loads, dolly.read_text().splitlines()):
        prompt = "\n\n".join(filter(None, [row["instruction"], row["context"]]))
        if len(prompt + row["response"]) <= _MOST_CHARACTERS:
            turns = {"user": prompt, "assistant": row["response"]}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            yield json.dumps({"messages": messages}) + "\n"


def _tokens(model: str, path: Path) -> int:
    from transformers import AutoTokenizer

    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    return sum(map(len, AutoTokenizer.from_pretrained(model).apply_chat_template(chats).input_ids))


def _ours(stage: Stage, job: dict, *words: str) -> dict:
    run = stage.new_folder() / "run"
    keys = {
        "data.path": job["train"],
        "data.valid": job["valid"],
        "data.context": job["context"],
        "model.name": job["model"],
        "model.lora.rank": job["rank"],
        "optimizer.lr": job["lr"],
        "schedule.warmup": job["warmup"],
        "threads": job["threads"],
        "epochs": 1,
        "batch_size": 1,
    }
    command = stage.command(run, *(f"{key}={value}" for key, value in keys.items()), *words)
    memory = _peak_memory(command, stage)
    summary, timing = (json.loads((run / f"{n}.json").read_text()) for n in ("summary", "timing"))
    return {
        "seconds": timing["training"] + timing["data"],
        "steps": summary["steps"],
        "loss": summary["metrics"]["valid/loss"],
        "memory": memory,
    }


def _trl(stage: Stage, job: dict, variant: str) -> dict:
    variant, _, tuned = variant.partition(", ")
    (path := stage.new_folder() / "job.json").write_text(json.dumps(job | {"variant": variant}))
    command = [sys.executable, "-m", "benchmarks.speed.peers.with_trl", path]
    memory = _peak_memory([*_TUNED_MALLOC, *command] if tuned else command, stage)
    return json.loads(path.with_name("result.json").read_text()) | {"memory": memory}


def _peak_memory(command: list, stage: Stage) -> int:
    """Run a command to its end."""
    peak = 0
    with tempfile.TemporaryFile("w+") as log:
        side = psutil.Popen(command, cwd=ROOT, env=stage.environment, stdout=log, stderr=log)
        try:
            while side.poll() is None:
                with contextlib.suppress(psutil.Error, OSError):
                    peak = max(
                        peak, sum(map(_proportional, [side, *side.children(recursive=True)]))
                    )
                time.sleep(_SAMPLING_SECONDS)
        finally:
            if side.poll() is None:
                side.kill()
        if side.returncode:
            log.seek(0)
            raise BenchmarkError(f"{' '.join(map(str, command))} failed:\n{log.read()[-4000:]}")
    return peak


def _proportional(process: psutil.Process) -> int:
    return process.memory_full_info().pss
