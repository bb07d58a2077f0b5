"""Reads any folder of images, one image, or one table. Labels are in a table, in folder names, or beside the images."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from tachyvox.case import Case, Cohort, DatasetInfo, Query, Source
from tachyvox.errors import UserError, listing
from tachyvox.formats.images import read_image
from tachyvox.formats.listing import find_images
from tachyvox.layouts.bids.files import NEVER_INPUT
from tachyvox.layouts.case_folders import LABEL_NAME, beside_their_scans, in_mask_folder, masks_by_folder
from tachyvox.layouts.classes import LabelSources, choose_task, classes_from_folders
from tachyvox.layouts.dataset_json import read_description
from tachyvox.layouts.pairing import Images, input_cases, pair, report_left_out, separate
from tachyvox.layouts.sheet import FileIndex, Sheet, is_table, tables_in
from tachyvox.layouts.subjects import with_sheet
from tachyvox.left_out import leave_out
from tachyvox.voxels import distinct_values

logger = logging.getLogger(__name__)


def recognises(root: Path) -> bool:
    """Accepts anything, so this layout is tried last."""
    return True


def read(root: Path, query: Query) -> Cohort | None:
    """Returns the images as cases; None if labels are asked for and there are none."""
    folder = root.parent if is_table(root) else root
    found = _without_derivatives(find_images(folder))
    inputs, masks = separate(found)
    inputs = {name: source for name, source in inputs.items() if not in_mask_folder(name)}
    if not query.labelled:
        beside = {name: source for name, source in beside_their_scans(inputs).items() if _holds_labels(name, source)}
        inputs = {name: source for name, source in inputs.items() if name not in beside}
    others = {name: source for name, source in found.items() if name not in inputs}
    top = folder
    if inputs and all(name.startswith("images/") for name in inputs):
        top, inputs, masks = folder / "images", _below_images(inputs), _below_images(masks)
    sheet = Sheet([root] if is_table(root) else tables_in(root) if root.is_dir() else [], FileIndex(folder, inputs))
    listed = listed_masks(sheet, others)
    if is_table(root):
        sheet.keep_listed()
    if not query.labelled:
        return _unlabelled(root, query, sheet, others)
    if sheet.mask_column:
        with_masks = partial(with_listed_masks, root, sheet, listed)
        return choose_task("table", root, query, LabelSources(sheet, with_masks, None, read_description(folder).info))
    labels = LabelSources(sheet)
    if root.is_dir():
        classes = classes_from_folders(top, inputs, doubtful=any(map(in_mask_folder, others)))
        masks |= _in_case_folders(
            inputs, {name: one for name, one in others.items() if top == folder and in_mask_folder(name)}
        )
        if not (masks or query.task == "classification" or sheet.tables):
            masks = _in_case_folders(inputs.keys() - (beside := beside_their_scans(inputs)).keys(), beside)
        scans = {name: source for name, source in inputs.items() if name not in masks}
        labels = LabelSources(sheet, partial(pair, root, scans, masks, 0, query) if masks else None, classes)
    is_segmented = labels.with_masks and query.task != "classification"
    layout = "images with masks" if is_segmented else "table" if sheet.tables else "class folders"
    cohort = choose_task(layout, root, query, labels)
    if cohort is None and sheet.tables:
        raise UserError(sheet.lacks_labels)
    return cohort


def _holds_labels(name: str, source: Source) -> bool:
    """Returns whether a file beside a scan is a mask. Its name alone must not cost a scan its prediction."""
    with suppress(UserError):
        return (
            bool(LABEL_NAME.fullmatch(name.rpartition("/")[2])) or len(distinct_values(read_image(source).voxels)) < 2
        )
    return False


def _in_case_folders(scans: Collection[str], masks: Images) -> Images:
    return {name: source for own in masks_by_folder(scans, masks).values() for name, source in own.items()}


def _without_derivatives(found: Images) -> Images:
    images = {name: source for name, source in found.items() if NEVER_INPUT.isdisjoint(name.split("/")[:-1])}
    leave_out(dict.fromkeys(sorted(found.keys() - images.keys()), "it lies in derivatives/ or sourcedata/"))
    return images


def _below_images(images: Images) -> Images:
    return {name.removeprefix("images/"): source for name, source in images.items()}


def _unlabelled(root: Path, query: Query, sheet: Sheet, others: Images) -> Cohort:
    images = sheet.index.images
    if not images:
        raise UserError(f"Found no images in {root}. Looked for NIfTI, DICOM, NRRD, MetaImage and pictures.")
    leave_out(sheet.absent if is_table(root) else {})
    if others and not is_table(root):
        logger.info(listing(f"Left out of {root}, as they are masks or superpixels:", others))
    if sheet.tables:  # a row is a case, whatever number its file's name ends in
        cases = [Case(name, name, (source,)) for name, source in images.items()]
    else:
        cases = input_cases(images, query)
    is_part = root.is_dir() and root.name.lower() in ("images", "imagestr", "imagests")
    info = read_description(root.parent).info if is_part else DatasetInfo()
    return with_sheet(Cohort("images", "segmentation", (root,), tuple(cases), info), sheet, query)


def listed_masks(sheet: Sheet, others: Mapping[str, Source]) -> dict[str, Source]:
    """Returns the mask that the table lists for each case, and takes those out of the sheet's images."""
    if sheet.mask_column is None:
        return {}
    unlisted = {name: source for name, source in sheet.index.images.items() if name not in sheet.rows}
    index = FileIndex(sheet.index.folder, {**unlisted, **others})
    masks = {}
    for name, cell in sheet.column(sheet.mask_column).items():
        found = index.find(cell)
        if len(found) > 1:
            raise UserError(f"In {sheet.title}, the mask {cell} fits {' and '.join(found[:2])}. Give its folder.")
        if found:
            masks[name] = index.images[found[0]]
            if found[0] in unlisted:
                sheet.index.images.pop(found[0], None)
    return masks


def with_listed_masks(root: Path, sheet: Sheet, masks: Mapping[str, Source]) -> list[Case]:
    """Returns a case for each image that has a listed mask, and reports the others."""
    images = sheet.index.images
    cases = [Case(name, name, (images[name],), ((mask,),)) for name, mask in masks.items()]
    left_out = {str(source.path): "no mask" for name, source in images.items() if name not in masks}
    report_left_out(root, cases, left_out | sheet.absent, "")
    return cases
