"""Which of two classes is the positive one."""

import contextlib
import re
from collections.abc import Sequence

from trainer.errors import refuse
from trainer.tasks.weights import ClassCounts, no_such_class

_KEY = "task.positive_class"
_NEGATIVE = re.compile(r"(?i)(no|not|non|none|false|neg|negative)([\W_].*)?")
_LETTER_PAIRS = (["n", "y"], ["f", "t"])


def positive_class(wanted: str | None, classes: Sequence[str], counts: ClassCounts) -> int:
    """The class that is named; else the larger number, the yes, the clearly rarer or the second."""
    if wanted is not None:
        if wanted not in classes:
            raise refuse(_KEY, no_such_class(wanted, classes))
        return classes.index(wanted)
    with contextlib.suppress(ValueError):
        return int(float(classes[1]) >= float(classes[0]))
    letters = [name.casefold() for name in classes]
    if sorted(letters) in _LETTER_PAIRS:
        return letters.index(max(letters))
    negative = [bool(_NEGATIVE.fullmatch(name)) for name in classes]
    if sum(negative) == 1:
        return negative.index(False)
    # Of two classes of about one size, the rarer would change from one split to the next.
    first, second = counts.by_class or (0, 0)
    return 0 if 3 * first < 2 * second else 1
