"""Small volumes in the forms that users have, written without the package."""

import nibabel
import numpy as np
import pydicom
import pydicom.uid

from tests.data.builders import write_dicom

SHAPE, SPACING = (10, 20, 24), (2.5, 0.8, 0.6)  # slices, rows, columns
# Of an array in the standard orientation, transposed as NIfTI has it: to the left, back and head.
AFFINE = np.array([[-0.6, 0, 0, 7], [0, -0.8, 0, 9], [0, 0, 2.5, -30], [0, 0, 0, 1]])


def volume(seed):
    """Noise in CT's range, and labels 1 and 2 whose extent tells the seed."""
    values = np.random.default_rng(seed).integers(-1000, 1500, SHAPE, np.int16)
    labels = np.zeros(SHAPE, np.uint8)
    labels[2:6, 3:9, 4:12] = 1
    labels[6, 3:9, 4 : 6 + seed] = 2
    return values, labels


def write_nifti(path, values, affine=AFFINE, **options):
    """Any channels come last."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = np.swapaxes(values, 0, 2)
    nibabel.Nifti1Image(stored, affine, **{"dtype": values.dtype} | options).to_filename(path)
    return path


def write_series(folder, values, places=None, series="1.2.3", **attributes):
    """Neither the files' names nor their numbers follow the positions."""
    order = np.random.default_rng(0).permutation(len(values))
    for index in range(len(values)) if places is None else places:
        write_dicom(
            folder / f"{series}.{order[index]}.dcm",
            (values[index] + 1024).astype(np.uint16),
            **{
                "SOPClassUID": pydicom.uid.CTImageStorage,
                "Modality": "CT",
                "SeriesInstanceUID": series,
                "InstanceNumber": int(order[index]),
                "ImagePositionPatient": [-7, -9, -30 + 2.5 * index],
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "PixelSpacing": [0.8, 0.6],
                "RescaleIntercept": -1024,
                "RescaleSlope": 1,
            }
            | attributes,
        )
    return folder


def write_rtstruct(path):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = pydicom.uid.RTStructureSetStorage, "1.2.9"
    file.Modality = "RTSTRUCT"
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, implicit_vr=True, enforce_file_format=True)
