"""Decides whether a new run trains every fold by default, and checks what bears on that."""

import contextlib

from trainer.builder.plan import read_data
from trainer.builder.warm_start import stored_preprocessing
from trainer.config.layers import COMMAND_LINE
from trainer.config.request import Request
from trainer.data import Dataset, Preprocessing
from trainer.data.splits import TRAIN, VALID
from trainer.errors import InputError, refuse
from trainer.models import default_folds
from trainer.schema.data.base import ALL_FOLDS
from trainer.schema.run import RunSpec
from trainer.schema.task.base import SupervisedSpec

_SPLIT_KEYS = ("valid", "folds", "fold")


def with_default_folds(request: Request, dataset: Dataset) -> tuple[Request, Dataset]:
    """Prepare a new run's data again under `data.fold=all`, if its model asks for that."""
    if not (count := _wanted(request, dataset)):
        return request, dataset
    bagged = request.settle({"data.fold": ALL_FOLDS, "data.folds": count})
    try:
        again = read_data(bagged.spec, None)
    except InputError as error:
        if any(problem.subject != "data.folds" for problem in error.problems):
            raise
        return request, dataset  # too few groups or different rows
    again.notices.append(
        f"No validation set is given, so one model is trained for each of {count} folds "
        "(data.fold=all). data.valid=0.2 trains a single one."
    )
    return bagged, again


def refuse_unused_split(request: Request) -> None:
    """Refuse a typed `data.valid` at its default value, which the schema cannot tell from none."""
    typed = request.composition.stack.origins.get(("data", "valid")) == COMMAND_LINE
    if typed and request.spec.data.fold == ALL_FOLDS:
        way_out = "use a new run_dir" if request.saved else "leave out data.fold"
        reason = "Under data.fold=all, each row is scored by the model of its fold."
        raise refuse("data.valid", f"{reason} Leave it out, or {way_out}.")


def check_warm_start(request: Request, dataset: Dataset) -> None:
    """Refuse a warm start from or to a bag whose source has trained on the rows to be scored."""
    source, own = _source(request.spec), dataset.preprocessing
    is_drawn = dataset.valid is not None and not dataset.has_own_valid
    if not (source and is_drawn and (source.folds or own.folds)):
        return
    if source.digests.get(VALID) == own.digests[VALID]:
        return  # each member starts from that of its own fold
    if source.digests.get(TRAIN) == own.digests[TRAIN]:
        had = f"data.fold=all data.folds={source.folds}" if source.folds else "a single split"
        raise refuse(
            "model.init_from",
            f"It has trained on rows that this run would validate on: it had the same data, under "
            f"{had}. Split as it did, with its data.test, data.group and data.split_seed, or "
            "validate on new rows: data.valid=FILE.",
        )
    dataset.notices.append(
        "If model.init_from has trained on some of these examples, valid/* is better than on new "
        "data. Then validate on new ones: data.valid=FILE."
    )


def _source(spec: RunSpec) -> Preprocessing | None:
    with contextlib.suppress(InputError):  # loading the weights will report it, if it matters
        return stored_preprocessing(spec)
    return None


def _wanted(request: Request, dataset: Dataset) -> int:
    spec = request.spec
    has_split = any(request.sets("data", key) for key in _SPLIT_KEYS)
    if has_split or spec.data.time or dataset.has_own_valid or spec.parallel.ranks_per_copy > 1:
        return 0
    if spec.model.init_from:
        # Only under the source's own split is no validation row one that it has trained on.
        return source.folds if (source := _source(spec)) else 0
    # Only a built-in task knows what the mean of its members is.
    is_built_in = isinstance(spec.task, SupervisedSpec)
    return default_folds(spec.model, dataset.preprocessing.signature) if is_built_in else 0
