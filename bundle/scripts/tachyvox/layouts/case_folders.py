"""Pairs masks with the scan whose folder they lie in: a file for each structure, or one that has another name."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from tachyvox.case import Segment, Source
from tachyvox.formats.images import is_picture
from tachyvox.formats.segments import segments_in
from tachyvox.formats.slicer import EXTENSION
from tachyvox.meanings import letters

SCAN_NAME = re.compile(r"ct|cbct|mri?|image|img|imaging|scan|volume", re.IGNORECASE)
MASK_WORD = "seg|segmentation|mask|label|gt|annotation"
LABEL_NAME = re.compile(rf"([-_. ]*({MASK_WORD}|manual|map|ground|truth)s?)+", re.IGNORECASE)
ANOTHER_SCAN = re.compile(rf"({SCAN_NAME.pattern}|pet?|pt|suv|t[12]\w*|flair|adc|dwi|dose)(?![a-z]).*", re.IGNORECASE)
MASK_FOLDER = re.compile(
    r"masks|labels(tr|ts)?|annotations|segmentations|structures|gt|ground[_ -]?truths?", re.IGNORECASE
)


def in_mask_folder(name: str) -> bool:
    """Returns whether the file lies below a folder such as masks/ or labels/."""
    return any(map(MASK_FOLDER.fullmatch, name.split("/")[:-1]))


def is_segmentation_file(source: Source) -> bool:
    """Returns whether a file's kind shows it to be a label, whatever its name."""
    return source.is_delineation or source.path.name.lower().endswith(EXTENSION)


def beside_their_scans(images: Mapping[str, Source]) -> dict[str, Source]:
    """Returns the other files, if each folder has one called ct, image or the like, and none that may be a scan too."""
    by_folder = defaultdict(list)
    for name in images:
        by_folder[PurePosixPath(name).parent].append(name)
    scans = {_scan_among(names, folder) for folder, names in by_folder.items()}
    others = {name: source for name, source in images.items() if name not in scans}
    has_scans = any(
        one.series or is_picture(one) or ANOTHER_SCAN.fullmatch(_base(name)) for name, one in others.items()
    )
    return {} if None in scans or has_scans else others


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def _scan_among(names: Collection[str], folder: PurePosixPath) -> str | None:
    paths = (path for path in map(PurePosixPath, names) if path.parent == folder)
    named = [str(path) for path in paths if SCAN_NAME.fullmatch(path.name) or path.name == folder.name]
    return named[0] if len(named) == 1 else None


def masks_by_folder(
    cases: Collection[str], masks: Mapping[str, Source], only_evident: bool = False
) -> dict[str, dict[str, Source]]:
    """Returns each case's masks: those in a folder of the case's name, or in the nearest folder that holds a scan.

    There, a file that is not evidently a mask may be the label of another scan of that patient, which is absent.
    """
    below = defaultdict(list)
    for name in cases if masks else ():
        for parent in PurePosixPath(name).parents:
            below[parent].append(name)
    scan_of = {folder: own[0] if len(own) == 1 else _scan_among(own, folder) for folder, own in below.items()}
    paths = [PurePosixPath(name) for name in masks]
    uses, neighbours = Counter(letters(path.name) for path in paths), Counter(path.parent for path in paths)
    scan_names = {"", *(_numberless(_base(name)) for name in cases)}
    found: dict[str, dict[str, Source]] = defaultdict(dict)
    for path, (name, source) in zip(paths, masks.items(), strict=True):
        folder = next((one for one in path.parents if str(one) in cases or one in below), None)
        if folder is None or not (owner := str(folder) if str(folder) in cases else scan_of[folder]):
            continue
        in_own_folder = in_mask_folder(str(path.relative_to(folder))) and not owner.startswith(f"{folder / 'images'}/")
        is_evident = str(folder) == owner or is_segmentation_file(source) or in_own_folder
        is_likely = uses[letters(path.name)] > 1 or neighbours[path.parent] > 1 or LABEL_NAME.fullmatch(path.name)
        is_named_as_scan = _numberless(path.name) in scan_names or in_mask_folder(str(path.relative_to(folder)))
        if is_evident or (folder.parts and is_likely and not (only_evident or is_named_as_scan)):
            found[owner][name] = source
    return found


def _numberless(name: str) -> str:
    return re.sub(r"[\d\W_]", "", name)


def label_of(case: str, masks: Mapping[str, Source]) -> Source:
    """Returns the one label that a case's masks make, by their names. A lone file called label is a label map."""
    prefix = re.compile(rf"^((mask|{'|'.join(map(re.escape, case.split('/')[-2:]))})([-_. ]+|$))+")
    names = [prefix.sub("", _base(name)) for name in masks]
    first = next(iter(masks.values()))
    if len(masks) == 1 and (not names[0] or LABEL_NAME.fullmatch(names[0]) or is_segmentation_file(first)):
        return first
    each = zip(names, masks.values(), strict=True)
    segments = (one for name, source in each for one in segments_in(source) or [Segment(name or "label", source.path)])
    return Source(first.path.parent, segments=tuple(segments))
