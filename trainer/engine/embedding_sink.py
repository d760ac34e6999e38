"""The sink of a worker that holds a whole model with embedding tables."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from trainer.engine.batch import MicroBatch, gather
from trainer.engine.compile import compile_step
from trainer.engine.exchange import fingerprint
from trainer.engine.lookups import RowExchange, RowGradient, RowGradients, RowSums, add_up, joined
from trainer.engine.replicated_sink import Call, ReplicatedSink
from trainer.engine.sink import InterruptCheck
from trainer.engine.step import Operands


class EmbeddingSink(ReplicatedSink):
    """Collects the rows that all passes and ranks looked up, and hands them to the update.

    How many differ is known only then. So the passes can be compiled, and the update is eager.
    """

    def run_eagerly(self) -> None:
        on, (run_pass, apply) = self.operands, self._eager_halves()
        passes = {n: partial(run_pass, on, n) for n in self._source.buckets}
        self._bind_rows(passes, apply)
        self._passes = {n: partial(self._seeded, call) for n, call in self._passes.items()}
        self.compiled = False

    def compile(self) -> None:
        self._bind_rows({n: self._compiled(n) for n in self._source.buckets}, self._step.apply)
        self.compiled, self._exchange.accumulates = True, False

    def _bind_rows(
        self,
        passes: Mapping[int | None, Callable[[], RowGradients]],
        apply: Callable[[Operands, dict[str, RowSums]], None],
    ) -> None:
        self._own: list[RowGradients] = []
        self._sums: dict[str, RowSums] = {}
        self._row_exchange = RowExchange()
        self._passes = {n: partial(self._collect, call) for n, call in passes.items()}
        self._apply = lambda: apply(self.operands, self._sums)

    def _compiled(self, length: int | None) -> Callable[[], RowGradients]:
        on, step = self.operands, self._step
        batch = MicroBatch(gather(on.tables, on.rows[0], self._source.fields, length), on.keys[0])
        outputs = {name: _copy(rows) for name, rows in step.trial(batch).rows.items()}

        def contribute(on: Operands) -> None:
            for name, found in step.contribute(on, length).items():
                for output, tensor in zip(on.row_gradients[name], found, strict=True):
                    output.copy_(tensor)

        program = compile_step(contribute, on._replace(row_gradients=outputs))

        def run_pass() -> RowGradients:
            program()
            return {name: _copy(rows) for name, rows in outputs.items()}

        return run_pass

    def _collect(self, run_pass: Callable[[], RowGradients]) -> None:
        self._own.append(run_pass())

    def _step_in_halves(self, run_pass: Call, apply: Call, wants_to_end: InterruptCheck) -> bool:
        self._own.clear()
        return super()._step_in_halves(run_pass, apply, wants_to_end)

    def _after_passes(self) -> int:
        tables = self._step.learner.embeddings.by_name
        own = {name: joined([each[name] for each in self._own]) for name in tables}
        if (
            self._fixed_order
        ):  # padding's rows, which follow the ranks' number, would round the norm
            own = {name: rows.only((rows.values != 0).any(dim=1)) for name, rows in own.items()}
        total = self._row_exchange.total(self._group, own)
        self._sums = {name: add_up(rows) for name, rows in total.items()}
        if not self._compares:
            return 0
        checksums = [tables[name].checksum(sums.rows) for name, sums in self._sums.items()]
        return fingerprint(self.operands.weights, *checksums)


def _copy(gradient: RowGradient) -> RowGradient:
    return RowGradient(*(t.clone(memory_format=torch.contiguous_format) for t in gradient))
