"""Finds the images below a folder, and names them."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.dicom_series import find_series, is_dicom
from tachyvox.formats.images import DICOM, image_extension, image_stem, is_picture
from tachyvox.formats.refusal import reading

SKIPPED_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def find_images(root: Path) -> dict[str, Source]:
    """Every image below a folder, or the one file, by its path below `root` without extension, sorted.

    Images whose names would be equal keep their extension, as in `scan_nii` and `scan_png`. A DICOM series takes its
    folder's name. Where a folder holds several, each gets a suffix, and those of a single file take the file's name.
    A DICOM picture always does.
    """
    if not os.path.lexists(root):
        raise UserError(f"{root} does not exist.")
    if root.is_dir():
        folders = walk(root, "", frozenset())
        own_name = Path(os.path.abspath(root)).name  # noqa: PTH100 - resolving would give a link's target's name
        found = [
            image
            for folder, prefix, names in folders
            for image in _images_in(folder, prefix, names, prefix[:-1] or own_name)
        ]
    else:
        found = list(_images_in(root.parent, "", [root.name], _stem(root.name)))
    uses = Counter(key for key, _, _ in found)
    images = {key: source for key, _, source in found if uses[key] == 1}
    for key, extension, source in found:
        if uses[key] > 1:
            key += extension.replace(".", "_")
            while key in images:
                key += "_"
            images[key] = source
    return dict(sorted(images.items()))


def walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[tuple[Path, str, list[str]]]:
    """Yields each folder, its path below the root, and the names of its visible files."""
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in above):  # a link that leads back up
        return
    with reading(folder), os.scandir(folder) as scan:
        entries = sorted((entry.name, _is_folder(entry)) for entry in scan if not entry.name.startswith("."))
    yield folder, prefix, [name for name, is_folder in entries if not is_folder]
    for name, is_folder in entries:
        if is_folder and name not in SKIPPED_FOLDERS:
            yield from walk(folder / name, f"{prefix}{name}/", above | {real})


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _images_in(folder: Path, prefix: str, names: list[str], series_key: str) -> Iterator[tuple[str, str, Source]]:
    """Yields each image's key, extension and source."""
    dicom_files = []
    for name in names:
        extension = image_extension(name)
        if extension and extension not in DICOM.extensions:
            yield prefix + name[: -len(extension)], extension, Source(folder / name)
        elif is_dicom(folder / name):
            dicom_files.append(folder / name)
    series = find_series(dicom_files)
    for name, source in series.items():
        if len(series) == 1 and not is_picture(source):
            yield series_key, ".dcm", source
        elif len(source.series) == 1:
            yield prefix + _stem(name), ".dcm", source
        else:
            yield f"{series_key}_{name}", ".dcm", source


def _stem(name: str) -> str:
    return image_stem(Path(name)) or name
