"""From a validated spec to objects."""

from trainer.builder.trained import Trained, open_trained

__all__ = ["Trained", "open_trained"]
