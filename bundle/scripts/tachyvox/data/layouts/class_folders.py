"""A folder per class, perhaps below train/, val/ and test/."""

import re
from collections.abc import Mapping
from pathlib import Path

from tachyvox.case import Source
from tachyvox.data.layouts.classes import Classes, class_names
from tachyvox.data.layouts.masks import is_named_as_mask
from tachyvox.data.layouts.sets import SET_WORDS

IMAGE_FOLDER = re.compile(r"(images?|imgs?|scans|volumes|inputs?|data|raw)(tr|ts)?", re.IGNORECASE)
OTHER_FOLDER = re.compile(
    r"(.*[\W_])?(images|imgs|masks?|labels?|segs?|segmentations?|annotations?|gt|groundtruth)"
    r"|(sub|subj|subject|pat|patient|participant|case|scan|study|series|site|cent(er|re)|fold|batch)[\W_]?\d+|sub-.*",
    re.IGNORECASE,
)


def read_classes(folder: Path, images: Mapping[str, Source], asked_for: bool) -> Classes | None:
    """Unless classification is `asked_for`, folders that look like patients or like half a segmentation do not count."""
    of, sets = {}, {}
    for name, source in images.items():
        folders = list((source.series or (source.path,))[0].parent.relative_to(folder).parts)
        if folders and folders[0].lower() in SET_WORDS:
            sets[name] = SET_WORDS[folders.pop(0).lower()]
        if folders and not IMAGE_FOLDER.fullmatch(folders[0]):
            of[name] = (folders[0],)
    names = class_names(of.values())
    # Images outside the class folders are expected of a test set, and of little else.
    strays = sum(name not in of and sets.get(name) != "test" for name in images)
    if not of or (not asked_for and (strays >= len(of) or not _look_like_classes(names, of))):
        return None
    return Classes(f"the folders in {folder}", of, names, sets=sets)


def _look_like_classes(names: tuple[str, ...], of: Mapping[str, tuple[str, ...]]) -> bool:
    with_masks = sum(map(is_named_as_mask, of)) >= len(names)
    return 1 < len(names) < len(of) and not with_masks and not any(map(OTHER_FOLDER.fullmatch, names))
