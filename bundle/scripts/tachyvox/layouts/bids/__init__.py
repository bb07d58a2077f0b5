"""Reads BIDS: images in the subjects' folders, labels under derivatives/. A subject's folder or one file works too."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from tachyvox.case import Case, Cohort, DatasetInfo, Query, Source
from tachyvox.errors import UserError, listing
from tachyvox.formats.images import is_picture
from tachyvox.layouts.bids.derivatives import LabelIndex, Suffixes
from tachyvox.layouts.bids.files import PIXEL_SIZE_EXAMPLE, File, Metadata, raw_files
from tachyvox.layouts.pairing import report_left_out

logger = logging.getLogger(__name__)

Channels = tuple[File, ...]  # one case's images
LabelFiles = tuple[tuple[File, ...], ...]  # one case's labels, [class][rater]


def recognises(root: Path) -> bool:
    """Returns whether a scan with a BIDS name lies in a subject's folder, at or below `root`."""
    return any(file.is_scan for file in raw_files(root))


def read(root: Path, query: Query) -> Cohort:
    """Returns a case for each scan, or for each set of contrasts, with its labels and the columns of its tables."""
    files = list(raw_files(root))
    scans = [file for file in files if file.is_scan]
    left_out = {str(file.path): "not the BIDS name of a scan" for file in files if not file.is_scan}
    groups = _channel_groups(root, _of_contrasts(root, scans, query), query, left_out)
    found: dict[Channels, LabelFiles] = dict.fromkeys(groups, ())
    suffixes: Suffixes = ()
    if query.labelled and groups:
        found, suffixes = _with_labels(root, scans, groups, query, left_out)

    metadata = Metadata()
    cases = [_case(channels, labels, metadata) for channels, labels in found.items()]
    report_left_out(root, cases, left_out)
    _require_pixel_sizes(cases)
    if metadata.absent_rows:
        logger.info(listing("These have no row in their table, so its columns are n/a:", sorted(metadata.absent_rows)))
    label_maps = [file for labels in found.values() if len(labels) == 1 for file in labels[0]]
    names = metadata.label_names(file for file in label_maps if file.stem.endswith("_dseg"))
    info = DatasetInfo(_channel_names(list(found), query), names, suffixes=suffixes)
    return Cohort("bids", "segmentation", (root,), tuple(cases), info)


def _of_contrasts(root: Path, scans: Sequence[File], query: Query) -> list[File]:
    counts = Counter(scan.name.suffix for scan in scans)
    choices = [f"{contrast} ({count} images)" for contrast, count in sorted(counts.items())]
    if not query.contrasts:
        if query.multichannel:
            raise UserError(listing("multichannel needs contrasts, in the order of the channels. Found:", choices))
        return [scan for scan in scans if scan.name.suffix != "photo"]  # a snapshot of the specimen, not a scan
    if absent := [contrast for contrast in query.contrasts if contrast not in counts]:
        message = listing(f"contrasts names {', '.join(absent)}, but {root} has only:", choices)
        if query.multichannel or len(absent) == len(query.contrasts) or "contrasts" in query.told:
            raise UserError(message)
        logger.info(message)
    return [scan for scan in scans if scan.name.suffix in query.contrasts]


def _channel_groups(root: Path, scans: Sequence[File], query: Query, left_out: dict[str, str]) -> list[Channels]:
    by_stem: dict[str, File] = {}
    for scan in scans:
        if (other := by_stem.setdefault(scan.stem, scan)) is not scan:
            raise UserError(f"{other.path} and {scan.path} have the same BIDS name. Keep one of them in {root}.")
    if not query.multichannel:
        return [(scan,) for scan in scans]
    acquisitions: dict[frozenset[tuple[str, str]], dict[str, File]] = defaultdict(dict)
    for scan in scans:
        acquisitions[frozenset(scan.name.entities.items())][scan.name.suffix] = scan
    groups = []
    for by_contrast in acquisitions.values():
        channels = tuple(by_contrast[contrast] for contrast in query.contrasts if contrast in by_contrast)
        absent = [contrast for contrast in query.contrasts if contrast not in by_contrast]
        # Inference keeps an incomplete case, to fail by its channel count; but a picture passes for any count.
        if absent and (query.labelled or is_picture(Source(channels[0].path))):
            left_out[str(channels[0].path)] = f"no {', '.join(absent)} to go with it"
        else:
            groups.append(channels)
    return groups


def _with_labels(
    root: Path, scans: Sequence[File], groups: Sequence[Channels], query: Query, left_out: dict[str, str]
) -> tuple[dict[Channels, LabelFiles], Suffixes]:
    """Returns the label files of the groups that have a rater of each class, and the suffixes that were used."""
    dataset = scans[0].root
    labels = LabelIndex(dataset, scans)
    images = [scan for channels in groups for scan in channels]
    suffixes = labels.choose(query.label_suffix, images, "label_suffix" in query.told)
    found = {}
    for channels in groups:
        files = tuple(tuple(filter(None, (labels.find(channels, s) for s in raters))) for raters in suffixes)
        if all(files) or (any(files) and query.partial_labels is not None):
            found[channels] = files
        else:
            advice = "; --partial_labels true would use its other classes" * any(files)
            left_out[str(channels[0].path)] = f"no label {' or '.join(suffixes[files.index(())])}{advice}"
    if not query.contrasts:
        labels.refuse_shared([file for files in found.values() for raters in files for file in raters])
    if dataset == root:
        left_out |= {str(label.path): "no image" for label in labels.without_image(suffixes)}
    return found, suffixes


def _case(channels: Channels, labels: LabelFiles, metadata: Metadata) -> Case:
    first = channels[0]
    sizes = [metadata.pixel_size_mm(file) if is_picture(Source(file.path)) else None for file in channels]
    images = tuple(Source(file.path, pixel_size_mm=size) for file, size in zip(channels, sizes, strict=True))
    size, empty = images[0].pixel_size_mm, Source(first.path, segments=())
    return Case(
        name=f"{first.folder}/{first.stem}",
        subject=first.subject,
        images=images,
        labels=tuple(tuple(Source(file.path, pixel_size_mm=size) for file in raters) or (empty,) for raters in labels),
        columns={**metadata.columns(first), "contrast": "+".join(file.name.suffix for file in channels)},
        sidecar=metadata.required_of_results(first, size is not None),
    )


def _require_pixel_sizes(cases: Sequence[Case]) -> None:
    images = (image for case in cases for image in case.images)
    if unsized := [str(image.path) for image in images if is_picture(image) and image.pixel_size_mm is None]:
        heading = f"These pictures need a JSON sidecar such as {PIXEL_SIZE_EXAMPLE}, in mm, um or nm:"
        raise UserError(listing(heading, unsized))


def _channel_names(groups: Sequence[Channels], query: Query) -> tuple[str, ...]:
    if query.multichannel:
        return query.contrasts
    all_ct = all(scan.name.suffix.lower() == "ct" or scan.folder.endswith("/ct") for (scan,) in groups)
    return ("CT",) if all_ct else ()
