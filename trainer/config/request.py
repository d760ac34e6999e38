"""What a command asks for: a validated spec, and how it relates to the run that it names."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trainer.config.changes import Change, find_changes
from trainer.config.compose import Composition, compose, with_model_defaults
from trainer.config.layers import SAVED
from trainer.config.library import Files
from trainer.config.origins import located
from trainer.config.passwords import for_recording
from trainer.config.paths import anchored
from trainer.config.saved import environment_digests, mark_own_keys, without, written
from trainer.config.stacking import Command
from trainer.config.yaml_file import dump_yaml
from trainer.errors import Problem
from trainer.export.destination import creating
from trainer.rundir.files import write_json, write_text
from trainer.rundir.paths import RunDir
from trainer.schema.base import Key, Role
from trainer.schema.run import RunSpec
from trainer.schema.secrets import concealed
from trainer.schema.shape import ROOT, Shape, Tree, dotted, value_at


def load_request(
    words: Sequence[str], home: Path | None = None, files: Files | None = None
) -> "Request":
    """Compose and check the arguments of a command typed in `home`. Raises `InputError`.

    Commands that share their `files` see each recipe and option as the first of them did.
    """
    command = Command(tuple(words), home or Path.cwd(), files={} if files is None else files)
    composition = compose(command)
    return Request(command, composition, composition.spec)


@dataclass(frozen=True)
class Request:
    """A command with its composed config, and the values that the launch has settled since."""

    command: Command
    composition: Composition
    spec: RunSpec
    """The composition's, with the `settled` values."""
    settled: Mapping[str, Any] = field(default_factory=dict)

    @property
    def saved(self) -> RunSpec | None:
        """The config that the run directory held."""
        return self.composition.saved.spec if self.composition.saved else None

    @property
    def changes(self) -> list[Change]:
        """The saved config against `spec`. A placement key shows once its `auto` is settled."""
        saved = self.composition.saved
        return find_changes(saved, self.spec, self._unresolved) if saved else []

    @property
    def is_unchanged(self) -> bool:
        """Whether the run has begun, and with the settings that it has now."""
        return self.saved is not None and all(c.role is Role.PLACEMENT for c in self.changes)

    @property
    def name(self) -> str:
        """The recipe's name, or the data's."""
        return self.composition.launch.name or "run"

    @property
    def notices(self) -> list[str]:
        return self.composition.stack.notices

    def located(self, problems: Iterable[Problem]) -> list[Problem]:
        """The problems, with a value and an origin added to each subject that is a key."""
        return located(problems, self.composition.stack, self.command.home)

    def sets(self, *key: str) -> bool:
        """Whether the command, a recipe or the saved run gives this key a value."""
        return key in self.composition.stack.origins

    def settle(self, values: Mapping[str, Any]) -> "Request":
        """Set dotted keys. Where a key was `auto`, a resume will keep what it came to."""
        return replace(self, spec=self.spec.updated(values), settled={**self.settled, **values})

    def at(self, run_dir: str | Path) -> "Request":
        """The same request for this directory. To see a run that is there already, `reload`."""
        path = anchored(str(run_dir), self.command.home)
        return replace(self.settle({"run_dir": path}), command=replace(self.command, run_dir=path))

    def with_model_defaults(self, defaults: Tree) -> "Request":
        """Put the model's `defaults` in the place of the schema's."""
        if not defaults:
            return self
        composition = with_model_defaults(self.composition, defaults, self.command.home)
        return replace(self, composition=composition, spec=composition.spec.updated(self.settled))

    def reload(self) -> "Request":
        """Start again from the command, as another one may have written the run directory."""
        composition = compose(self.command)
        return Request(self.command, composition, composition.spec)

    @cached_property
    def _replaced(self) -> dict[str, Any]:
        """What each settled key held before, where that differs."""
        composed = self.composition.spec.model_dump(mode="json") if self.settled else {}
        before = {name: value_at(composed, tuple(name.split("."))) for name in self.settled}
        return {name: value for name, value in before.items() if value != self.settled[name]}

    @property
    def _autos(self) -> dict[str, Any]:
        """What each `auto` came to, in this launch or an earlier one."""
        now = {name: self.settled[name] for name, old in self._replaced.items() if old == "auto"}
        return self.composition.launch.settled | now

    @property
    def _unresolved(self) -> dict[Key, str]:
        spellings = self.composition.unresolved.items()
        return {key: text for key, text in spellings if dotted(key) not in self._replaced}

    def spec_for_workers(self) -> RunSpec:
        """The spec without secrets in the keys that workers store, like `checkpoint.metadata`."""
        return for_recording(self.spec, self._unresolved)

    def save(self, run: RunDir) -> None:
        """Write `launch.json`, and then `config.yaml`, which makes the directory a run."""
        tree, unresolved = self.spec.model_dump(mode="json"), self._unresolved
        launch = concealed(self.composition.launch.model_dump() | {"settled": self._autos}) | {
            "run_dir": str(run.known_as.absolute()),
            "digests": environment_digests(tree, unresolved),
            "version": version("train"),
        }
        if self.saved is None:
            launch["first_version"] = launch["version"]
        values = written(without(tree, Role.INVOCATION), unresolved)
        config = dump_yaml(mark_own_keys(values, self.composition.marked))
        # If a crash parts the two, an edit of the recipe must not pass for applied.
        if run.holds_run():
            write_text(run.config, config)
            write_json(run.launch, launch)
        else:
            write_json(run.launch, launch)
            write_text(run.config, config)

    def write_recipe(self, path: str | Path) -> None:
        """Write what was stated or differs from the defaults. A settled `auto` stays `auto`."""
        path = Path(path)
        now = self.spec.model_dump(mode="json")
        autos = {
            name: "auto"
            for name, value in self._autos.items()
            if value_at(now, tuple(name.split("."))) == value
        }
        tree = without(self.spec.updated(autos).model_dump(mode="json"), Role.INVOCATION)
        # A value at the schema's default is kept if it was stated: the model's default may differ.
        origins, typed = self.composition.stack.origins, self.composition.launch.stated
        stated = {key for key, origin in origins.items() if origin != SAVED or dotted(key) in typed}
        values = _own(written(tree, self._unresolved), ROOT, stated)
        mark_own_keys(values, self.composition.marked)
        with creating(path) as file:
            file.write(f"# train +experiment={path.stem}\n{dump_yaml(values)}".encode())


def _own(node: Tree, shape: Shape, stated: Collection[Key], at: Key = ()) -> Tree:
    """The node without the keys that are at their type's default and were not `stated`."""
    default_type, shape = shape.default_type, shape.narrowed(node)
    own = {}
    for name, value in node.items():
        child = shape.child(name)
        if isinstance(value, dict) and child.nodes:
            inner = _own(value, child, stated, (*at, name))
            if inner or child.default is None:
                own[name] = inner
        elif (*at, name) in stated or value != (
            default_type if name == "type" else child.dumped_default
        ):
            own[name] = value
    return own
