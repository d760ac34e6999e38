"""What the readers of conversations and of an encoder-decoder's prompts share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from trainer.data.cells import Indices, Table
from trainer.data.columns.base import LabelEncoder
from trainer.data.copies import Values, has_copies, number_copies
from trainer.data.examples import LabelCells, Selection
from trainer.data.formats.chat_columns import ALL_NAMES
from trainer.data.formats.chat_examples import ChatExamples
from trainer.data.formats.chat_table import KEYS, ChatLayout, find_layout
from trainer.data.formats.tables.lines import read_lines
from trainer.data.formats.tables.parts import find_parts
from trainer.data.formats.tables.reading import read_records, read_table
from trainer.data.holdout import Shares, hold_out
from trainer.data.parsing.truth import is_boolean
from trainer.data.readers.base import DataReader, F, ReadContext
from trainer.data.splits import SPLIT_NAMES, TRAIN
from trainer.errors import refuse
from trainer.schema.data import ChatSpec
from trainer.wording import listing

X = TypeVar("X", bound=ChatExamples)


class PromptTableReader(DataReader[ChatSpec, X, F]):
    """Reads one table or a mix, and keeps the rows that have one prompt in one split."""

    def __init__(self, spec: ChatSpec, context: ReadContext) -> None:
        # `data.label` is another name for it.
        super().__init__(spec.model_copy(update={"response": spec.response or spec.label}), context)
        self._keys: dict[X, Indices] = {}
        """A hash of each row's prompt, which `select` makes."""

    @property
    @abstractmethod
    def _noun(self) -> str:
        """What messages call a row."""

    @abstractmethod
    def _examples(self, layouts: Sequence[ChatLayout]) -> X:
        """Check the layouts of a split's tables, and join them."""

    def read_training(self) -> dict[str, X]:
        parts = self.spec.parts.items()
        tables = [self._table(Path(part.path), key) for key, part in parts]
        # The sources of a mix may differ, so each takes only those of the keys that suit it.
        keys = [TRAIN] if len(tables) == 1 else [key for key, _ in parts]
        layouts = [find_layout(t, self.spec, key) for t, key in zip(tables, keys, strict=True)]
        for name in KEYS:
            if getattr(self.spec, name) and not any(name in layout.stated for layout in layouts):
                raise refuse(f"data.{name}", "No source of data.mix has the columns that it names.")
        return {TRAIN: self._examples(layouts)}

    def read(self, path: Path, key: str) -> dict[str, X]:
        if key in SPLIT_NAMES:
            self._refuse_overlap(path, key)
        return {TRAIN: self._examples([find_layout(self._table(path, key), self.spec, key)])}

    def label_cells(self, examples: X) -> LabelCells:
        raise NotImplementedError("the label is in the conversation")

    def hold_out(
        self, whole: Selection[X], label: LabelEncoder | None, shares: Shares
    ) -> dict[str, Selection[X]]:
        return hold_out(self.spec, whole, whole.examples.parts_of(whole.rows), shares)

    def compared(self, chosen: Selection[X], features: F | None) -> Iterator[Values]:
        yield self._keys[chosen.examples][chosen.rows]

    def find_copies(self, whole: Selection[X], train: Selection[X]) -> Indices | None:
        copies = number_copies(self.compared(whole, None), len(whole.rows))
        return copies if has_copies(copies) else None

    def _table(self, path: Path, key: str) -> Table:
        spec = self.spec
        names = [*ALL_NAMES, *filter(None, (getattr(spec, name) for name in KEYS))]
        if (records := self.context.records) is not None:
            return read_records(records, path, key, self.notices, verbatim=True, expected=names)
        return read_table(path, key, names, self.notices, spec, verbatim=True)

    def _lines(self, path: Path, key: str) -> Table | None:
        return read_lines(path, key, "prompt", self.spec.encoding, self.notices)

    def _tell_unused(self, layout: ChatLayout) -> None:
        table = layout.table
        used = [*layout.used, *filter(None, map(table.find, self.other_roles.values()))]
        if unused := [name for name in table.columns if all(name != c.name for c in used)]:
            self.notices.append(
                f"{table.path.name}: the model does not see {listing(unused)}. To put a column in "
                "the prompt, name it in a template: data.prompt='{first} {second}'."
            )

    def _refuse_overlap(self, path: Path, key: str) -> None:
        parts = self.spec.parts.items()
        trained = {f.resolve() for own, part in parts for f in find_parts(Path(part.path), own)}
        if shared := [file.name for file in find_parts(path, key) if file.resolve() in trained]:
            raise refuse(key, f"The training data holds {listing(shared)} too.")

    def _refuse_empty_parts(self, filled: set[int]) -> None:
        for at, key in enumerate(self.spec.parts):
            if at not in filled:
                raise refuse(key, f"It leaves no {self._noun} to train on.")


def refuse_rated_answers(layout: ChatLayout) -> None:
    """Refuse answers that are marked good and bad, as for KTO, since all would be imitated."""
    label = layout.table.find("label")
    if label is None or len(layout.answers) != 1 or "response" in layout.stated:
        return
    if all(label is not column for column in layout.used) and is_boolean(label):
        raise refuse(
            str(layout.table.path),
            f"Its column {label.name} says yes or no of each answer, and the bad ones would be "
            "learnt too. Keep only the good rows, or make pairs of chosen and rejected. To learn "
            f"them all, set data.response={layout.answers[0].columns[0].name}. To classify the "
            f"rows, set data.label={label.name}.",
        )
