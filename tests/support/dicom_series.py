"""Small DICOM series with known voxels."""

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

STORED = np.random.default_rng(0).integers(0, 2000, (5, 16, 18)).astype(np.uint16)  # slices, rows, columns
NAMES = ["IM3", "1.2.840.7", "b.DCM", "a.ima", "0"]
AFFINE = [[-0.7, 0, 0, -10], [0, -0.5, 0, -20], [0, 0, 2.5, 30], [0, 0, 0, 1]]


def dataset(**attributes):
    content = Dataset()
    content.update(attributes)
    return content


def save(path, pixels, compressed=False, **attributes):
    content = dataset(SOPClassUID=uid.CTImageStorage, SeriesInstanceUID="1.2.3", Modality="CT")
    content.file_meta = FileMetaDataset()
    content.set_pixel_data(pixels, "MONOCHROME2", 16)
    content.update(attributes)
    if compressed:
        content.compress(uid.RLELossless)
    path.parent.mkdir(exist_ok=True)
    content.save_as(path, enforce_file_format=True)


def save_series(folder, prefix="", tilt_mm=0, slopes=(1,) * 5, **attributes):
    for index, name in enumerate(NAMES):
        save(
            folder / f"{prefix}{name}",
            STORED[index],
            ImagePositionPatient=[10, 20 + tilt_mm * index, 30 + 2.5 * index],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            PixelSpacing=[0.5, 0.7],
            RescaleSlope=slopes[index],
            RescaleIntercept=-1024,
            **attributes,
        )
