"""`export`: what `mode=export` writes."""

from typing import Literal

from trainer.schema.base import Spec


class ExportSpec(Spec):
    """What `mode=export` writes."""

    format: Literal["huggingface", "adapter"] | None = None
    """`huggingface`: a folder for `from_pretrained`, with adapters merged. `adapter`: one for peft.

    Otherwise the ending of `output` chooses the format.
    """

    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Of a folder's weights. 16 bits halve its size, and round away a part of what was learnt."""

    preprocess: bool = False
    """Have an `.onnx` graph take a table's numbers and categories as they are, a column each."""

    standardized: bool = False
    """Have a folder's regression model give `(label - label_mean) / label_scale`, as it trained.

    Its config then has those two. By default it gives the label's own units.
    """
