"""Prepares conversations for the model that is to learn them."""

from trainer import hub
from trainer.data import ChatModel, Dataset, Preprocessing, prepare
from trainer.models import can_pack
from trainer.schema.model import HuggingFaceSpec
from trainer.schema.run import RunSpec
from trainer.signature import TokenInputs


def prepare_chats(spec: RunSpec, earlier: Preprocessing | None) -> Dataset:
    """Prepare a new run's data. `earlier` is the preprocessing of `model.init_from`."""
    model, features = spec.model, earlier.features if earlier else None
    name, longest, fixed = None, None, False
    if isinstance(model, HuggingFaceSpec):
        name = str(model.name)
        config = hub.model_config("model.name", name).get_text_config()
        longest = max(getattr(config, "max_position_embeddings", None) or 0, 0) or None
    elif features and isinstance(features.inputs, TokenInputs) and model.type != "decoder":
        longest, fixed = features.inputs.length, True  # it has learnt a vector for each place
    packs = getattr(spec.data, "pack", None) == "auto" and can_pack(model)
    chat_model = ChatModel(name, features, longest, fixed, packs)
    return prepare(spec.data, spec.task.label_request, chat_model=chat_model)
