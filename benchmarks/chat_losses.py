"""Compares the losses of conversations and of pairs with TRL's, on a real chat model.

    python benchmarks/chat_losses.py                     # a few built-in examples
    python benchmarks/chat_losses.py --chats dolly.jsonl --pairs pairs.jsonl --count 8

It needs trl and the extra `huggingface`. Both sides compute in float32. Exit status 1 means that
a difference is over 1e-4. DPO's first loss is ln 2 whatever the tokens are, so the answers'
log-probabilities are compared too, and then the loss once both sides have the same random adapters.
"""

import argparse
import itertools
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-4
RANK, ALPHA, CONTEXT = 4, 16, 512

Row = dict[str, Any]
Comparison = tuple[str, float, float]


def turns(*texts: str, system: str = "") -> list[Row]:
    roles = itertools.cycle(("user", "assistant"))
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": r, "content": text} for text, r in zip(texts, roles, strict=False)]


CHATS = [
    turns("What is the capital of Norway?", "Oslo.", "And of Finland?", "That is Helsinki."),
    turns("Name a prime.", "Seven is one.", system="Answer in one sentence."),
    turns("Finish it:\ndef double(x):", "\n    return 2 * x\n"),
    turns("Übersetze: good morning", " Guten Morgen ☀"),
]
PAIRS = [
    (turns("Is ice colder than steam?"), "Yes, by far.", "No. Steam is the colder of the two."),
    (turns("Pick a fruit.", "A fig.", "Why?"), "Figs are sweet, and they keep well.", "Because."),
]


def read(path: Path, count: int) -> list[Row]:
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, itertools.islice(file, count)))


def as_messages(row: Row) -> list[Row]:
    """A row with `messages`, or one of Dolly's."""
    if "messages" in row:
        return list(row["messages"])
    return turns("\n\n".join(filter(None, (row["instruction"], row["context"]))), row["response"])


def plan_for(rows: list[Row], folder: Path, model: str, *words: str) -> Any:
    """Prepare a run on these rows, as `train` does before its first step."""
    from trainer.config.request import load_request
    from trainer.launch.preparation import prepare_run

    (path := folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    data = f"data.path={path}", "data.valid=0", f"data.context={CONTEXT}"
    lora = f"model.lora.rank={RANK}", f"model.lora.alpha={ALPHA}"
    common = *data, f"model.name={model}", *lora, "steps=1", "device=cpu"
    return prepare_run(load_request([*common, *words])).plan


def our_outputs(plan: Any) -> Iterator[tuple[Any, Any]]:
    """Each row's batch, with the model's outputs for it."""
    import torch

    from trainer.engine.batch import load
    from trainer.runtime.calling import call

    for row in range(len(source := plan.dataset.train)):
        batch = load(source, slice(row, row + 1), "cpu")
        with torch.no_grad():
            yield batch, call(plan.model.eval(), plan.task.feed(batch))


def conversation_losses(plan: Any) -> list[tuple[float, int]]:
    """The summed loss and the tokens of each conversation, ordered by those tokens."""
    found = []
    for batch, outputs in our_outputs(plan):
        targets, losses = batch["target"][0], -outputs["log_probs"][0].double()
        number = (batch["positions"][0] == 0).cumsum(0) if "positions" in batch else targets * 0
        for own in ((number == each) & (targets >= 0) for each in number.unique()):
            if own.any():
                found.append((targets[own].tolist(), float(losses[own].sum()), int(own.sum())))
    return [(loss, count) for _, loss, count in sorted(found)]


def trl_settings(folder: Path, rows: int) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "max_length": CONTEXT,
        "gradient_checkpointing": False,
        "per_device_eval_batch_size": rows,
        "model_init_kwargs": {"dtype": "float32"},
        "report_to": "none",
        "disable_tqdm": True,
    }


def compare_chats(chats: list[list[Row]], folder: Path, model: str) -> Iterator[Comparison]:
    import datasets
    import trl

    rows = [{"messages": messages} for messages in chats]
    packed = conversation_losses(plan_for(rows, folder, model, "data.pack=true"))
    alone = conversation_losses(plan_for(rows, folder, model, "data.pack=false"))
    data = datasets.Dataset.from_list(rows)
    config = trl.SFTConfig(assistant_only_loss=True, **trl_settings(folder, len(rows)))
    theirs = trl.SFTTrainer(model, config, train_dataset=data, eval_dataset=data).evaluate()
    total, count = map(sum, zip(*packed, strict=True))
    yield "conversations: loss, beside TRL", total / count, theirs["eval_loss"]
    means = [(a / n, b / m) for (a, n), (b, m) in zip(packed, alone, strict=True)]
    yield "conversations: the worst one, packed and alone", *max(means, key=difference)


def compare_pairs(rows: list[Row], folder: Path, model: str) -> Iterator[Comparison]:
    import datasets
    import peft
    import torch
    import trl

    plan, data = plan_for(rows, folder, model), datasets.Dataset.from_list(rows)
    adapters = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    config = trl.DPOConfig(beta=0.1, **trl_settings(folder, len(rows)))
    peer = trl.DPOTrainer(
        model, args=config, train_dataset=data, eval_dataset=data, peft_config=adapters
    )
    for stage in ("pairs", "pairs with random adapters"):
        theirs, sums = peer.evaluate(), {}
        log_probs, tokens = torch.zeros(2, dtype=torch.float64), torch.zeros(2)
        for batch, outputs in our_outputs(plan):
            log_probs += outputs["log_probs"].double().sum(dim=1)
            tokens += (batch["target"][0] >= 0).sum(dim=0)
            for name, value in plan.task.losses(outputs, batch).items():
                sums[name] = sums.get(name, 0.0) + float(value)
        yield f"{stage}: loss", sums["loss"] / sums["count"], theirs["eval_loss"]
        margin = sums["reward_margin"] / sums["count"]
        yield f"{stage}: reward margin", margin, theirs["eval_rewards/margins"]
        for side, name in enumerate(("chosen", "rejected")):
            both = log_probs[side], theirs[f"eval_logps/{name}"] * len(rows)
            yield (
                f"{stage}: {name} log-probability a token",
                *(float(b / tokens[side]) for b in both),
            )
        generator = torch.Generator().manual_seed(0)
        for name, parameter in plan.model.named_parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.03, generator=generator)
                peer.model.get_parameter(f"base_model.model.{name}").data.copy_(parameter)


def difference(values: tuple[float, float]) -> float:
    return abs(values[0] - values[1]) if all(map(math.isfinite, values)) else math.inf


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--chats", type=Path, help="JSON Lines with messages, or Dolly's columns")
    parser.add_argument("--pairs", type=Path, help="JSON Lines of prompt, chosen and rejected")
    parser.add_argument("--count", type=int, default=4, help="the rows to add from each file")
    given = parser.parse_args()
    chats, pairs = list(CHATS), list(PAIRS)
    chats += map(as_messages, read(given.chats, given.count) if given.chats else [])
    for row in read(given.pairs, given.count) if given.pairs else []:
        pairs.append((turns(row["prompt"]), row["chosen"], row["rejected"]))
    rows = [
        {"prompt": prompt, "chosen": turns("", chosen)[1:], "rejected": turns("", rejected)[1:]}
        for prompt, chosen, rejected in pairs
    ]
    with tempfile.TemporaryDirectory() as name:
        found = [*compare_chats(chats, Path(name), given.model)]
        found += compare_pairs(rows, Path(name), given.model)
    print(f"{len(chats)} conversations and {len(pairs)} pairs, on {given.model}")
    for title, ours, theirs in found:
        print(f"{title:<62}{ours:>12.6f}{theirs:>12.6f}{difference((ours, theirs)):>10.1e}")
    return int(any(difference(each[1:]) > TOLERANCE for each in found))


if __name__ == "__main__":
    sys.exit(main())
