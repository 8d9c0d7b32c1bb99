"""How the audit words what it cannot settle alone."""

import collections
import re
import shlex
from collections.abc import Mapping, Sequence

from hst_jax.errors import UserError
from hst_jax.io.mask_values import format_value
from hst_jax.io.names import some

# Sizes, counts and lists of values differ between files that have the same problem.
_FIGURES = re.compile(r"\(?-?\d(?:[-\d,.()x ]|and \d+ more)*")


def question(finding: str, answers: Mapping[str, str]) -> UserError:
    """A finding, then a line for each answer that has an option to paste, the likeliest first."""
    lines = [f"  {answer}, add: {option}" for answer, option in answers.items() if option]
    return UserError("\n".join([finding, *lines]))


def classes_option(classes: str | Sequence[int]) -> str:
    """The option that sets a rule, or these codes as the classes."""
    text = classes if isinstance(classes, str) else ",".join(map(format_value, classes))
    return f"--config.data.classes={shlex.quote(text)}"


def once_each(problems: Mapping[str, str]) -> list[str]:
    """One message for each kind of problem, from a message for each file by its path."""
    kinds = collections.defaultdict(list)
    for path, message in problems.items():
        kinds[_FIGURES.sub("", message.replace(path, ""))].append(path)
    return [
        problems[paths[0]]
        + (f"\n  {len(paths)} files have this problem: {some(paths, 3)}." if paths[1:] else "")
        for paths in kinds.values()
    ]
