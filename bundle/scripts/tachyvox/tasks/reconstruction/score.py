"""Scores slices where they are reconstructed, and volumes from their slices' sums, as validation and evaluation do."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, product
from pathlib import Path, PurePosixPath

import numpy as np
import torch

from tachyvox.case import Case, Item, Preprocessed
from tachyvox.crop import centre_crop, square_crop
from tachyvox.engine.evaluator import Results
from tachyvox.errors import UserError, counted, listing
from tachyvox.formats.fastmri import EXTENSIONS, KspaceHeader, read_reconstruction
from tachyvox.metrics.reconstruction import slice_sums, volume_scores
from tachyvox.networks.reconstruction import SsimLoss, ZeroFilled
from tachyvox.report.page import shown
from tachyvox.report.pictures import SIDE, THUMBNAIL_SIDE, Panel, thinned
from tachyvox.report.scores import HIGHER, LOWER, Row, Rows, Scoreboard, Scored
from tachyvox.tasks.base import Glance
from tachyvox.tasks.reconstruction.predict import Reconstructed
from tachyvox.tasks.reconstruction.preprocess import KspaceScan, KspaceStats
from tachyvox.tasks.reconstruction.sample import Masking

METRICS = {"ssim": HIGHER, "psnr": HIGHER, "nmse": LOWER}
ZERO_FILLED = tuple(f"zero_filled_{name}" for name in METRICS)
SCOREBOARD = Scoreboard(METRICS, ZERO_FILLED, reference_columns=("zero_filled_ssim",))

ERROR_GAIN = 5


@dataclass(frozen=True)
class TargetSlices:
    """The slices that a reconstruction is held against, with their k-space for the zero-filled baseline."""

    header: KspaceHeader
    masking: Masking
    indices: Sequence[int]
    read: Callable[[int], Preprocessed]


def slice_rows(prediction: Reconstructed, reference: TargetSlices) -> list[Row]:
    """Returns each slice's sums: processes exchange a few numbers, never an image."""
    rows, data_range = [], reference.header.square_maximum or 0.0
    for index, image in zip(reference.indices, prediction.images, strict=True):
        case = reference.read(index)
        zero_filled = ZeroFilled()(*reference.masking.measure(case).batched())[0].numpy()
        model, baseline = (slice_sums(one, case.arrays["target"], data_range) for one in (image, zero_filled))
        rows.append({"model": model, "zero_filled": baseline})
    return rows


def slice_loss(prediction: Reconstructed, reference: TargetSlices) -> float:
    """Returns training's loss for a single slice."""
    pair = prediction.images[0], reference.read(reference.indices[0]).arrays["target"]
    return float(SsimLoss()(*(torch.from_numpy(one / np.float32(reference.header.maximum or 1))[None] for one in pair)))


def volume_rows(results: Results) -> Scored:
    """Returns a row for each volume, from the sums of its slices, wherever those were reconstructed."""
    scored = []
    for _, grouped in groupby(results, key=lambda result: result[0].case.name):
        items, rows = zip(*grouped, strict=True)
        slices, data_range = list(chain(*rows)), items[0].stats.header.square_maximum
        model = volume_scores([one["model"] for one in slices], data_range)
        baseline = volume_scores([one["zero_filled"] for one in slices], data_range)
        scored.append((items[0].case, [{**model, **{f"zero_filled_{name}": one for name, one in baseline.items()}}]))
    return scored


def worst_slice(prediction: Reconstructed, reference: TargetSlices, rows: Rows) -> Glance:
    """Ranks a volume by its worst slice, since its slices are spread over the processes."""
    place = int(np.argmin(np.nan_to_num([row["model"].ssim for row in rows], nan=np.inf)))
    index, ssim, baseline = reference.indices[place], rows[place]["model"].ssim, rows[place]["zero_filled"].ssim

    def panels() -> list[Panel]:
        return comparison_panels(prediction.images[place], reference.read(index).arrays["target"], reference.header)

    return Glance(ssim, f"worst slice, {index}: SSIM {shown(ssim)}; zero-filled {shown(baseline)}", panels, index)


def read_stored(path: Path, item: Item[KspaceStats], masking: Masking) -> tuple[Reconstructed, TargetSlices]:
    """Reads a whole volume that any tool has reconstructed, and refuses one that cannot be scored."""
    volume, header = read_reconstruction(path), item.stats.header
    if len(volume) != header.slices:
        raise UserError(f"{path} has {counted(len(volume), 'slice')}, but {item.case.name} has {header.slices}.")
    if min(volume.shape[1:]) < (side := min(header.crop)):
        centre = f"its target's {side}×{side} centre"
        raise UserError(f"{path}: A reconstruction of {volume.shape[1:]} does not cover {centre}.")
    read = KspaceScan.of(item.case, header).preprocessed
    return Reconstructed(volume), TargetSlices(header, masking, range(header.slices), read)


def find_reconstructions(folder: Path, cases: Sequence[Case]) -> dict[str, Path]:
    """Finds each case's file by its name, or by its base name if that is unique. The knee leaderboard adds `_v2`."""
    if not folder.exists():
        raise UserError(f"predictions: {folder} does not exist.")
    bases = Counter(PurePosixPath(case.name).name for case in cases)

    def find(case: Case) -> Path | None:
        base = PurePosixPath(case.name).name
        if folder.is_file():
            return folder if len(cases) == 1 else None
        names = [case.name, *([base] if bases[base] == 1 else [])]
        paths = (folder / "".join(parts) for parts in product(names, ("", "_v2"), EXTENSIONS))
        return next((path for path in paths if path.is_file()), None)

    found = {case.name: find(case) for case in cases}
    if missing := [name for name, path in found.items() if path is None]:
        raise UserError(listing(f"{folder} has no NAME.h5 for these cases:", missing))
    return {name: path for name, path in found.items() if path}


def comparison_panels(image: np.ndarray, target: np.ndarray, header: KspaceHeader) -> list[Panel]:
    """Draws the scored square of the image, its target and their error. One scale lets a wrong brightness show."""
    target = square_crop(target)
    image = centre_crop(image, (len(target), len(target)))
    white = float(np.percentile(target, 99.8)) or header.square_maximum or 1.0
    return [
        _panel(image, header, "reconstruction", white),
        _panel(target, header, "target", white),
        _panel(np.abs(image - target), header, f"error ×{ERROR_GAIN}", white / ERROR_GAIN, heat=True),
    ]


def volume_panels(volume: np.ndarray, header: KspaceHeader) -> list[Panel]:
    """Returns up to three slices, for a contact sheet."""
    slices: Sequence[int] = sorted({len(volume) * quarter // 4 for quarter in (1, 2, 3)})
    white = float(np.percentile(volume[slices], 99.8))
    return [_panel(volume[index], header, f"slice {index}", white, side=THUMBNAIL_SIDE) for index in slices]


def _panel(
    image: np.ndarray, header: KspaceHeader, title: str, white: float, heat: bool = False, side: int = SIDE
) -> Panel:
    height, width = np.multiply(image.shape, header.pixel_size_mm or 1)
    return Panel(thinned(image, side)[None], width / height, title, window=(0, white), heat=heat, side=side)
