"""Where a worker finds the first values of its frozen tensors, while no checkpoint has them."""

from dataclasses import replace

from trainer.builder.assembly import Assembly
from trainer.builder.first_weights import load_first_weights
from trainer.builder.plan import Plan
from trainer.builder.trained import model_for
from trainer.checkpoint.frozen import Fetch
from trainer.distributed.group import Group
from trainer.worker.sharding import initial_values, scatter


def reread_first_weights(plan: Plan) -> Fetch:
    """Build the weights of step 0 again, from the seed, the pretrained model and `init_from`."""
    if plan.partition:
        load_first_weights(plan)
        return initial_values(plan)
    model = model_for(plan.spec, plan.dataset.preprocessing, plan.task)
    load_first_weights(replace(plan, model=model))
    return model.state_dict().__getitem__


def load_inherited(assembly: Assembly, group: Group) -> bool:
    """A `Loader` of the values that the leader inherited from its supervisor."""
    plan = assembly.plan
    if plan.partition:
        scatter(assembly, group, assembly.learner.frozen_names, initial_values(plan))
    return True


def load_reread(assembly: Assembly, group: Group) -> bool:
    """A `Loader` of the values that the leader builds again."""
    if group.is_leader:
        fetch = reread_first_weights(assembly.plan)
        for name, tensor in () if assembly.plan.partition else assembly.learner.frozen.items():
            tensor.copy_(fetch(name))
    return load_inherited(assembly, group)
