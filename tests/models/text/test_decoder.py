"""`model=decoder` against transformers, and packed or cached against plain."""

import onnxruntime
import pytest
import torch
from torch.nn import functional

from tests.launcher import fit
from tests.models.text.samples import plan_of, trained
from tests.support import summary
from trainer.errors import InputError
from trainer.models import construct_model, decoder
from trainer.models.rms_norm import EPSILON, RMSNorm
from trainer.schema.model.decoder import DecoderSpec
from trainer.signature import Signature, TokenInputs

SIGNATURE = Signature(TokenInputs(12, 30, None), "language_model", 30, 100)
TOKENS = torch.randint(30, (3, 12), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
SIZES = {"layers": 2, "width": 24, "heads": 4}
VARIANTS = [{}, {"kv_heads": 2, "tied": True, "mlp_width": 10, "rope_theta": 50.0}]
WORDS = ("data.path=story.txt", "data.context=16", "model=decoder", "model.width=16")


def stirred(spec):
    """A model whose gains are not all 1, and whose every layer matters."""
    model = construct_model(spec, SIGNATURE, {}, seed=0).eval().requires_grad_(False)
    draw = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn(parameter.shape, generator=draw)
    return model


@pytest.mark.parametrize("keys", VARIANTS)
def test_transformers_computes_the_same_logits(keys):
    from transformers import AutoConfig, AutoModelForCausalLM

    spec = DecoderSpec(**SIZES, **keys)
    config = AutoConfig.for_model(**decoder.transformers_config(spec, SIGNATURE, {}))
    model, theirs = stirred(spec), AutoModelForCausalLM.from_config(config).eval()
    theirs.load_state_dict(model.state_dict(), strict=True)
    assert len(list(theirs.parameters())) == len(list(model.parameters()))
    torch.testing.assert_close(model(TOKENS), theirs(TOKENS.long()).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("keys", VARIANTS)
def test_a_packed_text_scores_as_it_does_alone(keys):
    model, targets = stirred(DecoderSpec(**SIZES, **keys)), TOKENS.roll(1, 0)
    positions = torch.tensor([*range(5), *range(7)], dtype=torch.int32).expand(3, -1)
    parts = zip(TOKENS.split([5, 7], 1), targets.split([5, 7], 1), strict=True)
    alone = [model(tokens, targets=wanted)["log_probs"] for tokens, wanted in parts]
    torch.testing.assert_close(model(TOKENS, positions, targets)["log_probs"], torch.cat(alone, 1))


@pytest.mark.parametrize("keys", VARIANTS)
def test_a_cache_and_left_padding_change_no_logit(keys):
    from transformers import DynamicCache

    model, cache = stirred(DecoderSpec(**SIZES, **keys)), DynamicCache()
    padding, places = torch.tensor([0, 2, 4]), torch.arange(12)
    positions = (places - padding[:, None]).clamp(min=0)
    visible = (places <= places[:, None]) & (places >= padding[:, None, None, None])
    for start, end in [(0, 6), (6, 7), (7, 8)]:
        new = slice(start, end)
        found = model.next_logits(TOKENS[:, new], positions[:, new], visible[..., new, :end], cache)
        alone = [model(TOKENS[None, row, skip:end])[0, -1] for row, skip in enumerate(padding)]
        torch.testing.assert_close(found, torch.stack(alone))


@pytest.mark.parametrize(
    ("keys", "reason"), [("heads=16", "twice heads"), ("heads=4 model.kv_heads=3", "of kv_")]
)
def test_heads_that_do_not_fit_are_refused(home, keys, reason):
    with pytest.raises(InputError, match=reason):
        plan_of(*WORDS, *f"model.{keys}".split())


def test_muon_takes_the_blocks_matrices_and_the_plan_says_so(command):
    printed = command("mode=check", *WORDS, "model.layers=1", "optimizer=muon")
    assert "4,096 parameters in 7 tensors; AdamW has the other" in printed
    assert printed.count(", muon") == printed.count("_proj.weight") == 7


def test_muon_takes_the_adapters_and_a_fine_tunes_rate(home, pretrained):
    words = ("data.path=story.txt", "data.context=16", f"model.name={pretrained / 'gpt2'}")
    for lora in ((), ("model.lora={}",)):
        plan = plan_of(*words, *lora, "optimizer=muon")
        assert plan.spec.optimizer.lr == plan_of(*words, *lora).spec.optimizer.lr
        assert set(plan.optimizer.matrices) == {
            name
            for name, shape in plan.optimizer.shapes.items()
            if len(shape) == 2 and ".h." in name
        }
    assert not plan.optimizer.other_shapes
    learner, _ = trained(*words, *lora, "optimizer=muon", steps=2)
    assert all(tensor.any() for name, tensor in learner.current.items() if "lora_B" in name)


def test_recomputing_and_tracing_change_nothing(home, graphs):
    words = (*WORDS, "model.layers=1", "model.kv_heads=2", "model.dropout=0.1", "optimizer=muon")
    plain = trained(*words, steps=3)[0].weights
    assert torch.equal(trained(*words, "recompute=true", steps=3)[0].weights, plain)
    torch.testing.assert_close(trained(*words, steps=3, compiled=True)[0].weights, plain)
    assert len(graphs) == 1


@pytest.mark.parametrize("shape", [(5, 7), (2, 3, 4, 6)])
def test_the_norms_own_backward_pass_is_autograds(shape):
    torch.manual_seed(0)
    norm, states = RMSNorm(shape[-1]), (torch.randn(shape) + 1).requires_grad_()
    norm.weight.data.normal_()
    outputs = norm(states), functional.rms_norm(states, shape[-1:], norm.weight, EPSILON)
    outer = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    ours, theirs = (
        [out, *torch.autograd.grad(out, [states, norm.weight], outer)] for out in outputs
    )
    torch.testing.assert_close(ours, theirs)


def test_a_run_is_exported_to_onnx_and_starts_another_with_other_tokens(home, command):
    words = (*WORDS, "model.layers=1", "model.kv_heads=1", "optimizer=muon", "device=cpu")
    fit(home / "run", *words, "steps=3", "precision=bf16", "callbacks.flops.peak=1e11")
    assert summary(home / "run")["flops"]
    command("mode=export", "run_dir=run", "output=model.onnx")
    (home / "other.txt").write_text("!" + (home / "story.txt").read_text())
    model = plan_of(*words, "model.init_from=run").model.eval()
    session = onnxruntime.InferenceSession(home / "model.onnx")
    tokens = TOKENS.repeat(1, 2)[:, :16] % 9
    (logits,) = session.run(None, {session.get_inputs()[0].name: tokens.numpy()})
    torch.testing.assert_close(torch.tensor(logits), model(tokens), atol=1e-5, rtol=0)

    wider = plan_of(*words, "data.path=other.txt", "model.init_from=run").model
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        old, new = ({*map(tuple, m.get_parameter(name).tolist())} for m in (model, wider))
        assert old < new


def test_seventy_billion_parameters_are_planned_without_their_memory(command):
    sizes = (
        "model.layers=80",
        "model.width=8192",
        "model.heads=64",
        "model.kv_heads=8",
        "model.mlp_width=28672",
    )
    layout = ("parallel.shard=16", "parallel.tensor=8", "parallel.workers=8", "parallel.nodes=16")
    printed = command("mode=check", *WORDS[:3], *sizes, "optimizer=muon", *layout)
    assert "68,451,041,280 parameters in 560 tensors; AdamW" in printed


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_its_defaults_learn_a_text_with_or_without_a_set_length(home, optimizer):
    words = (*WORDS, "model.layers=1", f"optimizer={optimizer}")
    assert plan_of(*words).spec.schedule.type == "exponential"
    assert plan_of(*words, "epochs=2").spec.schedule.type == "wsd"
    _, losses = trained(*words, steps=30)
    first, last = (total / count for total, count in (losses[0], losses[-1]))
    assert last < 0.6 * first
