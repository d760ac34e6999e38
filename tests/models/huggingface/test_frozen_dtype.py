"""Frozen pretrained matrices keep the 16-bit type of their files, and give float32's bits."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.launcher import train
from tests.models.text import samples
from trainer.models import build_model, design_model, load_pretrained
from trainer.models.huggingface.frozen import MODEL_TYPES, WideningLinear
from trainer.schema.model import HuggingFaceSpec
from trainer.signature import Signature, TokenInputs

ENCODERS = ("bert", "distilbert", "roberta")
SIZES = {"vocab_size": 40, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 12, "hidden_dim": 20}


def saved(folder, kind, dtype):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **HEADS, pad_token_id=0)
    auto = (
        transformers.AutoModelForMaskedLM if kind in ENCODERS else transformers.AutoModelForCausalLM
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        auto.from_config(config).to(dtype).save_pretrained(folder)
    return str(folder)


def signature_for(kind):
    if kind in ENCODERS:
        return Signature(TokenInputs(8, 40, padding=0), "classification", 3, 10)
    return Signature(TokenInputs(8, 40, padding=None), "language_model", 40, 10)


def passes(model, low):
    """The outputs of an evaluation and of a training pass, and the gradients."""
    tokens = torch.randint(40, (3, 8), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        evaluated = model.eval()(tokens)
    with torch.random.fork_rng(), torch.autocast("cpu", low, enabled=low is not None):
        torch.manual_seed(0)
        outputs = model.train()(tokens)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return evaluated, outputs, torch.autograd.grad(outputs.float().square().sum(), trained)


@pytest.mark.parametrize(
    ("kind", "dtype", "frozen"),
    [
        *((kind, torch.bfloat16, {"lora": {}}) for kind in MODEL_TYPES),
        *((kind, torch.bfloat16, {"lora": {}}) for kind in ("gpt2", "mixtral")),
        ("llama", torch.float16, {"freeze": ["*.layers.1.*", "*.embed_tokens.*"]}),
    ],
    ids=str,
)
def test_narrow_weights_give_the_bits_of_wide_ones(tmp_path, kind, dtype, frozen):
    spec = HuggingFaceSpec.model_validate({"name": saved(tmp_path, kind, dtype), **frozen})
    blueprint = design_model(spec, signature := signature_for(kind))
    older = {name: value for name, value in blueprint.items() if name != "frozen_dtype"}
    narrow, wide = (build_model(spec, signature, each, seed=0) for each in (blueprint, older))
    for model in (narrow, wide):
        load_pretrained(model, spec)
    assert {parameter.dtype for parameter in wide.parameters()} == {torch.float32}
    assert {p.dtype for p in narrow.parameters() if p.requires_grad} == {torch.float32}
    matrices = [p for n, p in narrow.named_parameters() if p.ndim > 1 and not p.requires_grad]
    assert sum(p.numel() for p in matrices if p.dtype == dtype) > 0.8 * sum(
        map(torch.numel, matrices)
    )
    assert narrow.state_dict().keys() == wide.state_dict().keys()
    for low in (None, torch.bfloat16, torch.float16):
        torch.testing.assert_close(passes(narrow, low), passes(wide, low), rtol=0, atol=0)


def test_the_files_decide_and_not_the_config(tmp_path):
    spec = HuggingFaceSpec.model_validate(
        {"name": saved(tmp_path, "llama", torch.float32), "lora": {}}
    )
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    assert design_model(spec, signature_for("llama"))["frozen_dtype"] is None


def test_norms_of_32_bits_beside_narrow_matrices_lose_none(tmp_path):
    spec = HuggingFaceSpec.model_validate(
        {"name": saved(tmp_path, "llama", torch.bfloat16), "lora": {}}
    )
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors | {"model.norm.weight": (norm := torch.rand(24))}, path)
    signature = signature_for("llama")
    model = build_model(spec, signature, design_model(spec, signature), seed=0)
    load_pretrained(model, spec)
    path.write_bytes(b"")  # nothing is mapped any more
    assert torch.equal(model.model.norm.weight, norm)
    assert torch.equal(model.lm_head.weight, tensors["lm_head.weight"])
    assert model.lm_head.weight.dtype == torch.bfloat16


def test_no_wide_copy_is_held_for_the_backward_pass():
    layer = WideningLinear(4, 5, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    outputs = layer(torch.ones(2, 4, requires_grad=True))
    layer.weight.data.zero_()
    assert not outputs.grad_fn._saved_mat2.any()


@pytest.mark.parametrize("layout", [(), ("parallel.shard=2",)], ids=["alone", "sharded"])
def test_a_run_stores_them_narrow_and_needs_their_folder_no_more(tmp_path, layout):
    samples.write_files(tmp_path)
    samples.save_pretrained(tmp_path)
    transformers.BertForMaskedLM.from_pretrained(tmp_path / "bert").bfloat16().save_pretrained(
        tmp_path / "bert"
    )
    original = load_file(tmp_path / "bert/model.safetensors")
    words = (*samples.REVIEWS, "model.name=./bert", "model.lora.rank=2", "sink.compile=false")
    train(*words, *layout, "device=cpu", "steps=2", "run_dir=run", cwd=tmp_path)
    shutil.rmtree(tmp_path / "bert")
    train("run_dir=run", "device=cpu", "steps=4", cwd=tmp_path)

    layer = "bert.encoder.layer.0.output.dense"
    for path in (*tmp_path.glob("run/checkpoints/frozen/*"), tmp_path / "run/model.safetensors"):
        stored = load_file(path)[f"{layer}.base_layer.weight"]
        torch.testing.assert_close(stored, original[f"{layer}.weight"], rtol=0, atol=0)
    if not layout:
        train("mode=export", "run_dir=run", "output=model.onnx", cwd=tmp_path)
        scores = []
        for weights in ("last", "model.onnx"):
            train("mode=eval", "run_dir=run", f"weights={weights}", "output=m.json", cwd=tmp_path)
            scores.append(json.loads((tmp_path / "m.json").read_text())["valid/loss"])
        assert scores[0] == pytest.approx(scores[1], rel=1e-5)
