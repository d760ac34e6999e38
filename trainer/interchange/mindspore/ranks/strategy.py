"""Reading MindSpore's strategy files, in Protocol Buffers or JSON."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from trainer.checkpoint.inputs import reading
from trainer.errors import InputError, refuse
from trainer.interchange.mindspore.ranks.folder import is_strategy, strategy_files
from trainer.interchange.mindspore.ranks.layout import BadLayout, Layout
from trainer.interchange.mindspore.wire import Malformed, read_fields, read_packed
from trainer.wording import excerpt

_IN_A_UNION = re.compile(r"([0-9]{1,6})-(.+)", re.DOTALL)

_Fields = dict[int, list[int | memoryview]]


@dataclass(frozen=True)
class StrategyPath:
    """The path of a strategy file or of a folder of them, if any, and the key that names it."""

    path: str | None = None
    setting: str = "strategy"


@dataclass(frozen=True)
class Strategy:
    """The layouts of a job. With none, every tensor is whole."""

    layouts: dict[str, dict[int, Layout]] = field(default_factory=dict)
    """By the tensor's name, and then by each stage that has it."""
    stages: int = 0
    ranks_per_stage: int = 0


class _Parameter(BaseModel):
    """A layout as JSON spells it. An unknown key might change its meaning, so it is refused."""

    model_config = ConfigDict(strict=True, extra="forbid")

    dev_matrix: list[int]
    tensor_map: list[int] | list[list[int]]
    param_split_shape: list[int] = []
    indices_offset: list[int] = []
    field: int = 0
    opt_weight_shard_step: int = 0
    opt_weight_shard_size: int = 0
    tensor_shape: list[int] | None = None


class _Operator(BaseModel):
    stage: int


class _File(BaseModel):
    current_stage: int = 0
    parallel_strategy_item: dict[str, _Operator] = {}
    parallel_layout_item: dict[str, _Parameter]


def read_strategy(path: Path) -> Strategy:
    """Read one file or a folder of them, which must describe every stage of one job."""
    with reading(path):
        files = strategy_files(path) if path.is_dir() else [path]
    if not files:
        raise refuse(str(path), "The folder holds no strategy file of MindSpore's.")
    layouts: dict[str, dict[int, Layout]] = defaultdict(dict)
    origins: dict[tuple[str, int], Path] = {}
    for file in files:
        for name, stage, layout in read_layouts(file):
            origin = origins.setdefault((name, stage), file)
            if layouts[name].setdefault(stage, layout) != layout:
                reason = f"It cuts {excerpt(name)} otherwise than {origin} does."
                raise refuse(str(file), f"{reason} Give the files of one job.")
    if not layouts:
        raise refuse(str(path), "It lists no tensor.")
    stages = {stage for _, stage in origins}
    if absent := set(range(len(stages))) - stages:
        raise refuse(
            str(path),
            f"It lists nothing of pipeline stage {min(absent)}. Name a folder with a strategy "
            "file of each stage, or their union from merge_pipeline_strategys.",
        )
    sizes = {layout.ranks: name for name in layouts for layout in layouts[name].values()}
    if len(sizes) > 1:
        few, many = (f"{size} for {excerpt(sizes[size])}" for size in (min(sizes), max(sizes)))
        raise refuse(
            str(path), f"Its device matrices have different numbers of ranks: {few}, {many}."
        )
    return Strategy(dict(layouts), len(stages), min(sizes))


def read_layouts(path: Path) -> list[tuple[str, int, Layout]]:
    """Read one file as each tensor's name, pipeline stage and layout."""
    file = _parse(path)
    found = []
    for (name, stage), parameter in zip(
        _staged_names(path, file), file.parallel_layout_item.values(), strict=True
    ):
        try:
            found.append((name, stage, _layout(parameter)))
        except BadLayout as error:
            raise refuse(str(path), f"{excerpt(name)} cannot be merged: {error}.") from None
    return found


def _parse(path: Path) -> _File:
    def unreadable(clause: str) -> InputError:
        return refuse(str(path), f"It cannot be read as a strategy file of MindSpore's: {clause}.")

    with reading(path):
        is_json = path.suffix == ".json"
        if not path.is_file():
            raise refuse(str(path), "There is no such file.")
        if not (is_json or is_strategy(path)):
            raise unreadable("it does not begin as one, and its name does not end in .json")
        content = path.read_bytes()
    try:
        return _File.model_validate_json(content) if is_json else _decode(memoryview(content))
    except Malformed as error:
        raise unreadable(str(error)) from None
    except ValidationError as error:
        first = error.errors()[0]
        raise unreadable(excerpt(": ".join(map(str, (*first["loc"], first["msg"]))))) from None


def _staged_names(path: Path, file: _File) -> list[tuple[str, int]]:
    names = file.parallel_layout_item
    led = [match for name in names if (match := _IN_A_UNION.fullmatch(name))]
    if len(led) == len(names):
        return [(match[2], int(match[1])) for match in led]
    # MindSpore goes by the operators too, and not by the file's own number.
    stages = {each.stage for each in file.parallel_strategy_item.values()} or {file.current_stage}
    if len(stages) > 1:
        raise refuse(str(path), "It has several pipeline stages, but does not give each tensor's.")
    return [(name, min(stages)) for name in names]


def _layout(parameter: _Parameter) -> Layout:
    axes = [axis for axis in parameter.tensor_map if isinstance(axis, int)]
    if len(axes) < len(parameter.tensor_map):
        raise BadLayout("several tensor maps (a dimension cut along several axes) are not read")
    if parameter.field:
        raise BadLayout(f"it has a field count of {parameter.field}, and only 0 is read")
    is_sharded = parameter.opt_weight_shard_step and parameter.opt_weight_shard_size
    return Layout(
        tuple(parameter.dev_matrix),
        tuple(axes),
        tuple(parameter.param_split_shape),
        tuple(parameter.indices_offset),
        parameter.opt_weight_shard_size if is_sharded else 1,
        None if parameter.tensor_shape is None else tuple(parameter.tensor_shape),
    )


def _decode(message: memoryview) -> _File:
    stage, operators, parameters = _fields(message, 3).values()
    return _File(
        current_stage=_number(stage),
        parallel_strategy_item={
            name: _Operator(stage=_number(_fields(body, 2)[1])) for name, body in _named(operators)
        },
        parallel_layout_item=_decode_parameters(parameters),
    )


def _decode_parameters(items: Sequence[int | memoryview]) -> dict[str, _Parameter]:
    parameters: dict[str, _Parameter] = {}
    for name, body in _named(items):
        matrix, maps, rows, first_rows, count, step, size = _fields(body, 7).values()
        parameter = _Parameter(
            dev_matrix=_list(matrix),
            tensor_map=[_list([each]) for each in maps] if len(maps) > 1 else _list(maps),
            param_split_shape=_list(rows),
            indices_offset=_list(first_rows),
            field=_number(count),
            opt_weight_shard_step=_number(step),
            opt_weight_shard_size=_number(size),
        )
        if parameters.setdefault(name, parameter) != parameter:
            raise Malformed(f"{excerpt(name)} has two layouts")
    return parameters


def _fields(message: int | memoryview, last: int) -> _Fields:
    """Collect the values of a message's fields, which are numbered from 1 to `last`."""
    if isinstance(message, int):
        raise Malformed("a number stands where a message should")
    fields: _Fields = {number: [] for number in range(1, last + 1)}
    for number, value in read_fields(message):
        if number not in fields:
            raise Malformed(f"a message has the unknown field {number}")
        fields[number].append(value)
    return fields


def _named(items: Sequence[int | memoryview]) -> Iterator[tuple[str, memoryview]]:
    for item in items:
        match list(_fields(item, 2).values()):
            case [[memoryview() as name], [memoryview() as body]]:
                try:
                    yield str(name, "utf-8"), body
                except UnicodeDecodeError:
                    raise Malformed("a name is not UTF-8") from None
            case _:
                raise Malformed("an entry lacks its name or its content")


def _list(messages: Sequence[int | memoryview]) -> list[int]:
    if len(messages) > 1:
        raise Malformed("a layout has several lists where one belongs")
    return [
        _signed(number)
        for message in messages
        for value in _fields(message, 1)[1]
        for number in ([value] if isinstance(value, int) else read_packed(value))
    ]


def _number(values: Sequence[int | memoryview]) -> int:
    match values:
        case []:
            return 0
        case [int(value)]:
            return _signed(value)
    raise Malformed("a field does not hold one number")


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value
