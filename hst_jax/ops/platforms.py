"""Leaving out the forms that some ops take on a CPU or a TPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def default_forms() -> AbstractContextManager[Any]:
    """Whatever is traced inside takes the ops' plain forms, as on a GPU."""
    return mock.patch("jax.lax.platform_dependent", _default_branch)


def _default_branch(*arguments: Any, default: Callable[..., Any], **_: Any) -> Any:
    return default(*arguments)
