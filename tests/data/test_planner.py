import json

import nibabel
import numpy as np
import pytest
from PIL import Image

import hst_jax
from hst_jax import metrics, models
from hst_jax.cli import main
from hst_jax.config.hardware import open_keys
from hst_jax.config.models import logit_stride
from hst_jax.config.plan import STANDARD
from hst_jax.config.settings import Settings
from hst_jax.data.working import working_levels
from hst_jax.models.registry import spec_of
from hst_jax.training.planning import planned
from tests.data import shapes_to_learn as sets
from tests.data.builders import load, samples


def plan_for(root, *keys, spec="custom", model=None):
    keys = ("data.duplicate_threshold=1", *keys)
    config = hst_jax.get_config(spec, [f"--config.{key}" for key in (f"data.root={root}", *keys)])
    settings = Settings.from_dict(config.to_dict())
    still_open = open_keys(config)
    if model:  # as `train` takes it
        settings = settings.with_keys({"model": spec_of(model)})
        still_open = {key for key in still_open if not key.startswith("model")}
    return planned(settings, still_open, hst_jax.load_data(config)).settings


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    return sets.blobs(tmp_path_factory.mktemp("blobs"))


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    return sets.lines(tmp_path_factory.mktemp("lines"))


def test_large_objects_get_the_pretrained_model_whole_with_every_flip(blobs):
    settings = plan_for(blobs)
    assert settings.model == hst_jax.get_config("kvasir:best,cpu").model.to_dict()
    assert (settings.plan.crops, settings.plan.intensity) == (False, ())
    assert len(settings.augment.flips) == 3
    assert settings.train.minutes == 15


def test_the_pretrained_models_recipe_stays_with_it(blobs, lines):
    best, preset = plan_for(blobs), hst_jax.get_config("kvasir:best,cpu")
    assert best.train.half_size == preset.train.half_size > 0
    assert best.augment.hue == preset.augment.hue > Settings().augment.hue
    assert plan_for(lines, spec="custom:best").train.half_size == 0
    assert plan_for(lines, "data.size=320", spec="custom:best").train.half_size == 0
    assert plan_for(blobs, "data.size=128").train.half_size == 0
    unet = plan_for(blobs, "model.pretrained=")
    assert (unet.train.half_size, unet.augment.blur) == (0, 0)


def test_a_given_module_has_no_level_frozen_and_sees_one_size(blobs):
    train = plan_for(blobs, model=models.MultiTransformerUNet(pretrained="some/swin")).train
    assert (train.level_rates, train.half_size, train.optimizer) == ((), 0, "adamw")


def test_oblong_images_keep_their_ratio(tmp_path):
    rows, columns = plan_for(sets.blobs(tmp_path, (160, 400))).plan.shape
    assert columns / rows == pytest.approx(2.5, rel=0.15)


@pytest.mark.parametrize("model", ["", "hst_mrf", "mt_unet"])
def test_thin_structures_get_crops_at_a_resolution_that_holds_them(lines, model):
    settings = plan_for(lines, spec=f"custom:{model}")
    assert settings.model["name"] == (model or "unet")
    assert settings.plan.crops
    truth = Image.open(lines / "masks/0.png").point(lambda label: 255 * label)
    side = round(400 * settings.plan.zoom / logit_stride(settings.model))
    shrunk = truth.resize((side, side), Image.BOX).resize((400, 400), Image.BILINEAR)
    assert metrics.dice(np.asarray(shrunk) > 127, np.asarray(truth)) > 0.9


@pytest.mark.parametrize("labels", [(1, 2), (1, 0), (1, 1)])
def test_a_class_is_never_mirrored_into_its_twin(tmp_path, labels):
    flips = plan_for(sets.lungs(tmp_path, labels=labels)).augment.flips
    assert any(1 in axes for axes in flips) == (labels == (1, 1))


def test_one_tissue_reads_the_same_in_every_ct_slice(tmp_path):
    root = sets.ct_slices(tmp_path)
    plan = plan_for(root, "plan.shape=128,128").full_plan
    dataset = load(root, duplicate_threshold=1)
    means = [
        working_levels(sample.scan(), plan)[0][sample.mask() > 0].mean() / 65535
        for sample in dataset.splits["train"]
    ]
    assert np.ptp(means) < 0.01
    assert np.mean(means) == pytest.approx(0.5, abs=0.05)


def test_ct_gets_one_window_and_mr_a_rule_for_each_volume(tmp_path):
    assert plan_for(sets.volumes(tmp_path / "mr")).plan.intensity == (STANDARD,)
    ((low, high),) = plan_for(sets.volumes(tmp_path / "ct", is_ct=True)).plan.intensity
    assert -100 < low < 30 < 90 < high < 200


@pytest.mark.parametrize(
    ("spacing", "axis", "context"), [((1, 1, 1), 0, 3), ((1, 1, 3), 0, 1), ((3, 1, 1), 2, 1)]
)
def test_volumes_are_sliced_as_they_were_acquired(tmp_path, spacing, axis, context):
    plan = plan_for(sets.volumes(tmp_path, spacing)).plan
    assert (plan.axis, plan.context, plan.spacing) == (axis, context, (1, 1))


def test_a_key_that_is_set_wins_even_at_its_presets_value(lines, tmp_path):
    default = hst_jax.get_config("custom").train.learning_rate
    settings = plan_for(lines, f"train.learning_rate={default}", "plan.zoom=0.5", "train.steps=7")
    train = settings.train
    assert (train.learning_rate, settings.plan.zoom, train.steps, train.minutes) == (
        default,
        0.5,
        7,
        0,
    )
    settings = plan_for(sets.lungs(tmp_path), "augment.flip_horizontal=true")
    assert settings.augment.flip_horizontal
    assert "you set augment.flip_horizontal" in " ".join(settings.reasons)


def test_the_printed_keys_of_a_planned_u_net_can_be_set(lines, blobs):
    planned_model = plan_for(lines).model
    assert plan_for(lines, "model.width=6").model == planned_model | {"width": 6, "widest": 24}
    assert plan_for(lines, "model.patch=4").model["patch"] == 4
    assert plan_for(blobs, "model.name=unet").model == plan_for(blobs, spec="custom:unet").model


def test_a_given_size_is_the_square_of_a_whole_picture(lines):
    plan = plan_for(lines, "data.size=320").full_plan
    assert (plan.shape, plan.crops, plan.intensity) == ((320, 320), False, ())


def test_without_pretrained_weights_the_model_is_one_that_needs_none(blobs):
    assert plan_for(blobs, "model.pretrained=").model == plan_for(blobs, spec="custom:unet").model


@pytest.mark.parametrize("spec", ["kvasir", "covid_ct:best,cpu", "demo"])
def test_a_papers_config_leaves_nothing_to_the_plan(spec):
    assert not open_keys(hst_jax.get_config(spec))


def test_check_shows_the_plan_that_training_takes(lines, tmp_path, capsys):
    assert main(["check", f"--data={lines}", f"--out={tmp_path}", "--config.train.minutes=2"]) == 0
    shown, settings = capsys.readouterr().out, plan_for(lines, "train.minutes=2")
    plan, flat = json.loads((tmp_path / "check.json").read_text())["plan"], settings.flat()
    for decision in plan.values():
        assert decision["reason"] in " ".join(shown.split())
        assert decision["keys"] == json.loads(json.dumps({k: flat[k] for k in decision["keys"]}))


def test_oblique_stacks_are_each_sliced_as_acquired(tmp_path):
    sets.volumes(tmp_path / "a", (3, 1, 1), count=6)
    sets.volumes(tmp_path / "b", (1, 3, 1), count=6)
    plan = plan_for(tmp_path, "data.use_groups=false").full_plan
    cases = samples(load(tmp_path, duplicate_threshold=1, use_groups=False))
    assert {len(working_levels(case.scan(), plan)) for case in cases} == {30 // 3, 28 // 3}


def rescaled(root, change):
    for path in (root / "images").iterdir():
        image, mask = (nibabel.load(root / kind / path.name) for kind in ("images", "labels"))
        values = change(image.get_fdata(), mask.get_fdata()).astype("f4")
        nibabel.save(nibabel.Nifti1Image(values, image.affine), path)
    return root


def foreground_levels(root):
    plan, case = plan_for(root).full_plan, load(root, duplicate_threshold=1).splits["train"][0]
    return working_levels(case.scan(), plan)[case.mask() > 0] / 65535


def test_a_hot_spot_is_not_clipped_to_white(tmp_path):
    def hot(values, mask):
        values.flat[np.flatnonzero(mask)[:10]] *= np.linspace(3, 12, 10)
        return values

    assert np.mean(foreground_levels(rescaled(sets.volumes(tmp_path), hot)) == 1) < 0.005


def test_a_ct_that_is_not_in_hounsfield_units_keeps_its_contrast(tmp_path):
    root = rescaled(sets.volumes(tmp_path, is_ct=True), lambda values, _: values / 2000 + 0.5)
    for kind in ("images", "labels"):
        for path in (root / kind).rename(root / f"{kind}Tr").iterdir():
            path.rename(str(path).replace(".nii", "_0000.nii" if kind == "images" else ".nii"))
    (root / "dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}}))
    assert plan_for(root).plan.intensity != (STANDARD,)
    assert np.ptp(foreground_levels(root)) > 0.4


def test_an_epoch_of_volumes_counts_their_slices(tmp_path):
    train = plan_for(sets.volumes(tmp_path), "train.epochs=100", "train.batch_size=8").train
    assert train.length(8) == 100 * 8 * 8 / 8  # eight cases of eight slices


def test_bare_arrays_are_sliced_across_their_thin_side(tmp_path):
    for path in sets.volumes(tmp_path / "nifti").glob("*/*"):
        (tmp_path / "arrays" / path.parent.name).mkdir(parents=True, exist_ok=True)
        name = path.name.removesuffix(".nii.gz")
        np.save(tmp_path / "arrays" / path.parent.name / name, nibabel.load(path).get_fdata())
    assert plan_for(tmp_path / "arrays").plan.axis == 2
