"""images/ beside labels/ or masks/, paired by name, with an optional dataset.json."""

from pathlib import Path

from tachyvox.case import Collection, Query, Source
from tachyvox.data.layouts.channels import unlabelled_cases
from tachyvox.data.layouts.dataset_json import read_description
from tachyvox.data.layouts.pairing import pair
from tachyvox.errors import UserError
from tachyvox.formats.images import image_stem
from tachyvox.formats.listing import find_images

LABEL_FOLDERS = ("labels", "masks")


def subfolder(root: Path, name: str) -> Path | None:
    """The folder of that name, in any letter case."""
    found = [path for path in root.iterdir() if path.name.lower() == name.lower()] if root.is_dir() else []
    return min((path for path in found if path.is_dir()), key=lambda path: (path.name != name, path), default=None)


def recognises(root: Path) -> bool:
    images = subfolder(root, "images")
    if images is None:
        return False
    if any(subfolder(root, name) for name in LABEL_FOLDERS):
        return True
    others = [path for path in root.iterdir() if path != images and not path.name.startswith(".")]
    return not any(path.is_dir() or image_stem(path) for path in others)


def read(root: Path, query: Query) -> Collection:
    declared = read_description(root).declared
    folder = subfolder(root, "images") or root / "images"
    images = find_images(folder)
    if not images:
        raise UserError(f"{folder} holds no images.")
    if query.labelled:
        cases = pair(root, images, _labels(root), len(declared.channels))
    else:
        cases = unlabelled_cases(images, query.channels or len(declared.channels) or 1)
    return Collection("folders", "segmentation", (root,), tuple(cases), declared)


def _labels(root: Path) -> dict[str, Source]:
    folders = [folder for name in LABEL_FOLDERS if (folder := subfolder(root, name))]
    found = [labels for labels in map(find_images, folders) if labels]
    if not found:
        raise UserError(f"{root} has no usable case: found no label files in labels/ or masks/ beside images/.")
    if len(found) > 1:
        raise UserError(f"{root} has label files in both labels/ and masks/. Rename the one that is not to be used.")
    return found[0]
