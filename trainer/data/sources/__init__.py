"""Random access to encoded examples. A source has no cursor, so it holds no state of a run."""

from trainer.data.sources.base import Arrays, Rows, Source

__all__ = ["Arrays", "Rows", "Source"]
