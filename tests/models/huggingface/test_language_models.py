"""Many architectures against transformers' own forward pass: the head, packing and fused layers."""

import pytest
import torch
import transformers

from trainer.engine.pass_context import PassContext
from trainer.errors import InputError
from trainer.models import build_model, can_pack, design_model, load_pretrained
from trainer.models.token_head import score_logits
from trainer.schema.model import HuggingFaceSpec
from trainer.schema.precision import Bf16Spec
from trainer.signature import Signature, TokenInputs

VOCABULARY, LENGTHS = 1100, [5, 7, 3]
SIZES = {"vocab_size": 1104, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "initializer_range": 0.3}
GROUPED = {"num_key_value_heads": 1, "head_dim": 12}
PACKING = {
    "llama": GROUPED,
    "qwen2": {"num_key_value_heads": 1},
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma2": GROUPED | {"final_logit_softcapping": 3.0, "sliding_window": 4},
    "cohere": {"num_key_value_heads": 1, "logit_scale": 0.3},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
LEAKING = {
    "bloom": {},
    "lfm2": {"num_key_value_heads": 1, "layer_types": ["full_attention", "conv"]},
}


def spec_of(folder, kind, **keys):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **(PACKING | LEAKING)[kind])
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return HuggingFaceSpec.model_validate({"name": str(folder), **keys})


def signature_of(packed):
    inputs = TokenInputs(sum(LENGTHS), VOCABULARY, None, packed=packed)
    return Signature(inputs, "language_model", VOCABULARY, 10)


def built(spec, packed=True, blueprint=None):
    signature = signature_of(packed)
    model = build_model(spec, signature, blueprint or design_model(spec, signature), seed=0)
    load_pretrained(model, spec)
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def stored_before(spec):
    """The blueprint of an earlier release, whose model is transformers' and peft's own."""
    return {"config": design_model(spec, signature_of(False))["config"], "pixels": None}


def batch():
    tokens, targets = torch.randint(VOCABULARY, (2, 2, sum(LENGTHS)), dtype=torch.int32)
    targets[:, :2] = -1
    return tokens, torch.cat([torch.arange(n) for n in LENGTHS]).int().expand(2, -1), targets


def with_gradients(model, log_probs):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    total = (log_probs * torch.tensor([[1.0], [-0.5]])).sum()
    return log_probs, torch.autograd.grad(total, trained)


@pytest.mark.parametrize(
    ("kind", "keys"), [*((kind, {"lora": {}}) for kind in PACKING), ("llama", {})], ids=str
)
def test_a_packed_row_trains_as_its_conversations_do_alone_in_transformers(tmp_path, kind, keys):
    spec = spec_of(tmp_path, kind, **keys)
    model, plain = built(spec), built(spec, False, stored_before(spec))
    assert model.get_output_embeddings().vocabulary == VOCABULARY
    tokens, positions, targets = batch()
    logits = torch.cat([plain(part) for part in tokens.split(LENGTHS, dim=1)], dim=1)
    torch.testing.assert_close(
        with_gradients(model, model(tokens, positions, targets)["log_probs"]),
        with_gradients(plain, score_logits(logits, targets)["log_probs"]),
        rtol=1e-3,
        atol=2e-4,
    )
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= ".lora_B." not in name
        wanted = original(tokens.long()).logits[..., :VOCABULARY]
        torch.testing.assert_close(model.eval()(tokens), wanted)
        found = model(tokens, targets=targets)
        torch.testing.assert_close(found, score_logits(wanted, targets), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", LEAKING)
def test_an_architecture_that_would_leak_is_not_packed(tmp_path, kind):
    spec = spec_of(tmp_path, kind)
    assert not can_pack(spec)
    with pytest.raises(InputError, match="would see each other"):
        built(spec)
    model, (tokens, _, targets) = built(spec, packed=False).eval(), batch()
    torch.testing.assert_close(model(tokens, targets=targets), score_logits(model(tokens), targets))


def test_logits_that_are_no_scale_or_cap_of_the_head_stay_whole(tmp_path, monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def with_a_banned_token(self, **given):
        outputs = forward(self, **given)
        outputs.logits[..., 700] = -30
        return outputs

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", with_a_banned_token)
    monkeypatch.setitem(PACKING, "llama", GROUPED | {"rms_norm_eps": 2e-6})  # for a probe anew
    model, (tokens, _, targets) = built(spec_of(tmp_path, "llama")), batch()
    assert (model(tokens, targets=torch.full_like(targets, 700))["log_probs"] < -30).all()


def kept_values(model, context):
    """Take a training pass, and count the activations that it keeps."""
    torch.manual_seed(2)
    (tokens, positions, targets), kept = batch(), {}

    def note(tensor):
        if tensor.shape[:2] == tokens.shape or tensor.shape[:1] == (tokens.numel(),):
            kept[tensor.data_ptr()] = tensor.numel()
        return tensor

    with context.installed():
        with (
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
            context.forward_pass(torch.arange(2)),
        ):
            log_probs = model(tokens, positions, targets)["log_probs"]
        return with_gradients(model, log_probs), sum(kept.values())


def test_fused_layers_keep_fewer_activations_and_go_with_recompute_and_autocast(tmp_path):
    model = built(spec_of(tmp_path, "llama", lora={"rank": 2}))
    fused, kept = kept_values(model, PassContext(model))
    per_token = 2 * (4 * 24 + 2 * 12 + 2 * 40 + 7 * 2 + 2)  # states, keys, gates, adapters, norms
    assert kept <= 2 * sum(LENGTHS) * (per_token + 2 * 24 + 4)

    recomputed, fewer = kept_values(model, PassContext(model, recompute=True))
    torch.testing.assert_close(recomputed, fused, rtol=0, atol=0)
    assert fewer < kept / 2
    (_, low), _ = kept_values(model, PassContext(model, Bf16Spec()))
    low, exact = (torch.cat([g.flatten() for g in each]) for each in (low, fused[1]))
    assert 0 < (low - exact).norm() < 0.1 * exact.norm()


def test_a_head_that_the_files_lack_starts_from_the_seed(tmp_path):
    spec_of(tmp_path, "llama")
    spec = HuggingFaceSpec(name=str(tmp_path))
    signature = Signature(TokenInputs(8, VOCABULARY, 0), "classification", 3, 10)
    blueprint, heads = design_model(spec, signature), []
    for seed in (0, 0, 1):
        load_pretrained(model := build_model(spec, signature, blueprint, seed), spec)
        heads.append(model.score.weight)
    assert torch.equal(heads[0], heads[1]) and not torch.equal(heads[0], heads[2])
