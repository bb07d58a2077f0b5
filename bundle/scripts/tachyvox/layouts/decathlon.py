"""Reads the layout of the Medical Segmentation Decathlon and of nnU-Net: imagesTr/, labelsTr/ and dataset.json."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tachyvox.case import Case, Cohort, Query, Source
from tachyvox.errors import UserError, listing
from tachyvox.formats.images import image_stem
from tachyvox.formats.listing import find_images
from tachyvox.layouts.dataset_json import FILE_NAME, Description, ListedCase, read_description
from tachyvox.layouts.folders import subfolder
from tachyvox.layouts.pairing import pair, report_left_out, unlabelled_cases
from tachyvox.layouts.sheet import only_image
from tachyvox.layouts.subjects import with_tables_beside


def recognises(root: Path) -> bool:
    """Returns whether the folder has imagesTr/ or imagesTs/, or a dataset.json that lists cases and no images/."""
    if subfolder(root, "imagesTr") or subfolder(root, "imagesTs"):
        return True
    return root.is_dir() and not subfolder(root, "images") and bool(read_description(root).entries)


def read(root: Path, query: Query) -> Cohort:
    """Returns the cases that dataset.json lists or the folders hold. Without labels, those of imagesTs/ count too."""
    description = read_description(root)
    cases = _labelled(root, description, query) if query.labelled else _unlabelled(root, description, query)
    cohort = Cohort("decathlon", "segmentation", (root,), tuple(cases), description.info)
    return with_tables_beside(cohort, root, query)


def _labelled(root: Path, description: Description, query: Query) -> list[Case]:
    # nnU-Net v1 lists names that no file has, so a list counts only when it leads to images.
    if any(os.path.lexists(entry.images[0]) for entry in description.entries):
        return _listed(root, description.entries, labelled=True)
    for part in ("Tr", "Ts"):
        images, labels = _images(root, f"images{part}"), _images(root, f"labels{part}")
        if images and (labels or any(source.is_delineation for source in images.values())):
            return pair(root, images, labels, len(description.info.channels), query)
    raise UserError(f"{root} has no usable case: it needs images in imagesTr/ and their labels in labelsTr/.")


def _unlabelled(root: Path, description: Description, query: Query) -> list[Case]:
    channels = query.channels or len(description.info.channels) or 1
    cases = {case.name: case for case in unlabelled_cases(_images(root, "imagesTr"), channels)}
    for case in unlabelled_cases(_images(root, "imagesTs"), channels):
        name = f"imagesTs/{case.name}" if case.name in cases else case.name
        cases[name] = replace(case, name=name, subject=name)
    return list(cases.values()) or _listed(root, description.entries, labelled=False)


def _images(root: Path, name: str) -> dict[str, Source]:
    folder = subfolder(root, name)
    found = find_images(folder) if folder else {}
    # The Decathlon's archives hold metadata files whose names start with an underscore.
    return {name: source for name, source in found.items() if not source.path.name.startswith("_")}


def _listed(root: Path, entries: Sequence[ListedCase], labelled: bool) -> list[Case]:
    cases, left_out = [], {}
    for entry in entries:
        absent = [str(path) for path in entry.images if not os.path.lexists(path)]
        if len(absent) == len(entry.images):
            left_out[absent[0]] = f"listed in {FILE_NAME}, but absent"
        elif labelled and absent:
            raise UserError(listing(f"Channels that {root / FILE_NAME} lists are missing:", absent))
        elif labelled and not (entry.label and os.path.lexists(entry.label)):
            left_out[str(entry.images[0])] = "no label"
        else:
            name = entry.name or _name(root, entry)
            labels = ((_source(entry.label),),) if labelled and entry.label else ()
            cases.append(Case(name, name, tuple(map(_source, entry.images)), labels))
    listed = {path for entry in entries for path in entry.images}
    left_out |= {str(s.path): f"not in {FILE_NAME}" for s in _images(root, "imagesTr").values() if s.path not in listed}
    if repeated := [name for name, count in Counter(case.name for case in cases).items() if count > 1]:
        raise UserError(listing(f"{root / FILE_NAME} lists these cases more than once:", repeated))
    report_left_out(root, cases, left_out)
    return cases


def _name(root: Path, entry: ListedCase) -> str:
    """Returns the image's path below the images' folder. A file from outside the dataset keeps its folder's name."""
    image = entry.images[0]
    stem = image_stem(image) or image.name
    if len(entry.images) > 1 or (entry.label and f"{image_stem(entry.label)}_0000" == stem):
        stem = stem.removesuffix("_0000")
    folders = image.parent.relative_to(root).parts if image.is_relative_to(root) else ("..",)
    if ".." in folders:
        folders = (image.parent.resolve().name,)
    if folders and folders[0].lower().startswith("images"):
        folders = folders[1:]
    return "/".join([*filter(None, folders), stem])


def _source(path: Path) -> Source:
    return only_image(path) if path.is_dir() else Source(path)
