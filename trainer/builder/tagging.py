"""Fits tagged words to the model that is to learn them, and a run's defaults to those words."""

from trainer import hub
from trainer.data import Dataset
from trainer.models.huggingface.architecture import most_tokens
from trainer.runtime.device import has_fast_bfloat16
from trainer.schema.data.tagged import USUAL_CONTEXT, TaggedSpec
from trainer.schema.model import HuggingFaceSpec
from trainer.schema.run import RunSpec
from trainer.schema.shape import Tree
from trainer.signature import INPUTS
from trainer.tasks.tagging import ACCURACY, F1

_TOKENS_PER_PASS = 4096


def within_model(data: TaggedSpec, model: HuggingFaceSpec) -> TaggedSpec:
    """Settle `data.context=auto` by what a pretrained model reads at a time."""
    if data.context != "auto":
        return data
    most = most_tokens(hub.model_config("model.name", str(model.name))) or USUAL_CONTEXT
    return data.model_copy(update={"context": min(most, USUAL_CONTEXT)})


def for_tagging(defaults: Tree, spec: RunSpec, dataset: Dataset, device: str) -> Tree:
    """Go by the score, which still rises when the loss does, and spare a large model's CPU."""
    own: Tree = {}
    target = dataset.preprocessing.info.target
    if target and getattr(spec.task, "metrics", None) == "auto":
        own["objective"] = {"metric": f"valid/{F1 if target.roles else ACCURACY}"}
    if isinstance(spec.model, HuggingFaceSpec) and device == "cpu":
        if has_fast_bfloat16():
            own["precision"] = {"type": "bf16"}
        most = max(1, _TOKENS_PER_PASS // dataset.train.fields[INPUTS].shape[0])
        own["micro_batch_size"] = 1 << most.bit_length() - 1  # so that it divides a batch
    return defaults | own
