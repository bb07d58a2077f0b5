"""Segmentation, as the workflows see it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from tachyvox.augment.apply import augment
from tachyvox.case import Case, DatasetInfo, Query
from tachyvox.data.disk_cache import DiskCache
from tachyvox.data.loading import Curriculum, DrawSample
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.data.sampling import Weigh
from tachyvox.engine.inference import Inference
from tachyvox.engine.procedure import Procedure
from tachyvox.errors import UserError, counted, require_all
from tachyvox.networks.losses import SegmentationLoss
from tachyvox.networks.unet import ResidualUNet
from tachyvox.plan import Plan
from tachyvox.planning.channels import choose_channels, refuse_other_units, require_channels, require_same_channels
from tachyvox.planning.fingerprint import Surveyor
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.planning.traits import refuse_wrong_spacings
from tachyvox.records import convert, to_plain
from tachyvox.report.pictures import Panel
from tachyvox.settings import Settings
from tachyvox.tasks.base import Assignment, Task
from tachyvox.tasks.interface import Interface, times
from tachyvox.tasks.segmentation import interface, planner
from tachyvox.tasks.segmentation import pictures as overview
from tachyvox.tasks.segmentation.architectures import ARCHITECTURES, misfit
from tachyvox.tasks.segmentation.cleanup import Cleanup, Tuned, cleanups, in_words
from tachyvox.tasks.segmentation.cleanup_tuning import LEAST_LABELS, CleanupTuning
from tachyvox.tasks.segmentation.fingerprint import ScanSurveyor, SegmentationStats
from tachyvox.tasks.segmentation.label_choice import check_hard_labels, check_labels
from tachyvox.tasks.segmentation.plan import SegmentationPlan
from tachyvox.tasks.segmentation.predict import VALIDATION_OVERLAP, planned_windows
from tachyvox.tasks.segmentation.prediction_files import FileScoring
from tachyvox.tasks.segmentation.preprocess import Preprocess
from tachyvox.tasks.segmentation.sample import PatchSampler
from tachyvox.tasks.segmentation.score import ModelScoring
from tachyvox.tasks.segmentation.segmenter import Segmenter
from tachyvox.tasks.segmentation.validation import NativeValidation, Validation
from tachyvox.tasks.segmentation.write import SegmentationWriter

logger = logging.getLogger(__name__)

UNLEARNED_DICE = 0.05
EARLY_SHARE = 2 / 3


class Segmentation(Task):
    key_metric = "dice"
    architectures = ARCHITECTURES

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.recipe: SegmentationPlan = convert(plan.recipe, SegmentationPlan, "The plan's recipe")
        self.tuned: Tuned = convert(plan.tuned, Tuned, "The plan's tuned")
        if unknown := self.tuned.cleanup.keys() - self.classes()[0]:
            raise UserError(f"The plan's tuned cleanup names {', '.join(sorted(unknown))}, which is no class of it.")

    @classmethod
    def surveyor(cls, info: DatasetInfo, disk: DiskCache | None) -> Surveyor:
        return ScanSurveyor(disk, info.ignore)

    @classmethod
    def check_data(cls, info: DatasetInfo, stats: Mapping[str, Any], settings: Settings) -> None:
        require_all(
            lambda: _require_one_kind(stats),
            lambda: require_channels(len(choose_channels(info, list(stats.values()))), stats),
            lambda: None if settings.soft_labels else check_hard_labels(info, stats),
        )

    @classmethod
    def refuse_strangers(cls, info: DatasetInfo, stats: Mapping[str, Any]) -> None:
        require_all(lambda: refuse_wrong_spacings(stats), lambda: refuse_other_units(info, stats))

    @classmethod
    def make_plan(cls, planner_input: PlannerInput) -> Plan:
        _require_one_kind({**planner_input.train, **planner_input.validation})
        return planner.make_plan(planner_input)

    def check(self, planner_input: PlannerInput) -> None:
        recipe, stats = self.recipe, {**planner_input.train, **planner_input.validation}
        _require_one_kind(stats)
        self._check_scans(stats)
        self._check_settings(planner_input.settings)
        self.require_fitting(planner_input.info)
        check_labels(recipe.labels, planner_input.info, stats)
        self.loss()
        for patch in filter(None, (recipe.patch, recipe.early_patch)):
            if reason := misfit(self.plan.network, patch, len(recipe.channels), recipe.labels.out_channels):
                raise UserError(
                    f"The network '{self.plan.network.name}' does not fit patches of {times(patch)} with "
                    f"{counted(len(recipe.channels), 'channel')} in and {recipe.labels.out_channels} out: {reason}"
                )

    def describe(self) -> list[str]:
        recipe, labels = self.recipe, self.recipe.labels
        slices = "3D" if recipe.slice_axis is None else f"2D, on {planner.AXIS_NAMES[recipe.slice_axis]} slices"
        kind = "soft" if labels.soft else "exclusive" if labels.exclusive else "overlapping"
        unit = "mm" if recipe.typical_spacing_mm else "of the pictures' pixels"
        seen = f"{slices}; patches of {times(recipe.patch)} at a spacing of {times(recipe.spacing_mm)} {unit}"
        if recipe.framing == "whole":
            seen = f"2D; each whole picture at low resolution, within {times(recipe.patch)} (or --framing patches)"
        elif not recipe.typical_spacing_mm:
            seen += " (or --framing whole)"
        elif recipe.early_patch:
            seen += f"; at first of {times(recipe.early_patch)}"
        return [
            seen,
            "channels: " + ", ".join(f"{one.name} ({one.normalization})" for one in recipe.channels),
            f"{kind} classes: {', '.join(one.name for one in labels.classes)}; loss {recipe.loss}",
            f"mirrored axes: {', '.join(map(str, recipe.augmentation.mirror_axes)) or 'none'}",
        ]

    def with_augmentation(self, factor: float) -> Plan:
        augmentation = to_plain(self.recipe.augmentation.scaled(factor))
        return replace(self.plan, recipe={**self.plan.recipe, "augmentation": augmentation})

    def classes(self) -> Any:
        return [one.name for one in self.recipe.labels.classes], self.recipe.labels.exclusive

    def class_frequencies(self, cases: Sequence[Case], stats: Mapping[str, Any]) -> list[dict[str, Any]]:
        return overview.class_frequencies(self.recipe.labels, list(stats.values()))

    def panels(self, item: Item, entry: Preprocessed) -> list[Panel]:
        return overview.label_panels(self.recipe, item, entry)

    def items(self, cases: Sequence[Case], stats: Mapping[str, Any], training: bool) -> list[Item]:
        preprocess = Preprocess.of(self.recipe)
        items = [Item(case, None, stats[case.name], preprocess.entry_bytes(stats[case.name])) for case in cases]
        if training and self.recipe.spatial_dims == 2 and self.recipe.slice_filter in ("empty_mask", "absent_class"):
            return [item for item in items if item.stats.structures]
        return items

    def preprocess(self, disk: DiskCache | None) -> Preprocess:
        return Preprocess.of(self.recipe, disk)

    def cut(self, items: Sequence[Item], balance_by: str | None) -> DrawSample:
        recipe, share = self.recipe, 0.5 / _labelled_weight(items) if balance_by == "label" else None
        if not recipe.early_patch:
            return PatchSampler(recipe, share)
        early = PatchSampler(replace(recipe, patch=recipe.early_patch), share)
        return Curriculum(early, EARLY_SHARE, PatchSampler(recipe, share))

    def weigh(self, items: Sequence[Item], balance_by: str) -> Weigh:
        return _weigh_by_label if balance_by == "label" else super().weigh(items, balance_by)

    def prepare_batch(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        patch = batch["wanted"]["patch"][0].tolist()
        image, label = augment(batch["image"], batch["label"], batch["augmentation"], patch)
        return image, label.float()

    def blank_batch(self, samples: int, stats: Sequence[Any]) -> tuple[Any, ...]:
        recipe, labels = self.recipe, self.recipe.labels
        planes = len(recipe.channels), 1 if labels.activation == "softmax" else labels.out_channels
        return tuple(torch.zeros(samples, count, *recipe.patch) for count in planes)

    def sample_view(self, image: np.ndarray, target: np.ndarray) -> tuple[list[Panel], str]:
        return overview.sample_view(self.recipe, image, target)

    def network(self) -> nn.Module:
        network, shares = super().network(), self.recipe.class_shares
        if shares and isinstance(network, ResidualUNet):
            network.start_from([1 - sum(shares), *shares])
        return network

    def loss(self) -> nn.Module:
        labels = self.recipe.labels
        return SegmentationLoss(self.recipe.loss, labels.activation, labels.ignore is not None)

    def validation(self, items: Sequence[Item]) -> Procedure:
        return Validation(self.recipe, self.plan.defaults.get("threshold"), items)

    def tuning(self, validation: Assignment, trained_on: Sequence[Case]) -> Procedure | None:
        settings, cases = validation.settings, len(validation.cohort.cases) + len(trained_on)
        is_given = settings.keep_largest is not None or settings.remove_small_mm3 is not None
        if is_given or not self.recipe.tunes_cleanup or cases < LEAST_LABELS:
            return None
        sized = self.recipe.typical_spacing_mm is not None
        return CleanupTuning(self._segmenter(settings), validation, trained_on, sized)

    def tuned_in_words(self) -> str:
        return in_words(self.tuned.cleanup)

    def final_validation(self, validation: Assignment) -> Procedure:
        return NativeValidation(self._segmenter(validation.settings), validation)

    def shortcomings(self, scores: Mapping[str, float | None]) -> list[str]:
        names = [one.name for one in self.recipe.labels.classes]
        each = {name: scores.get(f"dice_{name}" if len(names) > 1 else "dice") for name in names}
        missed = [name for name, dice in each.items() if dice is not None and dice < UNLEARNED_DICE]
        if not missed:
            return []
        return [
            f"The model has not learned {len(missed)} of {counted(len(names), 'class', 'classes')}, "
            f"with a validation Dice under {UNLEARNED_DICE}: "
            f"{', '.join(missed)}. A longer run usually helps, or a finer --spacing for thin ones. If not, look at "
            "their labels with: tachyvox check DATA --output_dir LOOK"
        ]

    def query(self, query: Query) -> Query:
        recipe = self.recipe
        return replace(
            super().query(query),
            channels=len(recipe.channels),
            soft_labels=recipe.labels.soft,
            model_labels=recipe.info,
            stack_sidecars=recipe.stack_sidecars,
        )

    def require_fitting(self, info: DatasetInfo) -> None:
        require_same_channels(self.recipe.channels, info)

    def inferer(self, settings: Settings | None = None) -> Callable:
        return planned_windows(self.recipe, self.plan.network, settings.overlap if settings else VALIDATION_OVERLAP)

    def join(self, other: Task) -> None:
        assert isinstance(other, Segmentation)
        if other.recipe.slice_axis != self.recipe.slice_axis or other.recipe.framing != self.recipe.framing:
            raise UserError("they differ in spatial_dims, slice_axis or framing.")
        self.require_fitting(DatasetInfo(tuple(channel.name for channel in other.recipe.channels)))
        if other.recipe.labels.classes != self.recipe.labels.classes:
            raise UserError("their classes or label values differ.")
        super().join(other)

    def inference(self, assignment: Assignment) -> Procedure:
        cohort, settings = assignment.cohort, assignment.settings
        writer = SegmentationWriter(self._segmenter(settings), cohort, settings)
        return Inference(writer, cohort.cases, settings.output, assignment.origins, assignment.group)

    def evaluation(self, assignment: Assignment) -> Procedure:
        return ModelScoring(self._segmenter(assignment.settings), assignment)

    @classmethod
    def evaluation_of_files(cls, assignment: Assignment, plan: Plan | None) -> Procedure:
        return FileScoring(assignment, cls(plan).recipe if plan else None)

    def interface(self) -> Interface:
        names, settings = self.classes()[0], Settings().inheriting(self.plan.defaults)
        cleanup = in_words(dict(zip(names, self._cleanups(settings), strict=True)))
        return interface.describe(self.recipe, self.plan.network, settings.threshold, cleanup)

    def _segmenter(self, settings: Settings) -> Segmenter:
        return Segmenter([member.recipe for member in self.members], settings, self._cleanups(settings))

    def _cleanups(self, settings: Settings) -> list[Cleanup]:
        return cleanups(settings, self.classes()[0], [member.tuned for member in self.members])

    def _check_scans(self, stats: Mapping[str, SegmentationStats]) -> None:
        preprocess = Preprocess.of(self.recipe)
        require_channels(len(self.recipe.channels), stats)
        for name, found in stats.items():
            preprocess.require_sane(name, found.shape, preprocess.prepared_shape(found.shape, found), found.spacing_mm)

    def _check_settings(self, settings: Settings) -> None:
        """A plan that was given, or a model to fine-tune, has already settled these."""
        recipe = self.recipe
        pairs: dict[str, tuple[Any, Any]] = {
            "framing": (settings.framing, recipe.framing),
            "pretrained": (settings.pretrained, self.plan.training.pretrained or "none"),
            "spatial_dims": (settings.spatial_dims, recipe.spatial_dims),
            "slice_axis": (planner.slice_axis_number(settings), recipe.slice_axis),
            "soft_labels": (settings.soft_labels, recipe.labels.soft),
            "architecture": (settings.architecture, self.plan.network.name),
            "loss_name": (settings.loss_name, recipe.loss),
            "slice_filter": (settings.given().get("slice_filter"), recipe.slice_filter),
            "spacing": (settings.spacing, recipe.spacing_mm),
            "patch_size": (settings.patch_size, recipe.patch),
        }
        for name, (asked, planned) in pairs.items():
            if asked is not None and not _agree(asked, planned):
                raise UserError(f"{name} is {asked}, but the plan has {planned}. Leave it out, or edit the plan.")


def _agree(asked: Any, planned: Any) -> bool:
    if isinstance(asked, tuple):
        return len(asked) in (1, len(planned)) and bool(np.allclose(asked, planned, rtol=1e-4, atol=0))
    return bool(asked == planned)


def _require_one_kind(stats: Mapping[str, SegmentationStats]) -> None:
    kinds = {(found.picture, found.sized): name for name, found in stats.items()}
    if len(kinds) > 1:
        examples = " and ".join(kinds.values())
        raise UserError(
            f"The data mixes volumes, pictures, or pictures with a pixel size, such as {examples}. Keep one kind."
        )


def _labelled_weight(items: Sequence[Item]) -> float:
    """The share of samples from cases with labels: at least the half that is to show a label."""
    return max(0.5, sum(bool(item.stats.structures) for item in items) / len(items))


def _weigh_by_label(items: Sequence[Item]) -> list[float]:
    labelled = [bool(item.stats.structures) for item in items]
    weight, count = _labelled_weight(items), sum(labelled)
    return [weight / count if has_labels else (1 - weight) / (len(items) - count) for has_labels in labelled]
