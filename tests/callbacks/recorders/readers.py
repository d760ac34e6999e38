"""What other tools see, through their own readers."""

import os
from collections import defaultdict


def board(run_dir):
    """TensorBoard's view of a run."""
    from tensorboard.backend.event_processing import event_accumulator

    everything = event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    return event_accumulator.EventAccumulator(str(run_dir / "tensorboard"), everything).Reload()


def written_steps(run_dir):
    """By tag, as they lie in the files: the accumulator would hide some repeats."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    steps = defaultdict(list)
    for path in sorted((run_dir / "tensorboard").iterdir()):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                steps[value.tag].append(event.step)
    return dict(steps)


def texts(run_dir, tag):
    """The cells of the latest text with this tag."""
    return [cell.decode() for cell in board(run_dir).Tensors(tag)[-1].tensor_proto.string_val]


def mlflow_run(store):
    """A client, and the only run of a store."""
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    from mlflow import MlflowClient

    client = MlflowClient(str(store))
    [run] = client.search_runs([client.get_experiment_by_name("train").experiment_id])
    return client, run
