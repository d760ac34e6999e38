"""Matching the names of a model's tensors and layers, which a bag's copies share."""

import re
from fnmatch import fnmatchcase

MEMBER_PREFIX = re.compile(r"fold_members\.(\d+)\.")
"""What the names in a bag of copies start with."""


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern matches a name. In a bag of copies, one of the plain model's does too."""
    prefix = MEMBER_PREFIX.match(name)
    return fnmatchcase(name, pattern) or bool(prefix and fnmatchcase(name[prefix.end() :], pattern))
