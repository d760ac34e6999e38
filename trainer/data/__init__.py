"""From files to encoded examples. Imports no torch, so the supervisor can prepare data and fork.

`prepare.py` is the pipeline. A reader in `readers/` gives it the steps that depend on the kind of
data: it opens files with `formats/`, and fits `columns/` that encode them into `sources/`.
"""

from trainer.data.cache import confidential
from trainer.data.columns.chat import ChatFeatures, ChatModel
from trainer.data.columns.tokens import TextFeatures
from trainer.data.corpus.progress import quiet
from trainer.data.dataset import Dataset
from trainer.data.formats.passage import read_passage
from trainer.data.prepare import open_rows, prepare, prepare_like, read_examples
from trainer.data.preprocessing import Preprocessing
from trainer.data.sources import Source
from trainer.data.sources.arrays import InputRows
from trainer.data.warm_start import mismatches, names_of

__all__ = [
    "ChatFeatures",
    "ChatModel",
    "Dataset",
    "InputRows",
    "Preprocessing",
    "Source",
    "TextFeatures",
    "confidential",
    "mismatches",
    "names_of",
    "open_rows",
    "prepare",
    "prepare_like",
    "quiet",
    "read_examples",
    "read_passage",
]
