"""A tag for each word, as the label: its classes, and the entities that they mark."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Literal, Self

from pydantic import Field

from trainer.data.columns.base import LabelEncoder
from trainer.data.spelling import natural_key
from trainer.signature import Inputs, TagRole, Target
from trainer.wording import counted, listing

OUTSIDE = "O"

_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)")
_BARE = {*"BIESM"}
_UNNAMED = "entity"
_JOINING, _OPEN = "IELM", "BIM"


class Tags(LabelEncoder):
    """The tags of the training data.

    A tag that it lacks has a target beyond its classes, so the model is wrong about that word.
    """

    type: Literal["tagging"] = "tagging"
    column: str
    classes: list[str] = Field(min_length=1)
    entities: list[str] = Field(default_factory=list)
    """The types of entity that the tags mark. Empty for plain tags, such as parts of speech."""
    numbered: list[str] = Field(default_factory=list)
    """What the tags of a file stand for, if they are numbers."""

    @classmethod
    def of(cls, column: str, counts: Counter[str], numbered: list[str]) -> Self:
        """Find the classes and entities of tags that come so often."""
        classes = numbered or sorted(counts, key=lambda tag: (tag != OUTSIDE, natural_key(tag)))
        marks = [_parts(tag)[1] for tag in classes if tag != OUTSIDE]
        entities = sorted(set(marks)) if _marks_entities(classes, counts) else []
        return cls(column=column, classes=classes, entities=entities, numbered=numbered)

    @property
    def column_names(self) -> list[str]:
        return [self.column]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {tag: number for number, tag in enumerate(self.classes)}

    def number_all(self, sentences: Iterable[Sequence[str]]) -> list[list[int]]:
        """The targets of each sentence's tags. Unknown ones follow the classes, by their roles."""
        numbers, entities = dict(self._numbers), list(self.entities)

        def number(tag: str) -> int:
            if tag not in numbers:
                if entities and tag != OUTSIDE and (entity := _parts(tag)[1]) not in entities:
                    entities.append(entity)
                numbers[tag] = len(self.classes) + _role(tag, entities).code
            return numbers[tag]

        return [list(map(number, tags)) for tags in sentences]

    def target(self, inputs: Inputs) -> Target:
        roles = [_role(tag, self.entities) for tag in self.classes] if self.entities else []
        return Target(self.type, shape=inputs.shape, classes=self.classes, roles=roles)

    def describe(self) -> str:
        marks = f", for the entities {listing(self.entities)}" if self.entities else ""
        return f"one of {counted(len(self.classes), 'tag')} for each word{marks}"

    def show(self, target: "Sequence[int]") -> str:  # type: ignore[override]
        known = dict(enumerate(self.classes))
        return " ".join(known.get(int(number), "?") for number in target if number >= 0)

    def output_names(self) -> list[Hashable]:
        return [(self.type, tag) for tag in self.classes]


def stray_tags(tags: Iterable[str]) -> set[str]:
    """Those that have no prefix such as `B-`, where most have one."""
    others = set(tags) - {OUTSIDE}
    strays = {tag for tag in others if not _PREFIXED.fullmatch(tag) and tag not in _BARE}
    prefixed = sum(bool(_PREFIXED.fullmatch(tag)) for tag in others)
    return strays if prefixed > len(strays) else set()


def _marks_entities(classes: list[str], counts: Counter[str]) -> bool:
    others = set(classes) - {OUTSIDE}
    if all(map(_PREFIXED.fullmatch, others - _BARE)) and any(t[0] in "BI" for t in others):
        return True
    # With no prefixes, each run of one tag is an entity. Some sets of plain tags have an O too.
    return 2 * counts[OUTSIDE] > counts.total()


def _parts(tag: str) -> tuple[str, str]:
    """A tag's prefix, and its type of entity."""
    if match := _PREFIXED.fullmatch(tag):
        return match[1], match[2]
    return (tag, _UNNAMED) if tag in _BARE else ("I", tag)


def _role(tag: str, entities: list[str]) -> TagRole:
    if tag == OUTSIDE or not entities:
        return TagRole(-1, joins=False, is_open=False)
    prefix, entity = _parts(tag)
    return TagRole(entities.index(entity), prefix in _JOINING, prefix in _OPEN)
