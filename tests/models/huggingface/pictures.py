"""Tiny models of pictures, and files for them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from trainer.data import open_rows
from trainer.export.huggingface import write_folder
from trainer.signature import INPUTS

LISTED = ("data=images", "data.path=pictures.csv", "data.label=kind")
FILES = [f"pictures/{at}.png" for at in range(19)] + ["pictures/large.jpg"]

_SIZES = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 2, "patch_size": 4}
_SCALE = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.1, 0.2, 0.3]}
_CROP = {"size": {"shortest_edge": 21}, "crop_size": {"height": 16, "width": 16}}
_RESNET = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=7)
MODELS = {
    "resnet": (_RESNET, "ConvNext", {"size": 16, "crop_pct": 0.875, **_SCALE}),
    # As in the real one, the config has a larger size than the processor.
    "dinov2": (
        transformers.Dinov2Config(**_SIZES, image_size=32, drop_path_rate=0.5),
        "Bit",
        _CROP | _SCALE,
    ),
    "vit": (
        transformers.ViTConfig(**_SIZES, intermediate_size=8, image_size=16),
        "ViT",
        {"size": 16},
    ),
    "stretched_and_cropped": (_RESNET, "DeiT", _CROP | {"size": 19}),
    "blue_first": (_RESNET, "MobileViT", _CROP),
}


def save_models(folder):
    for name, (config, processor, settings) in MODELS.items():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = transformers.AutoModelForImageClassification.from_config(config)
        (model.base_model if name == "dinov2" else model).save_pretrained(folder / name)
        settings = settings | {"image_processor_type": f"{processor}ImageProcessor"}
        (folder / name / "preprocessor_config.json").write_text(json.dumps(settings))


def save_pictures(folder, grey=False):
    """Noise in three classes: wide, tall, smaller than any model's size, and far larger."""
    draw = np.random.default_rng(0)
    (folder / "pictures").mkdir(exist_ok=True)
    for at, file in enumerate(FILES):
        size = (150, 110) if file.endswith("jpg") else draw.integers(9, 50, 2)
        picture = Image.fromarray(draw.integers(256, size=(*size, 3), dtype=np.uint8))
        picture.convert("L" if grey or at == 3 else "RGB").save(folder / file)
    rows = (f"{file},{'abc'[at % 3]},{at * 1.5 + 100}\n" for at, file in enumerate(FILES))
    (folder / "pictures.csv").write_text("file,kind,price\n" + "".join(rows))


def opened():
    return [Image.open(file).convert("RGB") for file in FILES]


def pixels_of(plan):
    """All files, as the run reads them to predict."""
    rows = open_rows(plan.spec.data, Path("pictures.csv"), "input", plan.dataset.preprocessing, [])
    return torch.tensor(rows.take(np.arange(len(FILES)))[INPUTS])


def export(plan):
    spec = plan.spec.updated({"export.format": "huggingface"})
    return write_folder(Path("out"), spec, plan.dataset.preprocessing, plan.model.state_dict())


@torch.no_grad()
def logits_in_transformers(folder):
    auto = transformers.AutoModelForImageClassification
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return model(**processor(opened(), return_tensors="pt")).logits
