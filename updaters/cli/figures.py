"""Makes and writes a plot. Its labels are users' names, and stay text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from updaters.checkpoint.places import replacing
from updaters.cli.files import check_target
from updaters.errors import printable, require

_LONGEST_LABEL = 70


@contextmanager
def drawing(output: str, width: float, height: float) -> Iterator[Any]:
    kind = check_target(output, True, (".png", ".svg", ".pdf"))[1:]
    with require("matplotlib", "plot").rc_context({"axes.grid": True, "grid.alpha": 0.3}):
        figure = require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(image := io.BytesIO(), format=kind, dpi=120)
    with replacing(output) as file:
        file.write(image.getvalue())


def legend(axes: Any, labelled: list[tuple[Any, str]], **options: Any) -> None:
    """Of curves with their labels."""
    if labelled:
        curves, labels = zip(*labelled, strict=True)
        # matplotlib would leave out a label that begins with an underscore.
        texts = axes.legend(curves, ["label"] * len(curves), **options).get_texts()
        for text, label in zip(texts, labels, strict=True):
            short = f"{label[:10]}...{label[13 - _LONGEST_LABEL :]}"
            write(text, short if len(label) > _LONGEST_LABEL else label)


def write(text: Any, words: str) -> None:
    """Characters that the font lacks are spelled out."""
    fonts = require("matplotlib.font_manager", "plot")
    font = fonts.get_font(fonts.findfont(text.get_fontproperties()))
    drawn = (x if font.get_char_index(ord(x)) else ascii(x)[1:-1] for x in printable(words))
    text.set(text="".join(drawn), parse_math=False)
