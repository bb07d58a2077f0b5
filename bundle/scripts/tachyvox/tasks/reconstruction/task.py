"""Reconstruction, as the pipeline sees it."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import nn

from tachyvox.case import Case, Cohort, DatasetInfo, Item, Preprocessed
from tachyvox.data.disk_cache import DiskCache, require_unchanged
from tachyvox.distributed import Group
from tachyvox.engine.evaluator import Results
from tachyvox.engine.precision import DeviceNetwork
from tachyvox.errors import UserError
from tachyvox.formats.fastmri import KspaceHeader, open_array, read_header
from tachyvox.formats.kspace import combined_magnitude
from tachyvox.metrics.bootstrap import defined_mean
from tachyvox.networks.reconstruction import ReconstructionUNet, SsimLoss, ZeroFilled
from tachyvox.networks.varnet import VarNet
from tachyvox.plan import Network, Plan, Training
from tachyvox.planning.fingerprint import Ranges
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.quality.calibration import Signs
from tachyvox.quality.verdicts import Quality
from tachyvox.report.pictures import THUMBNAIL_SIDE, Panel, picture_panel
from tachyvox.report.scores import Row, Scoreboard
from tachyvox.scans.arrays import IN_MEMORY, GivenImage
from tachyvox.settings import RECONSTRUCTION, Settings
from tachyvox.tasks.base import EMPTY, Glance, StoredPredictions, Task
from tachyvox.tasks.interface import Interface
from tachyvox.tasks.reconstruction import interface, planner, quality, score
from tachyvox.tasks.reconstruction.predict import Reconstructed, WholeVolume, reconstruct, write_volume
from tachyvox.tasks.reconstruction.preprocess import KspaceScan, KspaceStats, measure_kspace, slice_items
from tachyvox.tasks.reconstruction.sample import Masking
from tachyvox.tasks.reconstruction.score import METRICS, SCOREBOARD, TargetSlices

NETWORKS: dict[str, type[nn.Module]] = {"varnet": VarNet, "unet": ReconstructionUNet, "zero_filled": ZeroFilled}


class Reconstruction(Task[KspaceStats, Reconstructed, TargetSlices]):
    """Turns undersampled k-space into images."""

    metrics = METRICS
    networks = NETWORKS
    untrained_models: ClassVar[Mapping[str, Plan]] = {
        "zero_filled": Plan(RECONSTRUCTION, Network("zero_filled"), Training(1, 1, 1.0, 0.0, epochs=1))
    }
    stats_type, revision, labelled_as = KspaceStats, 4, RECONSTRUCTION
    samples_stack, max_gradient_norm = False, 1.0
    worth_caching = False  # a slice lies uncompressed in its file; reading it is a sliver of the step
    quality_columns = (quality.DISAGREEMENT,)
    case_rows = staticmethod(score.volume_rows)
    show_errors = staticmethod(score.worst_slice)
    with_one_input = staticmethod(interface.taking_kspace_alone)

    @cached_property
    def masking(self) -> Masking:
        """How the settings, or else the plan, undersample k-space."""
        return Masking.of(self.settings)

    # The nine methods

    @classmethod
    def fingerprint(cls, scan: KspaceScan, info: DatasetInfo) -> KspaceStats:
        return measure_kspace(scan)

    @classmethod
    def make_plan(cls, given: PlannerInput[KspaceStats]) -> Plan:
        return planner.make_plan(given)

    def preprocess(self, scan: KspaceScan) -> Preprocessed:
        return WholeVolume({}, scan=scan) if scan.slice is None else scan.preprocessed(scan.slice)

    def sample(self, case: Preprocessed, rng: np.random.Generator) -> dict[str, Any]:
        return self.masking(case, rng)

    def prepare_batch(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        crop = tuple(batch["host"]["crop"][0].tolist())
        return batch["image"], batch["label"], batch["mask"], batch["centre_lines"], crop

    def loss(self) -> nn.Module:
        return SsimLoss()

    def predict(self, case: Preprocessed, network: DeviceNetwork) -> Reconstructed:
        return reconstruct(case, [network], self.masking)

    @classmethod
    def score(cls, prediction: Reconstructed, reference: TargetSlices) -> list[Row]:
        return score.slice_rows(prediction, reference)

    def write(self, prediction: Reconstructed, case: Case, folder: Path) -> None:
        write_volume(prediction, *(folder / name for name in self.output_names(case)))

    # Reading and planning

    @classmethod
    def read(cls, case: Case, long_side: int | None) -> KspaceScan:
        return KspaceScan.of(case, read_header(case.images[0].path))

    def read_item(self, item: Item[KspaceStats], disk: DiskCache | None = None) -> KspaceScan:
        if item.slice is None:
            return self.read(item.case, None)
        require_unchanged(item.case, item.stats.file_signature)
        return KspaceScan.of(item.case, item.stats.header, item.slice)

    def check(self, given: PlannerInput[KspaceStats]) -> None:
        _check_masks(self.masking, given.all_stats)
        network, trial = self.network(), torch.ones(1, 2, 32, 32, dtype=torch.complex64)
        try:
            network(trial, torch.ones(1, 32, dtype=torch.bool), torch.tensor([4]), (16, 16)).sum().backward()
        except (RuntimeError, TypeError, ValueError, AttributeError) as error:
            call = "network(kspace, mask, centre_lines, crop)"
            raise UserError(f"The network '{self.plan.network.name}' cannot learn as {call}: {error}") from error

    def as_planned(self, name: str, value: Any) -> Any:
        return value.removesuffix(planner.PUBLISHED)

    # Training

    def items(self, cases: Sequence[Case], stats: Mapping[str, KspaceStats], training: bool) -> list[Item]:
        return slice_items(cases, stats)

    def blank_batch(self, samples: int, stats: Sequence[KspaceStats]) -> tuple[Any, ...]:
        header = max((scan.header for scan in stats), key=lambda one: one.coils * math.prod(one.shape))
        kspace = torch.zeros(samples, header.coils, *header.shape, dtype=torch.complex64)
        mask, centre_lines = torch.zeros(samples, header.shape[1]).bool(), torch.zeros(samples).long()
        return kspace, torch.zeros(samples, *header.crop), mask, centre_lines, header.crop

    @classmethod
    def validation_score(cls, prediction: Reconstructed, reference: TargetSlices) -> list[Row]:
        rows = score.slice_rows(prediction, reference)
        return [{**row, "loss": score.slice_loss(prediction, reference)} for row in rows]

    def validation_metrics(self, results: Results) -> dict[str, float]:
        volumes, losses = [row for _, (row,) in score.volume_rows(results)], [row["loss"] for _, (row,) in results]
        means = {name: defined_mean([row[name] for row in volumes]) for name in (*METRICS, *SCOREBOARD.further)}
        return {**means, "loss": math.fsum(losses) / len(losses)}

    # Predicting

    def scan_from(self, given: GivenImage) -> KspaceScan:
        if given.is_placed:
            raise UserError("spacing and affine are for an image that is given as an array.")
        if (kspace := given.array()).dtype.kind != "c":
            raise UserError(f"A model for reconstruction takes complex k-space, not {kspace.dtype}.")
        header, read = open_array(kspace[None] if kspace.ndim == 2 else kspace)
        return KspaceScan(IN_MEMORY, header, "image.h5", read)

    def predict_together(self, members: Sequence[tuple[Any, Preprocessed, DeviceNetwork]]) -> Reconstructed:
        return reconstruct(members[0][1], [network for _, _, network in members], self.masking)

    def output_names(self, case: Case) -> list[str]:
        return [case.name + extension for extension in ((".h5", ".nii.gz") if self.settings.nifti else (".h5",))]

    def result(self, prediction: Reconstructed, scan: KspaceScan, given: GivenImage) -> np.ndarray:
        return prediction.images

    # Judging predictions

    def refusals(self, scan: KspaceScan, traits: Mapping[str, float], ranges: Ranges) -> list[str]:
        trained = Masking.of(Settings().inheriting(self.plan.defaults))
        return list(quality.refusals(scan, ranges, trained)) if self.calibration else []

    def judge(self, prediction: Reconstructed, members: Sequence[Any], signs: Signs) -> Quality:
        if (share := prediction.disagreement) is None:
            return Quality()
        figures: dict[str, float | None] = {quality.DISAGREEMENT: round(share, 5)}
        if not prediction.images.any():
            return Quality(0.0, figures, (EMPTY,))
        reasons = (f"it contradicts {share:.0%} of the measured signal",) if share > quality.HIGH_DISAGREEMENT else ()
        return Quality(1 / (1 + share), figures, reasons)

    # Scoring

    def test_items(self, cohort: Cohort, group: Group) -> list[Item]:
        return slice_items(cohort.cases, self._test_stats(cohort, self.masking, group))

    def reference(self, item: Item[KspaceStats], case: Preprocessed, scan: KspaceScan | None) -> TargetSlices:
        return TargetSlices(item.stats.header, self.masking, [item.slice or 0], lambda index: case)

    @classmethod
    def stored_predictions(
        cls, cohort: Cohort, settings: Settings, plan: Plan | None, group: Group
    ) -> StoredPredictions:
        folder, masking = cast(Path, settings.predictions), Masking.of(settings)
        files = group.on_rank_zero(lambda: score.find_reconstructions(folder, cohort.cases))
        stats = cls._test_stats(cohort, masking, group)
        items = [Item(case, None, stats[case.name]) for case in cohort.cases]
        return StoredPredictions(items, lambda item: score.read_stored(files[item.case.name], item, masking))

    @classmethod
    def _test_stats(cls, cohort: Cohort, masking: Masking, group: Group) -> dict[str, KspaceStats]:
        fingerprint = cls.fingerprint_cohort(cohort, None, group)
        fingerprint.require_all_usable()
        _check_masks(masking, fingerprint.stats)
        return fingerprint.stats

    @classmethod
    def scoreboard(cls) -> Scoreboard:
        return SCOREBOARD

    # Showing and sharing

    def describe(self) -> list[str]:
        sizes = ", ".join(f"{name} {value}" for name, value in self.plan.network.arguments.items())
        pairs = zip(self.masking.accelerations, self.masking.center_fractions, strict=True)
        masks = ", ".join(f"{factor:g}× with a centre of {fraction:.3g}" for factor, fraction in pairs)
        return [f"{self.masking.mask_type} masks: {masks}", f"network sizes: {sizes}; loss 1 − SSIM"]

    def show_case(self, item: Item, case: Preprocessed) -> list[Panel]:
        return [picture_panel(case.arrays["target"][None], side=THUMBNAIL_SIDE)]

    def show_sample(self, image: np.ndarray, target: np.ndarray) -> tuple[list[Panel], str]:
        planes = (np.log1p(np.abs(image[0]) / (np.abs(image).mean() or 1)), combined_magnitude(image), target)
        return [picture_panel(plane[None], side=THUMBNAIL_SIDE) for plane in planes], "k-space, zero-filled, target"

    def show_prediction(self, prediction: Reconstructed) -> Glance:
        images, header = prediction.images, cast(KspaceHeader, prediction.header)
        return Glance(0, "", lambda: score.volume_panels(images, header))

    def interface(self) -> Interface:
        return interface.describe(self.masking)


def _check_masks(masking: Masking, stats: Mapping[str, KspaceStats]) -> None:
    for columns in {scan.header.shape[1] for scan in stats.values() if not scan.header.has_mask}:
        masking.draw(columns, np.random.RandomState(0))
