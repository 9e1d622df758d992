"""What each field is for, as `help` and the JSON Schemas show it."""

import ast
import inspect
import textwrap
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict


def _with_fields(cls: type[BaseModel]) -> str:
    lines = []
    for name, field in cls.model_fields.items():
        default = "(required)" if field.is_required() else f"= {field.get_default()!r}"
        about = textwrap.fill(description(cls, name), 88)
        lines += [f"    {name} {default}", *[textwrap.indent(about, " " * 8)] * bool(about)]
    text = inspect.cleandoc(vars(cls).get("__doc__") or "")
    return "\n".join([text, "", "Fields:", *lines]) if lines else text


if TYPE_CHECKING:
    Described = BaseModel
else:

    class _FieldsInHelp(type(BaseModel)):
        """A metaclass that appends a config's fields to its docstring."""

        __doc__ = property(_with_fields, vars(type)["__doc__"].__set__)

    class Described(BaseModel, metaclass=_FieldsInHelp):
        """A model whose docstring is followed by its fields, once it is asked for."""

        model_config = ConfigDict(defer_build=True)


def description(cls: type[BaseModel], name: str) -> str:
    """The nearest docstring under a field, or else what its type says."""
    found = (
        _field_docstrings(owner).get(name) for owner in cls.__mro__ if issubclass(owner, BaseModel)
    )
    return next(filter(None, found), cls.model_fields[name].description or "")


@cache
def _field_docstrings(cls: type) -> dict[str, str]:
    if cls is BaseModel:
        return {}
    # pydantic can read these too, but it does so at import, which would triple that time.
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    except (OSError, TypeError):  # a class typed at a prompt has no source
        return {}
    docstrings = {}
    for statements in pairwise(getattr(definition, "body", [])):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings
