"""From a validated spec to objects."""

from trainer.build.trained import Trained, open_trained

__all__ = ["Trained", "open_trained"]
