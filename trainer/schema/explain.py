"""`explain`: how `mode=explain` measures what a model goes by."""

from typing import Annotated

from pydantic import Field

from trainer.schema.base import Count, Natural, Spec, Text


class ExplainSpec(Spec):
    """How each column's importance is measured."""

    metric: Text | None = None
    """The score that gets worse, such as `accuracy`. By default that of `objective.metric`."""

    repeats: Annotated[Count, Field(le=1000)] = 5
    """How often each column is shuffled."""

    rows: Annotated[Count, Field(ge=2)] = 10_000
    """The most rows to use. Of more, a random sample is taken."""

    seed: Annotated[Natural, Field(lt=2**32)] = 0
    """Chooses the sample and the shuffles, as scikit-learn's `random_state` does the latter."""
