"""Matches the rows of a warm start's embedding tables by id."""

from collections.abc import Hashable

import torch

from trainer.data import Preprocessing, names_of
from trainer.interchange.alignment import Alignment
from trainer.models import construct_model
from trainer.models.embeddings import Embeddings, id_columns
from trainer.schema.model import ModelSpec


def align_ids(
    alignment: Alignment, spec: ModelSpec, earlier: Preprocessing, new: Preprocessing
) -> None:
    """Add the axes of the built-in embeddings, whose columns lie one after another in a table.

    Within a column, a warm start gives every earlier id its earlier row, and new ids the next ones.
    """
    then, now = _rows_by_column(earlier), _rows_by_column(new)
    if not (then and now) or [*then.items()] == [*now.items()] or spec.type == "custom":
        return
    columns = torch.tensor([[*then].index(name) if name in then else -1 for name in now])
    old_rows = dict(
        zip(then, torch.arange(sum(then.values())).split([*then.values()]), strict=True)
    )
    rows = torch.full((sum(now.values()),), -1)
    for name, own in zip(now, rows.split([*now.values()]), strict=True):
        if name in then:
            own[: then[name]] = old_rows[name]
    with torch.device("meta"):
        model = construct_model(spec, new.signature, new.blueprint, seed=0)
    for name, module in model.named_modules():
        if isinstance(module, Embeddings):
            alignment.add(f"{name}.unknown", 0, len(then), columns)
            alignment.add(f"{name}.table.weight", 0, sum(then.values()), rows)


def unmatched_ids(spec: ModelSpec, new: Preprocessing) -> list[str]:
    """What keeps a source that has no preprocessing from being matched by id."""
    if not (spec.init_from and spec.init_from.align and id_columns(new.signature.inputs)):
        return []
    return ["It does not say which id each row of a table is for. Name its run's directory."]


def _rows_by_column(fitted: Preprocessing) -> dict[Hashable, int]:
    columns = id_columns(fitted.signature.inputs)
    names = names_of(fitted).columns if columns else []
    return {names[place]: rows for place, rows in columns.items()}
