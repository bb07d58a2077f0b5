"""Makes small DICOM files with pydicom."""

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

LPS = np.diag([-1.0, -1, 1, 1])


def dataset(**attributes):
    content = Dataset()
    content.update(attributes)
    return content


def save_dicom(path, pixels, **attributes):
    """Saves (rows, columns), or (frames, rows, columns), as an axial MR image of 1 mm pixels."""
    content = dataset(SOPClassUID=uid.MRImageStorage, SeriesInstanceUID="1.2.3", PixelSpacing=[1, 1], SliceThickness=1)
    content.file_meta, content.ImageOrientationPatient = FileMetaDataset(), [1, 0, 0, 0, 1, 0]
    content.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 8 * pixels.itemsize)
    content.update(attributes)
    path.parent.mkdir(parents=True, exist_ok=True)
    content.save_as(path, enforce_file_format=True)
    return path


def save_slices(folder, volume, each=lambda index: {}, **attributes):
    """Saves (x, y, z) voxels as a series, whose affine is LPS."""
    for index, plane in enumerate(volume.T):
        own = {"ImagePositionPatient": [0, 0, index], **attributes, **each(index)}
        save_dicom(folder / f"IM{index:03}.dcm", plane.astype(np.uint16), **own)
    return folder
