"""Finds the images below a folder, and names them."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.images import image_extension
from tachyvox.formats.refusal import reading

SKIPPED_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def find_images(root: Path) -> dict[str, Source]:
    """Every image below a folder, or the one file, by its path below `root` without extension, sorted.

    Images whose names would be equal keep their extension, as in `scan_nii` and `scan_png`.
    """
    if not os.path.lexists(root):
        raise UserError(f"{root} does not exist.")
    folders = _walk(root, "", frozenset()) if root.is_dir() else [(root.parent, "", [root.name])]
    found = [image for folder, prefix, names in folders for image in _images_in(folder, prefix, names)]
    uses = Counter(key for key, _, _ in found)
    images = {key: source for key, _, source in found if uses[key] == 1}
    for key, extension, source in found:
        if uses[key] > 1:
            key += extension.replace(".", "_")
            while key in images:
                key += "_"
            images[key] = source
    return dict(sorted(images.items()))


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[tuple[Path, str, list[str]]]:
    """Yields each folder, its path below the root, and the names of its visible files."""
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in above):  # a link that leads back up
        return
    with reading(folder), os.scandir(folder) as scan:
        entries = sorted((entry.name, _is_folder(entry)) for entry in scan if not entry.name.startswith("."))
    yield folder, prefix, [name for name, is_folder in entries if not is_folder]
    for name, is_folder in entries:
        if is_folder and name not in SKIPPED_FOLDERS:
            yield from _walk(folder / name, f"{prefix}{name}/", above | {real})


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _images_in(folder: Path, prefix: str, names: list[str]) -> Iterator[tuple[str, str, Source]]:
    """Yields each image's key, extension and source."""
    for name in names:
        if extension := image_extension(name):
            yield prefix + name[: -len(extension)], extension, Source(folder / name)
