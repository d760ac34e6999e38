"""One rank's forward and backward passes of a step, one after another or in a pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from trainer.engine.batch import LossSums, MicroBatch, sum_losses, unpadded
from trainer.engine.pass_context import PassContext
from trainer.parallel.learner import ShardedLearner
from trainer.parallel.stage import FastStageNoise, StageNoise
from trainer.parallel.tensor_plan import divided_dropouts
from trainer.runtime.calling import Inputs, Shapes, shapes_in
from trainer.runtime.device import seed_generator
from trainer.schema.run import RunSpec
from trainer.tasks.base import Task


@dataclass
class PassResults:
    """What each pass of a step gave. Only the last stage has sums."""

    sums: list[LossSums] = field(default_factory=list)
    buffers: list[dict[str, Tensor]] = field(default_factory=list)
    """As the pass left them."""


class Passes(nn.Module):
    """Runs one rank's passes.

    It is a module whose call runs the next forward pass, as a pipeline schedule calls a stage.
    """

    def __init__(self, spec: RunSpec, learner: ShardedLearner, task: Task) -> None:
        super().__init__()
        self._learner = learner
        self._network = learner.network
        self._task = task
        self._holds = not spec.parallel.shard_weights
        self._number = learner.relay.place.pipeline
        self._last = self._number == learner.relay.mesh.pipeline - 1
        recompute = learner.partition.recomputed(spec.recompute)
        self._pass_context = PassContext(self._network.model, spec.precision, recompute)
        self._schedules: dict[Shapes, Schedule1F1B | ScheduleGPipe] = {}
        self._scheduled_on = learner.relay.group
        self._noise_class = FastStageNoise if spec.sink.fast_kernels is True else StageNoise
        self._noises: dict[Shapes, tuple[int, dict[int, int]]] = {}

    def run(self, batches: Sequence[MicroBatch], loss_scale: Tensor | None) -> PassResults:
        """Run the passes of a step. Their gradients add up in the network's parameters."""
        self._batches, self._loss_scale, self._passed = list(batches), loss_scale, PassResults()
        if self._holds:
            self._network.units.hold_gradients(True)
        with self._pass_context.installed():
            if self._learner.relay.mesh.pipeline == 1:
                for _ in batches:
                    torch.autograd.backward(self.forward())
            else:
                # The schedule cuts these up. The real inputs and targets are in `batches`.
                tokens = torch.zeros(len(batches), device=self._learner.device)
                given = [] if self._number else [tokens]
                self._schedule(batches).step(*given, target=tokens, return_outputs=False)
        return self._passed

    def forward(self, states: Tensor | None = None) -> Tensor:
        learner, batch = self._learner, self._batches.pop(0)
        batch = unpadded(batch) if self._task.averages else batch
        # For a model with random operations of its own.
        seed_generator(learner.device, int(batch.keys[0]) + (self._number << 32))
        buffers = {name: buffer.clone() for name, buffer in learner.buffers.items()}
        self._network.set_buffers(buffers)
        self._passed.buffers.append(buffers)
        inputs = self._task.feed(batch.fields)
        noise = self._noise(inputs, batch.keys)
        with self._pass_context.forward_pass(batch.keys, noise):
            outputs: Tensor = self._network.forward(inputs, states, noise)
        if self._last:
            outputs = self._loss(outputs, batch)
        if not outputs.requires_grad:  # all is frozen up to here
            outputs = outputs.detach().requires_grad_()
        if self._holds and not self._batches:
            outputs.register_hook(lambda _: self._network.units.hold_gradients(False))
        return outputs

    def _loss(self, outputs: Tensor, batch: MicroBatch) -> Tensor:
        sums = sum_losses(self._task, outputs, batch)
        self._passed.sums.append(sums._replace(loss=sums.loss.detach()))
        return sums.loss * (1 if self._loss_scale is None else self._loss_scale)

    def _noise(self, inputs: Inputs, keys: Tensor) -> StageNoise:
        partition, shape = self._learner.partition, shapes_in(inputs)
        structure, mesh = partition.structure, partition.mesh
        if shape not in self._noises:
            drawn, divided = 0, {}
            if structure.whole.dropouts and mesh.tensor > 1:
                whole = structure.trace(shape, 1)
                divided = divided_dropouts(whole, structure.trace(shape, mesh.tensor))
            if structure.whole.dropouts and self._number:
                drawn = structure.trace(shape, 1).layers[partition.starts[self._number]].drawn
            self._noises[shape] = drawn, divided
        part = self._learner.relay.place.tensor, mesh.tensor
        return self._noise_class(keys, *self._noises[shape], part)

    def _schedule(self, batches: Sequence[MicroBatch]) -> Schedule1F1B | ScheduleGPipe:
        shape, learner = shapes_in(self._task.feed(batches[0].fields)), self._learner
        if learner.relay.group is not self._scheduled_on:
            # A schedule begins with a handshake, which a replacement's peers must repeat.
            self._schedules, self._scheduled_on = {}, learner.relay.group
        if shape not in self._schedules:
            partition, stages = learner.partition, learner.relay.mesh.pipeline
            layers = partition.structure.trace(shape, partition.mesh.tensor).layers
            edges = [(1,), *(layers[start].shape for start in partition.starts[1:]), ()]
            taken, given = (
                torch.empty(edges[edge], device="meta", requires_grad=edge > 0)
                for edge in (self._number, self._number + 1)
            )
            # Told no shapes, the stages would exchange them as pickles.
            stage = PipelineStage(
                self,
                self._number,
                stages,
                learner.device,
                input_args=taken,
                output_args=given,
                group=learner.relay.devices("pipeline").get_group(),
            )
            kind = Schedule1F1B if len(batches) >= stages else ScheduleGPipe
            self._schedules[shape] = kind(
                stage, len(batches), loss_fn=lambda loss, _: loss, scale_grads=False
            )
        return self._schedules[shape]
