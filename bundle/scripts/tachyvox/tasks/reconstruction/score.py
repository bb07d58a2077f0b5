"""Scores slices where they are reconstructed, and volumes from their slices' sums, as validation and evaluation do."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from tachyvox.case import Case
from tachyvox.crop import centre_crop, square_crop
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.engine.procedure import DeviceNetwork, Procedure, Results, Review
from tachyvox.errors import UserError, listing
from tachyvox.formats.fastmri import EXTENSIONS, KspaceHeader, read_reconstruction
from tachyvox.metrics.bootstrap import defined_mean
from tachyvox.metrics.reconstruction import SliceSums, slice_sums, volume_scores
from tachyvox.networks.reconstruction import SsimLoss, ZeroFilled
from tachyvox.report.page import shown
from tachyvox.report.pictures import SIDE, THUMBNAIL_SIDE, Example, Panel, thinned
from tachyvox.report.scores import ScoreSheet, reviewed, sheet_of_means
from tachyvox.settings import Settings
from tachyvox.tasks.reconstruction.preprocess import SliceReader, read_entry
from tachyvox.tasks.reconstruction.sample import Masking, Measurement

METRICS = ("ssim", "psnr", "nmse", "zero_filled_ssim", "zero_filled_psnr", "zero_filled_nmse")

ERROR_GAIN = 5


@dataclass(frozen=True)
class SliceScore:
    """What processes exchange: a few numbers, never an image."""

    model: SliceSums
    zero_filled: SliceSums
    loss: float = math.nan


class Validation(Procedure):
    title = "Validation"

    def __init__(self, items: Sequence[Item], masking: Masking) -> None:
        self.items, self.masking = items, masking

    def load(self, item: Item) -> Preprocessed:
        return SliceReader()(item)

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> tuple[np.ndarray, Measurement, np.ndarray]:
        measurement = self.masking.measure(entry)
        return measurement.reconstructed_by(model), measurement, entry.arrays["target"]

    def finish(self, item: Item, prediction: Any, is_padding: bool) -> list[SliceScore]:
        image, measurement, target = prediction
        header: KspaceHeader = item.stats.header
        pair = (torch.from_numpy(one / np.float32(header.maximum or 1))[None] for one in (image, target))
        score = SliceScore(*_sums(image, measurement, target, header), float(SsimLoss()(*pair)))
        self._offer(item, item.slice or 0, score, image, target)
        return [score]

    def conclude(self, results: Results) -> dict[str, Any]:
        if not results:
            return {}
        volumes = [scores for _, scores in volume_rows(results)]
        losses = [score.loss for _, scores in results for score in scores]
        means = {name: defined_mean([volume[name] for volume in volumes]) for name in METRICS}
        return {**means, "loss": math.fsum(losses) / len(losses)}

    def review(self, results: Results, conclusion: Mapping[str, Any]) -> Review:
        return Review(*reviewed(_scored(results), METRICS))

    def _offer(self, item: Item, index: int, score: SliceScore, image: np.ndarray, target: np.ndarray) -> None:
        """A volume's slices are spread over the processes, so it is ranked by its worst one."""
        ssim, name = score.model.ssim, item.case.name
        caption = f"worst slice, {index}: SSIM {shown(ssim)}; zero-filled {shown(score.zero_filled.ssim)}"
        self.notes.offer(
            name, ssim, lambda: Example(name, caption, comparison_panels(image, target, item.stats.header)), index
        )


class ModelScoring(Validation):
    title = "Evaluation"

    def __init__(self, items: Sequence[Item], settings: Settings) -> None:
        super().__init__(items, Masking.of(settings))

    def load(self, item: Item) -> Preprocessed:
        entry = super().load(item)
        return Preprocessed(entry.arrays, {**entry.meta, "traits": item.stats.traits})

    def conclude(self, results: Results) -> dict[str, Any]:
        return {}

    def score_sheet(self, results: Results, group_by: Sequence[str] | None) -> ScoreSheet:
        return sheet_of_means(_scored(results), METRICS, group_by)


class FileScoring(ModelScoring):
    """An item is a whole volume here, as a file is."""

    def __init__(self, items: Sequence[Item], settings: Settings, files: Mapping[str, Path]) -> None:
        super().__init__(items, settings)
        self._files = files

    def load(self, item: Item) -> Preprocessed:
        path, slices = self._files[item.case.name], item.stats.header.slices
        volume = read_reconstruction(path)
        if len(volume) != slices:
            raise UserError(f"{path} has {len(volume)} slices, but {item.case.name} has {slices}.")
        if not np.isfinite(volume).all():
            raise UserError(f"{path} holds NaN or infinite values.")
        return Preprocessed({"volume": volume})

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> Any:
        return entry.arrays["volume"]

    def finish(self, item: Item, prediction: Any, is_padding: bool) -> list[SliceScore]:
        header, scores = item.stats.header, []
        for index, image in enumerate(prediction):
            entry = read_entry(item.case.images[0].path, index, header)
            try:
                scores.append(SliceScore(*_sums(image, self.masking.measure(entry), entry.arrays["target"], header)))
            except UserError as error:
                raise UserError(f"{self._files[item.case.name]}: {error}") from error
            self._offer(item, index, scores[-1], image, entry.arrays["target"])
        return scores


def volume_rows(results: Results) -> list[tuple[Case, dict[str, float]]]:
    rows = []
    for _, grouped in groupby(results, key=lambda result: result[0].case.name):
        own = list(grouped)
        item, slices = own[0][0], [score for _, scores in own for score in scores]
        data_range = item.stats.header.square_maximum
        baseline = volume_scores([score.zero_filled for score in slices], data_range)
        scores = volume_scores([score.model for score in slices], data_range)
        rows.append((item.case, {**scores, **{f"zero_filled_{name}": value for name, value in baseline.items()}}))
    return rows


def find_reconstructions(folder: Path, cases: Sequence[Case]) -> dict[str, Path]:
    """Under the case's own name; or, where that is unambiguous, its base name. The knee leaderboard adds `_v2`."""
    if not folder.exists():
        raise UserError(f"predictions: {folder} does not exist.")
    bases = Counter(PurePosixPath(case.name).name for case in cases)

    def find(case: Case) -> Path | None:
        base = PurePosixPath(case.name).name
        if folder.is_file():
            return folder if len(cases) == 1 else None
        names = [case.name, *([base] if bases[base] == 1 else [])]
        paths = (
            folder / f"{name}{ending}{extension}"
            for name in names
            for ending in ("", "_v2")
            for extension in EXTENSIONS
        )
        return next((path for path in paths if path.is_file()), None)

    found = {case.name: find(case) for case in cases}
    if missing := [name for name, path in found.items() if path is None]:
        raise UserError(listing(f"{folder} has no NAME.h5 for these cases:", missing))
    return {name: path for name, path in found.items() if path}


def _scored(results: Results) -> list[tuple[Case, list[dict[str, float]]]]:
    return [(case, [scores]) for case, scores in volume_rows(results)]


def _sums(
    image: np.ndarray, measurement: Measurement, target: np.ndarray, header: KspaceHeader
) -> tuple[SliceSums, SliceSums]:
    zero_filled, data_range = ZeroFilled()(*measurement.batched())[0].numpy(), header.square_maximum or 0.0
    return slice_sums(image, target, data_range), slice_sums(zero_filled, target, data_range)


def comparison_panels(image: np.ndarray, target: np.ndarray, header: KspaceHeader) -> list[Panel]:
    """The square that is scored. All three share one scale, so a wrong brightness shows."""
    target = square_crop(target)
    image = centre_crop(image, (len(target), len(target)))
    white = float(np.percentile(target, 99.8)) or header.square_maximum or 1.0
    return [
        _panel(image, header, "reconstruction", white),
        _panel(target, header, "target", white),
        _panel(np.abs(image - target), header, f"error ×{ERROR_GAIN}", white / ERROR_GAIN, heat=True),
    ]


def volume_panels(volume: np.ndarray, header: KspaceHeader) -> list[Panel]:
    """Up to three slices, for a contact sheet."""
    slices: Sequence[int] = sorted({len(volume) * quarter // 4 for quarter in (1, 2, 3)})
    white = float(np.percentile(volume[slices], 99.8))
    return [_panel(volume[index], header, f"slice {index}", white, side=THUMBNAIL_SIDE) for index in slices]


def _panel(
    image: np.ndarray, header: KspaceHeader, title: str, white: float, heat: bool = False, side: int = SIDE
) -> Panel:
    height, width = np.multiply(image.shape, header.pixel_size_mm or 1)
    return Panel(thinned(image, side)[None], width / height, title, window=(0, white), heat=heat, side=side)
