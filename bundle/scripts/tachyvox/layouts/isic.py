"""Reads the downloads of the ISIC challenges of 2016 to 2019, unpacked side by side."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from tachyvox.case import Case, Cohort, Query
from tachyvox.errors import UserError
from tachyvox.formats.listing import find_images, walk
from tachyvox.layouts.classes import LabelSources, choose_task
from tachyvox.layouts.columns import set_in
from tachyvox.layouts.pairing import Images, pair, without_superpixels
from tachyvox.layouts.sheet import FileIndex, Sheet, is_table, tables_in

DOWNLOAD = re.compile(r"(ISBI\d+_)?ISIC.*_(Training|Validation|Test)(_\w+)?_(Data|Input|GroundTruth).*", re.IGNORECASE)
MASK = "_segmentation"
DIAGNOSES_OF_2016 = {"0": "benign", "1": "malignant"}  # its test table has numbers where the other has names


def recognises(root: Path) -> bool:
    """Returns whether `root` is or holds an ISIC download. One sorted into folders such as images/ does not count."""
    if _is_download(root) and root.is_dir():
        return all(_is_download(Path(prefix)) for _, prefix, _ in walk(root, "", frozenset()) if prefix)
    return bool(_downloads(_top(root)))


def read(root: Path, query: Query) -> Cohort:
    """Returns the photographs as cases, with their masks or their diagnoses if labels are asked for."""
    top = _top(root)
    images, masks, sets = _pictures([root] if root.is_dir() and _is_download(root) else _downloads(top))
    if not images:
        raise UserError(f"{root} has ISIC's ground truth, but no photographs. Unpack the Data or Input beside it.")
    sheet = Sheet([root] if is_table(root) else _tables(root) if query.labelled else [], FileIndex(top, images))
    if is_table(root):
        sheet.keep_listed()
    if not query.labelled:
        cases = tuple(Case(name, name, (source,)) for name, source in sheet.index.images.items())
        return Cohort("isic", "segmentation", (root,), cases)
    if set(sheet.values("class")) & set(DIAGNOSES_OF_2016.values()):
        for row in (row for rows in sheet.rows.values() for row in rows if "class" in row):
            row["class"] = DIAGNOSES_OF_2016.get(row["class"], row["class"])
    with_masks = partial(pair, root, images, masks, 0, query) if masks and root.is_dir() else None
    cohort = choose_task("isic", root, query, LabelSources(sheet, with_masks))
    if cohort is None:
        raise UserError(
            f"{root} has ISIC's photographs, but no masks and no diagnoses. "
            "Unpack a GroundTruth download beside them, and give the folder that holds both as dataset_dir."
        )
    cases = tuple(replace(case, columns={**case.columns, "set": sets.get(case.name, "")}) for case in cohort.cases)
    return replace(cohort, cases=cases)


def _is_download(path: Path) -> bool:
    return bool(DOWNLOAD.fullmatch(path.name))


def _top(root: Path) -> Path:
    """Returns the folder that the downloads lie in. `root` may be one of them."""
    if not (_is_download(root) and (root.is_dir() or is_table(root))):
        return root
    return next(folder for folder in root.absolute().parents if not _is_download(folder))


def _downloads(top: Path) -> list[Path]:
    return sorted(path for path in top.iterdir() if _is_download(path) and path.is_dir()) if top.is_dir() else []


def _pictures(downloads: list[Path]) -> tuple[Images, Images, dict[str, str]]:
    """Returns the photographs, the masks and each photograph's set, by ISIC's ids, which a year's parts repeat."""
    images: Images = {}
    masks: Images = {}
    sets: dict[str, str] = {}
    for download in downloads:
        for path, source in without_superpixels(find_images(download)).items():
            name = path.rpartition("/")[2]
            if name.lower().endswith(MASK):
                masks.setdefault(name[: -len(MASK)] + MASK, source)
            elif "groundtruth" not in download.name.lower():  # the rest there are maps of dermoscopic features
                images.setdefault(name, source)
                sets.setdefault(name, set_in(download.name))
    return images, masks, sets


def _tables(root: Path) -> list[Path]:
    below = (folder for download in _downloads(root) for folder, _, _ in walk(download, "", frozenset()))
    return [table for folder in (root, *below) for table in tables_in(folder)]
