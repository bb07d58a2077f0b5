"""Checks that masks equal those of the `fastmri` package, and that scores and the loss agree with it to 1e-4.

The package would bring a whole training framework, so install only what is used, beside the environment:

    .venv/bin/pip install --no-deps --target build/peers fastmri==0.3.0 runstats scikit-image lazy_loader \\
        pandas python-dateutil requests urllib3 idna certifi charset_normalizer
    PYTHONPATH=build/peers .venv/bin/python benchmarks/fastmri_agreement.py

The exit status is 1 if anything disagrees.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from fastmri import evaluate
from fastmri.data.subsample import create_mask_for_mask_type
from fastmri.data.transforms import center_crop
from fastmri.losses import SSIMLoss
from scipy.ndimage import gaussian_filter

from tachyvox.augment.undersampling import MASK_TYPES, draw_mask, file_rng
from tachyvox.crop import square_crop
from tachyvox.formats.fastmri import read_reconstruction, write_reconstruction
from tachyvox.metrics.reconstruction import slice_sums, volume_scores
from tachyvox.networks.reconstruction import SsimLoss

TOLERANCE = 1e-4
WIDTHS = (63, 64, 96, 97, 203, 213, 320, 322, 368, 372, 396)
NAMES = (*(f"file{1000000 + 37 * n}.h5" for n in range(20)), "file_brain_AXT2_200_2000057.h5", "sujet é 1.h5")
SETTINGS = (([4], [0.08]), ([8], [0.04]), ([4, 8], [0.08, 0.04]), ([2, 3, 5], [0.16, 0.1, 0.06]))
VOLUME_SHAPES = ((3, 320, 320), (13, 96, 96), (5, 75, 48), (8, 33, 33))


def differing_masks(mask_type: str) -> int:
    differing = 0
    for columns, name, (accelerations, fractions) in itertools.product(WIDTHS, NAMES, SETTINGS):
        peer = create_mask_for_mask_type(mask_type, fractions, accelerations)
        expected, expected_lines = peer((1, 1, columns, 2), seed=tuple(map(ord, name)))
        mask, lines = draw_mask(columns, mask_type, accelerations, fractions, file_rng(name))
        differing += lines != expected_lines or not np.array_equal(mask, expected.flatten().bool().numpy())
    return differing


def volume_pair(shape: tuple[int, int, int], unit: float) -> tuple[np.ndarray, np.ndarray]:
    """A target whose slices differ in brightness, and a blurred, noisy prediction of it."""
    rng = np.random.RandomState(shape[0])
    target = np.abs(gaussian_filter(rng.randn(*shape), (0, 2, 2))) * np.linspace(0.2, 1, shape[0])[:, None, None]
    prediction = np.abs(gaussian_filter(target, (0, 0, 1.5)) + 0.01 * rng.randn(*shape))
    return (unit * prediction).astype(np.float32), (unit * target).astype(np.float32)


def score_differences(prediction: np.ndarray, target: np.ndarray, submission: Path) -> dict[str, float]:
    """Relative differences, with the prediction passing through a submission file that each side reads itself."""
    write_reconstruction(submission, prediction)
    maximum = float(square_crop(target).max())
    sums = [slice_sums(*pair, maximum) for pair in zip(read_reconstruction(submission), target, strict=True)]
    scores = volume_scores(sums, maximum)
    with h5py.File(submission) as file:
        squares = [center_crop(array, (target.shape[-1],) * 2) for array in (target, file["reconstruction"][()])]
    expected = {name: np.asarray(evaluate.METRIC_FUNCS[name.upper()](*squares)).item() for name in scores}

    x, y = torch.from_numpy(prediction), torch.from_numpy(target)
    scores["loss"] = SsimLoss()(x / y.max(), y / y.max()).item()
    expected["loss"] = SSIMLoss().double()(x[:, None].double(), y[:, None].double(), y.max()[None].double()).item()
    return {name: abs(scores[name] / expected[name] - 1) for name in scores}


def main() -> int:
    agreed = True
    for mask_type in MASK_TYPES:
        differing = differing_masks(mask_type)
        print(f"{mask_type:20} {differing} of {len(WIDTHS) * len(NAMES) * len(SETTINGS)} masks differ")
        agreed &= differing == 0
    with tempfile.TemporaryDirectory() as folder:
        pairs = itertools.starmap(volume_pair, itertools.product(VOLUME_SHAPES, (1e-5, 1.0, 1e3)))
        differences = [score_differences(*pair, Path(folder) / "volume.h5") for pair in pairs]
    for name in differences[0]:
        largest = np.max([volume[name] for volume in differences])
        print(f"{name:20} largest relative difference {largest:.1e} over {len(differences)} volumes")
        agreed &= bool(largest <= TOLERANCE)
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
