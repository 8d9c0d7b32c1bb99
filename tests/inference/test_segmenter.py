import dataclasses
import pickle
import threading

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, special

import hst_jax
from hst_jax import parallel, sharding
from hst_jax.data.working import working_levels
from hst_jax.errors import UserError
from hst_jax.inference import network, segmenter
from hst_jax.inference.prediction import Prediction
from hst_jax.inference.segmenter import Segmenter
from hst_jax.inference.upsampling import View
from hst_jax.io.scans import scan_from_array
from hst_jax.models.registry import build_model
from tests.inference.stored import THREE_CLASSES, photograph, random_weights, weights_file

sides = st.integers(1, 40)


@pytest.fixture(scope="module")
def model():
    return Segmenter([random_weights()])


def upsample(logits, shape):
    return special.logit(Prediction([View.of(logits)], shape).probabilities)


@given(sides, sides, sides, sides)
def test_upsampling_is_bilinear_with_half_pixel_centres(height, width, new_height, new_width):
    logits = np.random.default_rng(0).normal(size=(height, width, 1))
    centres = np.meshgrid(
        (np.arange(new_height) + 0.5) * height / new_height - 0.5,
        (np.arange(new_width) + 0.5) * width / new_width - 0.5,
        indexing="ij",
    )
    expected = ndimage.map_coordinates(logits[..., 0], centres, order=1, mode="nearest")
    np.testing.assert_allclose(upsample(logits, (new_height, new_width))[0], expected, atol=1e-4)


def test_logits_are_upsampled_before_the_threshold():
    prediction = Prediction([View.of(np.array([[[-1.0], [9.0]]]))], (1, 8))
    assert prediction.labels.tolist() == [[0, 0] + [1] * 6]


def test_prediction_is_the_plain_model_at_the_images_size(model, tmp_path):
    stored, pixels = random_weights(), photograph(0)
    square = working_levels(scan_from_array(pixels), stored.plan)[0]
    logits = jax.jit(build_model(stored.model, 2).apply)(stored.variables, square[None])[0]
    expected = special.expit(upsample(np.asarray(logits), (37, 53)))
    np.testing.assert_allclose(model.inspect(pixels).probabilities, expected, atol=1e-5)

    Image.fromarray(pixels).save(tmp_path / "a.png")
    labels = model.predict(tmp_path / "a.png")
    assert 0.05 < labels.mean() < 0.95
    np.testing.assert_array_equal(labels, model.predict(pixels))


@pytest.mark.parametrize("presets", ["unet", pytest.param("hst_mrf", marks=pytest.mark.full)])
def test_bits_depend_on_neither_batch_size_nor_device_count(monkeypatch, presets):
    images = [photograph(seed) for seed in range(5)]
    on_two = list(Segmenter([random_weights(presets)]).stream(images, batch_size=3))
    monkeypatch.setattr(sharding, "local_mesh", lambda: sharding.mesh_of(jax.devices()[:1]))
    on_one = Segmenter([random_weights(presets)]).stream(images, batch_size=1)
    for first, second in zip(on_two, on_one, strict=True):
        np.testing.assert_array_equal(first.probabilities, second.probabilities)


def test_an_accelerators_batches_give_each_image_its_own_result(model, monkeypatch):
    images = [photograph(seed) for seed in range(7)]
    monkeypatch.setattr(network, "windows_a_device", lambda plan: 3)
    batched = Segmenter([random_weights()])
    for image, together in zip(images, batched.stream(images), strict=True):
        np.testing.assert_array_equal(together.probabilities, batched.inspect(image).probabilities)
        alone = model.inspect(image).probabilities
        np.testing.assert_allclose(together.probabilities, alone, atol=1e-5)


@pytest.mark.parametrize("trained", ["float32", "bfloat16"])
@pytest.mark.parametrize("device", ["float32", "bfloat16"])
def test_bfloat16_needs_both_the_run_and_the_device(model, monkeypatch, trained, device):
    monkeypatch.setattr(sharding, "compute_dtype", lambda model: jax.numpy.dtype(device))
    rounded = Segmenter([dataclasses.replace(random_weights(), precision=trained)])
    ours, exact = (each.inspect(photograph(0)).probabilities for each in (rounded, model))
    assert np.array_equal(ours, exact) != (trained == device == "bfloat16")
    np.testing.assert_allclose(ours, exact, atol=0.05)


def test_mixed_sizes_are_streamed_through_one_program(monkeypatch):
    traced, taken = [], []

    def forward(variables, images):
        traced.append(images.shape)
        return images[..., :1]

    def images():
        for seed in range(7):
            taken.append(seed)
            yield photograph(seed, (20 + seed, 50 - seed))

    monkeypatch.setattr(segmenter, "forward_function", lambda *_: forward)
    stream = Segmenter([random_weights()]).stream(images(), batch_size=3)
    assert next(stream).labels.shape == (20, 50)
    assert len(taken) == 3
    assert [each.labels.shape for each in stream] == [(20 + n, 50 - n) for n in range(1, 7)]
    assert len(traced) == 1


def test_flips_average_the_four_mirror_images(model):
    pixels = photograph(1, (32, 32))
    views = [
        np.flip(model.inspect(np.flip(pixels, axes)).probabilities[0], axes)
        for axes in [(), 0, 1, (0, 1)]
    ]
    averaged = Segmenter([random_weights()], flips=True).inspect(pixels)
    np.testing.assert_allclose(averaged.probabilities[0], np.mean(views, axis=0), atol=1e-6)
    np.testing.assert_array_equal(averaged.labels, np.mean(views, axis=0) > 0.5)


def test_an_ensemble_averages_models_of_different_sizes(model, tmp_path):
    files = [weights_file(tmp_path / "a"), weights_file(tmp_path / "b", seed=1, size=24)]
    pixels = photograph(2)
    alone = [each.inspect(pixels).probabilities for each in (model, hst_jax.load(files[1]))]
    together = hst_jax.load(files).inspect(pixels)
    np.testing.assert_allclose(together.probabilities, np.mean(alone, axis=0), atol=1e-6)


def test_an_ensemble_of_different_tasks_is_refused(tmp_path):
    files = [weights_file(tmp_path / "a"), weights_file(tmp_path / "b", classes=THREE_CLASSES)]
    with pytest.raises(UserError, match="differ in classes"):
        hst_jax.load(files)


def test_confidence_and_uncertainty_by_hand():
    def of(*probabilities):
        return Prediction(
            [View.of(special.logit([probabilities])[..., None])], (1, len(probabilities))
        )

    assert of(0.9, 0.7, 0.01).confidence == pytest.approx(2 * 1.6 / (2 + 1.61), abs=5e-4)
    assert of(0.01, 0.4).confidence == pytest.approx(0.6, abs=5e-4)
    assert of(0.5, 0.25).uncertainty[0] == pytest.approx([1, 0.8113], abs=1e-4)


def test_weights_that_give_nan_give_no_empty_mask():
    stored = random_weights()
    damaged = jax.tree.map(lambda array: array * np.nan, stored.variables)
    with pytest.raises(UserError, match="not finite"):
        Segmenter([dataclasses.replace(stored, variables=damaged)]).predict(photograph(0))


def test_a_pickle_is_not_taken_for_weights(tmp_path):
    (tmp_path / "weights.safetensors").write_bytes(pickle.dumps(random_weights()))
    with pytest.raises(UserError, match="no safetensors"):
        hst_jax.load(tmp_path)


@pytest.mark.parametrize(("mode", "name"), [("P", "a.png"), ("CMYK", "a.jpg"), ("RGB", "a.png")])
def test_a_pil_image_is_read_as_its_file(model, tmp_path, mode, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(photograph(0)).convert(mode).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as image:
        np.testing.assert_array_equal(*(model.decode(x).shown() for x in (image, tmp_path / name)))


def test_each_core_runs_a_batch_and_the_order_is_kept(monkeypatch):
    both_running = threading.Barrier(2, timeout=30)

    def forward(variables, images):
        both_running.wait()
        return images[..., :1]

    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)
    monkeypatch.setattr(network, "jit_for_inference", lambda _: forward)
    compiled = network.CompiledNetwork(forward, random_weights().plan, np.float32)
    windows = np.random.default_rng(0).random((6 * compiled.batch_size, 4, 4, 3), np.float32)
    np.testing.assert_array_equal(list(compiled.logits({}, windows)), windows[..., :1])
