"""Classification, as the workflows see it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.inferers import SimpleInferer
from torch import nn

from tachyvox.augment.apply import augment
from tachyvox.case import Case, DatasetInfo, Query
from tachyvox.data.disk_cache import DiskCache
from tachyvox.data.loading import DrawSample
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.data.sampling import Weigh
from tachyvox.engine.procedure import Procedure
from tachyvox.errors import UserError, counted, require_all
from tachyvox.metrics.classification import positive_class
from tachyvox.plan import Plan
from tachyvox.planning.channels import choose_channels, refuse_other_units, require_channels, require_same_channels
from tachyvox.planning.fingerprint import Surveyor
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.planning.traits import HIGH, refuse_wrong_spacings
from tachyvox.records import convert, to_plain
from tachyvox.report.pictures import Panel
from tachyvox.settings import Settings
from tachyvox.tasks.base import Assignment, Task
from tachyvox.tasks.classification import interface, planner
from tachyvox.tasks.classification.fingerprint import ClassificationStats, ClassSurveyor, spread_axes
from tachyvox.tasks.classification.plan import ClassificationPlan
from tachyvox.tasks.classification.predict import Classifier, Decision, mirrored_axes
from tachyvox.tasks.classification.preprocess import Preprocess
from tachyvox.tasks.classification.review import panels_of_prepared
from tachyvox.tasks.classification.sample import ClassificationLoss, Sampler, weigh_by_class
from tachyvox.tasks.classification.score import KEY_METRIC, ModelScoring, TableScoring, Validation, require_classes
from tachyvox.tasks.classification.write import TableInference
from tachyvox.tasks.interface import Interface


class Classification(Task):
    key_metric = KEY_METRIC
    architectures = planner.ARCHITECTURES

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.recipe: ClassificationPlan = convert(plan.recipe, ClassificationPlan, "The plan's recipe")
        if self.recipe.white is None:  # a plan of 0.1.0, whose traits show whether its pictures had 8 bits
            self.recipe = replace(self.recipe, white=0 if max(plan.traits.get(HIGH, [math.inf])) <= 255 else 65535)

    @classmethod
    def surveyor(cls, info: DatasetInfo, disk: DiskCache | None) -> Surveyor:
        return ClassSurveyor(disk)

    @classmethod
    def check_data(cls, info: DatasetInfo, stats: Mapping[str, Any], settings: Settings) -> None:
        require_all(
            lambda: _require_one_kind(stats, None),
            lambda: require_channels(len(choose_channels(info, list(stats.values()))), stats),
        )

    @classmethod
    def refuse_strangers(cls, info: DatasetInfo, stats: Mapping[str, Any]) -> None:
        require_all(lambda: refuse_wrong_spacings(stats), lambda: refuse_other_units(info, stats))

    @classmethod
    def make_plan(cls, planner_input: PlannerInput) -> Plan:
        _require_one_kind({**planner_input.train, **planner_input.validation}, planner_input.base)
        return planner.make_plan(planner_input)

    def check(self, planner_input: PlannerInput) -> None:
        recipe, stats, preprocess = (
            self.recipe,
            {**planner_input.train, **planner_input.validation},
            Preprocess.of(self.recipe),
        )
        for name, found in stats.items():
            preprocess.require_fit(name, found.shape, found.channels, found.picture)
        if not planner_input.is_continued:
            Decision(
                recipe.classes,
                recipe.multi_label,
                planner_input.settings.threshold,
                planner_input.settings.positive_class,
            )
        self.require_fitting(planner_input.info)
        self._check_settings(planner_input.settings)
        self._check_network()

    def describe(self) -> list[str]:
        recipe, start = self.recipe, self.plan.training.pretrained
        spacing = f", at {'×'.join(f'{step:.3g}' for step in recipe.spacing_mm)} mm" if recipe.spacing_mm else ""
        return [
            f"{len(recipe.frame)}D; each image is fitted whole into {'×'.join(map(str, recipe.frame))}{spacing}",
            "channels: " + ", ".join(f"{one.name} ({one.normalization})" for one in recipe.channels),
            f"{'any number' if recipe.multi_label else 'one'} of the classes: {', '.join(recipe.classes)}",
            f"mirrored axes: {', '.join(map(str, mirrored_axes(recipe))) or 'none'}",
            *([f"the encoder starts from {Path(start).name if Path(start).is_absolute() else start}"] if start else []),
        ]

    def with_augmentation(self, factor: float) -> Plan:
        augmentation, shift = to_plain(self.recipe.augmentation.scaled(factor)), self.recipe.shift * min(1.0, factor)
        return replace(self.plan, recipe={**self.plan.recipe, "augmentation": augmentation, "shift": shift})

    def classes(self) -> Any:
        return list(self.recipe.classes), "multi-label" if self.recipe.multi_label else "single-label"

    def class_frequencies(self, cases: Sequence[Case], stats: Mapping[str, Any]) -> list[dict[str, Any]]:
        counts = Counter(name.lower() for case in cases for name in case.classes)
        return [{"class": name, "cases": counts[name.lower()]} for name in self.recipe.classes]

    def panels(self, item: Item, entry: Preprocessed) -> list[Panel]:
        return panels_of_prepared(entry.arrays["image"], self.recipe)

    def items(self, cases: Sequence[Case], stats: Mapping[str, Any], training: bool) -> list[Item]:
        recipe = self.recipe
        require_classes(cases, recipe.classes, recipe.multi_label)
        nbytes = 2 * len(recipe.channels) * torch.Size(recipe.frame).numel() + 4 * len(recipe.classes)
        return [Item(case, None, stats[case.name], nbytes) for case in cases]

    def preprocess(self, disk: DiskCache | None) -> Preprocess:
        return Preprocess.of(self.recipe, disk)

    def cut(self, items: Sequence[Item], balance_by: str | None) -> DrawSample:
        return Sampler(self.recipe)

    def weigh(self, items: Sequence[Item], balance_by: str) -> Weigh:
        return weigh_by_class if balance_by.lower() in ("class", "label") else super().weigh(items, balance_by)

    def prepare_batch(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        return augment(batch["image"], None, batch["augmentation"], self.recipe.frame)[0], batch["label"]

    def blank_batch(self, samples: int, stats: Sequence[Any]) -> tuple[Any, ...]:
        recipe = self.recipe
        return torch.zeros(samples, len(recipe.channels), *recipe.frame), torch.zeros(samples, len(recipe.classes))

    def sample_view(self, image: np.ndarray, target: np.ndarray) -> tuple[list[Panel], str]:
        names = [name for name, has in zip(self.recipe.classes, target, strict=True) if has]
        return panels_of_prepared(image, self.recipe), ", ".join(names) or "no label"

    def loss(self) -> nn.Module:
        return ClassificationLoss(self.recipe.multi_label)

    def validation(self, items: Sequence[Item]) -> Procedure:
        return Validation(self.recipe, self._classifier(Settings().inheriting(self.plan.defaults)).decide, items)

    def query(self, query: Query) -> Query:
        return replace(super().query(query), channels=len(self.recipe.channels), multi_label=self.recipe.multi_label)

    def require_fitting(self, info: DatasetInfo) -> None:
        require_same_channels(self.recipe.channels, info)

    def inferer(self, settings: Settings | None = None) -> Callable:
        return SimpleInferer()

    def inference(self, assignment: Assignment) -> Procedure:
        return TableInference(self._classifier(assignment.settings), assignment)

    def evaluation(self, assignment: Assignment) -> Procedure:
        return ModelScoring(self._classifier(assignment.settings), assignment)

    @classmethod
    def evaluation_of_files(cls, assignment: Assignment, plan: Plan | None) -> Procedure:
        return TableScoring(assignment, cls(plan).recipe if plan else None)

    def interface(self) -> Interface:
        return interface.describe(self.recipe, self._classifier(Settings().inheriting(self.plan.defaults)).decide)

    def _classifier(self, settings: Settings) -> Classifier:
        classes = self.recipe.classes
        is_binary = len(classes) == 2 and not self.recipe.multi_label
        if is_binary and "threshold" in self.plan.defaults and positive_class(classes) is None:
            # Only 0.1.0 stored a threshold without its class, and it took the later in the alphabet.
            settings = replace(settings, positive_class=settings.positive_class or max(classes, key=str.lower))
        return Classifier([member.recipe for member in self.members], settings)

    def _check_settings(self, settings: Settings) -> None:
        """A plan that was given, or a model to fine-tune, has already settled these."""
        frame, asked = self.recipe.frame, settings.patch_size
        if asked and frame not in (asked, asked * len(frame)):
            raise UserError(f"patch_size is {asked}, but the plan's frame is {frame}. Leave it out, or edit the plan.")
        for name, planned in {
            "architecture": self.plan.network.name,
            "pretrained": self.plan.training.pretrained,
        }.items():
            if getattr(settings, name) not in (None, planned):
                raise UserError(f"The plan's {name} is {planned}. Leave the setting out, or edit the plan.")

    def _check_network(self) -> None:
        recipe = self.recipe
        try:
            with torch.no_grad():
                output = self.network().eval()(torch.zeros(1, len(recipe.channels), *recipe.frame))
            found = f"it gives {tuple(output.shape[1:])}" if output.shape[1:] != (len(recipe.classes),) else None
        except (RuntimeError, ValueError, AssertionError, AttributeError, TypeError) as error:
            found = str(error).partition("\n")[0]
        if found is not None:
            raise UserError(
                f"The network '{self.plan.network.name}' must take {counted(len(recipe.channels), 'channel')} of "
                f"{recipe.frame} and give {counted(len(recipe.classes), 'logit')}, but: {found}"
            )


def _require_one_kind(stats: Mapping[str, ClassificationStats], base: Plan | None) -> None:
    kinds = {len(spread_axes(found.shape)): name for name, found in stats.items()}
    if len(kinds) > 1:
        raise UserError(f"The data mixes 2D images and volumes, such as {kinds[2]} and {kinds[3]}.")
    if base and (dimensions := len(base.recipe["frame"])) not in kinds:
        raise UserError(f"The model to fine-tune is {dimensions}D, but the images are not.")
