"""`task=tagging`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from trainer.schema.base import Conflict, Role, RunFacts
from trainer.schema.data.tagged import TaggedSpec
from trainer.schema.task.base import LabelRequest, SupervisedSpec


class TaggingSpec(SupervisedSpec):
    """A tag for each word of a sentence, such as its part of speech or the entity that it is in."""

    type: Annotated[Literal["tagging"], Role.FIXED] = "tagging"
    label = LabelRequest("tagging")

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if not isinstance(run.data, TaggedSpec):
            reason = "It needs words with their tags. Set data=tagged."
            yield Conflict("task.type", reason, ("data.type",))
