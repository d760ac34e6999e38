"""`generate`: how `mode=predict` continues a prompt."""

from trainer.spec.base import Count, Spec


class GenerateSpec(Spec):
    """How a language model continues a prompt."""

    tokens: Count = 200
    """How many tokens to add."""
