"""`export.preprocess`: puts the encoding of a table's numbers and categories into an ONNX graph."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.data import Preprocessing
from trainer.data.cells import MISSING, Column
from trainer.data.columns.boolean import BooleanEncoder
from trainer.data.columns.category import CategoryEncoder
from trainer.data.columns.embedding import EmbeddingEncoder
from trainer.data.columns.number import NumberEncoder
from trainer.data.columns.table import TableFeatures
from trainer.data.examples import reader_of
from trainer.data.statistics.outliers import codes_under
from trainer.errors import refuse
from trainer.wording import listing

KEY = "export.preprocess"

_ML_OPSET = "ai.onnx.ml", 2
_SUPPORTED = (NumberEncoder, BooleanEncoder, CategoryEncoder, EmbeddingEncoder)
_MOST_RESPELLED = 100_000


def table_to_encode(fitted: Preprocessing) -> TableFeatures:
    """The run's columns. Refuses data whose encoding no graph can hold."""
    if not isinstance(features := fitted.features, TableFeatures):
        raise refuse(KEY, "It is for a table's columns, and this run has none.")
    if others := [each.column for each in features.encoders if not isinstance(each, _SUPPORTED)]:
        reason = (
            f"A graph encodes numbers, booleans, categories and ids, but not {listing(others)}."
        )
        raise refuse(KEY, f"{reason} Use trainer.load or mode=serve.")
    return features


def with_encoding(model: Any, features: TableFeatures) -> Any:
    """Give an ONNX model of one input an input for each column in its place."""
    from onnx import TensorProto, helper

    graph, nodes = model.graph, _Nodes()
    (encoded,) = graph.input
    taken = {name for node in graph.node for name in node.output} | {encoded.name}
    taken |= {each.name for each in graph.initializer}
    inputs, blocks = [], []
    for encoder in features.encoders:
        name = f"input_{encoder.column}" if encoder.column in taken else encoder.column
        if isinstance(encoder, NumberEncoder | BooleanEncoder):
            number = encoder.number if isinstance(encoder, BooleanEncoder) else encoder
            kind, parts = TensorProto.DOUBLE, _number(nodes, name, number)
        else:
            kind, parts = TensorProto.STRING, [_looked_up(nodes, name, encoder)]
        inputs.append(helper.make_tensor_value_info(name, kind, ["batch"]))
        blocks += [nodes.add("Cast", part, to=TensorProto.FLOAT) for part in parts]
    own = [*nodes.nodes, helper.make_node("Concat", blocks, [encoded.name], axis=1), *graph.node]
    graph.CopyFrom(
        helper.make_graph(
            own, graph.name, inputs, graph.output, graph.initializer, value_info=graph.value_info
        )
    )
    model.opset_import.append(helper.make_opsetid(*_ML_OPSET))
    return model


class _Nodes:
    """Collects ONNX nodes of one output each. An argument that is no name is a constant."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self._numbers = count()

    def add(self, operator: str, *arguments: Any, **attributes: Any) -> str:
        from onnx import helper, numpy_helper

        names = [
            each
            if isinstance(each, str)
            else self.add("Constant", value=numpy_helper.from_array(np.asarray(each)))
            for each in arguments
        ]
        output = f"encoding/{next(self._numbers)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output


def _number(nodes: _Nodes, name: str, encoder: NumberEncoder) -> list[str]:
    """The steps of `NumberEncoder.encode`, as `[batch, 1]` each."""
    add = nodes.add
    values = add("Unsqueeze", name, [1])
    missing = add("IsNaN", values)
    for code in codes_under(encoder.codes_below):
        missing = add("Or", missing, add("Equal", values, code))
    values = add("Where", missing, encoder.fill, values)
    if encoder.bounds:
        values = add("Clip", values, *encoder.bounds)
    if encoder.knots:  # A piecewise linear function is a sum of clipped ramps.
        knots, places = np.transpose(encoder.knots)
        ramps = add("Sub", add("Min", add("Max", values, knots[:-1]), knots[1:]), knots[:-1])
        slopes = np.diff(places) / np.where(np.diff(knots), np.diff(knots), 1)
        values = add("Add", add("MatMul", ramps, slopes[:, None]), places[0])
    standardized = add("Div", add("Sub", values, encoder.mean), encoder.scale)
    return [standardized, *[missing] * encoder.flags_missing]


def _looked_up(nodes: _Nodes, name: str, encoder: Any) -> str:
    """A look-up of what the encoder itself makes of each spelling, and of one that is unknown."""
    known = (
        encoder.categories if isinstance(encoder, CategoryEncoder) else encoder.known().to_pylist()
    )
    texts = _spellings([*known, *MISSING])
    cells = pa.array([*(text.strip() for text in texts), "\0"])
    column = Column(Path(), encoder.column, cells, np.arange(len(cells)))
    encoded = np.zeros((encoder.width, len(cells)), np.float32)
    encoder.encode(column, reader_of(column), encoded)
    rows, which = np.unique(encoded.T, axis=0, return_inverse=True)
    *places, unknown = which.ravel().tolist()
    settings = {"keys_strings": texts, "values_int64s": places, "default_int64": unknown}
    return nodes.add(
        "Gather", rows, nodes.add("LabelEncoder", name, domain=_ML_OPSET[0], **settings)
    )


def _spellings(texts: Sequence[str]) -> list[str]:
    """The texts, in the letter cases and with the leading space that files often have."""
    if len(texts) <= _MOST_RESPELLED:
        cased = (form for t in texts for form in (t, t.lower(), t.upper(), t.title()))
        texts = [space + form for form in cased for space in ("", " ")]
    return list(dict.fromkeys(texts))
