"""A classifier of WAV files, with a dataset that augments them, a loss and a metric of its own."""

import random
import wave
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Recordings(torch.utils.data.Dataset):
    def __init__(self, folder: str, samples: int):
        self.files, self.samples = sorted(Path(folder).glob("*/*.wav")), samples
        if not self.files:
            raise FileNotFoundError(f"there is no {folder}/CLASS/NAME.wav")

    def __len__(self):
        return len(self.files)

    def read_labels(self, index):
        """Optional. With it, the start need not open every file to split the data."""
        return {"word": self.files[index].parent.name}

    def __getitem__(self, index, training=False):
        """The global generators are seeded by example and epoch, so a resume draws the same."""
        with wave.open(str(self.files[index])) as file:
            if (file.getnchannels(), file.getsampwidth()) != (1, 2):
                raise ValueError(f"{self.files[index]} is not 16-bit mono")
            sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        if training:  # another speed, and a late start
            times = np.arange(0, len(sound), random.uniform(0.9, 1.1))
            sound = np.interp(times, np.arange(len(sound)), sound)
            sound = np.pad(sound, (random.randrange(self.samples // 8), 0))
        sound = np.pad(sound, (0, self.samples))[: self.samples] / (np.abs(sound).max() + 1e-6)
        sound, window = torch.tensor(sound).float(), torch.hann_window(256)
        spectrum = torch.stft(sound, 256, 128, window=window, return_complex=True)
        return {"spectrogram": (spectrum.abs()[None] + 1e-2).log(), **self.read_labels(index)}


def cnn(num_classes: int, channels: list[int]):
    layers = []
    for before, after in pairwise([1, *channels]):
        convolution = nn.Conv2d(before, after, 3, stride=2, padding=1)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU()]
    # Pooled over time, but not over all frequencies: where a sound lies is what tells it.
    layers += [nn.AdaptiveMaxPool2d((4, 1)), nn.Flatten(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(4 * channels[-1], num_classes))


def poly_loss(logits, classes, epsilon: float):
    """Poly-1 (Leng and others, 2022), for each example: cross-entropy + epsilon * (1 - p)."""
    cross_entropy = functional.cross_entropy(logits, classes, reduction="none")
    return cross_entropy + epsilon * (1 - (-cross_entropy).exp())


def worst_class_accuracy(y_true, y_pred):
    """As a metric of scikit-learn's, it gets the class numbers of a whole split."""
    return min((y_pred[y_true == each] == each).mean() for each in np.unique(y_true))
