"""What `predict` takes for one case."""

from pathlib import Path

import numpy as np
import pytest

from hst_jax.errors import UserError
from hst_jax.io.cases import channel_names, find_cases, in_channel_order
from tests.data.builders import save
from tests.io.volumes import volume, write_nifti, write_rtstruct, write_series

VALUES = volume(0)[0]


def found(root, *model):
    return {
        id_: [path.name for path in source] if isinstance(source, tuple) else source.name
        for id_, source in find_cases([root], *model)
    }


def test_slices_are_a_series_only_for_a_model_of_volumes(tmp_path):
    folder = write_series(tmp_path / "p1", VALUES)
    assert len(found(tmp_path, False, 0)) == len(VALUES)
    write_rtstruct(tmp_path / "drawn/a.dcm")
    write_nifti(tmp_path / "case_0000.nii.gz", VALUES)
    assert found(tmp_path, True, 1) == {"case_0000": "case_0000.nii.gz", "p1": "p1"}
    assert find_cases(list(folder.iterdir()), True, 1) == [("p1", folder)]


def test_channel_files_are_one_case(tmp_path):
    for name in ("a_0001", "a_0000", "b/b_t2", "b/b_flair", "b/b_seg", "c/t2", "c/t1", "d_0000"):
        write_nifti(tmp_path / f"{name}.nii", VALUES)
    for name in ("e_0000", "e_0001"):  # two cases, each with its channels
        write_nifti(tmp_path / f"{name}.nii", np.stack([VALUES, VALUES], -1))
    assert found(tmp_path, True, 2) == {
        "a": ["a_0000.nii", "a_0001.nii"],
        "b": ["b_flair.nii", "b_t2.nii"],
        "c": ["t1.nii", "t2.nii"],
        **{name: f"{name}.nii" for name in ("d_0000", "e_0000", "e_0001")},
    }


def test_numbered_frames_stay_cases(tmp_path):
    for number in range(3):
        save(tmp_path / f"frame_{number:04}.png", np.zeros((8, 8, 3), np.uint8))
    assert len(found(tmp_path, False, 3)) == 3


def test_arrays_count_where_there_are_no_images(tmp_path):
    np.savez(tmp_path / "a.npz", image=VALUES)
    assert found(tmp_path, True, 1) == {"a": "a.npz"}
    write_nifti(tmp_path / "imagesTs/b_0000.nii", VALUES)
    assert found(tmp_path, True, 1) == {"b": "b_0000.nii"}


def test_channel_files_are_put_in_the_order_of_training_or_refused():
    def files(case, *names):
        return [Path(case, f"{case}_{name}.nii.gz") for name in names]

    trained = channel_names(files("smith", "FLAIR", "t1", "t1_gd"))
    assert "smith" not in " ".join(trained)
    right = files("jones", "flair", "t1", "t1_gd")
    assert in_channel_order(right[::-1], trained) == right
    numbered = files("jones", "0000", "0001", "0002")
    assert in_channel_order(numbered[::-1], trained) == numbered
    with pytest.raises(UserError, match="The model's channels are"):
        in_channel_order(files("jones", "flair", "pred", "t1"), trained)
