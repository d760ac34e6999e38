"""The workloads that the benchmarks share, each as arguments for `train` and as a torch module.

Every side trains with AdamW at torch's defaults, at a constant rate, with no clipping or dropout.
"""

import json
import statistics
import string
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

TRAIN = [sys.executable, "-P", "-m", "trainer"]
ENDLESS = "steps=100000000"
EXAMPLES = 8192
ADAMW = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class Workload(ABC):
    name: str
    batch_size: int

    @abstractmethod
    def data(self) -> tuple[Tensor, Tensor]:
        """Inputs and labels: the same on each call, and a whole number of batches."""

    @abstractmethod
    def _module(self) -> nn.Module: ...

    @abstractmethod
    def _model_arguments(self) -> list[str]: ...

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self._module()

    def flops(self) -> int:
        """Of the matrix products and convolutions in one step."""
        inputs, labels = (tensor[: self.batch_size] for tensor in self.data())
        model = self.model()
        # The counter does not know the CPU's fused attention.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            loss_of(model(inputs), labels).backward()
        return counter.get_total_flops()

    def definition(self, folder: Path) -> list[str]:
        """For `train`: the data, which is written to `folder`, the model and the optimizer."""
        return [
            *self._data_arguments(folder),
            "data.valid=0",
            *self._model_arguments(),
            f"batch_size={self.batch_size}",
            *(f"optimizer.{key}={json.dumps(value)}" for key, value in ADAMW.items()),
            "optimizer.clip_norm=null",
            "schedule.warmup=0",
        ]

    def arguments(self, folder: Path) -> list[str]:
        """The definition, compiled however short the run is, on one thread per worker."""
        return [*self.definition(folder), "threads=1", "device=cpu", "sink.compile=true"]

    def _data_arguments(self, folder: Path) -> list[str]:
        path = folder / f"{self.name}.npz"
        if not path.exists():
            inputs, labels = self.data()
            np.savez(path, x=inputs.numpy(), y=labels.numpy())
        return [f"data.path={path}", "data.normalize=false"]


@dataclass(frozen=True)
class Dense(Workload):
    widths: tuple[int, ...]

    def data(self) -> tuple[Tensor, Tensor]:
        """Random inputs, with labels that a linear model can learn."""
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(EXAMPLES, self.widths[0], generator=generator)
        teacher = torch.randn(self.widths[0], self.widths[-1], generator=generator)
        return inputs, (inputs @ teacher).argmax(1)

    def _module(self) -> nn.Module:
        layers = [m for pair in pairwise(self.widths) for m in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1])

    def _model_arguments(self) -> list[str]:
        return ["model=mlp", f"model.hidden={list(self.widths[1:-1])}"]


@dataclass(frozen=True)
class Convolutional(Workload):
    def data(self) -> tuple[Tensor, Tensor]:
        """A coarse pattern for each class, under noise. A quarter of the labels are random."""
        generator = torch.Generator().manual_seed(0)
        patterns = functional.interpolate(torch.randn(10, 1, 7, 7, generator=generator), size=28)
        shown, other = torch.randint(10, (2, EXAMPLES), generator=generator)
        inputs = 0.5 * patterns[shown] + torch.randn(EXAMPLES, 1, 28, 28, generator=generator)
        return inputs, torch.where(torch.rand(EXAMPLES, generator=generator) < 0.25, other, shown)

    def _module(self) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(64 * 7 * 7, 128),
            nn.ReLU(),
            nn.Linear(128, 10),
        )

    def _model_arguments(self) -> list[str]:
        stages = [f"{{type:conv,channels:{channels}}},relu,max_pool" for channels in (32, 64)]
        layers = [*stages, "flatten", "{type:linear,width:128}", "relu", "linear"]
        return ["model=sequential", f"model.layers=[{','.join(layers)}]"]


@dataclass(frozen=True)
class Language(Workload):
    layers: int = 4
    heads: int = 4
    width: int = 128
    context: int = 64
    symbols: int = 65

    def data(self) -> tuple[Tensor, Tensor]:
        tokens = self._tokens()
        return tokens[:-1].view(-1, self.context), tokens[1:].view(-1, self.context)

    def _tokens(self) -> Tensor:
        """Each is one of four that may follow the last. `train` keeps 0 and 1 for itself."""
        random = np.random.default_rng(0)
        kinds = self.symbols - 2
        followers = np.stack([random.permutation(kinds) for _ in range(4)], axis=1).tolist()
        windows = EXAMPLES // self.batch_size * self.batch_size
        chain = [0]
        for choice in random.integers(4, size=windows * self.context).tolist():
            chain.append(followers[chain[-1]][choice])
        chain[-1] = 0  # the line end, which `train` would otherwise add
        return torch.tensor(chain) + 2

    def _module(self) -> nn.Module:
        return Gpt(self)

    def _data_arguments(self, folder: Path) -> list[str]:
        path = folder / f"{self.name}.txt"
        if not path.exists():
            alphabet = self._alphabet()
            path.write_text("".join(alphabet[token - 2] for token in self._tokens().tolist()))
        return [f"data.path={path}", f"data.context={self.context}"]

    def _alphabet(self) -> list[str]:
        return sorted("\n" + string.ascii_letters + string.digits)

    def _model_arguments(self) -> list[str]:
        sizes = {"layers": self.layers, "heads": self.heads, "width": self.width}
        return ["model=gpt", *(f"model.{key}={size}" for key, size in sizes.items())]


@dataclass(frozen=True)
class Pretraining(Language):
    """`model=decoder`. Its peer runs the same module, for whole logits."""

    def _module(self) -> nn.Module:
        from trainer.models.decoder import Decoder
        from trainer.schema.model.decoder import DecoderSpec
        from trainer.signature import TokenInputs

        spec = DecoderSpec(layers=self.layers, heads=self.heads, width=self.width, tied=True)
        return Decoder(spec, TokenInputs(self.context, self.symbols, padding=None))

    def _alphabet(self) -> list[str]:
        return ["\n", *(chr(0x20000 + at) for at in range(self.symbols - 3))]

    def _model_arguments(self) -> list[str]:
        _, *sizes = super()._model_arguments()
        return ["model=decoder", *sizes, "model.tied=true", "optimizer=adamw"]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, bias=False)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.norm2 = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        parts = self.query_key_value(self.norm1(x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Gpt(nn.Module):
    def __init__(self, sizes: Language) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.symbols, sizes.width)
        self.places = nn.Embedding(sizes.context, sizes.width)
        self.blocks = nn.Sequential(*(Block(sizes.width, sizes.heads) for _ in range(sizes.layers)))
        self.norm = nn.LayerNorm(sizes.width, bias=False)
        for name, weight in self.named_parameters():
            if name.endswith(("output.weight", "down.weight")):
                nn.init.normal_(weight, std=0.02 / (2 * sizes.layers) ** 0.5)
            elif weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.tokens(tokens) + self.places.weight)
        return functional.linear(self.norm(x), self.tokens.weight)


WORKLOADS: dict[str, Workload] = {
    "S": Dense("S", batch_size=32, widths=(64, 128, 10)),
    "M": Dense("M", batch_size=128, widths=(784, 256, 128, 10)),
    "C": Convolutional("C", batch_size=64),
    "T": Language("T", batch_size=12),
}
DECODER = Pretraining("L", 16, layers=12, heads=12, width=768, context=1024, symbols=50_304)
"""It has 124 million parameters, and so is only for a GPU."""


def run_train(run_dir: Path, *arguments: str) -> None:
    subprocess.run(
        [*TRAIN, *arguments, f"run_dir={run_dir}"], check=True, stdout=subprocess.DEVNULL
    )


def events(run_dir: Path, name: str) -> list[dict]:
    path = run_dir / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, lines) if row["event"] == name]


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
