"""The values that a config leaves open: the model's defaults, and what each `auto` comes to.

They are functions of the config, the data and the machine, never of a timing.
"""

import math
from collections.abc import Callable
from typing import Any

import psutil

from trainer.builder.embedded_ids import embedding_layer
from trainer.builder.micro_batches import fitting_micro_batch
from trainer.builder.plan import Plan, timeline_for
from trainer.builder.tagging import for_tagging
from trainer.builder.text_pairs import for_text_pairs
from trainer.data import Dataset
from trainer.engine.feed import MAX_BLOCK_STEPS
from trainer.engine.learner import trainable_sizes
from trainer.engine.lookups import sparse_tables
from trainer.engine.timeline import Timeline
from trainer.models import advise
from trainer.models.token_head import SMALL_VOCABULARY
from trainer.optim.fused import FusedAdam
from trainer.runtime.cores import allowed_cores
from trainer.runtime.device import choose_device
from trainer.runtime.gpus import visible_gpus
from trainer.schema.run import RunSpec
from trainer.schema.schedule import ExponentialSpec
from trainer.schema.shape import Tree
from trainer.signature import ImageInputs, TokenInputs
from trainer.tasks import task_type

# Rough costs on one CPU core. They only have to put a run on the right side of a threshold.
_COMPILE_SECONDS = 11.0
_COMPILE_SECONDS_PER_LAYER = 0.6
# What an eager step takes beyond a compiled one.
_EAGER_SECONDS_PER_PASS = 1.5e-3
_EAGER_SECONDS_PER_LAYER = 2.5e-4
_EAGER_SECONDS_PER_PARAMETER = 1.2e-8
_FUSED_SECONDS_PER_PARAMETER = 3e-9
_REPLAYED_SHARE = 0.15
"""Of the seconds for each pass and layer, what is left if the pass is replayed."""
_FLOPS_PER_SECOND = 5e10
_LEAST_SAVED_SHARE = 0.25
_FLOPS_PER_THREAD = 5e7
# An eager step's threads meet at every operator, which on a busy machine takes as long as this.
_EAGER_FLOPS_PER_THREAD_AND_LAYER = 1.5e7
_FLOPS_PER_SINK = 5e9
_FLOPS_PER_GPU_SINK = 1e13
_MOST_REPLAYED_FLOPS = 1e9
_LARGEST_EAGER_SINK = 256
_LIKELY_EPOCHS_IF_OPEN_ENDED = 30
_MOST_DECAYS = 4


def model_defaults(spec: RunSpec, dataset: Dataset, is_set: Callable[..., bool]) -> Tree:
    """The training settings that the model suggests for this data and this length of run.

    `is_set` tells whether the user has given the key with these parts.
    """
    advice = advise(spec.model, dataset.preprocessing.signature, dataset.preprocessing.blueprint)
    defaults = advice.config | (advice.open_ended if spec.open_ended else {})
    # Muon's steps are as long as AdamW's, so the same rates suit it.
    if spec.optimizer.type == "muon" or (advice.prefers_muon and not is_set("optimizer", "type")):
        defaults["optimizer"] = defaults.get("optimizer", {}) | advice.muon | {"type": "muon"}
    if dataset.label_kind == "preference":
        defaults = _for_preferences(defaults, spec)
    if dataset.label_kind == "tagging":
        defaults = for_tagging(defaults, spec, dataset, _device(spec))
    if dataset.label_kind == "similarity":
        defaults = for_text_pairs(defaults, spec, dataset)
    if advice.annealing and not spec.open_ended:
        defaults["schedule"] = advice.annealing
    if "batch_size" in defaults and not is_set("batch_size"):
        parts = spec.parallel.ranks // (spec.parallel.tensor * spec.parallel.pipeline)
        defaults["batch_size"] = max(defaults["batch_size"], spec.known_micro_batch or 1, parts)
        spec = spec.model_copy(update={"batch_size": defaults["batch_size"]})
    if defaults.get("micro_batch_size", 0) >= spec.batch_size:
        del defaults["micro_batch_size"]
    if _device(spec) == "cuda":
        defaults |= _for_gpus(spec, dataset, is_set)
    # Early stopping ends a run that learns no more, so its length is only a limit.
    if "schedule" in defaults and not (spec.open_ended or spec.callbacks.early_stopping):
        timeline = timeline_for(spec, len(dataset.train))
        defaults["schedule"] = _stretched(defaults["schedule"], timeline)
    return defaults


def _for_gpus(spec: RunSpec, dataset: Dataset, is_set: Callable[..., bool]) -> Tree:
    """Take passes as large as fit, and compute on texts and pictures in bfloat16.

    A table's numbers would lose digits that its label may depend on, and its model is small.
    """
    defaults: Tree = {"micro_batch_size": "auto"}
    suits = isinstance(dataset.preprocessing.signature.inputs, TokenInputs | ImageInputs)
    suits = suits and spec.model.type != "custom" and not is_set("precision", "type")
    if suits and all(gpu.has_bf16 for gpu in visible_gpus()):
        defaults["precision"] = {"type": "bf16"}
    return defaults


def _for_preferences(defaults: Tree, spec: RunSpec) -> Tree:
    """Take far smaller steps than to learn answers, and half the rows, as each has two sides."""
    sizes = {
        k: max(1, defaults[k] // 2) for k in ("batch_size", "micro_batch_size") if k in defaults
    }
    if "lr" not in (optimizer := defaults.get("optimizer", {})):
        return defaults | sizes
    divisor = 10 if getattr(spec.model, "lora", None) else 25
    return (
        defaults
        | sizes
        | {"optimizer": optimizer | {"lr": float(f"{optimizer['lr'] / divisor:.2g}")}}
    )


def _stretched(schedule: Tree, timeline: Timeline) -> Tree:
    """Slow a decay that would leave most of this run with too small a rate to learn."""
    if schedule.get("type") != "exponential":
        return schedule
    every = ExponentialSpec.model_validate(schedule).every.steps(timeline.steps_per_epoch) or 0
    least = math.ceil(timeline.last_step / _MOST_DECAYS)
    return schedule if every >= least else schedule | {"every": least}


def settle_autos(plan: Plan) -> dict[str, Any]:
    """The values for the `auto` keys that are saved with the run."""
    blueprint = plan.dataset.preprocessing.blueprint
    own = (key for key, value in plan.spec.model if value == "auto" and key in blueprint)
    settled = {f"model.{key}": blueprint[key] for key in own} | {"device": _device(plan.spec)}
    plan = plan.under(plan.spec.updated({"device": settled["device"]}))
    if plan.spec.micro_batch_size == "auto":
        settled["micro_batch_size"] = micro = fitting_micro_batch(plan)
        plan = plan.under(plan.spec.updated({"micro_batch_size": micro}))
    return settled | {
        "task.type": task_type(plan.spec.task, plan.task.data),
        "threads": _threads(plan) if plan.spec.threads == "auto" else plan.spec.threads,
        "sink.compile": _compiles(plan),
    }


def _device(spec: RunSpec) -> str:
    spares = spec.fault_tolerance.spares
    processes = spec.parallel.workers + (0 if spares == "auto" else spares)
    return choose_device(spec.device, processes).type


def sink_size(plan: Plan) -> int:
    """The most steps in a sink. `auto` is about a tenth of a second, so that logs stay fresh."""
    size = plan.spec.sink.size
    if size == "auto":
        largest = MAX_BLOCK_STEPS if plan.spec.sink.compile is True else _LARGEST_EAGER_SINK
        flops = _FLOPS_PER_GPU_SINK if plan.spec.device == "cuda" else _FLOPS_PER_SINK
        return max(1, min(largest, int(flops / _flops_per_step(plan))))
    return plan.timeline.steps_per_epoch if size == -1 else size


def replays_passes(plan: Plan) -> bool:
    """Whether eager passes are replayed: they are small, and run no code but ours and torch's."""
    spec, task = plan.spec, plan.task
    eager = spec.sink.fast_kernels is True and spec.sink.compile is not True
    if not eager or _flops_per_step(plan) > _MOST_REPLAYED_FLOPS:
        return False
    if embedding_layer(spec):  # it reads its ids, to refuse a bad one
        return False
    makers = {type(part).__module__.partition(".")[0] for part in plan.model.modules()}
    own = makers <= {"torch", "trainer"} and spec.model.type != "custom" and not task.has_user_code
    return own and not (plan.custom_callbacks or task.averages or task.compares_examples)


def spares(plan: Plan) -> int:
    """The number of idle workers that each host keeps ready."""
    spec, wanted = plan.spec, plan.spec.fault_tolerance.spares
    if not spec.fault_tolerance.replace_workers:
        return 0
    return int(plan.ranks > 1 and spec.device == "cpu") if wanted == "auto" else wanted


def flops_per_example(plan: Plan) -> float:
    """Estimate the operations of an example's forward and backward pass."""
    return max(plan.cost.flops, 6.0 * (plan.parameters - _in_tables(plan)))


def _flops_per_step(plan: Plan) -> float:
    return flops_per_example(plan) * plan.timeline.batch_size


def _in_tables(plan: Plan) -> int:
    """The parameters of which a step reads only a few rows."""
    return sum(layer.weight.numel() for layer in sparse_tables(plan.model).values())


def _threads(plan: Plan) -> int:
    parallel = plan.spec.parallel
    if parallel.reproducible:
        return 1  # threads change bits, so here they must not follow the number of workers
    allowed = allowed_cores()
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    least = _FLOPS_PER_THREAD
    if not _compiles(plan):
        least = max(least, _EAGER_FLOPS_PER_THREAD_AND_LAYER * plan.cost.layers)
    useful = int(_flops_per_step(plan) / plan.ranks / least)
    return max(1, min(cores // parallel.workers, useful))


def _compiles(plan: Plan) -> bool:
    wanted = plan.spec.sink.compile
    return _repays_compiling(plan) if wanted == "auto" else wanted


def _repays_compiling(plan: Plan) -> bool:
    if plan.spec.optimizer.type == "custom" or plan.task.averages or plan.task.compares_examples:
        return False  # it cannot be traced
    timeline = plan.timeline
    steps = timeline.last_step
    if plan.spec.open_ended:
        steps = min(steps, _LIKELY_EPOCHS_IF_OPEN_ENDED * timeline.steps_per_epoch)
    # As for one worker: compiling changes bits, so it must not follow their number either.
    per_pass = _EAGER_SECONDS_PER_PASS + _EAGER_SECONDS_PER_LAYER * plan.cost.layers
    passes = plan.division(1).passes
    attends = isinstance(plan.dataset.preprocessing.signature.inputs, TokenInputs)
    alone = passes == 1 and plan.spec.device == "cpu"
    if alone and replays_passes(plan) and not (attends or _in_tables(plan)):
        per_pass *= _REPLAYED_SHARE
    # With embedding tables, the update stays eager.
    trainable = 0 if _in_tables(plan) else sum(trainable_sizes(plan.model).values())
    fused = isinstance(plan.optimizer, FusedAdam)
    per_parameter = _FUSED_SECONDS_PER_PARAMETER if fused else _EAGER_SECONDS_PER_PARAMETER
    per_step = per_pass * passes + per_parameter * trainable
    has_large_head = (target := plan.task.data.target) and target.vocabulary > SMALL_VOCABULARY
    if has_large_head or plan.spec.model.type == "huggingface":
        # A compiled language model cannot skip prompts and padding, and holds more in memory.
        # A pretrained one stops after a few epochs, and takes a graph for each length.
        arithmetic = _flops_per_step(plan) / _FLOPS_PER_SECOND
        if per_step < _LEAST_SAVED_SHARE * arithmetic:
            return False
    per_graph = _COMPILE_SECONDS + _COMPILE_SECONDS_PER_LAYER * plan.cost.layers
    return steps * per_step > per_graph * len(plan.dataset.train.buckets)
