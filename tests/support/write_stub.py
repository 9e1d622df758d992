"""Writes the stub from which editors read the arguments of `ut.AdamW` and the like (make surface)."""

import inspect
from pathlib import Path

from updaters.interop.torch import classes

STUB = Path(classes.__file__).with_suffix(".pyi")
HEAD = """# Written by `make surface`.
from typing import Any, TypedDict, Unpack

from updaters.interop.torch.optimizer import Optimizer
from updaters.interop.torch.names import ModelLike

"""


def stub():
    made = {name: inspect.signature(getattr(classes, name)).parameters for name in classes.__all__}
    shared = [
        x
        for x in made["AdamW"]
        if all(x in y and y[x].kind.name == "KEYWORD_ONLY" for y in made.values())
    ]
    lines = ["class _Further(TypedDict, total=False):", *(f"    {x}: Any" for x in shared), ""]
    for name, arguments in made.items():
        own = [x for key, x in arguments.items() if key not in shared][1:]
        text = str(inspect.Signature(own))[1:-1].replace("typing.", "")
        lines += [f"class {name}(Optimizer):", f'    """{getattr(classes, name).__doc__}"""']
        lines += [
            f"    def __init__(self, params: ModelLike, {text}, **further: Unpack[_Further]) -> None: ...",
            "",
        ]
    return HEAD + "\n".join(lines) + f"\n__all__ = {sorted(made)}\n"


if __name__ == "__main__":
    STUB.write_text(stub())
