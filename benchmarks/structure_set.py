"""Time and peak memory for a generated CT of 512×512×200 voxels with 30 contoured structures, many of which overlap.

python benchmarks/structure_set.py [--folder FOLDER]

Each step runs in a process of its own. The time leaves out Python's start and the imports; the memory does not.
"""

import resource
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import fire
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from harness import tachyvox, workspace
from tachyvox.case import Query
from tachyvox.formats import dicom_seg, rtstruct
from tachyvox.formats.delineations import Drawn
from tachyvox.layouts import find_cases
from tachyvox.scans.reading import read_scan

SHAPE, STRUCTURES = (512, 512, 200), 30
WRITERS = {"rtstruct": rtstruct.write, "dicom_seg": dicom_seg.write}


def mask(index: int) -> np.ndarray:
    """Returns the body for 0, and else an organ somewhere within it."""
    rng = np.random.default_rng(index)
    centre, radii = rng.uniform((150, 180, 45), (360, 330, 155)), rng.uniform((15, 15, 10), (70, 70, 40))
    centre, radii = (centre, radii) if index else ((256, 256, 100), (230, 170, 900))
    x, y, z = (((np.arange(size) - at) / radius) ** 2 for size, at, radius in zip(SHAPE, centre, radii, strict=True))
    return (np.add.outer(y, x).astype(np.float32) < (1 - z).astype(np.float32)[:, None, None]).T


def write_series(folder: Path) -> None:
    folder.mkdir(parents=True)
    shared = {name: uid.generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    shared |= {"SOPClassUID": uid.CTImageStorage, "Modality": "CT", "PixelSpacing": [1, 1], "SliceThickness": 2}
    for index, body in enumerate(mask(0).T):
        image = Dataset()
        image.file_meta, image.ImageOrientationPatient = FileMetaDataset(), [1, 0, 0, 0, 1, 0]
        image.update({**shared, "ImagePositionPatient": [-256, -256, 2 * index]})
        image.set_pixel_data(np.where(body, np.arange(512) // 2, -1000).astype(np.int16), "MONOCHROME2", 16)
        image.save_as(folder / f"{index}.dcm", enforce_file_format=True)


def step(action: str, kind: str, folder: Path) -> None:
    started = time.perf_counter()
    if action == "write":
        drawn = [Drawn(f"organ {index}", index + 1, "#ff8000", partial(mask, index)) for index in range(STRUCTURES)]
        WRITERS[kind](folder / "labels.dcm", drawn, find_cases([folder], Query(False)).cases[0].images[0])
    else:
        read_scan(find_cases([folder], Query(True)).cases[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"{action} {kind}: {time.perf_counter() - started:.1f} s; peak {peak:.0f} MB resident.", flush=True)


def main(folder: str | None = None, action: str = "", kind: str = "") -> None:
    if action:
        return step(action, kind, Path(folder))
    work = workspace(folder)
    write_series(work / "ct")
    for kind in WRITERS:
        shutil.copytree(work / "ct", work / kind / "ct")
        for action in ("write", "read"):
            subprocess.run([sys.executable, __file__, work / kind, action, kind], check=True)
    checked = tachyvox("check", work / "rtstruct", watch=True)
    print(f"tachyvox check: {checked.seconds:.1f} s with its start; peak {checked.resident_mb:.0f} MB resident.")
    return None


if __name__ == "__main__":
    fire.Fire(main)
