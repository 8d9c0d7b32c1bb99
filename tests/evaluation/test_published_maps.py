"""PraNet's and Inf-Net's published maps must score their known values, to the last digit."""

import pytest

PRANET = ("predictions/pranet-clinicdb", "CVC-ClinicDB/Ground Truth")
INFNET = ("predictions/infnet-covid-ct", "covid-ct/test/masks")


@pytest.mark.parametrize(
    ("folders", "flag", "expected"),
    [
        (
            PRANET,
            "--protocol=pranet",
            "n 62 dice .899 iou .849 s_measure .936 weighted_f .896 max_e_measure .979 mae .009",
        ),
        (PRANET, "--protocol=standard", "n 62 dice .9053 iou .8576 hd95 11.92"),
        (PRANET, "--hd95-rule=monai", "n 62 hd95 12.63"),
        (INFNET, "--protocol=pranet", "n 48 dice .682 s_measure .781 mae .082"),
        (INFNET, "--protocol=standard", "n 48 dice .7377 iou .5991 hd95 32.83"),
        (INFNET, "--hd95-rule=monai", "n 48 hd95 40.25"),
    ],
)
def test_published_maps(real_data, run_eval, folders, flag, expected):
    predictions, truth = (real_data / folder for folder in folders)
    metrics = run_eval(f"--predictions={predictions}", f"--truth={truth}", "--only-predicted", flag)
    values = dict(zip(expected.split()[::2], expected.split()[1::2], strict=True))
    assert metrics["n"] == int(values.pop("n"))
    for name, text in values.items():
        assert round(metrics[name]["mean"], len(text.partition(".")[2])) == float(text), name
