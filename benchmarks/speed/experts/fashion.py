"""A CNN with batch norm on Fashion-MNIST: python -m benchmarks.speed.experts.fashion FOLDER"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.experts import fit, ramp, report

EPOCHS, BATCH = 3, 128


def read(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    def values(name: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    images = values("images-idx3", 16).view(-1, 1, 28, 28).float()
    return (images - 73) / 90, values("labels-idx1", 8).long()


def stage(before: int, after: int) -> list[nn.Module]:
    convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
    return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU(inplace=True)]


def main(folder: Path) -> None:
    torch.manual_seed(0)
    images, labels = read(folder, "train")
    head = nn.Flatten(), nn.Linear(64 * 49, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)
    model = nn.Sequential(*stage(1, 32), *stage(32, 64), *head)
    model.to(memory_format=torch.channels_last)
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(images)).split(BATCH)]
    losses = (functional.cross_entropy(model(images[rows]), labels[rows]) for rows in batches)
    factor = ramp(len(batches), 200, len(batches) - 200)
    work = fit(model, losses, factor, clips=False, lr=3e-3, weight_decay=0.05)
    images, labels = read(folder, "t10k")
    with torch.no_grad():
        answers = torch.cat([model(chunk).argmax(1) for chunk in images.split(256)])
    report((answers == labels).float().mean().item(), work)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
