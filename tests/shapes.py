"""Holds each call into the package to its shape annotations. Other types are left to mypy."""

import beartype
import jaxtyping
import numpy as np

FIRST_ITEMS = beartype.BeartypeConf(is_random=False)  # of a list, and not a random one


def check_annotations():
    """It must come before the package is imported."""
    import jax

    jaxtyping.Array = jax.Array | np.ndarray  # JAX takes either
    jaxtyping.install_import_hook("hst_jax", "tests.shapes.checked")


def checked(function):
    shaped = {k: v for k, v in function.__annotations__.items() if "jaxtyping" in repr(v)}
    function.__annotations__ = shaped
    return beartype.beartype(function, conf=FIRST_ITEMS) if shaped else function
