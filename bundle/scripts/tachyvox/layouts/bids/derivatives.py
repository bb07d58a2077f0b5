"""Ties BIDS derivatives to their images, both ways: finds the labels under derivatives/, and names our results."""

import csv
import io
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from tachyvox import __version__
from tachyvox.case import Case
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.formats.tables import read_rows
from tachyvox.layouts.bids.files import DESC_JOINER, LABEL_SUFFIXES, File, compose, derived_files, parse
from tachyvox.outputs import Outputs
from tachyvox.system.atomic import write_json, write_text

logger = logging.getLogger(__name__)

# A label may have these entities without its image having them.
LABEL_ENTITIES = frozenset({"space", "atlas", "seg", "scale", "res", "den", "label", "desc"})

Suffixes = tuple[tuple[str, ...], ...]  # [class][rater]

PIPELINE = "tachyvox"
BIDS_VERSION = "1.10.1"


class LabelIndex:
    """Finds the labels under derivatives/ by their image and their suffix.

    A label's suffix is what its name adds to its image's. `PIPELINE/_suffix` takes it from that pipeline only.
    """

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
        """Returns the suffixes asked for, each with its leading underscore, or else the scans' only one."""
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
        """Returns the label of the first channel that has one."""
        found = next(filter(None, (self._with_suffix(scan, suffix) for scan in channels)), [])
        if len(found) > 1:
            heading = f"Several labels fit {channels[0].path}. Remove one, or set label_suffix to PIPELINE/{suffix}:"
            raise UserError(listing(heading, (str(label.path) for label in found)))
        return found[0] if found else None

    def refuse_shared(self, labels: Sequence[File]) -> None:
        """Refuses labels that fit several contrasts: each was drawn on one, and they may not be aligned."""
        if shared := [label for label in labels if len(self._owners[label]) > 1]:
            lines = (f"{label.path}: {', '.join(s.name.suffix for s in self._owners[label])}" for label in shared)
            heading = "These labels fit several images. Set contrasts to those that the labels are valid for:"
            raise UserError(listing(heading, dict.fromkeys(lines)))

    def without_image(self, suffixes: Suffixes) -> list[File]:
        """Returns the labels with these suffixes that fit no image."""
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
    """Yields the images that a label fits, each with the suffix that the label has for it."""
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


def derivative_path(case: Case, suffix: str, label: str | None = None, desc: str | None = None) -> PurePosixPath:
    """Returns a result's path below the output folder, without extension. `suffix` is dseg, mask or probseg.

    The image's contrast moves into `desc-`: sub-01_run-2_T2w gives sub-01_run-2_label-cord_desc-T2w_mask.
    """
    path = PurePosixPath(case.name)
    source = parse(path.name)
    entities = {**source.entities, "desc": source.derived_desc}
    if label is not None:
        entities["label"] = _entity_value(label)
    if desc is not None:
        entities["desc"] += DESC_JOINER + _entity_value(desc)
    return path.with_name(compose(entities, suffix))


def describe_derivatives(outputs: Outputs, labels: Mapping[int, str]) -> None:
    """Writes dataset_description.json and, when there are `labels` to name, dseg.tsv. What was added to them stays."""
    path, table = outputs.folder / "dataset_description.json", outputs.folder / "dseg.tsv"
    if path.is_symlink() or (path.exists() and not _generated_here(path)):
        raise UserError(
            f"output_dir {outputs.folder} is a dataset that {PIPELINE} did not make. "
            f"Choose a folder of its own, such as derivatives/{PIPELINE}."
        )
    description = {
        "Name": f"{PIPELINE} predictions",
        "BIDSVersion": BIDS_VERSION,
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": PIPELINE, "Version": __version__}],
    }
    listed = {(row.get("index"), row.get("name")) for row in read_rows(table)} if table.exists() else set()
    with outputs.writing() as folder:
        if not path.exists():
            write_json(folder / path.name, description)
        if not listed >= {(str(value), name) for value, name in labels.items()}:
            text, rows = io.StringIO(), [("index", "name"), *sorted(labels.items())]
            csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
            write_text(folder / table.name, text.getvalue())


def _generated_here(path: Path) -> bool:
    match read_json(path):
        case {"GeneratedBy": [{"Name": name}, *_]}:
            return bool(name == PIPELINE)
    return False


def _entity_value(text: str) -> str:
    """Returns the text as a valid entity's value: "left lung" gives leftLung, and "C1-2" gives C1+2."""
    text = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    text = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):x}", text)
    text = re.sub(r"(?<=[0-9])[\W_]+(?=[0-9])", "+", text)
    first, *others = re.findall(r"[A-Za-z0-9+]+", text) or ["x" + text.encode().hex()]
    return first + "".join(word[0].upper() + word[1:] for word in others)
