"""Which group each parameter belongs to."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from trainer.errors import Problems, did_you_mean
from trainer.schema.optimizer import GroupSpec


def assign_groups(groups: Sequence[GroupSpec], names: list[str]) -> dict[str, int]:
    """Each parameter's group: from 1 in the config's order, or 0 for the optimizer's own."""
    problems = Problems()
    group_of = dict.fromkeys(names, 0)
    for number, group in enumerate(groups, start=1):
        matched = [name for name in names if fnmatchcase(name, group.match)]
        unclaimed = [name for name in matched if not group_of[name]]
        group_of.update(dict.fromkeys(unclaimed, number))
        if not matched:
            problems.add(
                "optimizer.groups",
                f'"{group.match}" matches no trainable parameter.{did_you_mean(group.match, names)}'
                f"\nThey are: {', '.join(names[:12])}{', ...' * (len(names) > 12)}",
            )
        elif not unclaimed:
            problems.add(
                "optimizer.groups",
                f'Earlier groups take all that "{group.match}" matches. Put it before them.',
            )
    problems.raise_if_any()
    return group_of
