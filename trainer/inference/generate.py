"""Has a language model continue a prompt, one token at a time."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from trainer.data import TextFeatures, read_passage
from trainer.errors import RunError, refuse
from trainer.schema.generate import GenerateSpec
from trainer.schema.run import RunSpec
from trainer.wording import counted, printable


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: list[int]
    """The last ones, as many as the model can see."""


def read_prompt(spec: RunSpec, notices: list[str]) -> tuple[str, str]:
    """Return the key that gives the prompt, `prompt` or `input`, and its text."""
    if spec.input is None:
        return "prompt", str(spec.prompt)
    passage = read_passage(spec.data, Path(spec.input), "input", notices)
    # The line feed that ends a file is the editor's.
    return "input", "".join(passage.blocks()).removesuffix("\n")


def encode_prompt(text: str, key: str, features: TextFeatures, notices: list[str]) -> Prompt:
    tokens, context = features.encode_running(text), features.inputs.length
    if not len(tokens):
        raise refuse(key, "The tokenizer finds no token in it.")
    if len(tokens) > context:
        notices.append(f"The model sees only the last {context:,} of {len(tokens):,} tokens.")
    seen = tokens[-context:].tolist()
    if unknown := seen.count(features.tokenizer.unknown):
        notices.append(f"The prompt has {counted(unknown, 'token')} that the model does not know.")
    return Prompt(text, seen)


@torch.no_grad()
def continue_prompt(
    prompt: Prompt,
    next_logits: Callable[[Tensor], Tensor],
    features: TextFeatures,
    spec: GenerateSpec,
    device: torch.device,
) -> str:
    """Return the prompt as it was given, and what the model adds to it."""
    tokenizer, context = features.tokenizer, features.inputs.length
    never = [t for t in (tokenizer.padding, tokenizer.unknown) if t not in (None, tokenizer.end)]
    generator = torch.Generator().manual_seed(spec.seed)
    tokens = list(prompt.tokens)
    for _ in range(spec.tokens):
        window = torch.tensor([tokens[-context:]], dtype=torch.int32, device=device)
        logits = next_logits(window)[0].cpu().double()
        if not logits.isfinite().all():
            raise RunError("The model's output is not finite. Nothing was written.")
        logits[torch.tensor(never, dtype=torch.int64)] = -torch.inf
        if (token := _draw(logits, spec, generator)) == tokenizer.end:
            break
        tokens.append(token)
    # Decoded alone, the first new token could lose the space before it.
    return prompt.text + features.decode(tokens)[len(features.decode(prompt.tokens)) :]


def for_terminal(text: str) -> str:
    """Spell out control characters, all but line feeds and tabs."""
    return re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text)


def _draw(logits: Tensor, spec: GenerateSpec, generator: torch.Generator) -> int:
    if spec.temperature == 0:
        return int(logits.argmax())
    best, tokens = logits.topk(min(spec.top_k or len(logits), len(logits)))
    weights = ((best - best[0]) / spec.temperature).exp()
    return int(tokens[torch.multinomial(weights, 1, generator=generator)])
