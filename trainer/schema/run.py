"""The root of the schema."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field

from trainer.errors import did_you_mean
from trainer.schema.base import Auto, Count, Natural, PathText, Role, Seed, Spec, Text
from trainer.schema.callbacks import CallbacksSpec
from trainer.schema.checkpoint import CheckpointSpec
from trainer.schema.data import DataSpec, TableSpec
from trainer.schema.execution import SinkSpec
from trainer.schema.explain import ExplainSpec
from trainer.schema.export import ExportSpec
from trainer.schema.fault_tolerance import FaultToleranceSpec
from trainer.schema.generate import GenerateSpec
from trainer.schema.hydra import HydraSpec
from trainer.schema.interval import EVERY_EPOCH, Duration, Every
from trainer.schema.logging import LoggingSpec
from trainer.schema.model import MlpSpec, ModelSpec
from trainer.schema.optimizer import AdamWSpec, OptimizerSpec
from trainer.schema.parallel import ParallelSpec
from trainer.schema.precision import EmaSpec, Fp32Spec, PrecisionSpec
from trainer.schema.schedule import ConstantSpec, ScheduleSpec
from trainer.schema.serve import ServeSpec
from trainer.schema.task import ObjectiveSpec, TaskSpec
from trainer.schema.task.labelled import AutoTaskSpec

Mode = Literal[
    "fit", "check", "eval", "predict", "explain", "serve", "export", "inspect", "report", "drill"
]
BatchSize = Annotated[Count, Field(le=2**24)]

PAUSED_BY = "pause_at"
"""The reason in the summary of a run that this key has stopped."""

REPEATS = ("seed", "data.fold", "data.split_seed")
"""Sweep points that differ only in these keys are repeats of one setting, and are averaged."""


def _onnx_path(path: str) -> str:
    if not path.lower().endswith(".onnx"):
        hint = did_you_mean(path.rpartition("/")[2], ("last", "best"))
        raise ValueError(f"Expected last, best, a step, or an exported FILE.onnx.{hint}")
    return path


OnnxPath = Annotated[PathText, AfterValidator(_onnx_path)]


class RunSpec(Spec):
    """One run."""

    mode: Annotated[Mode, Role.INVOCATION] = "fit"
    """What the command does."""

    run_dir: Annotated[PathText | None, Role.INVOCATION] = None
    """The run's directory. By default a new one under `runs/`; an existing one is resumed."""

    input: Annotated[PathText | None, Role.INVOCATION] = None
    """The file that `eval`, `predict`, `explain`, `export` or `inspect` reads."""

    strategy: Annotated[PathText | None, Role.INVOCATION] = None
    """MindSpore's strategy file, or a folder of them, for an `input` that holds `rank_N/`."""

    output: Annotated[PathText | None, Role.INVOCATION] = None
    """The file that `check`, `predict`, `export` or `report` writes, or an export's folder."""

    weights: Annotated[Literal["last", "best"] | Natural | OnnxPath | None, Role.INVOCATION] = None
    """The weights that `eval`, `predict` and `export` use. By default, the run's result.

    An exported `.onnx` file makes `eval` and `predict` run on ONNX Runtime.
    """

    held_out: Annotated[bool | None, Role.INVOCATION] = None
    """Have `predict` answer the run's validation and test rows: out of fold, if it has folds."""

    trust_code: Annotated[bool, Role.INVOCATION] = False
    """Import the `_target_`s that a saved run names, without naming them again."""

    prompt: Annotated[Text | None, Role.INVOCATION] = None
    """The message that `predict` has a language model answer, or the text that it continues."""

    generate: Annotated[GenerateSpec, Role.INVOCATION] = Field(default_factory=GenerateSpec)

    explain: Annotated[ExplainSpec, Role.INVOCATION] = Field(default_factory=ExplainSpec)

    export: Annotated[ExportSpec, Role.INVOCATION] = Field(default_factory=ExportSpec)

    serve: Annotated[ServeSpec, Role.INVOCATION] = Field(default_factory=ServeSpec)

    pause_at: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, Role.INVOCATION] = None
    """Evaluate, save and stop, with exit status 75, once this share of the steps is done."""

    seed: Annotated[Seed, Role.FIXED] = 0
    """Sets the initial weights, the order of the examples and dropout."""

    device: Annotated[Literal["auto", "cpu", "cuda"], Role.PLACEMENT] = "auto"
    """`auto` takes CUDA if there is a GPU for each worker."""

    threads: Annotated[Count, Field(le=1024)] | Auto = "auto"
    """Threads per worker. `auto` goes by the size of a step and the cores, and is saved."""

    epochs: Annotated[Count | None, Role.NEUTRAL] = None
    """Passes over the data. With neither this nor `steps`, the run stops early on `objective`."""

    steps: Annotated[Count | None, Role.NEUTRAL] = None
    """Optimizer updates, in place of `epochs`."""

    time_limit: Annotated[Duration | None, Role.NEUTRAL] = None
    """Save and stop, with exit status 75, this long after each launch."""

    objective: Annotated[ObjectiveSpec, Role.NEUTRAL] = Field(default_factory=ObjectiveSpec)

    batch_size: BatchSize = 32
    """Examples per step, over all workers. A model may bring its own default."""

    micro_batch_size: BatchSize | Auto | None = None
    """Examples per forward pass; gradients are accumulated. By default a worker's whole share.

    `auto` is the most that fit the device, by an estimate from shapes, and is saved.
    """

    recompute: bool | list[Text] = False
    """Save memory by computing activations again in the backward pass.

    `true` takes the model's blocks; a list names layers by pattern of name or type.
    """

    eval_every: Annotated[Every, Role.NEUTRAL] = EVERY_EPOCH
    """Steps, epochs or time between evaluations. The last step is always evaluated."""

    log_every: Annotated[Every, Role.NEUTRAL] = EVERY_EPOCH
    """Steps, epochs or time between rows with `train/loss`."""

    task: TaskSpec = Field(default_factory=AutoTaskSpec)
    data: Annotated[DataSpec, Role.FIXED] = Field(default_factory=TableSpec)
    model: Annotated[ModelSpec, Role.FIXED] = Field(default_factory=MlpSpec)
    optimizer: OptimizerSpec = Field(default_factory=AdamWSpec)
    schedule: ScheduleSpec = Field(default_factory=ConstantSpec)
    sink: SinkSpec = Field(default_factory=SinkSpec)
    precision: PrecisionSpec = Field(default_factory=Fp32Spec)
    ema: EmaSpec = Field(default_factory=EmaSpec)
    parallel: ParallelSpec = Field(default_factory=ParallelSpec)
    checkpoint: Annotated[CheckpointSpec, Role.NEUTRAL] = Field(default_factory=CheckpointSpec)
    fault_tolerance: Annotated[FaultToleranceSpec, Role.NEUTRAL] = Field(
        default_factory=FaultToleranceSpec
    )
    callbacks: Annotated[CallbacksSpec, Role.NEUTRAL] = Field(default_factory=CallbacksSpec)
    logging: Annotated[LoggingSpec, Role.PLACEMENT] = Field(default_factory=LoggingSpec)
    hydra: Annotated[HydraSpec, Role.INVOCATION] = Field(default_factory=HydraSpec)

    vars: Annotated[dict[str, Any], Role.NEUTRAL] = Field(default_factory=dict)
    """Values of your own, for references such as `${vars.width}`."""

    @property
    def known_micro_batch(self) -> int | None:
        """`micro_batch_size`, unless that is an `auto` that has yet to be settled."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    @property
    def open_ended(self) -> bool:
        """Whether the run has no set length, and so stops early and keeps its best weights."""
        return self.epochs is None and self.steps is None

    @property
    def needs_label(self) -> bool:
        return self.task.label_request.required

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A copy with dotted keys set. Only the groups that they are in are validated again."""
        if not values:
            return self
        tree = self.model_dump(mode="json", include={name.partition(".")[0] for name in values})
        for name, value in values.items():
            *above, last = name.split(".")
            reduce(getitem, above, tree)[last] = value
        return self.model_validate(dict(self) | tree)
