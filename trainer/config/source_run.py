"""The keys of `model` that a new run takes from the run in `model.init_from`."""

from pathlib import Path

from trainer.config.layers import Layer, Stack
from trainer.config.paths import anchored
from trainer.config.references import resolve
from trainer.config.saved import read_saved
from trainer.errors import refuse
from trainer.rundir.paths import run_of_weights
from trainer.schema.custom import CUSTOM
from trainer.schema.shape import ROOT, value_at

_OWN_KEYS = ("init_from", "freeze")
_TEXT_KEYS = ("tokenizer", "context")


def take_model_of_source(stack: Stack, home: Path) -> None:
    """Fill in the unset keys, for conversations, a nameless pretrained model, or a `decoder`."""
    tree = resolve(stack.tree).tree
    path, kind = (value_at(tree, ("model", *key)) for key in (("init_from", "path"), ("type",)))
    nameless = kind == "huggingface" and value_at(tree, ("model", "name")) is None
    data_type = value_at(tree, ("data", "type"))
    takes_any = nameless or data_type == "chat"
    goes_on = data_type == "text" and kind in (None, "decoder")
    if not (isinstance(path, str) and path and (takes_any or goes_on)):
        return
    if (run := run_of_weights(Path(anchored(path, home)))) is None:
        return
    saved = read_saved(run).tree
    model, data = saved.get("model", {}), saved.get("data", {})
    theirs, shape = model.get("type"), ROOT.child("model")
    if theirs == CUSTOM or theirs not in shape.types:  # a run's files do not vouch for code
        return
    if goes_on and (theirs != "decoder" or value_at(tree, ("data", "label")) is not None):
        return
    of_run = f"The model of {run.path.name} is {theirs}"
    if kind not in (None, theirs):
        if nameless:
            raise refuse("model.type", f"{of_run}. Leave out model={kind}.")
        return
    for name in tree["model"]:
        if name in shape.names and name not in shape.types[theirs].model_fields:
            way = " Export it with export.format=huggingface, and give model.name that folder."
            raise refuse(
                f"model.{name}", f"{of_run}, which has no such key.{way * (name == 'lora')}"
            )
    values = {"model": {name: value for name, value in model.items() if name not in _OWN_KEYS}}
    if goes_on:
        values["data"] = {
            name: data[name] for name in _TEXT_KEYS if data.get(name, "auto") != "auto"
        }
    stack.fill(Layer(values, f"the run {run.path.name}"))
