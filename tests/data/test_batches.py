import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hst_jax.config.augmentation import Augmentation
from hst_jax.config.plan import Plan
from hst_jax.data.augment import augment
from hst_jax.data.pipeline import training_batches
from hst_jax.data.sampling import Sampler
from tests.data.in_memory import InMemory, only

SEEDS = st.integers(0, 2**32 - 1)
DEFAULT = Augmentation()
FLIPS = {"flip_horizontal": True, "flip_vertical": True, "quarter_turns": True}


def painted():
    """An image whose first two channels draw its classes 1 and 2, and its third the ignored."""
    mask = np.zeros((48, 48), np.uint8)
    mask[8:20, 10:36], mask[26:42, 12:22], mask[28:38, 30:40] = 1, 2, 255
    return (mask[..., None] == [1, 2, 255]) * np.uint8(255), mask


@given(SEEDS)
def test_image_and_mask_move_together(seed):
    motion = only(**FLIPS, rotation=180, scale=0.4, shift=0.2, elastic=0.1)
    image, mask = augment(*painted(), motion, np.random.default_rng(seed))
    drawn = mask[..., None] == [1, 2, 255]
    assert set(np.unique(mask)) <= {0, 1, 2, 255}
    assert drawn[image > 0.8 * 255].all()
    assert not drawn[image < 0.2 * 255].any()


@given(st.booleans(), st.booleans(), st.booleans())
def test_the_stored_flips_are_those_that_training_draws(horizontal, vertical, turns):
    image, mask = painted()
    limits = only(flip_horizontal=horizontal, flip_vertical=vertical, quarter_turns=turns)
    drawn = {augment(image, mask, limits, np.random.default_rng(i))[1].tobytes() for i in range(60)}
    seen = [axes for axes in [(0,), (1,), (0, 1)] if np.flip(mask, axes).tobytes() in drawn]
    assert list(limits.flips) == seen


@pytest.mark.parametrize("key", ["gamma", "blur", "noise", "elastic"])
def test_a_further_change_strikes_some_examples_and_only_bending_moves_the_mask(key):
    image, mask = painted()
    image = np.tile(image // 2 + 60, 2)
    limits = only(**{key: 1.0 if key == "blur" else 0.1})
    drawn = [augment(image, mask, limits, np.random.default_rng(i)) for i in range(100)]
    assert 8 < sum((each != image).any() for each, _ in drawn) < 35
    assert any((each != mask).any() for _, each in drawn) == (key == "elastic")


def test_flips_and_turns_give_the_eight_exact_symmetries():
    image, mask = painted()
    symmetries = {np.rot90(m, k).tobytes() for m in (mask, mask.T) for k in range(4)}
    drawn = [augment(image, mask, only(**FLIPS), np.random.default_rng(i)) for i in range(80)]
    assert {mask.tobytes() for _, mask in drawn} == symmetries


@pytest.mark.parametrize(("dtype", "channels"), [("u1", 3), ("u2", 1), ("u2", 3)])
@given(seed=SEEDS)
def test_colour_changes_of_greys_follow_the_formula_and_never_wrap(dtype, channels, seed):
    _, mask = painted()
    white = np.iinfo(dtype).max
    grey = np.linspace(0, white, 48 * 48).astype(dtype).reshape(48, 48, 1).repeat(channels, -1)
    recolour = only(brightness=0.3, contrast=0.3, saturation=0.3, hue=0.1)
    image, moved = augment(grey, mask, recolour, np.random.default_rng(seed))
    np.testing.assert_array_equal(moved, mask)
    _, brightness, contrast = np.random.default_rng(seed).uniform(0.7, 1.3, 3)
    expected = brightness * (contrast * grey + (1 - contrast) * grey.mean())
    assert (image.dtype, image.shape) == (grey.dtype, grey.shape)
    np.testing.assert_allclose(image, expected.clip(0, white), atol=1)


def sampler(augmentation):
    image, _ = painted()
    cases = [(image[None], np.full((1, 48, 48), i, np.uint8)) for i in range(10)]
    return Sampler(InMemory(cases), Plan(shape=(48, 48)), augmentation)


def batches(augmentation, steps, slots, seed=0):
    return list(training_batches(sampler(augmentation), seed, 4, steps, slots))


def test_each_epoch_holds_every_example_once_in_a_new_order():
    order = np.concatenate([b["mask"][:, 0, 0] for b in batches(only(), range(5), range(4))])
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert list(order[:10]) != list(order[10:])


def test_an_example_depends_only_on_seed_step_and_slot():
    whole = batches(DEFAULT, range(6), range(4))
    (part,) = batches(DEFAULT, range(5, 6), range(2, 4))
    for key in ("image", "mask"):
        np.testing.assert_array_equal(part[key], whole[5][key][2:])
    assert (batches(DEFAULT, range(5, 6), range(2, 4), seed=1)[0]["image"] != part["image"]).any()


def test_the_first_steps_are_at_half_size_wherever_a_run_resumes():
    stream = training_batches(sampler(DEFAULT), 0, 4, range(1, 5), range(2, 4), half_size_steps=3)
    assert [batch["mask"].shape for batch in stream] == [(2, 24, 24)] * 2 + [(2, 48, 48)] * 2


def test_batches_are_placed_before_they_are_asked_for():
    placed = threading.Semaphore(0)
    stream = training_batches(
        sampler(DEFAULT), 0, 2, range(9), range(2), lambda _: [placed.release()]
    )
    next(stream)
    assert all(placed.acquire(timeout=60) for _ in range(3))
    stream.close()
