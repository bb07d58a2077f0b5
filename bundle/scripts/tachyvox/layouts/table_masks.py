"""The masks that a table lists beside its images."""

from collections.abc import Mapping
from pathlib import Path

from tachyvox.case import Case, Source
from tachyvox.errors import UserError
from tachyvox.layouts.file_index import FileIndex
from tachyvox.layouts.pairing import report_left_out
from tachyvox.layouts.sheet import Sheet


def listed_masks(sheet: Sheet, others: Mapping[str, Source]) -> dict[str, Source]:
    """Each case's mask. These are taken out of the sheet's images, so that none becomes an input."""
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
    images = sheet.index.images
    cases = [Case(name, name, (images[name],), ((mask,),)) for name, mask in masks.items()]
    left_out = {str(source.path): "no mask" for name, source in images.items() if name not in masks}
    report_left_out(root, cases, left_out | sheet.absent, "")
    return cases
