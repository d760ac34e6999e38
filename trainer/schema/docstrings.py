"""Reads the docstrings of the schema's keys, for the reference and for editors.

pydantic's `use_attribute_docstrings` would parse every node's source at the start of each command.
"""

import ast
import inspect
from functools import cache
from itertools import pairwise

from trainer.schema.base import Spec


def description_of(node: type[Spec], name: str) -> str:
    """Return the docstring below a key, in the class that last declares it. It may be empty."""
    owner = next(each for each in node.__mro__ if name in inspect.get_annotations(each))
    return _docstrings(owner).get(name, "")


@cache
def _docstrings(node: type) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(node)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = inspect.cleandoc(text)
    return found
