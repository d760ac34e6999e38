"""Keras on JAX: many steps to one call of code that XLA has compiled, on resident data."""

from collections.abc import Iterator

import jax
import keras
import numpy as np

from benchmarks.speed.peers.job import Job, Log
from benchmarks.speed.peers.keras_models import channels_last, translate
from benchmarks.workloads import ADAMW, Workload

STEPS_PER_EXECUTION = {"S": 256, "M": 16, "C": 1, "T": 1}
"""More gains nothing on M or T. Inside a loop, XLA's convolutions on the CPU are far slower."""


class Resident(keras.Model):
    """Takes the numbers of a batch's examples, and gathers them inside the compiled step."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model = translate(workload)
        self.examples, self.labels = (jax.numpy.asarray(channels_last(t)) for t in workload.data())

    def call(self, rows: jax.Array) -> jax.Array:
        return self.model(keras.ops.take(self.examples, rows, axis=0))

    def compute_loss(
        self, x: jax.Array, y: None, y_pred: jax.Array, sample_weight: None
    ) -> jax.Array:
        return super().compute_loss(x, keras.ops.take(self.labels, x, axis=0), y_pred)


class Rows(keras.callbacks.Callback):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._log = Log(job)
        self._steps, self._total = 0, 0.0

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        steps, total = batch + 1, logs["loss"] * (batch + 1)  # Keras gives the mean so far
        self._log.write(steps - self._steps, (total - self._total) / (steps - self._steps))
        self._steps, self._total = steps, total


def shuffled(examples: int, batch_size: int) -> Iterator[tuple[np.ndarray]]:
    random = np.random.default_rng(0)
    while True:
        yield from zip(random.permutation(examples).astype(np.int32).reshape(-1, batch_size))


def fit(job: Job) -> None:
    model = Resident(job.workload)
    optimizer = keras.optimizers.AdamW(
        ADAMW["lr"], ADAMW["weight_decay"], *ADAMW["betas"], epsilon=ADAMW["eps"]
    )
    model.compile(
        optimizer,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        jit_compile=True,
        steps_per_execution=STEPS_PER_EXECUTION[job.workload.name],
    )
    batches = shuffled(len(model.labels), job.workload.batch_size)
    model.fit(batches, shuffle=False, verbose=0, callbacks=[Rows(job)])
