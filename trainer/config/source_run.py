"""The keys of `model` that a new run takes from the run in `model.init_from`."""

from pathlib import Path

from trainer.config.layers import Layer, Stack
from trainer.config.paths import anchored
from trainer.config.references import resolve
from trainer.config.saved import read_saved
from trainer.rundir.paths import run_of_weights
from trainer.schema.custom import CUSTOM
from trainer.schema.shape import value_at

_OWN_KEYS = ("init_from", "freeze")


def take_model_of_source(stack: Stack, home: Path) -> None:
    """Fill in the unset keys, for a run on conversations or a pretrained model with no name."""
    tree = resolve(stack.tree).tree
    path, kind = (value_at(tree, ("model", *key)) for key in (("init_from", "path"), ("type",)))
    nameless = kind == "huggingface" and value_at(tree, ("model", "name")) is None
    if not (
        isinstance(path, str) and path and (nameless or value_at(tree, ("data", "type")) == "chat")
    ):
        return
    if (run := run_of_weights(Path(anchored(path, home)))) is None:
        return
    model = read_saved(run).tree.get("model", {})
    # A run's files do not vouch for code.
    if model.get("type") != CUSTOM and kind in (None, model.get("type")):
        values = {name: value for name, value in model.items() if name not in _OWN_KEYS}
        stack.fill(Layer({"model": values}, f"the run {run.path.name}"))
