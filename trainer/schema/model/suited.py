"""The model that a kind of data gets when the config names none."""


def suited_models(data_type: str, labelled: bool) -> list[str]:
    """Best first. The first that has every `model` key of the config is taken."""
    if data_type == "images":
        return ["cnn", "resnet"]
    if data_type == "text":
        return ["text_classifier"] if labelled else ["gpt"]
    return ["tabular", "mlp"] if data_type == "table" else ["mlp"]


def can_read(model_type: str, data_type: str) -> bool:
    """Whether its keys alone may choose this type. `huggingface` explains a misfit itself."""
    only = {"tabular": "table", "gpt": "text", "text_classifier": "text"}
    return only.get(model_type, data_type) == data_type
