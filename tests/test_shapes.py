import jaxtyping
import numpy as np
import pytest

from hst_jax.ops.products import project


def test_shape_annotations_are_checked_in_tests():
    """A bias of one number would broadcast without a word."""
    with pytest.raises(jaxtyping.TypeCheckError, match="bias"):
        project(np.ones((2, 3)), np.ones((3, 4)), np.ones(1))
