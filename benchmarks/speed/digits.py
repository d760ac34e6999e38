"""recipes/digits.yaml as a plain PyTorch script: python -m benchmarks.speed.digits DEVICE FOLDER"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 40


def main(device: str, folder: Path) -> None:
    torch.manual_seed(0)
    table = np.loadtxt("recipes/data/digits.csv", np.float32, delimiter=",", skiprows=1)
    table = torch.from_numpy(table)[torch.randperm(len(table))]
    held_out = len(table) // 5
    inputs, labels = table[:, :-1], table[:, -1].long()
    deviation, mean = torch.std_mean(inputs[held_out:], dim=0)
    inputs = (inputs - mean) / torch.where(deviation > 0, deviation, 1)
    loader = DataLoader(TensorDataset(inputs[held_out:], labels[held_out:]), 64, shuffle=True)
    valid_inputs, valid_labels = inputs[:held_out].to(device), labels[:held_out].to(device)

    model = nn.Sequential(
        *(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.4)),
        *(nn.Linear(256, 128), nn.GELU(), nn.Dropout(0.4)),
        nn.Linear(128, 10),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))

    for epoch in range(1, EPOCHS + 1):
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            logits = model(valid_inputs)
        metrics = {
            "valid/loss": functional.cross_entropy(logits, valid_labels).item(),
            "valid/accuracy": (logits.argmax(1) == valid_labels).float().mean().item(),
        }
        print(epoch, metrics)

    torch.save(model.state_dict(), folder / "model.pt")
    summary = {"steps": schedule.last_epoch, "metrics": metrics}
    (folder / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
