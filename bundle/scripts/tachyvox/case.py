"""The records that pass between the stages: from a case's files, through its figures, to its preprocessed arrays."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    import numpy as np

EACH_CASE = ".+"  # the subject_pattern that makes each case a subject, whatever else is known


Stats = TypeVar("Stats", bound="CaseStats")


@dataclass(frozen=True)
class Segment:
    """One named structure of a label: an ROI of a structure set, a segment of a segmentation, or a mask's own file."""

    name: str
    path: Path
    number: int | None = None  # by which its file knows it; None for a whole mask
    value: int = 0  # its class's label value; at first the one that its file gives it, or 0
    colour: str = ""  # as #rrggbb


@dataclass(frozen=True)
class Source:
    """One image or label on disk."""

    path: Path  # the file, or the folder of a DICOM series
    series: tuple[Path, ...] = ()  # a DICOM series' files, ordered by position
    pixel_size_mm: tuple[float, float] | None = None  # a picture's (width, height), from its sidecar
    voxel_size_mm: tuple[float, ...] = ()  # a TIFF stack's (width, height, depth), from its sidecar
    keeps_alpha: bool = False  # a picture's alpha is a channel of the data
    renumbering: tuple[tuple[int, int], ...] = ()  # a label's (stored value, the dataset's value), where they differ
    class_values: tuple[int, ...] = ()  # a label's values that are known to be classes, however thin
    is_soft: bool = False  # a label's grey levels are meant
    segments: tuple[Segment, ...] | None = None  # of a label that is put together from named structures
    ignore: int = 0  # the value of such a label's ignored voxels: beside a segment of background, all unmarked ones
    further_masks: tuple[Path, ...] = ()  # of the same class as this one
    declared_values: tuple[int, ...] = ()  # the only ones that a renumbered label may hold
    unknown_values: tuple[int, ...] = ()  # the classes that nobody looked for in this case
    is_partial: bool = False  # a class without voxels is unknown too
    is_delineation: bool = False  # a DICOM structure set or segmentation, which names the images that it belongs to
    as_suv: bool = False  # PET in Bq/ml is converted


@dataclass(frozen=True)
class Case:
    """One scan to learn from or to predict: its images, and its labels or classes."""

    name: str  # the image's path below the images' root, with "/", without extension or channel suffix
    subject: str  # cases of one subject stay on one side of a split
    images: tuple[Source, ...]  # their channels, in this order, are the network's input
    labels: tuple[tuple[Source, ...], ...] = ()  # [class][rater]; a single label map is ((file,),)
    columns: Mapping[str, str] = field(default_factory=dict, hash=False)  # such as contrast, site or sex
    classes: tuple[str, ...] = ()  # classification: the one that it is, or all that it has
    sidecar: Mapping[str, Any] = field(default_factory=dict, hash=False)  # BIDS: what its results' sidecars must say


@dataclass(frozen=True)
class DatasetInfo:
    """What a dataset says of itself. Everything is optional."""

    channels: tuple[str, ...] = ()  # a name per channel; "CT" and the like choose the normalization
    labels: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # foreground name -> its label values
    region_order: tuple[int, ...] = ()  # for overlapping regions, the value that each is painted with
    ignore: int | None = None  # the label value that neither loss nor scores count
    suffixes: tuple[tuple[str, ...], ...] = ()  # BIDS: the label suffixes in use, [class][rater]
    classes: tuple[str, ...] = ()  # classification: every class that a case may have
    multi_label: bool = False  # classification: a case has any number of them
    colours: Mapping[int, int] = field(default_factory=dict)  # the colour of each value in its palette masks
    is_bids: bool = False  # so results form a derivatives dataset
    class_colours: Mapping[str, str] = field(default_factory=dict)  # by name, as #rrggbb, where label files give one
    structures: tuple[Mapping[str, Any], ...] = ()  # a row for each name in the label files
    is_numbered: bool = True  # False where the classes' values only follow the alphabet


@dataclass(frozen=True)
class Query:
    """What a workflow asks of a layout."""

    labelled: bool  # only cases with labels, as training and evaluation need
    contrasts: tuple[str, ...] = ()  # BIDS: the image suffixes to take; empty takes all
    multichannel: bool = False  # BIDS: the contrasts are channels of one case, not a case each
    label_suffix: tuple[tuple[str, ...], ...] = ()  # [class][rater]; empty finds the only one that fits
    channels: int | None = None  # how many channels the model takes, when there is a model
    task: str = ""  # the user's or the model's; empty leaves it to the layout
    class_column: tuple[str, ...] = ()  # classification: the table's columns that hold the classes
    multi_label: bool = False  # classification: the model's cases have any number of classes, whatever these have
    subject_pattern: str = ""
    soft_labels: bool = False
    classes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # to segment: each with its structures' names
    partial_labels: bool | None = None
    base_labels: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the model to fine-tune
    as_suv: bool = True  # whether PET to segment is converted from Bq/ml
    model_labels: DatasetInfo = field(default_factory=DatasetInfo)  # the model's `labels` and `colours`
    stack_sidecars: bool = True  # whether a TIFF stack takes its spacing from a JSON file beside it
    told: frozenset[str] = frozenset()  # the settings that the user gave, which must fit the data
    is_continued: bool = False  # the run has its split already, so nothing about subjects is refused


@dataclass(frozen=True)
class Cohort:
    """All the cases that a command was given."""

    layout: str  # its name in the table of layouts
    task: str  # the task that such data is for
    roots: tuple[Path, ...]
    cases: tuple[Case, ...]  # sorted by name; names are unique
    info: DatasetInfo = field(default_factory=DatasetInfo)
    subjects_from: str = ""  # in words; empty if each case is a subject of its own
    left_out: Mapping[str, str] = field(default_factory=dict)  # why each file that is no case was passed over

    def named(self, names: Iterable[str]) -> list[Case]:
        """Returns the cases with these names, in their order."""
        by_name = {case.name: case for case in self.cases}
        return [by_name[name] for name in names]


@dataclass(frozen=True, kw_only=True)
class CaseStats:
    """What the fingerprint holds of one case. A task adds the figures that its planner needs."""

    content_hash: str  # of the image and its labels: the same wherever the dataset is copied
    image_hash: str  # without the labels, to find an image that is there twice
    value_hash: str = ""  # likewise, but the same in any type of number
    notes: tuple[str, ...] = ()
    traits: dict[str, float] = field(default_factory=dict)  # by which a later scan can be unlike this one
    file_signature: str = ""  # changes when the files do
    decoded_bytes: int = 0

    @property
    def image_hashes(self) -> set[str]:
        """The hashes by which a run may have recorded this image."""
        return {self.image_hash, self.value_hash} - {""}

    @property
    def cache_key(self) -> str:
        """A name that changes whenever anything that preprocessing reads does."""
        return self.content_hash


@dataclass(frozen=True)
class Item(Generic[Stats]):
    """A unit of work: a case, or one of its slices."""

    case: Case
    slice: int | None = None
    stats: Stats = None  # type: ignore[assignment]  # None where no fingerprint is taken, as in prediction
    nbytes: int = 0  # once preprocessed

    @property
    def identity(self) -> tuple[str, int | None]:
        return self.case.name, self.slice


@dataclass(frozen=True)
class Preprocessed:
    """An item as the network sees it. This is what the cache holds."""

    arrays: dict[str, "np.ndarray"]
    meta: dict[str, Any] = field(default_factory=dict)  # plain values only, so that a hit equals a miss
