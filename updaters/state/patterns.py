"""Finds the patterns that select no parameter, which are most likely mistakes."""

from collections.abc import Collection
from itertools import islice
from typing import TYPE_CHECKING

from updaters.config.problems import Problem, invalid
from updaters.config.settings import NEEDS_NAMES, has_letters, matching, near_misses
from updaters.config.training import stored_as
from updaters.errors import MOST_LISTED, suggest, warn

if TYPE_CHECKING:
    from updaters.state.layout import Layout


def check_patterns(layout: "Layout", before: "Layout | None" = None) -> None:
    """Raise if a pattern in the config's groups matches no parameter.

    A pattern that already matched nothing `before` the model changed may stay.
    """
    if before is not None and before.config != layout.config:
        before = None
    stored, problems = stored_as(layout.config) if before is None else None, []
    for index, group in enumerate(layout.config.groups):
        patterns = group.match or ()
        if stored is not None:
            patterns = tuple(x for x in patterns if matching([x], stored.names))
        if group.optional and has_letters(layout):
            for advice in near_misses(patterns, layout.parameters, layout.tied, layout.aliases):
                warn(f"groups[{index}] is optional, and a pattern of it matches nothing: {advice}")
            continue
        excused = [] if before is None else dead(before, patterns)
        for pattern in (x for x in dead(layout, patterns) if x not in excused):
            if has_letters([pattern]) and not has_letters(layout):
                problems.append(Problem(("groups", index), NEEDS_NAMES.format(pattern)))
                break
            if not group.optional:
                advice = f'{why_dead(layout, pattern)} Or take it out, or set "optional": true.'
                problems.append(Problem(("groups", index), advice))
        if len(problems) > MOST_LISTED:
            break
    if problems:
        raise invalid(problems)


def dead(layout: "Layout", patterns: Collection[str]) -> list[str]:
    """The patterns that match no parameter.

    One that matches a tied parameter's second name counts as matching if its first name is matched
    too.
    """
    names, aliases = layout.parameters, layout.aliases
    selected = matching(patterns, names, aliases) if layout.tied else set()
    seconds = [name for name, first in layout.tied.items() if first in selected]
    found = (x for x in patterns if not (matching([x], names, aliases) or matching([x], seconds)))
    return list(islice(found, MOST_LISTED))


def why_dead(layout: "Layout", pattern: str) -> str:
    advice = near_misses([pattern], layout.parameters, layout.tied, layout.aliases)
    return f"no parameter matches {pattern!r}. {' '.join(advice) or suggest(pattern, layout)}"
