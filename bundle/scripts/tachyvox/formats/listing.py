"""Finds the images below a folder, and names them."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.dicom import find_series, is_dicom, joined
from tachyvox.formats.images import DICOM, image_extension, image_stem, is_picture
from tachyvox.formats.refusal import reading
from tachyvox.left_out import OWN_RESULTS, leave_out
from tachyvox.outputs import own_results

SKIPPED_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


class Found(NamedTuple):
    """An image in a folder, before its name is made unique."""

    key: str
    extension: str
    source: Source
    study: tuple[str, ...] = ()
    is_dicom_volume: bool = False
    aside: str = ""
    uid: tuple[str, ...] = ()  # of a series with a file for each slice


def find_images(root: Path, results: bool = False) -> dict[str, Source]:
    """Returns every image below a folder, or the one file, by its path below `root` without extension, sorted.

    Images whose names would be equal keep their extension, as in `scan_nii` and `scan_png`. A DICOM series takes its
    folder's name. Where a folder holds several, each gets a suffix, and those of a single file take the file's name.
    A DICOM picture always does. Localizers, screenshots and doses are left out where their study has a volume, and
    tachyvox's own predictions unless `results` are asked for. Structure sets and segmentations take their file's name.
    """
    if not os.path.lexists(root):
        raise UserError(f"{root} does not exist.")
    if root.is_dir():
        folders = walk(root, "", frozenset(), results)
        own_name = Path(os.path.abspath(root)).name  # noqa: PTH100 - resolving would give a link's target's name
        each = (_images_in(folder, prefix, names, prefix[:-1] or own_name) for folder, prefix, names in folders)
        found = [image for images in each for image in images]
    else:
        found = list(_images_in(root.parent, "", [root.name], _stem(root.name)))
    beside = {place for one in found if one.is_dicom_volume for place in (one.study, one.source.series[0].parent)}
    asides = {one for one in found if one.aside and {one.study, one.source.series[0].parent} & beside}
    leave_out({str(one.source.series[0]): one.aside for one in found if one in asides})
    found = _with_series_joined([one for one in found if one not in asides])
    uses = Counter(one.key for one in found if not one.source.is_delineation)
    images = {one.key: one.source for one in found if uses[one.key] == 1 and not one.source.is_delineation}
    for key, extension, source, *_ in found:
        if source.is_delineation and key not in images and key not in uses:
            images[key] = source
        elif source.is_delineation or uses[key] > 1:
            key += extension.replace(".", "_")
            while key in images:
                key += "_"
            images[key] = source
    return dict(sorted(images.items()))


def find_scans(root: Path) -> dict[str, Source]:
    """Returns what `find_images` does, less structure sets and DICOM segmentations."""
    return {name: source for name, source in find_images(root).items() if not source.is_delineation}


def _with_series_joined(found: list[Found]) -> list[Found]:
    """Joins each series that an export has spread over several folders. It keeps the name of its first part."""
    parts = defaultdict(list)
    for one in found:
        parts[one.uid, one.study].append(one)
    kept = []
    for (uid, _), own in parts.items():
        first = next((one for one in own if one.is_dicom_volume), None)  # else they are single slices, a case each
        whole = (
            first and any(uid) and len(own) > 1 and joined([first.source, *(one.source for one in own if one != first)])
        )
        kept += [first._replace(source=whole)] if first and whole else own
    return kept


def walk(
    folder: Path, prefix: str, above: frozenset[Path], results: bool = True
) -> Iterator[tuple[Path, str, list[str]]]:
    """Yields each folder, its path below the root and its visible files' names; with predictions only if `results`."""
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in above):  # a link that leads back up
        return
    with reading(folder), os.scandir(folder) as scan:
        entries = sorted((entry.name, _is_folder(entry)) for entry in scan if not entry.name.startswith("."))
    files = [name for name, is_folder in entries if not is_folder]
    yield folder, prefix, files if results else without_results(folder, files)
    for name, is_folder in entries:
        if is_folder and name not in SKIPPED_FOLDERS:
            yield from walk(folder / name, f"{prefix}{name}/", above | {real}, results)


def without_results(folder: Path, names: list[str]) -> list[str]:
    """Drops the files that tachyvox wrote and nobody has edited: a prediction is neither a scan nor a label."""
    is_result = own_results(folder) if names else bool
    kept = [name for name in names if not is_result(name)]
    if len(kept) < len(names):
        leave_out({str(folder): OWN_RESULTS})
    return kept


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _images_in(folder: Path, prefix: str, names: list[str], series_key: str) -> Iterator[Found]:
    dicom_files = []
    for name in names:
        extension = image_extension(name)
        if extension and extension not in DICOM.extensions:
            yield Found(prefix + name[: -len(extension)], extension, Source(folder / name))
        elif is_dicom(folder / name):
            dicom_files.append(folder / name)
    series = find_series(dicom_files)
    images = {name: one for name, one in series.items() if not one.source.is_delineation}
    scans = [name for name, one in images.items() if not one.aside] or list(images)
    for name, (source, study, is_volume, aside, uid) in series.items():
        if scans == [name] and not is_picture(source):
            key = series_key
        else:
            key = prefix + _stem(name) if len(source.series) <= 1 else f"{series_key}_{name}"
        yield Found(key, ".dcm", source, study, is_volume, aside, uid)


def _stem(name: str) -> str:
    return image_stem(Path(name)) or name
