"""What the config says of each column."""

from dataclasses import dataclass

from trainer.data.table.cells import Column, Table
from trainer.errors import Problems
from trainer.schema.data.table import ColumnKind, TableSpec
from trainer.wording import listing, quoted


@dataclass(frozen=True)
class Roles:
    labels: list[Column]
    """Empty if any of them was not found."""
    inputs: list[Column]
    kinds: dict[str, ColumnKind]
    time: Column | None


def wanted_labels(spec: TableSpec) -> list[str]:
    return [spec.label] if isinstance(spec.label, str) else spec.label or []


def assign_roles(spec: TableSpec, table: Table, problems: Problems) -> Roles:
    def named(name: str, key: str) -> Column | None:
        with problems.collect():
            return table.named(name, key)
        return None

    wanted = wanted_labels(spec)
    if not wanted:
        columns = listing(list(table.columns), most=30)
        problems.add("data.label", f"Name the column to predict. {table.path.name} has: {columns}")
    found = [column for name in wanted if (column := named(name, "data.label"))]
    labels = {column.name: column for column in found}
    if len(labels) < len(found):
        problems.add("data.label", "A column is listed twice.")
    ignored = {column.name for name in spec.ignore if (column := named(name, "data.ignore"))}
    kinds = {
        column.name: kind
        for name, kind in spec.columns.items()
        if (column := named(name, f"data.columns.{name}"))
    }
    for name in sorted(ignored & labels.keys()):
        problems.add("data.ignore", f"{quoted(name)} is the label, so it cannot be ignored.")
    for name in sorted(ignored & kinds.keys()):
        problems.add(f"data.columns.{name}", "The column is also in data.ignore. Choose one.")
    time = named(spec.time, "data.time") if spec.time else None
    if spec.group and (group := named(spec.group, "data.group")):
        if group.name in labels:
            problems.add("data.group", "It is the label: held-out classes would never be learnt.")
        kinds.setdefault(group.name, "identifier")  # no held-out group is seen in training
    others = ignored | labels.keys()
    inputs = [column for column in table.columns.values() if column.name not in others]
    return Roles(found if len(labels) == len(wanted) else [], inputs, kinds, time)
