"""The base of all that `preprocessing.json` holds, and the rules by which files are read."""

from typing import Self

from pydantic import BaseModel, ConfigDict


class Saved(BaseModel):
    """An immutable part of `preprocessing.json`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class FileRules(Saved):
    """How a run's files are interpreted. A stored run keeps the rules that it began with."""

    check_header: bool = True
    """Whether `data.header=auto` refuses a first row that looks like data."""
    check_quotes: bool = True
    """Whether `data.quotes=auto` looks for quotes that are text."""
    fill_merged_cells: bool = True
    partition_folders: bool = True
    """Whether a folder such as `city=oslo` gives a column, and unfinished parts are skipped."""
    infer_picture_layout: bool = True
    """If false, only folders named plainly `train`, `val` or `test` are splits."""
    backslash_in_names: bool = False
    """Whether a listed picture is first looked for under its name with backslashes."""

    def for_later_files(self) -> Self:
        """The rules for a file to score or predict, whose examples need not stay as they were."""
        return type(self)(
            check_header=self.check_header, infer_picture_layout=self.infer_picture_layout
        )


CURRENT_RULES = FileRules()
