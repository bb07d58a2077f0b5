"""What a task gives the pipeline: three tables and nine methods. All the rest has defaults."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
from monai.inferers import SimpleInferer
from monai.transforms import Transform
from torch import nn

from tachyvox.case import Case, CaseStats, Cohort, DatasetInfo, Item, Preprocessed, Query, Stats
from tachyvox.data.disk_cache import DiskCache
from tachyvox.data.loading import DrawSample
from tachyvox.data.sampling import Weigh, balancing_weights
from tachyvox.distributed import Group
from tachyvox.engine.evaluator import Results
from tachyvox.engine.precision import DeviceNetwork
from tachyvox.errors import UserError
from tachyvox.layouts.columns import column_value, require_column
from tachyvox.metrics.bootstrap import defined_mean
from tachyvox.networks.build import build_network
from tachyvox.outputs import Outputs
from tachyvox.plan import Plan
from tachyvox.planning.fingerprint import Fingerprint, Ranges, middle_spacing, take_fingerprint
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.quality.calibration import Calibration, Signs
from tachyvox.quality.header import wrong_modality, wrong_scale
from tachyvox.quality.verdicts import Doubt, Quality
from tachyvox.records import convert
from tachyvox.report.pictures import Panel
from tachyvox.report.scores import Row, Rows, Scoreboard, Scored
from tachyvox.runs.predictions import Destination, Origins, PredictionFiles
from tachyvox.scans.arrays import IN_MEMORY, GivenImage, volume_of
from tachyvox.scans.normalization import Channel
from tachyvox.scans.reading import Scan, read_fingerprinted, read_scan, scan_of
from tachyvox.scans.resampling import PREVIEW_SIDE
from tachyvox.settings import SEGMENTATION, Settings
from tachyvox.system.atomic import atomic_path
from tachyvox.tasks.interface import Interface, plain_interface

Prediction = TypeVar("Prediction")
Reference = TypeVar("Reference")
Record = TypeVar("Record")
EMPTY = "the prediction is empty"
UNFAMILIAR = "it does not look like the training scans"


@dataclass(frozen=True)
class Glance:
    """How a report shows one case. Only the few of the lowest rank are drawn."""

    rank: float
    caption: str
    panels: Callable[[], Sequence[Panel]]
    part: int = 0  # which of a case's slices; the case is shown by its worst


@dataclass(frozen=True)
class StoredPredictions:
    """Predictions that are on disk already, from any tool."""

    items: Sequence[Item]
    read: Callable[[Item], tuple[Any, Any]]  # gives the prediction and the reference, as `score` takes them


class Task(ABC, Generic[Stats, Prediction, Reference]):
    """A task and one plan for it. Building it checks the plan's recipe, and touches no file.

    train:  Case -> read -> Scan -> preprocess -> Preprocessed -> sample -> prepare_batch -> network -> loss
    apply:  Case -> read -> Scan -> preprocess -> Preprocessed -> predict -> Prediction -> write, or score
    """

    metrics: ClassVar[Mapping[str, int]]  # name -> HIGHER or LOWER is better; the first is the key metric
    networks: ClassVar[Mapping[str, type[nn.Module]]]  # name in a plan -> class
    planned: ClassVar[Mapping[str, str]] = {"architecture": "plan.network.name"}  # setting -> the attribute it sets

    stats_type: ClassVar[type[CaseStats]] = CaseStats  # what `fingerprint` returns
    revision: ClassVar[int] = 1  # raise it when `fingerprint` or `preprocess` changes, as caches hold their results
    labelled_as: ClassVar[str] = SEGMENTATION  # which labels the layouts look for: masks, classes or k-space
    untrained_models: ClassVar[Mapping[str, Plan]] = {}  # baselines without weights, which `model` can name
    samples_stack: ClassVar[bool] = True  # whether all samples have one shape
    worth_caching: ClassVar[bool] = True
    max_gradient_norm: ClassVar[float] = 12.0
    validates_on_own_grid: ClassVar[bool] = False  # whether a run ends by scoring its scans as an evaluation does
    quality_columns: ClassVar[tuple[str, ...]] = ()  # the figures that `judge` gives
    studies_scans: ClassVar[bool] = False  # whether a run ends by watching its network on images, for `calibrate`

    def __init__(
        self,
        plan: Plan,
        settings: Settings | None = None,
        info: DatasetInfo | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.plan, self.info, self.calibration = plan, info or DatasetInfo(), calibration
        self.settings = (settings or Settings()).inheriting(plan.defaults)

    # The nine methods

    @classmethod
    @abstractmethod
    def fingerprint(cls, scan: Any, info: DatasetInfo) -> Stats:
        """Returns what the planner must know of one scan; at least `basic_stats(scan)`. May refuse the scan."""

    @classmethod
    @abstractmethod
    def make_plan(cls, given: PlannerInput[Stats]) -> Plan:
        """Returns the network, the schedule and the task's own recipe."""

    @abstractmethod
    def preprocess(self, scan: Any) -> Preprocessed:
        """Returns a scan as the network sees it, with its labels if it has any. Training caches the result."""

    @abstractmethod
    def sample(self, case: Preprocessed, rng: np.random.Generator) -> dict[str, Any]:
        """Returns one training sample, with the arrays `image` and `label`. All randomness comes from `rng`."""

    @abstractmethod
    def prepare_batch(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        """Returns the network's input, the loss's target and the network's further arguments, on the device."""

    @abstractmethod
    def loss(self) -> nn.Module:
        """Returns the loss. It is a mean over samples, so that it does not matter which process has which."""

    @abstractmethod
    def predict(self, case: Preprocessed, network: DeviceNetwork) -> Prediction:
        """Returns the prediction for one preprocessed scan."""

    @classmethod
    @abstractmethod
    def score(cls, prediction: Prediction, reference: Reference) -> list[Row]:
        """Returns the case's row of `metrics`; or a row for each class, with its name as `label`."""

    def write(self, prediction: Prediction, case: Case, folder: Path) -> None:
        """Writes the files that `output_names` lists. By default, the prediction as a NumPy file."""
        with atomic_path(folder / self.output_names(case)[0]) as path:
            np.save(path, np.asarray(prediction))

    # Reading and planning

    @classmethod
    def read(cls, case: Case, long_side: int | None) -> Any:
        """Returns the case's scan. Pictures are shrunk to `long_side`."""
        return read_scan(case, long_side)

    @property
    def long_side(self) -> int | None:
        """What pictures are shrunk to as they are read."""
        return None

    def read_item(self, item: Item[Stats], disk: DiskCache | None = None) -> Any:
        """Returns an item's scan; for training, from the copy that the fingerprint left decoded."""
        if item.stats is None:
            return self.read(item.case, self.long_side)
        return read_fingerprinted(item, disk, self.long_side)

    @classmethod
    def fingerprint_case(cls, case: Case, info: DatasetInfo, disk: DiskCache | None) -> Stats:
        """Reads a case for `fingerprint`, and leaves it decoded for preprocessing where that saves time."""
        started = time.perf_counter()
        scan = cls.read(case, PREVIEW_SIDE)
        seconds = time.perf_counter() - started
        stats = cls.fingerprint(scan, info)
        if cls.needs_full_size(scan, stats, info):
            scan = cls.read(case, None)
            stats = replace(cls.fingerprint(scan, info), image_hash=stats.image_hash)
        if disk and isinstance(scan, Scan):
            disk.leave_decoded(stats.content_hash, scan.with_labels_shrunk().to_entry(), seconds)
        return stats

    @classmethod
    def fingerprint_cohort(cls, cohort: Cohort, disk: DiskCache | None, group: Group) -> Fingerprint[Stats]:
        """Returns the figures of every case. All processes call it."""
        key = f"{cls.__qualname__} {cls.revision} {cohort.info.ignore}"
        measure = partial(cls.fingerprint_case, info=cohort.info, disk=disk)
        return take_fingerprint(cohort, measure, cast(type[Stats], cls.stats_type), key, disk, group)

    @classmethod
    def needs_full_size(cls, scan: Any, stats: Stats, info: DatasetInfo) -> bool:
        """Returns whether a picture that was shrunk for its fingerprint has lost too much."""
        return False

    @classmethod
    def check_data(cls, info: DatasetInfo, stats: Mapping[str, Stats], settings: Settings) -> None:
        """Refuses, all at once, cases that no plan could fit."""

    def check(self, given: PlannerInput[Stats]) -> None:
        """Refuses data or a network that the plan does not fit."""

    def require_planned(self, settings: Settings) -> None:
        """Refuses a setting that a given plan, or a model to fine-tune, has settled otherwise."""
        for name in (name for name in self.planned if name in settings.given()):
            asked, planned = self.as_planned(name, getattr(settings, name)), attrgetter(self.planned[name])(self)
            if not _agree(asked, planned):
                has = "none" if planned is None else planned
                raise UserError(f"{name} is {asked}, but the plan has {has}. Leave it out, or edit the plan.")

    def as_planned(self, name: str, value: Any) -> Any:
        """Returns a setting's value as the plan would spell it."""
        return value

    def with_augmentation(self, factor: float) -> Plan:
        """Returns the plan with the probability of every augmentation multiplied."""
        return self.plan

    def network(self) -> nn.Module:
        """Returns the plan's network, with new weights."""
        return build_network(self.plan.network, self.networks)

    @property
    def classes(self) -> Any:
        """What the network's outputs mean. Where two plans differ in it, fine-tuning replaces the last layer."""
        return None

    @property
    def input_size(self) -> tuple[int, ...]:
        """The size that every input is padded to; nothing where the scan sets it."""
        return ()

    # Training

    def items(self, cases: Sequence[Case], stats: Mapping[str, Stats], training: bool) -> list[Item[Stats]]:
        """Returns the units of work, each with the bytes that it takes once preprocessed."""
        return [Item(case, None, stats[case.name], 4 * stats[case.name].decoded_bytes or 1) for case in cases]

    @property
    def preprocessing_key(self) -> str:
        """Names all that the result of `preprocess` depends on, besides the scan."""
        return f"{type(self).__qualname__} {self.revision} {self.plan.recipe}"

    def sampler(self, items: Sequence[Item[Stats]], balance_by: str | None) -> DrawSample:
        """Returns what draws the samples from these items."""
        return self.sample

    def weigh(self, items: Sequence[Item[Stats]], balance_by: str) -> Weigh:
        """Returns what gives each item its weight, so that the values of a column are drawn equally often."""
        require_column([item.case for item in items], balance_by)
        return lambda among: balancing_weights([column_value(item.case, balance_by) for item in among])

    def apply_loss(self, loss: Callable, output: Any, target: Any, batch: Mapping[str, Any]) -> Any:
        """Returns a batch's loss. `loss` is the task's or the user's, and `batch` is what `prepare_batch` was given."""
        return loss(output, target)

    def blank_batch(self, samples: int, stats: Sequence[Stats]) -> tuple[Any, ...]:
        """Returns zeros like the largest result of `prepare_batch`. Without them, a GPU's memory is not counted."""
        return ()

    @property
    def key_metric(self) -> str:
        """The validation score that picks the best weights."""
        return self.plan.key_metric or next(iter(self.metrics))

    @classmethod
    def key_metric_for(cls, given: PlannerInput[Stats]) -> str | None:
        """Returns another key metric, if these validation cases cannot give the usual one."""
        return None

    @property
    def keeps_last_weights(self) -> bool:
        """Whether the key metric says too little to pick an epoch by."""
        return False

    @classmethod
    def validation_score(cls, prediction: Prediction, reference: Reference) -> list[Row]:
        """Returns the rows that a run's validation needs, which may be fewer columns than `score` gives."""
        return cls.score(prediction, reference)

    def validation_metrics(self, results: Results) -> dict[str, float]:
        """Returns an epoch's figures for history.csv, from each item's rows."""
        rows = [row for _, own in self.case_rows(results) for row in own]
        return {name: defined_mean([row[name] for row in rows]) for name in self.metrics}

    def tune(self, predict: Callable[..., Results], train: Sequence[Case], val: Sequence[Case], group: Group) -> Any:
        """Returns the plan's `tuned`, after training. `predict(cases, measure)` applies the best weights."""
        return {}

    def shortcomings(self, scores: Mapping[str, float | None]) -> list[str]:
        """Says in words what the final scores show to be wrong with the model, and what may help."""
        return []

    # Predicting

    def query(self, query: Query) -> Query:
        """Adds what a layout must know of the model."""
        return query

    def require_fitting(self, info: DatasetInfo) -> None:
        """Refuses settings, or a dataset, that the model cannot be applied with."""

    def scan_from(self, given: GivenImage) -> Any:
        """Returns the scan of an image that is in memory."""
        arguments, ranges = self.plan.network.arguments, self.plan.traits
        layout = arguments.get("in_channels", 1), arguments.get("spatial_dims") == 2, middle_spacing(ranges)
        return scan_of(volume_of(given, *layout), IN_MEMORY, self.long_side)

    def preprocess_input(self, scan: Any) -> Preprocessed:
        """Returns a scan as `predict` takes it outside training. This is never cached, so it may hold anything."""
        return self.preprocess(scan)

    def traits(self, scan: Any) -> Mapping[str, float]:
        """Returns the figures that are held against those of the training scans."""
        return scan.traits()

    def inferer(self, quick: bool = False) -> Callable:
        """Returns what feeds a scan to the network. A `quick` one is for validation after each epoch."""
        return SimpleInferer()

    @property
    def mirrored_axes(self) -> tuple[int, ...]:
        """The spatial axes that training mirrored, and that the setting `mirror` averages over."""
        return ()

    def joined(self, other: "Task") -> "Task":
        """Returns the task that leads an ensemble with one more member, if their predictions can be averaged."""
        if other.classes != self.classes:
            raise UserError(f"their classes differ: {self.classes} and {other.classes}.")
        return self

    def predict_together(self, members: Sequence[tuple[Any, Preprocessed, DeviceNetwork]]) -> Prediction:
        """Returns an ensemble's prediction, from each member's task, input and network. By default, the mean."""
        return cast(Prediction, np.mean([task.predict(case, network) for task, case, network in members], axis=0))

    def postprocess(self, prediction: Prediction) -> Prediction:
        """Takes the last steps, which need no device. Validation after each epoch leaves them out."""
        return prediction

    def output_names(self, case: Case) -> list[str]:
        """Returns the files that `write` makes for a case, as paths below its folder."""
        return [f"{case.name}.npy"]

    def destination(self, cases: Sequence[Case], origins: Origins, group: Group) -> Destination:
        """Opens the output folder for these cases' predictions. All processes call it."""
        outputs, by_name = Outputs(self.settings.output, "predict"), {case.name: case for case in cases}
        return PredictionFiles(outputs, origins, by_name, self.output_names, self.write).opened(group)

    def result(self, prediction: Prediction, scan: Any, given: GivenImage) -> Any:
        """Returns what a loaded model gives its caller."""
        return prediction

    # Judging predictions and labels

    @property
    def channels(self) -> Sequence[Channel]:
        """The planned channels, if the task reads images."""
        return ()

    def observe(self, prediction: Prediction, reference: Reference, rows: Rows) -> Any:
        """Returns the few figures that `calibrate` needs of one of the run's own cases."""
        return None

    def calibrate(self, train: Sequence[Any], validation: Sequence[Any]) -> dict[str, Any]:
        """Returns the calibration's `own`, from what `observe` gave for some training and the validation cases."""
        return {}

    def calibrated(self, kind: type[Record]) -> Record | None:
        """Returns what `calibrate` gave as a checked record; None if the model has none."""
        own = self.calibration.own if self.calibration else None
        return convert(own, kind, "The calibration") if own else None

    def describe_calibration(self) -> str:
        """Says in words how well the calibration fits the validation cases."""
        return ""

    def refusals(self, scan: Any, traits: Mapping[str, float], ranges: Ranges) -> list[str]:
        """Says why a scan is of the wrong kind, where that shows before the network runs. Needs a calibration."""
        if not (self.calibration and isinstance(scan, Scan)):
            return []
        return [*wrong_scale(ranges, traits, scan), *wrong_modality(self.calibration.are_ct, scan)]

    def judge(self, prediction: Prediction, members: Sequence[Any], signs: Signs) -> Quality:
        """Returns how far a finished prediction can be trusted. `members` are the tasks of all that made it."""
        return Quality()

    @classmethod
    def doubt(cls, prediction: Prediction, reference: Reference, rows: Rows) -> Glance | None:
        """Returns why a case's label is doubtful, if it is. The rank is minus the doubt."""
        return None

    @classmethod
    def doubts(cls, rows: Rows, each: Mapping[str, Doubt]) -> Mapping[str, Doubt]:
        """Returns the doubts to list, given all rows of an evaluation, and what `doubt` said of each case."""
        return each

    # Scoring

    def test_items(self, cohort: Cohort, group: Group) -> list[Item]:
        """Returns an evaluation's units of work, or refuses cases that the model cannot be scored on."""
        return [Item(case) for case in cohort.cases]

    def reference(self, item: Item, case: Preprocessed, scan: Any) -> Reference:
        """Returns what a prediction is scored against: by default the preprocessed case, with its labels.

        `scan` is None in validation after each epoch, where the case comes from the cache.
        """
        return cast(Reference, case)

    @classmethod
    def stored_predictions(
        cls, cohort: Cohort, settings: Settings, plan: Plan | None, group: Group
    ) -> StoredPredictions:
        """Finds the files of `settings.predictions`. `plan` is the model's, if one was given."""
        raise UserError(f"predictions: the task {cohort.task} scores only a model's own. Give --model instead.")

    @classmethod
    def case_rows(cls, results: Results) -> Scored:
        """Returns each case's rows, from those of its items."""
        return [(item.case, rows) for item, rows in results]

    @classmethod
    def scoreboard(cls) -> Scoreboard:
        """Returns what sums up and compares the rows."""
        return Scoreboard(cls.metrics)

    @classmethod
    def headline(cls, rows: Rows, cohort: Cohort, settings: Settings) -> dict[str, Any]:
        """Returns further entries of summary.json, which say how the report is to begin."""
        return {}

    # Showing and sharing

    def describe(self) -> list[str]:
        """Says in words what the plan chose."""
        return []

    def describe_tuned(self) -> str:
        """Says in words what the plan's `tuned` holds."""
        return ""

    def class_frequencies(self, cases: Sequence[Case], stats: Mapping[str, Stats]) -> list[Row]:
        """Returns the rows of the table of classes, for `check`."""
        return []

    def show_case(self, item: Item[Stats], case: Preprocessed) -> list[Panel]:
        """Returns pictures of a preprocessed case with its labels, for `check`."""
        return []

    def show_sample(self, image: np.ndarray, target: np.ndarray) -> tuple[list[Panel], str]:
        """Returns pictures of one sample from `prepare_batch`, and their caption, for `preview`."""
        return [], ""

    def show_prediction(self, prediction: Prediction) -> Glance | None:
        """Returns a prediction's picture for the contact sheet. Its rank is not used: that comes from `judge`."""
        return None

    @classmethod
    def show_errors(cls, prediction: Prediction, reference: Reference, rows: Rows) -> Glance | None:
        """Returns a scored case's place among the worst cases of a report."""
        return None

    def interface(self) -> Interface:
        """Returns what the network takes and gives, for those who use it outside tachyvox."""
        return plain_interface(self.plan, self.input_size)

    def with_one_input(self, network: nn.Module) -> nn.Module:
        """Returns the network so that it can be called with one tensor, as MONAI's tools do."""
        return network


@dataclass(frozen=True, repr=False)
class Preprocess(Transform):
    """Reads and preprocesses a training item. It is a MONAI transform, so that MONAI's datasets cache its result."""

    task: Task
    disk: DiskCache | None = None

    def __call__(self, item: Item) -> Preprocessed:
        return self.task.preprocess(self.task.read_item(item, self.disk))

    def __repr__(self) -> str:
        return self.task.preprocessing_key  # part of the cache's key


def _agree(asked: Any, planned: Any) -> bool:
    """Returns whether a setting is what the plan has. One number stands for all axes."""
    if isinstance(asked, tuple):
        return len(asked) in (1, len(planned)) and bool(np.allclose(asked, planned, rtol=1e-4, atol=0))
    return bool(asked == planned)
