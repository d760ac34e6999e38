"""MindSpore's random freezing of gradients (`boost_level=O1`) on `resnet`, beside plain training.

    python benchmarks/gradient_freezing.py FOLDER_OF_CLASSES

By MindSpore's defaults, 3 steps in 10 leave out the gradients of the first 1 to 9 convolutions and
their norms, fewer being likelier. The third row is plain training, cut to the time that this took.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from trainer.models import build_model, design_model
from trainer.schema.model.resnet import ResnetSpec
from trainer.signature import ArrayInputs, Signature

SIDE, WIDTH, STEPS, BATCH, SEEDS = 16, 16, 200, 32, range(3)
GROUPS, FROZEN_SHARE = 10, 0.3


def read(folder: Path) -> tuple[Tensor, Tensor]:
    """The folder's pictures, standardized, and their classes, in a fixed random order."""
    files = sorted(folder.glob("*/*.jpg"))
    classes = sorted({file.parent.name for file in files})
    pictures = []
    for file in files:
        with Image.open(file) as picture:
            picture.draft("RGB", (SIDE, SIDE))
            pictures.append(np.asarray(ImageOps.fit(picture.convert("RGB"), (SIDE, SIDE))))
    pixels = torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2).float()
    labels = torch.tensor([classes.index(file.parent.name) for file in files])
    order = np.random.default_rng(0).permutation(len(files))
    return ((pixels - pixels.mean()) / pixels.std())[order], labels[order]


def frozen_layers(steps: int, rng: np.random.Generator) -> list[int]:
    """How many of the first layers each step leaves out."""
    odds, plan = np.arange(GROUPS - 1, 0, -1), [0]
    while len(plan) < steps:
        is_due = np.count_nonzero(plan) / len(plan) < FROZEN_SHARE
        plan.append(int(rng.choice(np.arange(1, GROUPS), p=odds / odds.sum())) if is_due else 0)
    return plan


def trial(pixels: Tensor, labels: Tensor, seed: int, steps: int, freezes: bool) -> list[float]:
    """Train on four fifths. Returns the CPU seconds, and the accuracy and loss on the rest."""
    spec, held_out = ResnetSpec(width=WIDTH), len(labels) // 5
    inputs = ArrayInputs((3, SIDE, SIDE))
    signature = Signature(inputs, "classification", int(labels.max()) + 1, len(labels))
    model = build_model(spec, signature, design_model(spec, signature), seed)
    parameters = list(model.parameters())
    starts = [at for at, parameter in enumerate(parameters) if parameter.ndim > 1]
    optimizer = torch.optim.AdamW(parameters, lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    rng = np.random.default_rng(seed)
    batches = rng.integers(held_out, len(labels), (STEPS, BATCH))[:steps]
    plan, began = frozen_layers(steps, rng), time.process_time()
    for rows, frozen in zip(batches, plan, strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(pixels[rows]), labels[rows])
        torch.autograd.backward(loss, inputs=parameters[starts[frozen * freezes] :])
        optimizer.step()
        schedule.step()
    seconds = time.process_time() - began
    with torch.no_grad():
        outputs, wanted = model.eval()(pixels[:held_out]), labels[:held_out]
    accuracy = (outputs.argmax(1) == wanted).float().mean()
    return [seconds, float(accuracy), float(nn.functional.cross_entropy(outputs, wanted))]


def show(name: str, results: list[list[float]]) -> None:
    columns = zip(("CPU seconds", "accuracy", "loss"), zip(*results, strict=True), strict=True)
    figures = (f"{n} {statistics.mean(c):.3f} ± {statistics.stdev(c):.3f}" for n, c in columns)
    print(f"{name}: {', '.join(figures)}", flush=True)


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    data = read(folder)
    trial(*data, seed=0, steps=10, freezes=True)  # so that no row pays for the first calls
    pairs = [[trial(*data, seed, STEPS, freezes) for freezes in (False, True)] for seed in SEEDS]
    plain, frozen = map(list, zip(*pairs, strict=True))
    show(f"plain, {STEPS} steps", plain)
    show(f"freezing, {STEPS} steps", frozen)
    steps = min(STEPS, round(STEPS * sum(r[0] for r in frozen) / sum(r[0] for r in plain)))
    show(f"plain, {steps} steps", [trial(*data, seed, steps, False) for seed in SEEDS])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
