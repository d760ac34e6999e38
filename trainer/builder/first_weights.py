"""The weights that a new run starts from, where they are not the initial random ones."""

import contextlib

import torch

from trainer.builder.plan import Plan
from trainer.builder.warm_start import alignment_for
from trainer.interchange.warm_start import Report, warm_start
from trainer.models import load_pretrained


def load_first_weights(plan: Plan) -> Report | None:
    """Load pretrained weights and `model.init_from`. Returns the report of the latter."""
    spec, model, source = plan.spec, plan.model, plan.spec.model.init_from
    alignment = alignment_for(spec, plan.dataset.preprocessing)
    initial = plan.partition.structure.meta_model.initial if plan.partition else None
    with contextlib.ExitStack() as stack:
        if initial and spec.mode != "check":
            model = initial.model
            stack.enter_context(initial.loading())
        load_pretrained(model, spec.model)
        if source is None:
            return None
        first_names = {id(tensor): name for name, tensor in model.named_parameters()}

        def value_of(tensor: torch.Tensor) -> torch.Tensor:
            return initial.value(first_names[id(tensor)]) if initial and tensor.is_meta else tensor

        return warm_start(model, source, spec.checkpoint.key_file, alignment, value_of)
