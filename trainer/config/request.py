"""What a command asks for: a validated spec, and how it relates to the run that it names."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trainer.config.changes import Change, find_changes
from trainer.config.compose import Command, Composition, compose
from trainer.config.layers import SAVED
from trainer.config.library import Files
from trainer.config.origins import located
from trainer.config.passwords import for_recording
from trainer.config.paths import anchored
from trainer.config.saved import environment_digests, without, written
from trainer.config.yaml_file import dump_yaml
from trainer.errors import Problem, refuse
from trainer.export.destination import creating
from trainer.rundir.files import write_json, write_text
from trainer.rundir.paths import RunDir
from trainer.schema.base import Role
from trainer.schema.run import RunSpec
from trainer.schema.secrets import concealed
from trainer.schema.shape import ROOT, Key, Shape, Tree, dotted, value_at

__all__ = ["Change", "Request", "load_request"]


def load_request(
    words: Sequence[str], home: Path | None = None, files: Files | None = None
) -> "Request":
    """Compose and check the arguments of a command typed in `home`. Raises `InputError`.

    Commands that share their `files` see each recipe and option as the first of them did.
    """
    command = Command(tuple(words), home or Path.cwd(), files={} if files is None else files)
    return Request(command, compose(command))


@dataclass(frozen=True)
class Request:
    command: Command
    composition: Composition

    @property
    def spec(self) -> RunSpec:
        return self.composition.spec

    @property
    def saved(self) -> RunSpec | None:
        """The config that the run directory held."""
        return self.composition.saved.spec if self.composition.saved else None

    @property
    def changes(self) -> list[Change]:
        """The saved config against `spec`. A placement key shows once its `auto` is settled."""
        saved = self.composition.saved
        return find_changes(saved, self.spec, self.composition.unresolved) if saved else []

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

    def settle(self, values: Mapping[str, Any]) -> "Request":
        """Set dotted keys. Where a key was `auto`, a resume will keep what it came to."""
        tree = self.spec.model_dump(mode="json")
        settled, unresolved = {}, dict(self.composition.unresolved)
        for name, value in values.items():
            *above, last = key = tuple(name.split("."))
            node = value_at(tree, tuple(above))
            if node[last] == "auto":
                settled[name] = value
            if node[last] != value:
                unresolved.pop(key, None)
            node[last] = value
        launch = self.composition.launch
        composition = replace(
            self.composition,
            spec=RunSpec.model_validate(tree),
            launch=launch.model_copy(update={"settled": launch.settled | settled}),
            unresolved=unresolved,
        )
        return replace(self, composition=composition)

    def at(self, run_dir: str | Path) -> "Request":
        """The same request for this directory. To see a run that is there already, `reload`."""
        path = anchored(str(run_dir), self.command.home)
        return replace(self.settle({"run_dir": path}), command=replace(self.command, run_dir=path))

    def advised(self, advice: Tree) -> "Request":
        """With a model's advice in place of the schema's defaults. Forgets `settle`."""
        stated = self.composition.stack.tree
        # Advice is given for one type of optimizer or schedule.
        usable = {
            name: value
            for name, value in advice.items()
            if value_at(stated, (name, "type"))
            in (None, value_at(value, ("type",), ROOT.child(name).default_type))
        }
        if "batch_size" in usable:
            usable["batch_size"] = max(usable["batch_size"], self.spec.micro_batch_size or 1)
        request = replace(self, command=replace(self.command, advice=usable)).reload()
        if request.spec.run_dir != self.spec.run_dir:
            reason = "It refers to a key whose default the model chooses only later. Set that key."
            raise refuse("run_dir", reason)
        return request

    def reload(self) -> "Request":
        """Compose again, as the run directory may have changed. Forgets `settle`."""
        return replace(self, composition=compose(self.command))

    def spec_for_workers(self) -> RunSpec:
        """They store `checkpoint.metadata` and the like, in which there may be a secret."""
        return for_recording(self.spec, self.composition.unresolved)

    def save(self, run: RunDir) -> None:
        """Write `launch.json`, and then `config.yaml`, which makes the directory a run."""
        tree, unresolved = self.spec.model_dump(mode="json"), self.composition.unresolved
        launch = concealed(self.composition.launch.model_dump()) | {
            "run_dir": str(run.known_as.absolute()),
            "digests": environment_digests(tree, unresolved),
            "version": version("train"),
        }
        if self.saved is None:
            launch["first_version"] = launch["version"]
        config = dump_yaml(written(without(tree, Role.INVOCATION), unresolved))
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
            for name, value in self.composition.launch.settled.items()
            if value_at(now, tuple(name.split("."))) == value
        }
        tree = without(self.settle(autos).spec.model_dump(mode="json"), Role.INVOCATION)
        # A value at the schema's default is kept if it was stated: the model's default may differ.
        origins, typed = self.composition.stack.origins, self.composition.launch.stated
        stated = {key for key, origin in origins.items() if origin != SAVED or dotted(key) in typed}
        values = _own(written(tree, self.composition.unresolved), ROOT, stated)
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
