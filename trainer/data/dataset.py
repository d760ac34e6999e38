"""What every kind of data has become when training starts."""

from dataclasses import dataclass, field

from trainer.data.preprocessing import Preprocessing
from trainer.data.sources import Source
from trainer.wording import printable


@dataclass(frozen=True)
class Dataset:
    """The encoded splits, and what was fitted to make them."""

    train: Source
    valid: Source | None
    test: Source | None
    preprocessing: Preprocessing
    notices: list[str]
    """What was skipped, left out or assumed on the way."""
    seen: dict[str, int] = field(default_factory=dict)
    """Where the user chose the split: by config key, the held-out examples that are trained on."""
    has_own_valid: bool = False
    """Whether the validation set came as a file or a part of one, and was not drawn."""

    @property
    def label_kind(self) -> str:
        return self.preprocessing.label_kind

    @property
    def task_reason(self) -> str:
        return self.preprocessing.task_reason

    def describe(self) -> list[str]:
        """Lines for the plan: the splits, the label, and the columns by kind."""
        fitted = self.preprocessing
        splits = {"train": self.train, "valid": self.valid, "test": self.test}
        sizes = [f"{len(split):,} {name}" for name, split in splits.items() if split]
        if fitted.folds:
            sizes[:2] = [f"{len(self.train):,} in {fitted.folds} folds, each scored out of fold"]
        return [
            f"rows: {', '.join(sizes)}",
            f"label: {fitted.label.describe() if fitted.label else 'none'}",
            *([f"weights: {printable(fitted.weight)}"] if fitted.weight else []),
            *fitted.features.describe(),
            *(
                f"{printable(name)}: "
                f"{' × '.join(f'{size:,}' for size in each.shape) or 'one number'}"
                for name, each in fitted.features.fields.items()
            ),
        ]
