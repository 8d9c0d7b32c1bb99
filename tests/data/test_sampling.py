import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hst_jax.config.plan import STANDARD, Plan
from hst_jax.data.sampling import Sampler
from tests.data.in_memory import InMemory, only

SEEDS, SIDES = st.integers(0, 2**32 - 1), st.integers(3, 60)


def numbered(shape):
    """Each voxel holds its own number, from 1, and its label follows from that."""
    levels = np.arange(1, np.prod(shape) + 1, dtype=np.uint16).reshape(*shape, 1)
    return levels, (levels[..., 0] % 7).astype(np.uint8)


def cropping(**keys):
    return Plan(intensity=(STANDARD,), shape=(16, 24), crops=True, **keys)


@given(SEEDS, st.integers(1, 5), SIDES, SIDES, st.integers(0, 3))
def test_a_crop_is_a_piece_of_a_slice_with_its_neighbours(seed, depth, height, width, context):
    levels, labels = numbered((depth, height, width))
    sampler = Sampler(
        InMemory([(levels, labels)]), cropping(context=context, foreground=0.5), only()
    )
    image, mask = sampler.example(0, np.random.default_rng(seed))
    rows, columns = min(height, 16), min(width, 24)
    top, left = (16 - rows) // 2, (24 - columns) // 2
    index, y, x = np.unravel_index(image[top, left, context] - 1, labels.shape)
    seen = np.clip(index + np.arange(-context, context + 1), 0, depth - 1)
    expected = np.zeros_like(image)
    piece = levels[seen, y : y + rows, x : x + columns, 0]
    expected[top : top + rows, left : left + columns] = np.moveaxis(piece, 0, -1)
    np.testing.assert_array_equal(image, expected)
    np.testing.assert_array_equal(mask, expected[..., context] % 7)


@given(SEEDS)
def test_a_warped_crop_from_the_middle_shows_no_black_corners(seed):
    labels = np.zeros((1, 200, 200), np.uint8)
    labels[0, 100, 100] = 1
    source = InMemory([(np.full((1, 200, 200, 1), 999, np.uint16), labels)])
    limits = only(rotation=180, scale=0.5, shift=0.2, elastic=0.1, quarter_turns=True)
    image, _ = Sampler(source, cropping(foreground=1), limits).example(
        0, np.random.default_rng(seed)
    )
    assert image.min() == 999


def test_a_rare_class_is_drawn_as_often_as_a_common_one_and_anywhere_in_the_crop():
    cases = [(numbered((4, 90, 90))[0], np.zeros((4, 90, 90), np.uint8)) for _ in range(20)]
    for _, labels in cases:
        labels[0, :30, :30] = 1
    cases[7][1][3, 60, 60] = 2
    sampler = Sampler(InMemory(cases), cropping(foreground=0.5), only())
    masks = np.array([sampler.example(i % 20, np.random.default_rng(i))[1] for i in range(400)])
    _, rows, columns = np.nonzero(masks == 2)
    assert 75 < len(rows) < 125
    assert min(np.ptp(rows), np.ptp(columns)) >= 8


@given(SEEDS, st.integers(0, 3), st.integers(8, 21))
def test_a_half_size_example_is_the_full_one_shrunk(seed, context, columns):
    plan = Plan(intensity=(STANDARD,), shape=(16, columns), crops=True, context=context)
    sampler = Sampler(InMemory([numbered((3, 30, 30))]), plan, only(flip_vertical=True))
    image, mask = sampler.example(0, np.random.default_rng(seed))
    small, small_mask = sampler.example(0, np.random.default_rng(seed), half_size=True)
    assert small.shape == (*small_mask.shape, 2 * context + 1)
    assert small_mask.shape == (8, (columns + 1) // 2)
    if columns % 2 == 0:
        means = image.reshape(8, 2, columns // 2, 2, -1).mean((1, 3))
        np.testing.assert_allclose(small, means, atol=0.5)
        is_own = mask.reshape(8, 2, -1, 2) == small_mask[:, None, :, None]
        assert is_own.any((1, 3)).all()
