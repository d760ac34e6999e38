"""The weights that a new run starts from, where they are not the initial random ones."""

import contextlib
from collections.abc import Mapping
from functools import partial

import torch

from trainer.builder.fitted import MOST_FITTED, folded_examples
from trainer.builder.plan import Plan
from trainer.builder.source_adapters import Conversion, conversion_for
from trainer.builder.warm_start import alignment_for
from trainer.interchange.warm_start import Report, warm_start
from trainer.models import lacks_local_weights, load_pretrained
from trainer.models.bag import members_of, tensors_of_member
from trainer.models.fitted import FITTED, Fitted
from trainer.models.reference import starting_reference


def load_first_weights(plan: Plan) -> Report | None:
    """Load pretrained weights and `model.init_from`. Returns the report of the latter."""
    spec, model, source = plan.spec, plan.model, plan.spec.model.init_from
    alignment = alignment_for(spec, plan.dataset.preprocessing)
    meta_model = plan.partition.structure.meta_model if plan.partition else None
    with contextlib.ExitStack() as stack:
        # `initial` builds the whole model once, which a check of a huge one must not do.
        if meta_model and spec.mode != "check":
            model = meta_model.initial.model
            stack.enter_context(meta_model.initial.loading())
        stack.enter_context(starting_reference(model))
        planned = spec.mode == "check" and next(model.parameters()).is_meta
        if not (planned and lacks_local_weights(spec.model)):
            load_pretrained(model, spec.model)
        if isinstance(model, Fitted) and plan.task.data.folds and spec.mode != "check":
            grouped = spec.data.group is not None
            model.fit_to(folded_examples(plan.dataset, plan.task, MOST_FITTED, grouped), spec.seed)
        if source is None:
            return None
        first_names = {id(tensor): name for name, tensor in model.named_parameters()}

        def value_of(tensor: torch.Tensor) -> torch.Tensor:
            if meta_model and tensor.is_meta:
                return meta_model.initial.value(first_names[id(tensor)])
            return tensor

        key_file = spec.checkpoint.key_file
        if isinstance(model, Fitted):
            taken = model.taken_over
            return warm_start(model, source, key_file, alignment, value_of, taken, FITTED)
        for at, member in enumerate(members_of(model)):
            convert = partial(_of_member, at, conversion_for(spec, member, value_of))
            report = warm_start(member, source, key_file, alignment, value_of, convert)
        return report


def _of_member(
    member: int, convert: Conversion, tensors: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    return convert(tensors_of_member(tensors, member))
