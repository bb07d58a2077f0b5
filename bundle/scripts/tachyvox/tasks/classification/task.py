"""Classification, as the pipeline sees it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from tachyvox.augment.apply import augment
from tachyvox.case import Case, Cohort, DatasetInfo, Item, Preprocessed, Query
from tachyvox.data.sampling import Weigh
from tachyvox.distributed import Group
from tachyvox.engine.evaluator import Results
from tachyvox.engine.precision import DeviceNetwork
from tachyvox.errors import UserError, counted, require_all
from tachyvox.metrics.calibration import tempered
from tachyvox.metrics.classification import METRICS, PROBABILITY, Outcomes, positive_class
from tachyvox.plan import Plan
from tachyvox.planning.channels import choose_channels, require_channels, require_same_channels
from tachyvox.planning.fingerprint import HIGH, middle_spacing
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.quality.calibration import Calibration, Signs
from tachyvox.quality.verdicts import Quality
from tachyvox.records import convert, to_plain
from tachyvox.report.pictures import Panel
from tachyvox.report.scores import HIGHER, Row, Rows, Scoreboard
from tachyvox.runs.predictions import Destination, Origins
from tachyvox.scans.arrays import IN_MEMORY, GivenImage, volume_of
from tachyvox.scans.normalization import Channel
from tachyvox.scans.reading import Scan, scan_of
from tachyvox.settings import CLASSIFICATION, Settings
from tachyvox.tasks.base import Glance, StoredPredictions, Task
from tachyvox.tasks.classification import interface, planner, predict, quality, score
from tachyvox.tasks.classification.fingerprint import ClassificationStats, measure_image, spread_axes
from tachyvox.tasks.classification.planner import ClassificationPlan
from tachyvox.tasks.classification.predict import CONFIDENCE, Classified, Decision, FramedScan, PredictionTable
from tachyvox.tasks.classification.prediction_files import find_rows
from tachyvox.tasks.classification.preprocess import FramePreprocessor, panels_of_preprocessed, panels_of_scan
from tachyvox.tasks.classification.sample import ClassificationLoss, shifted_sample, weigh_by_class
from tachyvox.tasks.classification.score import ClassScoreboard, TrueClasses
from tachyvox.tasks.interface import Interface


class Classification(Task[ClassificationStats, Classified, TrueClasses]):
    """Gives a whole picture or volume one class, or several."""

    metrics: ClassVar[Mapping[str, int]] = dict.fromkeys(METRICS, HIGHER)
    networks = planner.ARCHITECTURES
    planned: ClassVar[Mapping[str, str]] = {
        "patch_size": "recipe.frame",
        "architecture": "plan.network.name",
        "pretrained": "plan.training.pretrained",
    }
    stats_type, revision, labelled_as = ClassificationStats, 4, CLASSIFICATION
    quality_columns, studies_scans = (CONFIDENCE,), True
    doubt, doubts = staticmethod(quality.doubt), staticmethod(quality.doubts)

    def __init__(
        self,
        plan: Plan,
        settings: Settings | None = None,
        info: DatasetInfo | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        super().__init__(plan, settings, info, calibration)
        self.recipe: ClassificationPlan = convert(plan.recipe, ClassificationPlan, "The plan's recipe")
        if self.recipe.white is None:  # a plan of 0.1.0, whose traits show whether its pictures had 8 bits
            self.recipe = replace(self.recipe, white=0 if max(plan.traits.get(HIGH, [math.inf])) <= 255 else 65535)
        self._preprocessor = FramePreprocessor.of(self.recipe)
        self.tempering = self.calibrated(quality.Tempering)

    @cached_property
    def decision(self) -> Decision:
        """The rule that turns probabilities into classes."""
        classes, multi_label, positive = self.recipe.classes, self.recipe.multi_label, self.settings.positive_class
        is_binary = len(classes) == 2 and not multi_label
        if is_binary and "threshold" in self.plan.defaults and positive_class(classes) is None:
            # Only 0.1.0 stored a threshold without its class, and it took the later in the alphabet.
            positive = positive or max(classes, key=str.lower)
        return Decision(classes, multi_label, self.settings.threshold, positive)

    # Eight of the nine methods: the cases share one table, so `destination` stands in for `write`

    @classmethod
    def fingerprint(cls, scan: Scan, info: DatasetInfo) -> ClassificationStats:
        return measure_image(scan)

    @classmethod
    def make_plan(cls, given: PlannerInput[ClassificationStats]) -> Plan:
        _require_one_kind(given.all_stats, given.base)
        return planner.make_plan(given)

    def preprocess(self, scan: Scan) -> Preprocessed:
        return self._preprocessor(scan)

    def sample(self, case: Preprocessed, rng: np.random.Generator) -> dict[str, Any]:
        return shifted_sample(self.recipe, case, rng)

    def prepare_batch(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        return augment(batch["image"], None, batch["augmentation"], self.recipe.frame)[0], batch["label"]

    def loss(self) -> nn.Module:
        return ClassificationLoss(self.recipe.multi_label)

    def predict(self, case: Preprocessed, network: DeviceNetwork) -> Classified:
        return self.predict_together([(self, case, network)])

    @classmethod
    def score(cls, prediction: Classified, reference: TrueClasses) -> list[Row]:
        (row,), confidence = score.outcome_of(prediction, reference).rows(), prediction.confidence
        # Where a dataset knows only some of the classes, the confidence would be of another answer than is scored.
        is_whole = sum(name.startswith(PROBABILITY) for name in row) == len(prediction.chosen)
        return [{**row, CONFIDENCE: confidence} if confidence is not None and is_whole else row]

    # Reading and planning

    @property
    def long_side(self) -> int:
        return self.recipe.long_side

    @classmethod
    def check_data(cls, info: DatasetInfo, stats: Mapping[str, ClassificationStats], settings: Settings) -> None:
        require_all(
            lambda: _require_one_kind(stats, None),
            lambda: require_channels(len(choose_channels(info, list(stats.values()))), stats),
        )

    def check(self, given: PlannerInput[ClassificationStats]) -> None:
        recipe = self.recipe
        for name, scan in given.all_stats.items():
            self._preprocessor.require_fit(name, scan.shape, scan.channels, scan.picture)
        if not given.is_continued:
            Decision(recipe.classes, recipe.multi_label, given.settings.threshold, given.settings.positive_class)
        try:
            with torch.no_grad():
                output = self.network().eval()(torch.zeros(1, len(recipe.channels), *recipe.frame))
            problem = f"it gives {tuple(output.shape[1:])}" if output.shape[1:] != (len(recipe.classes),) else None
        except (RuntimeError, ValueError, AssertionError, AttributeError, TypeError) as error:
            problem = str(error).partition("\n")[0]
        if problem is not None:
            raise UserError(
                f"The network '{self.plan.network.name}' must take {counted(len(recipe.channels), 'channel')} of "
                f"{recipe.frame} and give {counted(len(recipe.classes), 'logit')}, but: {problem}"
            )

    def with_augmentation(self, factor: float) -> Plan:
        augmentation, shift = to_plain(self.recipe.augmentation.scaled(factor)), self.recipe.shift * min(1.0, factor)
        return replace(self.plan, recipe={**self.plan.recipe, "augmentation": augmentation, "shift": shift})

    @property
    def classes(self) -> Any:
        return list(self.recipe.classes), "multi-label" if self.recipe.multi_label else "single-label"

    @property
    def input_size(self) -> tuple[int, ...]:
        return self.recipe.frame

    # Training

    def items(self, cases: Sequence[Case], stats: Mapping[str, ClassificationStats], training: bool) -> list[Item]:
        recipe = self.recipe
        score.require_classes(cases, recipe.classes, recipe.multi_label)
        nbytes = 2 * len(recipe.channels) * math.prod(recipe.frame) + 4 * len(recipe.classes)
        return [Item(case, None, stats[case.name], nbytes) for case in cases]

    @property
    def preprocessing_key(self) -> str:
        return f"{self.revision} {self._preprocessor}"

    def weigh(self, items: Sequence[Item], balance_by: str) -> Weigh:
        return weigh_by_class if balance_by.lower() in ("class", "label") else super().weigh(items, balance_by)

    def blank_batch(self, samples: int, stats: Sequence[ClassificationStats]) -> tuple[Any, ...]:
        recipe = self.recipe
        return torch.zeros(samples, len(recipe.channels), *recipe.frame), torch.zeros(samples, len(recipe.classes))

    @property
    def key_metric(self) -> str:
        return score.KEY_METRIC

    def validation_metrics(self, results: Results) -> dict[str, float]:
        outcomes = Outcomes.of_rows([row for _, (row,) in results])
        scores = {name: float(value) for name, value in outcomes.scores().items()}
        log_loss = float(outcomes.log_loss.mean())
        return {score.KEY_METRIC: outcomes.soft_balanced_accuracy(), **scores, "log_loss": log_loss}

    # Predicting

    def query(self, query: Query) -> Query:
        return replace(query, channels=len(self.recipe.channels), multi_label=self.recipe.multi_label)

    def require_fitting(self, info: DatasetInfo) -> None:
        require_all(lambda: require_same_channels(self.recipe.channels, info), lambda: self.decision)

    def scan_from(self, given: GivenImage) -> Scan:
        layout = len(self.recipe.channels), len(self.recipe.frame) == 2, middle_spacing(self.plan.traits)
        return scan_of(volume_of(given, *layout), IN_MEMORY, self.long_side)

    def preprocess_input(self, scan: Scan) -> FramedScan:
        panels = panels_of_scan(scan) if self.settings.contact_sheet else ()
        return FramedScan({"image": self._preprocessor.image(scan)}, panels=panels)

    def traits(self, scan: Scan) -> Mapping[str, float]:
        return self._preprocessor.traits(scan)

    @property
    def mirrored_axes(self) -> tuple[int, ...]:
        return self.recipe.augmentation.mirror_axes if self.recipe.augmentation.mirror_probability else ()

    def predict_together(self, members: Sequence[tuple[Any, Preprocessed, DeviceNetwork]]) -> Classified:
        mirror, multi_label, first = self.settings.mirror, self.recipe.multi_label, members[0][1]
        each = [
            predict.class_probabilities(case.arrays["image"], net, multi_label, task.mirrored_axes if mirror else ())
            for task, case, net in members
        ]
        mean, panels = np.mean(each, axis=0), first.panels if isinstance(first, FramedScan) else ()
        pairs = zip(each, (task.tempering for task, _, _ in members), strict=True)
        scaled = [tempered(own, tempering.temperature, multi_label) for own, tempering in pairs if tempering]
        calibrated = np.mean(scaled, axis=0) if len(scaled) == len(each) else None
        return Classified(self.decision, mean, self.decision(mean[None])[0], panels, calibrated)

    def destination(self, cases: Sequence[Case], origins: Origins, group: Group) -> Destination:
        folder = self.settings.output
        earlier = group.on_rank_zero(lambda: predict.earlier_rows(folder, origins, cases))
        return PredictionTable(folder, origins, self.decision, cases, *earlier)

    def result(self, prediction: Classified, scan: Scan, given: GivenImage) -> dict[str, float]:
        return dict(zip(self.recipe.classes, prediction.probabilities.tolist(), strict=True))

    # Judging predictions and labels

    def observe(self, prediction: Classified, reference: TrueClasses, rows: Rows) -> Any:
        return rows[0]

    @property
    def channels(self) -> Sequence[Channel]:
        return self.recipe.channels

    def calibrate(self, train: Sequence[Any], validation: Sequence[Any]) -> dict[str, Any]:
        return dict(to_plain(quality.Tempering.fitted(validation))) if validation else {}

    def describe_calibration(self) -> str:
        return (
            self.tempering.in_words()
            if self.tempering
            else "without validation cases, answers are ranked but get no confidence"
        )

    def judge(self, prediction: Classified, members: Sequence[Any], signs: Signs) -> Quality:
        return quality.judge(prediction, signs)

    # Scoring

    def test_items(self, cohort: Cohort, group: Group) -> list[Item]:
        score.require_classes(cohort.cases, self.recipe.classes, self.recipe.multi_label)
        if self.recipe.multi_label:
            group.on_rank_zero(lambda: score.note_unknown_classes(self.recipe.classes, cohort.info))
        return super().test_items(cohort, group)

    def reference(self, item: Item, case: Preprocessed, scan: Scan | None) -> TrueClasses:
        if scan is None:
            return TrueClasses(item.case.classes, partial(panels_of_preprocessed, case.arrays["image"], self.recipe))
        known = self.info.classes if self.recipe.multi_label else None
        return TrueClasses(item.case.classes, partial(list, panels_of_scan(scan)), known)

    @classmethod
    def stored_predictions(
        cls, cohort: Cohort, settings: Settings, plan: Plan | None, group: Group
    ) -> StoredPredictions:
        multi_label = cohort.info.multi_label or bool(plan and cls(plan).recipe.multi_label)
        return find_rows(cohort, multi_label, settings, group)

    @classmethod
    def scoreboard(cls) -> Scoreboard:
        return ClassScoreboard(cls.metrics)

    # Showing and sharing

    def describe(self) -> list[str]:
        return interface.plan_in_words(self.recipe, self.mirrored_axes, self.plan.training.pretrained)

    def class_frequencies(self, cases: Sequence[Case], stats: Mapping[str, ClassificationStats]) -> list[Row]:
        counts = Counter(name.lower() for case in cases for name in case.classes)
        return [{"class": name, "cases": counts[name.lower()]} for name in self.recipe.classes]

    def show_case(self, item: Item, case: Preprocessed) -> list[Panel]:
        return panels_of_preprocessed(case.arrays["image"], self.recipe)

    def show_sample(self, image: np.ndarray, target: np.ndarray) -> tuple[list[Panel], str]:
        caption = ", ".join(compress(self.recipe.classes, target)) or "no label"
        return panels_of_preprocessed(image, self.recipe), caption

    def show_prediction(self, prediction: Classified) -> Glance:
        caption = score.answer(self.recipe.classes, prediction.chosen, prediction.probabilities)
        return Glance(0, caption, lambda: prediction.panels)

    @classmethod
    def show_errors(cls, prediction: Classified, reference: TrueClasses, rows: Rows) -> Glance:
        outcome = score.outcome_of(prediction, reference)
        return Glance(float(score.merits(outcome)[0]), score.caption(outcome), reference.panels)

    def interface(self) -> Interface:
        return interface.describe(self.recipe, self.decision)


def _require_one_kind(stats: Mapping[str, ClassificationStats], base: Plan | None) -> None:
    kinds = {len(spread_axes(scan.shape)): name for name, scan in stats.items()}
    if len(kinds) > 1:
        raise UserError(f"The data mixes 2D images and volumes, such as {kinds[2]} and {kinds[3]}.")
    if base and (dimensions := len(base.recipe["frame"])) not in kinds:
        raise UserError(f"The model to fine-tune is {dimensions}D, but the images are not.")
