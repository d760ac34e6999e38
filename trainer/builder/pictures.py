"""Prepares pictures as a pretrained model takes them."""

from trainer.data import Dataset, Preprocessing, prepare
from trainer.data.formats.pictures.framing import Framing
from trainer.models.huggingface.processor import read_processor
from trainer.schema.data import ImagesSpec
from trainer.schema.task.base import LabelRequest


def prepare_pictures(
    data: ImagesSpec, name: str, request: LabelRequest, earlier: Preprocessing | None
) -> Dataset:
    """Fit pictures with the size and the crop of the model `name`, unless `data` sets its own."""
    processor = read_processor(name)
    if data.size == "auto" and processor.size:
        data = data.model_copy(update={"size": list(processor.size)})
    if data.channels == "auto" and processor.channels == 1:
        data = data.model_copy(update={"channels": 1})
    framing = Framing(**processor.framing)
    if data.resize == "stretch" or (isinstance(data.size, list) and len({*data.size}) > 1):
        framing = Framing(resample=framing.resample)
    return prepare(data, request, earlier=earlier, framing=framing)
