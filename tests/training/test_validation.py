import dataclasses
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import hst_jax
from hst_jax.runs.folder import Run
from hst_jax.runs.weights import FILE_NAME, load_weights, save_weights
from tests.training.running import train, write_data


@pytest.mark.full
def test_a_best_score_that_credited_empty_masks_does_not_outlive_a_resume(tmp_path):
    keys = write_data(tmp_path / "data", classes=3)
    for path in sorted((tmp_path / "data/masks").iterdir()):
        Image.open(path).point(lambda label: label % 2).save(path)
    keys |= {"data.classes": "0,1,2"}
    run = tmp_path / "run"
    train(run, keys)
    right = load_weights(run)
    scores = hst_jax.evaluate(run, split="validation")
    assert scores["dice"]["mean"] == pytest.approx(right.validation_dice, abs=1e-3)

    # As a run stopped at step 4, whose best weights so far predict nothing.
    blank = dataclasses.replace(right, variables=jax.tree.map(np.zeros_like, right.variables))
    save_weights(run / FILE_NAME, dataclasses.replace(blank, step=3, validation_dice=0.99))
    shutil.rmtree(run / "checkpoints/6")
    Run(run).write_history(Run(run).history()[:4])
    train(run, keys)
    assert load_weights(run).step == 6
