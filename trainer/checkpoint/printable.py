"""Names and strings from other people's files, made fit for a terminal."""

from collections.abc import Sequence


def printable(text: str, limit: int | None = 200) -> str:
    """One line of at most about `limit` characters, with control characters spelt out."""
    shown = "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text[:limit]
    )
    return shown if limit is None or len(text) <= limit else f"{shown}..."


def listed(names: Sequence[str], limit: int = 8) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(printable(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
