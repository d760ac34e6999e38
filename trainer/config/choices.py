"""The layers of a command line. Its group options take the place of earlier choices."""

from dataclasses import dataclass

from trainer.config.arguments import Arguments
from trainer.config.layers import COMMAND_LINE, Layer, Stack, nested
from trainer.config.library import Library, is_builtin
from trainer.config.recipes import Recipes, load_options, removed
from trainer.config.saved import LaunchRecord
from trainer.config.values import Edit, interpret
from trainer.errors import Problems
from trainer.schema.shape import ROOT, dotted, leaves, within


@dataclass(frozen=True)
class CommandLayers:
    """The cleared groups, chosen options and values of a command line."""

    cleared: Layer
    options: dict[str, list[Layer]]
    """By group."""
    rest: list[Layer]

    @property
    def layers(self) -> list[Layer]:
        chosen = [layer for layers in self.options.values() for layer in layers]
        return [self.cleared, *chosen, *self.rest]

    def undoing(self, launch: LaunchRecord, recipes: Recipes) -> list[Layer]:
        """Give the keys of a run's earlier options back to its recipes, or to their defaults."""
        earlier = [key for group in self.options for key in (launch.options or {}).get(group, ())]
        old = Stack().push(*(Layer(nested(key, True), COMMAND_LINE) for key in earlier)).tree
        keys = list(removed(old, Stack().push(*self.layers).tree, launch.typed))
        stack = Stack().push(*recipes.layers)
        return [Layer(nested(key, Edit.RESET), COMMAND_LINE) for key in keys] + [
            Layer(nested(key, value), stack.origins[key])
            for key, value in leaves(stack.tree)
            if any(within(key, undone) for undone in keys)
        ]

    def recorded(self, launch: LaunchRecord) -> LaunchRecord:
        """The launch record with this command line's keys added."""
        if launch.options is None:
            own, options = self.layers, None
        else:
            own = self.rest
            options = launch.options | {
                group: [key for key, _ in leaves(Stack().push(*layers).tree) if key != (group,)]
                for group, layers in self.options.items()
            }
        typed = {dotted(key) for layer in own for key, _ in leaves(layer.values)}
        update = {"typed": sorted({*launch.typed, *typed}), "options": options}
        return launch.model_copy(update=update)


def load_command_layers(
    arguments: Arguments, library: Library, recipes: Recipes, problems: Problems
) -> CommandLayers:
    """Read the options that the arguments choose, and that found no place among the `recipes`."""
    options: dict[str, list[Layer]] = {}
    rest: list[Layer] = []
    for group in filter(is_builtin, arguments.options):
        names = [] if recipes.choices.get(group) else arguments.options[group]
        with problems.collect():
            options[group] = load_options(library, group, names, arguments.options)
    for group, name in arguments.additions:
        with problems.collect():
            rest += load_options(library, group, [name], arguments.options)
    rest.append(Layer(interpret(arguments.values, ROOT), COMMAND_LINE))
    return CommandLayers(Layer(arguments.cleared, COMMAND_LINE), options, rest)
