import dataclasses

import numpy as np
import pytest

import hst_jax
from hst_jax import metrics
from hst_jax.labels import IGNORE
from hst_jax.runs.cleanup import Cleanup
from hst_jax.runs.weights import load_weights
from hst_jax.training import cleanup
from hst_jax.training.cleanup import choose_cleanup
from tests.inference.test_lesions import predicted
from tests.training.running import results, train

ORGAN, SPECK = np.s_[2:12, 2:12], np.s_[20:23, 20:23]


def case(*parts, true=(ORGAN,)):
    """`parts` are places with their logits."""
    logits, truth = np.full((1, 30, 30, 1), -9.0), np.zeros((1, 30, 30), np.uint8)
    for place, logit in ((ORGAN, 9), *parts):
        logits[0][place] = logit
    for place in true:
        truth[0][place] = 1
    return predicted(logits), truth


def test_a_threshold_and_a_removal_gain_what_they_say():
    cases = [case((np.s_[12 : 13 + n % 3, 2:12], 0.6), (SPECK, 9)) for n in range(9)]
    chosen, gain = choose_cleanup(cases, 2)
    assert chosen == Cleanup(0.7, smallest=(16,))
    plain = np.mean([metrics.dice(each.labels, truth) for each, truth in cases])
    for each, truth in cases:
        views = [each.views[0]._replace(cleanup=chosen)]
        np.testing.assert_array_equal(dataclasses.replace(each, views=views).labels, truth)
    assert gain == pytest.approx(1 - plain)


def test_a_false_part_of_nearly_the_organs_size_leaves_only_the_largest():
    cases = [case((np.s_[20:29, 20:29], 9))] * 8
    assert choose_cleanup(cases, 2)[0] == Cleanup(single=(1,))


@pytest.mark.parametrize(("helped", "kept"), [(3, False), (4, False), (6, True)])
def test_a_gain_in_a_few_cases_may_be_luck(helped, kept):
    cases = [case((SPECK, 9))] * helped + [case()] * 4
    assert (choose_cleanup(cases, 2)[0] != Cleanup()) == kept


def test_no_true_lesion_is_given_up_for_dice():
    cases = [case((SPECK, 9))] * 20 + [case((SPECK, 9), true=(ORGAN, SPECK))]
    assert choose_cleanup(cases, 2) == (Cleanup(), 0)


def test_ignored_pixels_count_for_nothing():
    prediction, truth = case((SPECK, 0.6))
    truth[0][SPECK] = IGNORE
    assert choose_cleanup([(prediction, truth)] * 9, 2) == (Cleanup(), 0)


def test_noise_is_seldom_taken_for_a_gain():
    dice = np.random.default_rng(0).normal(0.8, 0.05, (200, 12, 9))
    assert 2 <= sum(cleanup._best(each, plain=4)[0] != 4 for each in dice) <= 20


@pytest.mark.full
def test_a_run_chooses_once_and_alike_after_a_kill(tmp_path, monkeypatch, capsys):
    keys = {"train.cleanup": True, "train.steps": 2, "train.validations": 1}
    monkeypatch.setattr(cleanup, "_FEWEST_CASES", 1)
    train(tmp_path / "whole", keys)
    assert capsys.readouterr().out.count("Clean-up, from") == 1
    with monkeypatch.context() as patch:
        patch.setattr(cleanup, "choose_cleanup", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(tmp_path / "killed", keys)
        hst_jax.resume(tmp_path / "whole")  # which has chosen already
    assert load_weights(tmp_path / "killed").cleanup is None
    hst_jax.resume(tmp_path / "killed")
    assert results(tmp_path / "killed") == results(tmp_path / "whole")
    stored = load_weights(tmp_path / "whole")
    assert isinstance(stored.cleanup, Cleanup)
    assert (stored.volumes, stored.pixel_type) == (False, "uint8")
