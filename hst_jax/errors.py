"""Mistakes that a user can mend. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Its message names the file or key, the cause and the remedy."""


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> UserError:
    """The error for a mistyped name, with the nearest valid one and all the others."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return UserError(f"Unknown {kind} '{name}'.{hint}\nValid: {', '.join(names)}.")
