"""A pretrained model's own picture size."""

from PIL import Image
from transformers import ViTConfig

from trainer.builder.dataset import dataset_for
from trainer.config.request import load_request


def test_pictures_are_decoded_at_the_size_that_the_model_takes(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    ViTConfig(image_size=160, **sizes).save_pretrained(tmp_path / "vit")
    for number in range(10):
        folder = tmp_path / "pictures" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (200, 200), (20 * number, 0, 0)).save(folder / f"{number}.png")
    request = load_request(["data.path=pictures", f"model.name={tmp_path / 'vit'}"], tmp_path)
    assert dataset_for(request.spec, None).preprocessing.signature.inputs.shape == (3, 160, 160)
