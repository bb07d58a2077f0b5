"""Reads images/ beside labels/ or masks/, paired by name, with an optional dataset.json and optional tables."""

from functools import partial
from pathlib import Path

from tachyvox.case import Cohort, Query, Source
from tachyvox.errors import UserError
from tachyvox.formats.images import image_stem
from tachyvox.formats.listing import find_images
from tachyvox.layouts import loose
from tachyvox.layouts.classes import LabelSources, choose_task, classes_from_folders
from tachyvox.layouts.dataset_json import read_description
from tachyvox.layouts.pairing import input_cases, pair, separate, without_superpixels
from tachyvox.layouts.sheet import FileIndex, Sheet, tables_in
from tachyvox.layouts.subjects import with_tables_beside

LABEL_FOLDERS = ("labels", "masks")
FOR_CLASSES = "Classes need a table that names the images, or a folder each in images/ and --task classification."


def subfolder(root: Path, name: str) -> Path | None:
    """Returns the folder of that name in `root`, in any letter case; None if there is none."""
    found = [path for path in root.iterdir() if path.name.lower() == name.lower()] if root.is_dir() else []
    return min((path for path in found if path.is_dir()), key=lambda path: (path.name != name, path), default=None)


def recognises(root: Path) -> bool:
    """Returns whether the folder has images/, and either a label folder or no other folder or image."""
    images = subfolder(root, "images")
    if images is None:
        return False
    if any(subfolder(root, name) for name in LABEL_FOLDERS):
        return True
    others = [path for path in root.iterdir() if path != images and not path.name.startswith(".")]
    return not any(path.is_dir() or image_stem(path) for path in others)


def read(root: Path, query: Query) -> Cohort | None:
    """Returns the images as cases, with their masks or their classes if labels are asked for."""
    info = read_description(root).info
    folder = subfolder(root, "images") or root / "images"
    images, beside = separate(find_images(folder))
    if not images:
        raise UserError(f"{folder} holds no images.")
    sheet = Sheet(tables_in(root), FileIndex(root, images))
    if sheet.mask_column:  # the table pairs them, whatever their names
        return loose.read(root, query)
    if not query.labelled:
        cases = input_cases(sheet.index.images, query, len(info.channels))
        return with_tables_beside(Cohort("folders", "segmentation", (root,), tuple(cases), info), root, query)
    masks = _masks(root) or beside
    with_masks = partial(pair, root, images, masks, len(info.channels), query) if masks else None
    labels = LabelSources(sheet, with_masks, classes_from_folders(folder, images, doubtful=True), info)
    if cohort := choose_task("folders", root, query, labels):
        return cohort
    advice = sheet.lacks_labels if sheet.tables else FOR_CLASSES
    raise UserError(f"{root} has no usable case: found no label files in labels/ or masks/ beside images/. {advice}")


def _masks(root: Path) -> dict[str, Source]:
    folders = [folder for name in LABEL_FOLDERS if (folder := subfolder(root, name))]
    found = [labels for folder in folders if (labels := without_superpixels(find_images(folder)))]
    if len(found) > 1:
        raise UserError(f"{root} has label files in both labels/ and masks/. Rename the one that is not to be used.")
    return found[0] if found else {}
