"""Pairs masks with the scan whose folder they lie in: a file for each structure, or one that has another name."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from tachyvox.case import Segment, Source
from tachyvox.formats.images import is_picture
from tachyvox.formats.segments import segments_in
from tachyvox.formats.slicer import EXTENSION
from tachyvox.meanings import letters, says_nothing

SCAN_NAME = re.compile(r"ct|cbct|mri?|image|img|imaging|scan|volume", re.IGNORECASE)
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
    """Returns the other volumes, if every folder has some beside one with a name such as ct or image; else none."""
    by_folder = defaultdict(list)
    for name in images:
        by_folder[PurePosixPath(name).parent].append(name)
    scans = {_scan_among(names, folder) for folder, names in by_folder.items()}
    others = {name: source for name, source in images.items() if name not in scans}
    return {} if None in scans or any(one.series or is_picture(one) for one in others.values()) else others


def _scan_among(names: Collection[str], folder: PurePosixPath) -> str | None:
    paths = (path for path in map(PurePosixPath, names) if path.parent == folder)
    named = [str(path) for path in paths if SCAN_NAME.fullmatch(path.name) or path.name == folder.name]
    return named[0] if len(named) == 1 else None


def masks_by_folder(cases: Collection[str], masks: Mapping[str, Source]) -> dict[str, dict[str, Source]]:
    """Returns each case's masks: those in a folder of the case's name, or in the nearest folder that holds a scan."""
    below = defaultdict(list)
    for name in cases if masks else ():
        for parent in PurePosixPath(name).parents:
            below[parent].append(name)
    scan_of = {folder: own[0] if len(own) == 1 else _scan_among(own, folder) for folder, own in below.items()}
    paths = [PurePosixPath(name) for name in masks]
    uses, neighbours = Counter(letters(path.name) for path in paths), Counter(path.parent for path in paths)
    scan_names = {PurePosixPath(name).name for name in cases}
    found: dict[str, dict[str, Source]] = defaultdict(dict)
    for path, (name, source) in zip(paths, masks.items(), strict=True):
        folder = next((one for one in path.parents if str(one) in cases or one in below), None)
        if folder is None or not (owner := str(folder) if str(folder) in cases else scan_of[folder]):
            continue
        is_label = str(folder) == owner or is_segmentation_file(source) or in_mask_folder(str(path.relative_to(folder)))
        # Else it may well be the label of another scan of that patient, which is absent.
        is_structure = uses[letters(path.name)] > 1 or neighbours[path.parent] > 1 or says_nothing(path.name)
        if is_label or (folder.parts and is_structure and path.name not in scan_names):
            found[owner][name] = source
    return found


def label_of(case: str, masks: Mapping[str, Source]) -> Source:
    """Returns the one label that a case's masks make, by their names. A lone file may be a label map."""
    names = {name.rpartition("/")[2]: source for name, source in masks.items()}
    (name, first), own = next(iter(names.items())), case.rpartition("/")[2]
    if len(masks) == 1 and (says_nothing(name) or name.startswith(own) or is_segmentation_file(first)):
        return first
    each = ((name.rpartition("/")[2], source) for name, source in masks.items())
    segments = (one for name, source in each for one in segments_in(source) or [Segment(name, source.path)])
    return Source(first.path.parent, segments=tuple(segments))
