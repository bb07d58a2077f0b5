"""Segmentation, as the pipeline sees it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import nn

from tachyvox.augment.apply import augment
from tachyvox.case import Case, Cohort, DatasetInfo, Item, Preprocessed, Query
from tachyvox.data.loading import DrawSample
from tachyvox.data.sampling import Weigh
from tachyvox.distributed import Group
from tachyvox.engine.evaluator import Results
from tachyvox.engine.precision import DeviceNetwork
from tachyvox.errors import UserError, counted, require_all
from tachyvox.networks.losses import SegmentationLoss
from tachyvox.networks.unet import ResidualUNet
from tachyvox.networks.weak_labels import presumption_loss, with_guesses, without_unknown
from tachyvox.plan import Plan
from tachyvox.planning.channels import choose_channels, require_channels, require_same_channels
from tachyvox.planning.fingerprint import middle_spacing
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.quality.calibration import Calibration, Signs
from tachyvox.quality.verdicts import Quality
from tachyvox.records import convert, to_plain
from tachyvox.report.pictures import Panel
from tachyvox.report.scores import Row, Rows, Scoreboard
from tachyvox.runs.predictions import CaseTable, Destination, Origins, PredictionFiles
from tachyvox.scans.arrays import IN_MEMORY, GivenImage, labels_as_given, volume_of
from tachyvox.scans.normalization import Channel
from tachyvox.scans.reading import Scan, scan_of
from tachyvox.settings import Settings
from tachyvox.tasks.base import Glance, StoredPredictions, Task
from tachyvox.tasks.interface import Interface, times
from tachyvox.tasks.segmentation import doubtful_labels, interface, pictures, planner, predict, quality, score
from tachyvox.tasks.segmentation.architectures import ARCHITECTURES, misfit
from tachyvox.tasks.segmentation.cleanup import Tuned, cleanups, in_words
from tachyvox.tasks.segmentation.cleanup_tuning import LEAST_LABELS, tune_cleanup
from tachyvox.tasks.segmentation.fingerprint import SegmentationStats, class_frequencies, is_too_fine, measure_scan
from tachyvox.tasks.segmentation.label_choice import check_hard_labels, check_labels, check_names
from tachyvox.tasks.segmentation.partial_labels import ask_about_missing_classes, ask_before_scoring
from tachyvox.tasks.segmentation.pictures import Backdrop, prediction_panels
from tachyvox.tasks.segmentation.plan import SegmentationPlan
from tachyvox.tasks.segmentation.predict import PreprocessedScan, Segmented
from tachyvox.tasks.segmentation.prediction_files import find_masks
from tachyvox.tasks.segmentation.preprocess import ScanPreprocessor
from tachyvox.tasks.segmentation.sample import PatchSampler, patch_sampler, weigh_by_label
from tachyvox.tasks.segmentation.score import AGREEMENT, METRICS, SCOREBOARD, HasMasks, ReferenceLabels
from tachyvox.tasks.segmentation.volumes import VOLUMES_FILE, volume_rows
from tachyvox.tasks.segmentation.write import SegmentationFiles

logger = logging.getLogger(__name__)


class Segmentation(Task[SegmentationStats, Segmented, ReferenceLabels]):
    """Labels each voxel of a volume, or each pixel of a picture."""

    metrics = METRICS
    networks = ARCHITECTURES
    planned: ClassVar[Mapping[str, str]] = {
        "framing": "recipe.framing",
        "pretrained": "plan.training.pretrained",
        "spatial_dims": "recipe.spatial_dims",
        "slice_axis": "recipe.slice_axis",
        "soft_labels": "recipe.labels.soft",
        "architecture": "plan.network.name",
        "loss_name": "recipe.loss",
        "slice_filter": "recipe.slice_filter",
        "spacing": "recipe.spacing_mm",
        "patch_size": "recipe.patch",
    }
    stats_type, revision, validates_on_own_grid = SegmentationStats, 9, True
    validation_score = staticmethod(score.dice_scores)
    validation_metrics = staticmethod(score.mean_dice)
    show_errors = staticmethod(score.worst_class)
    quality_columns, studies_scans = (quality.EXPECTED_DICE,), True
    observe = staticmethod(quality.observe)
    doubt = staticmethod(doubtful_labels.doubt)

    def __init__(
        self,
        plan: Plan,
        settings: Settings | None = None,
        info: DatasetInfo | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        super().__init__(plan, settings, info, calibration)
        self.recipe: SegmentationPlan = convert(plan.recipe, SegmentationPlan, "The plan's recipe")
        self.tuned: Tuned = convert(plan.tuned, Tuned, "The plan's tuned")
        self._names = [one.name for one in self.recipe.labels.classes]
        if unknown := self.tuned.cleanup.keys() - self._names:
            raise UserError(f"The plan's tuned cleanup names {', '.join(sorted(unknown))}, which is no class of it.")
        self._preprocessor = ScanPreprocessor.of(self.recipe)
        self._cleanups = cleanups(self.settings, self._names, self.tuned)
        self._files = SegmentationFiles.of(self.recipe, self.info.is_bids, self.settings)
        self.norms = self.calibrated(quality.Norms) or quality.Norms.unknown(len(self._names))
        if len(self.norms.anatomy.classes) != len(self._names):
            raise UserError("The model's calibration has other classes than its plan.")

    # The nine methods

    @classmethod
    def fingerprint(cls, scan: Scan, info: DatasetInfo) -> SegmentationStats:
        return measure_scan(scan, info.ignore)

    @classmethod
    def make_plan(cls, given: PlannerInput[SegmentationStats]) -> Plan:
        _require_one_kind(given.all_stats)
        return planner.make_plan(given)

    def preprocess(self, scan: Scan) -> Preprocessed:
        return self._preprocessor(scan)

    def sample(self, case: Preprocessed, rng: np.random.Generator) -> dict[str, Any]:
        return PatchSampler(self.recipe)(case, rng)  # a run goes through `sampler`, to begin with smaller patches

    def prepare_batch(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        patch = batch["wanted"]["patch"][0].tolist()
        image, label = augment(batch["image"], batch["label"], batch["augmentation"], patch)
        return image, label.float()

    def loss(self) -> nn.Module:
        labels = self.recipe.labels
        return SegmentationLoss(self.recipe.loss, labels.activation, labels.ignore is not None)

    def predict(self, case: Preprocessed, network: DeviceNetwork) -> Segmented:
        return self.predict_together([(self, case, network)])

    @classmethod
    def score(cls, prediction: HasMasks, reference: ReferenceLabels) -> list[Row]:
        return score.all_scores(prediction, reference)

    def write(self, prediction: Segmented, case: Case, folder: Path) -> None:
        self._files.write(prediction, case, folder)

    # Reading and planning

    @property
    def long_side(self) -> int | None:
        return self.recipe.long_side

    @classmethod
    def needs_full_size(cls, scan: Scan, stats: SegmentationStats, info: DatasetInfo) -> bool:
        return scan.is_shrunk and is_too_fine(stats, info.ignore)

    @classmethod
    def check_data(cls, info: DatasetInfo, stats: Mapping[str, SegmentationStats], settings: Settings) -> None:
        require_all(
            lambda: _require_one_kind(stats),
            lambda: require_channels(len(choose_channels(info, list(stats.values()))), stats),
            lambda: None if settings.soft_labels else check_hard_labels(info, stats),
        )

    def check(self, given: PlannerInput[SegmentationStats]) -> None:
        recipe, stats, steps = self.recipe, given.all_stats, self._preprocessor
        _require_one_kind(stats)
        require_channels(len(recipe.channels), stats)
        for name, scan in stats.items():
            steps.require_sane(name, scan.shape, steps.resampled_shape(scan.shape, scan), scan.spacing_mm)
        check_labels(recipe.labels, given.info, stats)
        if given.settings.partial_labels is None and not given.is_continued:
            ask_about_missing_classes(recipe.labels, stats.values())
        self.loss()
        for patch in filter(None, (recipe.patch, recipe.early_patch)):
            if reason := misfit(self.plan.network, patch, len(recipe.channels), recipe.labels.out_channels):
                raise UserError(
                    f"The network '{self.plan.network.name}' does not fit patches of {times(patch)} with "
                    f"{counted(len(recipe.channels), 'channel')} in and {recipe.labels.out_channels} out: {reason}"
                )

    def as_planned(self, name: str, value: Any) -> Any:
        return planner.slice_axis_number(value) if name == "slice_axis" else value

    def with_augmentation(self, factor: float) -> Plan:
        augmentation = to_plain(self.recipe.augmentation.scaled(factor))
        return replace(self.plan, recipe={**self.plan.recipe, "augmentation": augmentation})

    def network(self) -> nn.Module:
        network, shares = super().network(), self.recipe.class_shares
        if shares and isinstance(network, ResidualUNet):
            network.start_from([1 - sum(shares), *shares])
        return network

    @property
    def classes(self) -> Any:
        return self._names, self.recipe.labels.exclusive

    @property
    def input_size(self) -> tuple[int, ...]:
        return self.recipe.patch

    # Training

    def items(self, cases: Sequence[Case], stats: Mapping[str, SegmentationStats], training: bool) -> list[Item]:
        items = [Item(case, None, stats[case.name], self._preprocessor.entry_bytes(stats[case.name])) for case in cases]
        if training and self.recipe.spatial_dims == 2 and self.recipe.slice_filter in ("empty_mask", "absent_class"):
            return [item for item in items if item.stats.structures]
        return items

    @property
    def preprocessing_key(self) -> str:
        return f"{self.revision} {self._preprocessor}"

    def sampler(self, items: Sequence[Item], balance_by: str | None) -> DrawSample:
        return patch_sampler(self.recipe, items, balance_by == "label")

    def weigh(self, items: Sequence[Item], balance_by: str) -> Weigh:
        return weigh_by_label if balance_by == "label" else super().weigh(items, balance_by)

    def apply_loss(self, loss: Callable, output: Any, target: Any, batch: Mapping[str, Any]) -> Any:
        gaps, labels = batch["gaps"], self.recipe.labels
        if gaps["unknown"].any() or gaps["is_scribbled"].any():
            output = output.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
        if gaps["unknown"].any():
            unknown = gaps["unknown"].to(output.device, non_blocking=True)
            if gaps["guessable"].any():
                target, found = with_guesses(output, target, gaps["guessable"], labels.activation)
                unknown = unknown & ~found
            output = without_unknown(output, unknown, labels.exclusive)
        if not gaps["is_scribbled"].any():
            return loss(output, target)
        presumed = target[:, :1] == labels.presumed_index
        marked = loss(output, target.masked_fill(presumed, labels.ignored_index))
        return marked.mean() + presumption_loss(output, presumed, labels.activation)

    def blank_batch(self, samples: int, stats: Sequence[SegmentationStats]) -> tuple[Any, ...]:
        recipe, labels = self.recipe, self.recipe.labels
        planes = len(recipe.channels), 1 if labels.activation == "softmax" else labels.out_channels
        return tuple(torch.zeros(samples, count, *recipe.patch) for count in planes)

    @classmethod
    def key_metric_for(cls, given: PlannerInput[SegmentationStats]) -> str | None:
        return AGREEMENT if all(scan.is_scribbled for scan in (given.validation or given.train).values()) else None

    @property
    def keeps_last_weights(self) -> bool:
        return self.key_metric == AGREEMENT

    def tune(self, predict: Callable[..., Results], train: Sequence[Case], val: Sequence[Case], group: Group) -> Any:
        is_given = self.settings.keep_largest is not None or self.settings.remove_small_mm3 is not None
        if is_given or not self.recipe.tunes_cleanup or len(train) + len(val) < LEAST_LABELS:
            return {}
        tuned = tune_cleanup(self.recipe, predict, train, val, group)
        return to_plain(tuned) if tuned.cleanup else {}

    def shortcomings(self, scores: Mapping[str, float | None]) -> list[str]:
        return score.shortcomings(scores, self._names) if scores else []

    # Predicting

    def query(self, query: Query) -> Query:
        recipe = self.recipe
        reading: dict[str, Any] = {"soft_labels": recipe.labels.soft, "stack_sidecars": recipe.stack_sidecars}
        return replace(query, as_suv=recipe.as_suv, channels=len(recipe.channels), model_labels=recipe.info, **reading)

    def require_fitting(self, info: DatasetInfo) -> None:
        require_same_channels(self.recipe.channels, info)

    def scan_from(self, given: GivenImage) -> Scan:
        recipe, axis = self.recipe, self.recipe.slice_axis
        spacing = list(recipe.typical_spacing_mm or middle_spacing(self.plan.traits))
        if axis is not None:
            across, *spacing = [1.0, *spacing][-3:]
            spacing.insert(axis, across)
        return scan_of(volume_of(given, len(recipe.channels), axis == 2, spacing), IN_MEMORY, self.long_side)

    def preprocess_input(self, scan: Scan) -> PreprocessedScan:
        recipe, settings = self.recipe, self.settings
        if not scan.sized and recipe.typical_spacing_mm and recipe.framing == "patches":
            logger.warning("%s has no pixel size, and is taken to have that of the training pictures.", scan.case.name)
        image, geometry = self._preprocessor.image(scan)
        writes_maps = (settings.probabilities or recipe.labels.soft) and not scan.labels  # else it is being scored
        return PreprocessedScan(
            {"image": image},
            geometry=geometry,
            backdrop=Backdrop.of_scan(scan, image, geometry) if settings.contact_sheet else None,
            probabilities_in=settings.output_dir if writes_maps else None,
            scan=None if scan.labels else scan,
        )

    def inferer(self, quick: bool = False) -> Callable:
        overlap = predict.VALIDATION_OVERLAP if quick else self.settings.overlap
        return predict.planned_windows(self.recipe, self.plan.network, overlap)

    @property
    def mirrored_axes(self) -> tuple[int, ...]:
        return self.recipe.augmentation.mirror_axes if self.recipe.augmentation.mirror_probability else ()

    def joined(self, other: Task) -> Task:
        assert isinstance(other, Segmentation)
        if other.recipe.slice_axis != self.recipe.slice_axis or other.recipe.framing != self.recipe.framing:
            raise UserError("they differ in spatial_dims, slice_axis or framing.")
        self.require_fitting(DatasetInfo(tuple(channel.name for channel in other.recipe.channels)))
        if other.recipe.labels.classes != self.recipe.labels.classes:
            raise UserError("their classes or label values differ.")
        plan = replace(super().joined(other).plan, tuned=to_plain(self.tuned.shared_with(other.tuned)))
        return Segmentation(plan, self.settings, self.info, self.calibration)

    def predict_together(self, members: Sequence[tuple[Any, Preprocessed, DeviceNetwork]]) -> Segmented:
        return predict.segment([(task.recipe, case, network) for task, case, network in members], self.settings)

    def postprocess(self, prediction: Segmented) -> Segmented:
        assert prediction.geometry is not None
        masks = prediction.volumes.masks.cleaned(self._cleanups, prediction.geometry.grid.voxel_volume)
        is_cleaned = any(self._cleanups) or self.settings.threshold is not None
        return replace(prediction, volumes=replace(prediction.volumes, masks=masks), is_cleaned=is_cleaned)

    def output_names(self, case: Case) -> list[str]:
        return self._files.names(case)

    def destination(self, cases: Sequence[Case], origins: Origins, group: Group) -> Destination:
        group.on_rank_zero(lambda: self._files.require_possible(cases))
        files = cast(PredictionFiles, super().destination(cases, origins, group))
        group.on_rank_zero(lambda: files.outputs.require_free([VOLUMES_FILE]))
        group.on_rank_zero(lambda: self._files.describe_folder(files.outputs))
        names = [channel.name for channel in self.recipe.channels]
        table = CaseTable(VOLUMES_FILE, partial(volume_rows, channels=names))
        return replace(files, facts={"labels": self.recipe.labels.info.labels}, table=table)

    def result(self, prediction: Segmented, scan: Scan, given: GivenImage) -> Any:
        assert prediction.geometry is not None
        return labels_as_given(prediction.geometry.in_file_order(prediction.volumes.masks.painted()), scan, given)

    # Judging predictions and labels

    @property
    def channels(self) -> Sequence[Channel]:
        return self.recipe.channels

    def calibrate(self, train: Sequence[Any], validation: Sequence[Any]) -> dict[str, Any]:
        return dict(to_plain(quality.Norms.fitted(train, validation, self._names)))

    def describe_calibration(self) -> str:
        return self.norms.in_words()

    def judge(self, prediction: Segmented, members: Sequence[Any], signs: Signs) -> Quality:
        judged = quality.judge(prediction, [member.norms for member in members], signs)
        is_as_calibrated = self.settings.threshold == self.plan.defaults.get("threshold")
        return judged if is_as_calibrated else replace(judged, figures=dict.fromkeys(judged.figures))

    # Scoring

    def test_items(self, cohort: Cohort, group: Group) -> list[Item]:
        check_names(self.recipe.labels, cohort.info)
        ask_before_scoring(self.recipe.labels, cohort, self.settings, group)
        return super().test_items(cohort, group)

    def reference(self, item: Item, case: Preprocessed, scan: Scan | None) -> ReferenceLabels:
        if scan is None or not isinstance(case, PreprocessedScan):
            return ReferenceLabels.of_cached(self.recipe, item, case, self.settings)
        labels, geometry = self.recipe.labels, case.geometry
        files = score.reference_files(scan, labels, self.info, geometry.axes)
        backdrop = Backdrop.of_scan(scan, case.arrays["image"], geometry)
        return ReferenceLabels.of_files(labels, files, scan.case, self.info, geometry.grid, backdrop, self.settings)

    @classmethod
    def stored_predictions(
        cls, cohort: Cohort, settings: Settings, plan: Plan | None, group: Group
    ) -> StoredPredictions:
        return find_masks(cohort, settings, cls(plan).recipe if plan else None, group)

    @classmethod
    def scoreboard(cls) -> Scoreboard:
        return SCOREBOARD

    @classmethod
    def headline(cls, rows: Rows, cohort: Cohort, settings: Settings) -> dict[str, Any]:
        return {"headline": score.headline_metrics(rows, cohort.cases[0]), "tolerance": settings.tolerance_mm}

    # Showing and sharing

    def describe(self) -> list[str]:
        return interface.plan_in_words(self.recipe)

    def describe_tuned(self) -> str:
        return in_words(self.tuned.cleanup)

    def class_frequencies(self, cases: Sequence[Case], stats: Mapping[str, SegmentationStats]) -> list[Row]:
        return class_frequencies(self.recipe.labels, list(stats.values()))

    def show_case(self, item: Item, case: Preprocessed) -> list[Panel]:
        return pictures.label_panels(self.recipe, item, case)

    def show_sample(self, image: np.ndarray, target: np.ndarray) -> tuple[list[Panel], str]:
        return pictures.sample_view(self.recipe, image, target, "size (foot–head)" not in self.plan.traits)

    def show_prediction(self, prediction: Segmented) -> Glance:
        masks, backdrop = prediction.volumes.masks, cast(Backdrop, prediction.backdrop)
        return Glance(0, "", lambda: prediction_panels(masks, backdrop))

    def interface(self) -> Interface:
        cleanup = in_words(dict(zip(self._names, self._cleanups, strict=True)))
        return interface.describe(self.recipe, self.plan.network, self.settings.threshold, cleanup)


def _require_one_kind(stats: Mapping[str, SegmentationStats]) -> None:
    kinds = {(scan.picture, scan.sized): name for name, scan in stats.items()}
    if len(kinds) > 1:
        mixture = f"volumes, pictures, or pictures with a pixel size, such as {' and '.join(kinds.values())}"
        raise UserError(f"The data mixes {mixture}. Keep one kind.")
