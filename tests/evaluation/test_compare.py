import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hst_jax.cli import main
from hst_jax.evaluation.report.tables import Table
from hst_jax.io.spreadsheet import read_csv, write_csv
from tests.evaluation.drawing import bar, folder_flags

NAMES = ["=1+1", "007", "a", "b", "c"]
TRUTHS = dict.fromkeys(NAMES, bar(0, 20))
HALF_RIGHT = dict.fromkeys(NAMES, bar(10, 30))


@pytest.fixture
def evaluation(tmp_path, run_eval):
    def make(name, predictions, *flags, truths=TRUTHS):
        run_eval(*folder_flags(tmp_path / f"{name} files", predictions, truths), *flags, out=name)
        return str(tmp_path / name)

    return make


@pytest.fixture
def compared(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["compare", *arguments]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("protocol", ["standard", "pooled"])
def test_difference_interval_and_p_by_hand(evaluation, compared, protocol):
    half = evaluation("half", HALF_RIGHT, f"--protocol={protocol}")
    right = evaluation("right", TRUTHS, f"--protocol={protocol}")
    text = compared(half, right, half, "--metrics=dice", "--format=csv")
    better, same = csv.DictReader(io.StringIO(text))
    assert better["protocol"] == protocol
    figures = [float(better[key]) for key in ("difference", "low", "high", "p", "p_holm")]
    assert figures == pytest.approx([0.5, 0.5, 0.5, 2 / 32, 4 / 32])
    assert (float(same["difference"]), float(same["p"])) == (0, 1)


@pytest.mark.parametrize("protocol", ["standard", "pooled"])
def test_seeds_fill_the_paths_and_their_spread_counts(evaluation, compared, tmp_path, protocol):
    # Both patients are alike, so all chance is in the seeds, unless slices were resampled.
    truths = {f"p{patient}_{size}": bar(0, size) for patient in range(2) for size in (10, 30)}
    shifts = {"a": [9, 8, 6], "b": [1, 4, 5]}
    for method, by_seed in shifts.items():
        for seed, shift in enumerate(by_seed):
            shifted = {name: bar(shift, shift + int(name[3:])) for name in truths}
            flags = f"--protocol={protocol}", r"--group-pattern=(p\d)"
            evaluation(f"{method}-{seed}", shifted, *flags, truths=truths)
    arguments = [f"{tmp_path}/{method}-{{seed}}" for method in shifts] + ["--seeds=0, 1, 2"]
    (row,) = read_csv(compared(*arguments, "--metrics=dice", "--format=csv"))

    loss_per_shift = {"standard": (1 / 10 + 1 / 30) / 2, "pooled": 2 / 40}[protocol]
    before, after = ([1 - shift * loss_per_shift for shift in own] for own in shifts.values())
    test = stats.ttest_rel(after, before)
    expected = [sum(before) / 3, sum(after) / 3, *test.confidence_interval(), test.pvalue]
    found = [float(row[key]) for key in ("baseline_score", "score", "low", "high", "p")]
    assert found == pytest.approx(expected, abs=1e-5)
    assert "over seeds and 2 groups" in compared(*arguments)


def test_one_run_does_not_pass_for_two_seeds(evaluation, compared, refusal, tmp_path):
    for seed in range(2):
        evaluation(f"half-{seed}", HALF_RIGHT)
        evaluation(f"right-{seed}", TRUTHS)
    half, right = (f"{tmp_path}/{method}-{{seed}}" for method in ("half", "right"))
    assert "half-1 have the same Dice" in refusal("compare", right, half, "--seeds=0,1")
    assert "+0.0000" in compared(right, right, "--seeds=0,1")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["a-{seed}", "b-{seed}"], "Add the seeds"),
        (["a-{seed}", "b", "--seeds=0,1"], "b has no {seed}"),
        (["a-{seed}", "b-{seed}", "--seeds=3"], "at least two seeds"),
        (["a-{seed}", "b-{seed}", "--seeds=0,1,1"], "each once"),
        (["a-{seed}", "b-{seed}", "--seeds=0,1"], "a-0 is not an evaluation"),
    ],
)
def test_mistaken_seeds_are_refused(refusal, arguments, expected):
    assert expected in refusal("compare", *arguments)


def test_groups_known_to_one_side_are_used(evaluation, compared):
    truths = {f"{patient}{slice_}": bar(0, 20) for patient in "ab" for slice_ in range(4)}
    first = evaluation("first", dict.fromkeys(truths, bar(10, 30)), truths=truths)
    second = evaluation("second", truths, "--group-pattern=^(.)", truths=truths)
    (row,) = read_csv(compared(first, second, "--metrics=dice", "--format=csv"))
    assert float(row["p"]) == 2 / 4


def test_names_stay_text_in_markdown_and_latex(evaluation, compared):
    folders = evaluation("half", HALF_RIGHT), evaluation("50%_a&b|<i>", TRUTHS)
    assert r"50%\_a\&b\|\<i\>" in compared(*folders)
    latex = compared(*folders, "--format=latex")
    assert r"50\%\_a\&b\textbar{}\textless{}i\textgreater{}" in latex
    assert "standard" in latex.splitlines()[2]


@pytest.mark.parametrize(
    ("flags", "truths", "expected"),
    [
        (["--protocol=pooled"], TRUTHS, "protocol: standard against pooled"),
        (["--hd95-rule=monai"], TRUTHS, "hd95_rule"),
        (["--spacing=2"], TRUTHS, "px against mm"),
        ([], {name: TRUTHS[name] for name in NAMES[:-1]}, "only one has c"),
        ([], {**TRUTHS, "b": bar(0, 21)}, "other true masks for b"),
    ],
)
def test_unlike_evaluations_are_refused(evaluation, refusal, flags, truths, expected):
    second = evaluation("second", truths, *flags, truths=truths)
    assert expected in refusal("compare", evaluation("first", TRUTHS), second)


def test_missing_or_damaged_folders_are_named(tmp_path, evaluation, refusal):
    first = evaluation("first", TRUTHS)
    assert "at least two" in refusal("compare", first)
    assert "no metrics.json" in refusal("compare", first, tmp_path)
    table = tmp_path / "first/per_image.csv"
    table.write_text("\n".join(table.read_text().splitlines()[:-1]))
    assert "4 rows for 5 images" in refusal("compare", first, first)


@given(st.text(alphabet="=+-@'\"\t\r\n, a1é"))
def test_any_name_survives_csv_and_never_starts_a_formula(name):
    text = write_csv(["id", "score"], [{"id": name, "score": -1.5}])
    assert read_csv(text) == [{"id": name, "score": "-1.5"}]
    cell = list(csv.reader(io.StringIO(text, newline="")))[1][0]
    assert not cell.startswith(("=", "+", "-", "@", "\t", "\r"))


def test_latex_runs_no_command_from_a_cell_or_note():
    latex = Table(["name"], [[r"\input{x}"]], ["a\n\\input{y}"]).render("latex")
    assert r"\textbackslash{}input\{x\}" in latex
    assert not any(line.startswith(r"\input") for line in latex.splitlines())


@pytest.mark.parametrize(
    ("of_images", "of_masks"),
    [("{}_0000", "{}"), ("IMG_{}", "{}_mask"), ("{}/images/0", "{}/masks/0"), ("{}", "drawn {}")],
)
def test_ids_of_images_pair_with_ids_of_masks(evaluation, compared, of_images, of_masks):
    is_renamed = of_masks.startswith("drawn")
    masks = {"a": bar(0, 20), "b": bar(0, 10 if is_renamed else 20), "c": bar(0, 30)}
    predictions = {"a": bar(0, 5), "b": bar(0, 10), "c": bar(0, 30)}

    def named(pattern, arrays):
        return {pattern.format(name): array for name, array in arrays.items()}

    folders = [
        evaluation(str(side), named(pattern, predictions), truths=named(pattern, masks))
        for side, pattern in enumerate((of_images, of_masks))
    ]
    (row,) = read_csv(compared(*folders, "--metrics=dice", "--format=csv"))
    assert [float(row[key]) for key in ("n", "low", "high")] == [3, 0, 0]


@pytest.mark.parametrize("format", ["markdown", "csv", "latex"])
def test_tables_hold_no_more_of_a_path_than_tells_it_apart(evaluation, compared, format):
    folders = evaluation("half/eval", HALF_RIGHT), evaluation("whole/eval", TRUTHS)
    table = compared(*folders, f"--format={format}")
    assert all(name in table for name in ("half/eval", "whole/eval"))
    assert "/half" not in table
    assert "/whole" not in table
