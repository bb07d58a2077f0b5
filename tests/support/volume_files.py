"""Small volumes with known voxels, and their headers."""

import zlib

import nibabel as nib
import numpy as np

from tachyvox.case import Source

VOXELS = np.random.default_rng(0).integers(-1000, 3000, (9, 10, 11)).astype(np.int16)
AFFINE = np.array([[0, -1.6, 1.8, 10], [0.5, 0, 0, -20], [0, 1.2, 2.4, 30], [0, 0, 0, 1]])
NRRD = """NRRD0004
type: short
dimension: 3
space: right-anterior-superior
sizes: 9 10 11
space directions: (0,0.5,0) (-1.6,0,1.2) (1.8,0,2.4)
kinds: domain domain domain
endian: big
encoding: raw
space origin: (10,-20,30)
"""
META = """ObjectType = Image
NDims = 3
BinaryData = True
BinaryDataByteOrderMSB = True
CompressedData = {compressed}
TransformMatrix = 0 -1 0 0.8 0 0.6 -0.6 0 0.8
Offset = -10 20 30
ElementSpacing = 0.5 2 3
DimSize = 9 10 11
ElementType = MET_SHORT
"""


def save(path):
    """The same scan in each format, made without the code under test."""
    data, raw = VOXELS.astype(">i2").tobytes("F"), path.with_name("data.raw")
    meta = META.format(compressed=path.stem == "zipped")
    if path.stem == "zipped":
        data = zlib.compress(data)
        meta += f"CompressedDataSize = {len(data)}\n"
    header = {
        ".nrrd": NRRD + "\n",
        ".nhdr": NRRD + "data file: data.raw\n",
        ".mha": meta + "ElementDataFile = LOCAL\n",
        ".mhd": meta + "ElementDataFile = data.raw\n",
    }.get(path.suffix)
    if header is None:
        nib.save((nib.MGHImage if ".mg" in path.name else nib.Nifti1Image)(VOXELS, AFFINE), path)
    elif "data.raw" in header:
        path.write_text(header)
        raw.write_bytes(data)
    else:
        path.write_bytes(header.encode() + data)
    return Source(path)
