"""Ties the files under derivatives/ to their images, and chooses among their suffixes."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from tachyvox.errors import UserError, listing
from tachyvox.layouts.bids.names import DESC_JOINER, LABEL_SUFFIXES, compose
from tachyvox.layouts.bids.tree import File, derived_files

logger = logging.getLogger(__name__)

# A label may have these entities without its image having them.
LABEL_ENTITIES = frozenset({"space", "atlas", "seg", "scale", "res", "den", "label", "desc"})

Suffixes = tuple[tuple[str, ...], ...]  # [class][rater]


class LabelIndex:
    """A label's suffix is what its name adds to its image's. `PIPELINE/_suffix` takes it from that pipeline only."""

    def __init__(self, root: Path, scans: Sequence[File]) -> None:
        self._folder = root / "derivatives"
        self._found: dict[File, dict[str, list[File]]] = defaultdict(lambda: defaultdict(list))
        self._owners: dict[File, list[File]] = {}
        by_subject = defaultdict(list)
        for scan in scans:
            by_subject[scan.subject].append(scan)
        for label in derived_files(self._folder):
            claims = list(_claims(label, by_subject[label.subject]))
            self._owners[label] = [scan for scan, _ in claims]
            for scan, suffix in claims:
                self._found[scan][suffix].append(label)

    def choose(self, asked: Suffixes, scans: Sequence[File], needs_all: bool) -> Suffixes:
        """The suffixes asked for, each with its leading underscore, or else the only one that the scans have."""
        counts = Counter(suffix for scan in scans for suffix in self._found[scan])
        if not counts:
            raise UserError(
                f"Found no labels for the images in {self._folder.parent}. Looked in {self._folder} for names "
                "such as sub-01_T2w_seg-manual or sub-01_label-SC_mask."
            )
        choices = [f"{suffix} ({count} of {len(scans)} images)" for suffix, count in sorted(counts.items())]
        if not asked:
            if len(counts) > 1:
                raise UserError(listing(f"{self._folder} has several kinds of label. Set label_suffix to:", choices))
            logger.info("Using the labels with the suffix %s.", *counts)
            return (tuple(counts),)
        suffixes = tuple(tuple(map(_normalised, raters)) for raters in asked)
        for raters in suffixes:
            absent = [suffix for suffix in raters if not any(self._with_suffix(scan, suffix) for scan in scans)]
            if absent:
                heading = f"label_suffix {', '.join(absent)} fits no label in {self._folder}. The choices are:"
                if needs_all or len(absent) == len(raters):
                    raise UserError(listing(heading, choices))
                logger.info(listing(heading, choices))
        return suffixes

    def find(self, channels: Sequence[File], suffix: str) -> File | None:
        """The label of the first channel that has one."""
        found = next(filter(None, (self._with_suffix(scan, suffix) for scan in channels)), [])
        if len(found) > 1:
            heading = f"Several labels fit {channels[0].path}. Remove one, or set label_suffix to PIPELINE/{suffix}:"
            raise UserError(listing(heading, (str(label.path) for label in found)))
        return found[0] if found else None

    def refuse_shared(self, labels: Sequence[File]) -> None:
        """A label that names no contrast fits them all, though it was drawn on one and they may not be aligned."""
        if shared := [label for label in labels if len(self._owners[label]) > 1]:
            lines = (f"{label.path}: {', '.join(s.name.suffix for s in self._owners[label])}" for label in shared)
            heading = "These labels fit several images. Set contrasts to those that the labels are valid for:"
            raise UserError(listing(heading, dict.fromkeys(lines)))

    def without_image(self, suffixes: Suffixes) -> list[File]:
        endings = tuple(suffix.rpartition("/")[2] for raters in suffixes for suffix in raters)
        return [label for label, owners in self._owners.items() if not owners and label.stem.endswith(endings)]

    def _with_suffix(self, scan: File, suffix: str) -> list[File]:
        pipeline, _, ending = suffix.rpartition("/")
        found = self._found[scan].get(ending, [])
        return [label for label in found if not pipeline or label.root.is_relative_to(self._folder / pipeline)]


def _normalised(suffix: str) -> str:
    pipeline, slash, ending = suffix.strip().rpartition("/")
    return f"{pipeline}{slash}_{ending.removeprefix('_')}"


def _claims(label: File, scans: Sequence[File]) -> Iterator[tuple[File, str]]:
    """The images that a label fits, each with the suffix that the label has for it."""
    if label.name.suffix not in LABEL_SUFFIXES:  # ivadomed's style: the image's whole name, then anything
        yield from ((s, label.stem[len(s.stem) :]) for s in scans if label.stem.startswith(f"{s.stem}_"))
        return
    fitting = [scan for scan in scans if scan.folder == label.folder and _same_acquisition(label, scan)]
    desc = label.name.entities.get("desc", "") + DESC_JOINER
    named = [scan for scan in fitting if desc.startswith(scan.name.derived_desc + DESC_JOINER)]
    for scan in named or fitting:
        added = {key: value for key, value in label.name.entities.items() if scan.name.entities.get(key) != value}
        if named:
            added["desc"] = desc[len(scan.name.derived_desc) :].strip(DESC_JOINER)
        yield scan, "_" + compose({key: value for key, value in added.items() if value}, label.name.suffix)


def _same_acquisition(label: File, scan: File) -> bool:
    own, source = label.name.entities, scan.name.entities
    kept = all(own.get(key) == value for key, value in source.items() if key != "desc")
    return kept and own.keys() - source.keys() <= LABEL_ENTITIES
