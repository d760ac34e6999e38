"""Keys and defaults, modes, exit statuses, file fields and import paths outlive a release."""

import re

from tests.released.surface import surface

CHANGED = {
    "key data.valid under text = 0.2",
    "key data.test under text = 0.0",
    "key generate.temperature = 0.8",
}
"""Lines of a release's surface that no longer hold. Each needs an upgrade step in the changelog."""


def under_each_type(lines, node):
    """Rewrite the lines of a node that has since become a union, with a class for each type.

    Every type that the node had must still have every key that the node had.
    """
    types = re.findall(rf"^key {node}\.type takes (\S+)$", "\n".join(lines), re.MULTILINE)
    for line in lines:
        found = re.fullmatch(rf"key ({node}\.\S+)(.*)", line)
        if not (types and found):
            yield line
        elif found[1] != f"{node}.type":
            yield from (f"key {found[1]} under {name}{found[2]}" for name in types)
        elif found[2].startswith(" = "):
            yield f"key {node}{found[2]}"
    yield from (f"key {node}.type under {name} takes {name}" for name in types)


def test_a_node_that_became_a_union_is_asked_for_every_key_of_every_type():
    lines = ["key n.type = a", "key n.type takes a", "key n.type takes b", "key n.k = 1", "key m"]
    assert set(under_each_type(lines, "n")) == {
        *("key n = a", "key n.type under a takes a", "key n.type under b takes b"),
        *("key n.k under a = 1", "key n.k under b = 1", "key m"),
    }


def test_all_that_was_released_is_still_there(home, tmp_path):
    released = set(under_each_type((home / "surface.txt").read_text().splitlines(), "task"))
    assert len(released) > 500
    assert released - set(surface(tmp_path / "probe")) == CHANGED & released
