"""The entry to `train -m`. It composes every point before torch is imported."""

from collections.abc import Sequence
from pathlib import Path

from trainer.config.flags import split_flags
from trainer.config.library import Library
from trainer.errors import EXIT_DONE, refuse
from trainer.launch.directory import claim_directory, find_directory, settings_digest
from trainer.supervisor import cluster
from trainer.sweep.composing import compose_point, first_request, for_each, refuse_stored_passwords
from trainer.sweep.settings import read_settings
from trainer.sweep.space import parse_space


def sweep(words: Sequence[str], home: Path) -> int:
    """Check and run the sweep that the arguments describe, and return the exit status."""
    if cluster.is_surplus_task():
        return EXIT_DONE
    library = Library.of(home, split_flags(words)[0])
    space = parse_space(words, library)
    settings = read_settings(space.hydra_words)
    searching = settings.sweeper == "optuna"
    points = space.corners() if searching else space.grid()
    request = first_request(points, library)
    if request.saved:
        raise refuse("run_dir", "It holds a single run. A sweep needs a directory of its own.")
    directory = Path(request.spec.run_dir) if request.spec.run_dir else None
    if directory is None and (job := cluster.job_name()):
        digest = settings_digest(request.spec, [p.name for p in points], space.hydra_words)
        choose = find_directory if request.spec.mode == "check" else claim_directory
        directory = choose(home / "runs" / request.name / job, digest)
    composed = for_each(points, lambda point: compose_point(point, library, directory))
    refuse_stored_passwords(composed, settings)

    from trainer.sweep.sweep import Sweep

    plan = Sweep(library, directory, space, settings, composed)
    return plan.check() if request.spec.mode == "check" else plan.fit(request.name)
