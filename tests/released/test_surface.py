"""Keys and defaults, modes, exit statuses, file fields and import paths outlive a release."""

from tests.released.surface import surface

CHANGED = set()
"""Lines of a release's surface that no longer hold. Each needs an upgrade step in the changelog."""


def test_all_that_was_released_is_still_there(home, tmp_path):
    released = set((home / "surface.txt").read_text().splitlines())
    assert len(released) > 500
    assert released - set(surface(tmp_path / "probe")) == CHANGED & released
