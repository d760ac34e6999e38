"""How a pretrained model is best trained to tag words."""

import math
from typing import Any

from trainer.signature import Advice

_LARGE_BATCH = 32
"""An update costs as much as hundreds of tokens do, and a sentence has only dozens."""
_FEWEST_STEPS = 600
"""With fewer, rare types of entity are hardly found."""
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 20
_WARMUP_STEPS = 20
_LAST_FACTOR = 0.2


def advise_tagging(usual: dict[str, Any], examples: int) -> Advice:
    """Adapt the `usual` settings to a short run whose rate has fallen by its end."""
    config = dict(usual)
    if examples * _FEWEST_EPOCHS >= _LARGE_BATCH * _FEWEST_STEPS:
        config["batch_size"] = _LARGE_BATCH
    steps = math.ceil(examples / config["batch_size"])
    epochs = min(max(math.ceil(_FEWEST_STEPS / steps), _FEWEST_EPOCHS), _MOST_EPOCHS)
    warmup = min(_WARMUP_STEPS, steps * epochs // 10)
    decay = {"type": "exponential", "every": steps * epochs, "gamma": _LAST_FACTOR}
    return Advice(
        config,
        patience=max(2, epochs // 4),
        most_epochs=epochs,
        open_ended={"schedule": decay | {"warmup": warmup}},
        annealing={"type": "linear", "warmup": warmup},
    )
