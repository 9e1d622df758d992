"""Collects all of a config's faults, each with its path, into one `ConfigError`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from pydantic import ValidationError

from updaters.errors import MOST_LISTED, ConfigError, brief, bullets, printable, suggest

Path: TypeAlias = tuple[str | int, ...]

# Other libraries' names for our fields, too unlike ours for a spelling match to find.
OTHER_NAMES = {
    "lr": "learning_rate",
    "eps": "epsilon",
    "b1": "beta1",
    "b2": "beta2",
    "beta_1": "beta1",
    "beta_2": "beta2",
    "optimizer": "updater",
    "gradient_accumulation_steps": "accumulate",
}


# Fields that people look for in the wrong place.
_ADVICE = {
    ("Sgd", "momentum"): 'Use the type "Momentum".',
    ("Adam", "weight_decay"): 'Use the type "AdamW", or an L2 regularization.',
    **{
        ("TrainingConfig", key): 'Write "clip": {"type": "GlobalNorm", "max_norm": ...}.'
        for key in ("max_grad_norm", "gradient_clipping", "max_norm")
    },
    **{
        (owner, key): 'A schedule is the value of the updater\'s "learning_rate".'
        for owner in ("TrainingConfig", "Group")
        for key in ("schedule", "scheduler", "lr_scheduler")
    },
    **{
        (owner, "warmup_ratio"): "Multiply it by total_steps, and write that as warmup_steps."
        for owner in ("WarmupCosine", "WarmupStableDecay")
    },
    ("Plateau", "learning_rate"): "Here it scales the updater's own rate.",
    **{
        (owner, key): 'Put it inside "updater".'
        for owner in ("Group", "TrainingConfig")
        for key in ("learning_rate", "weight_decay", "momentum")
    },
    **{
        (owner, "lr"): 'Put it inside "updater", as learning_rate.'
        for owner in ("Group", "TrainingConfig")
    },
}


class Problem(NamedTuple):
    """One fault in a config, with the path of the field that has it."""

    path: Path
    message: str

    def under(self, *path: str | int) -> "Problem":
        return Problem((*path, *self.path), self.message)

    def __str__(self) -> str:
        place = "".join(
            f"[{key}]" if isinstance(key, int) else f".{printable(key)}" for key in self.path
        )
        return f"{place.removeprefix('.')}: {self.message}" if place else self.message


def invalid(problems: Sequence[Problem], subject: str = "config") -> ConfigError:
    """One error for all `problems`, from which an enclosing config can get them back."""
    if len(problems) == 1:
        error = ConfigError(f"{subject}: {problems[0]}")
    else:
        # Checking stops soon after the most that are listed, so a larger count would be arbitrary.
        count = f"over {MOST_LISTED}" if len(problems) > MOST_LISTED else len(problems)
        lines = bullets([str(problem) for problem in problems[:MOST_LISTED]])
        error = ConfigError(f"{subject} has {count} problems:{lines}")
    vars(error)["problems"] = list(problems[: MOST_LISTED + 1])
    return error


def problems_of(error: Exception) -> list[Problem]:
    found: list[Problem] = getattr(error, "problems", [Problem((), str(error))])
    return found


@contextmanager
def located(subject: str) -> Iterator[None]:
    """Name the file or argument that the enclosed faults are in."""
    try:
        yield
    except ConfigError as error:
        raise invalid(problems_of(error), subject) from None


def unknown_field(key: str, owner: str, fields: Collection[str]) -> Problem:
    hint = (
        _ADVICE.get((owner, key))
        or suggest(OTHER_NAMES.get(key, key), fields)
        or "It has no fields."
    )
    if key == "betas" and "beta1" in fields:
        hint = "Write beta1 and beta2."
    return Problem((key,), f"{owner} has no such field. {hint}")


def explain(error: ValidationError, owner: str, fields: Collection[str]) -> list[Problem]:
    """pydantic's findings in our words, with those of nested configs unfolded."""
    problems = []
    faults = error.errors(include_url=False)
    with_refused_items = {fault["loc"][:-1] for fault in faults}
    for fault in faults[: 2 * MOST_LISTED]:
        path, cause = fault["loc"], fault.get("ctx", {}).get("error")
        if isinstance(cause, Exception):
            problems += [problem.under(*path) for problem in problems_of(cause)]
        elif fault["type"] == "extra_forbidden":
            problems.append(unknown_field(str(path[-1]), owner, fields))
        elif fault["type"] == "too_short" and path in with_refused_items:
            continue  # pydantic counts only the items that passed
        elif fault["type"] == "missing":
            problems.append(Problem(path, f"{owner} needs this field. Add it."))
        else:
            expected = fault["msg"].replace("Input should", "must").replace("valid tuple", "list")
            problems.append(Problem(path, f"{expected}, got {brief(fault['input'])}."))
    return problems
