"""`serve`: where `mode=serve` listens, and its limits."""

from typing import Annotated

from pydantic import Field

from trainer.schema.base import Count, Natural, PathText, Spec, Text

TOKEN_VARIABLE = "TRAIN_SERVE_TOKEN"


class ServeSpec(Spec):
    """Where `mode=serve` listens, and its limits."""

    host: Text = "127.0.0.1"
    """Any address but loopback needs a token."""

    port: Annotated[Natural, Field(le=65535)] = 8000
    """0 takes a free one, and prints it."""

    token_file: PathText | None = None
    """A file with the token that clients must send. By default `$TRAIN_SERVE_TOKEN`, if set."""

    folder: PathText | None = None
    """A folder whose pictures a row may name by path. Without it, they must come as base64."""

    max_bytes: Count = 2**23
    """Of a request's body."""

    max_rows: Count = 10_000
    """Of a request."""

    max_tokens: Count = 4096
    """That a request may ask a language model to write."""

    max_waiting: Count = 256
    """Requests under way. One more gets status 503."""
