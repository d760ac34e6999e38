"""The entry to `train -m`. It composes every point before torch is imported."""

from collections.abc import Sequence
from pathlib import Path

from trainer.config.flags import split_flags
from trainer.config.library import Library
from trainer.errors import EXIT_DONE, refuse
from trainer.launch.directory import claim_directory, find_directory, settings_digest
from trainer.schema.sweep import GridSpec, HalvingSpec
from trainer.supervisor import cluster
from trainer.sweep.composing import compose_point, first_request, for_each, refuse_stored_passwords
from trainer.sweep.point import Point
from trainer.sweep.settings import HydraSettings, read_settings
from trainer.sweep.space import Space, drawn_points, parse_space

_SEARCH = "search"
"""The group that has a space for each model."""


def plan_points(words: Sequence[str], library: Library) -> tuple[HydraSettings, Space, list[Point]]:
    """Read a sweep's settings and space. Its points are the corners, if Optuna is to draw them."""
    settings = read_settings(words, library)
    space, sweeper = parse_space(words, library, settings.params), settings.sweeper
    if isinstance(sweeper, GridSpec):
        return settings, space, space.grid()
    if not space.searched:
        model = first_request(space.grid(), space.hydra_words, library).spec.model.type
        if library.find(_SEARCH, model) is None:
            reason = "There is nothing to search. Add, say, optimizer.lr='interval(0.001,0.1)'."
            raise refuse("hydra/sweeper", reason)
        shipped = read_settings([*words, f"{_SEARCH}={model}"], library).params
        space = parse_space(words, library, shipped)
    if isinstance(sweeper, HalvingSpec):
        return settings, space, drawn_points(sweeper, space)
    return settings, space, space.corners()


def sweep(words: Sequence[str], home: Path) -> int:
    """Check and run the sweep that the arguments describe, and return the exit status."""
    if cluster.is_surplus_task():
        return EXIT_DONE
    library = Library.of(home, split_flags(words)[0])
    settings, space, points = plan_points(words, library)
    request = first_request(points, space.hydra_words, library)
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
