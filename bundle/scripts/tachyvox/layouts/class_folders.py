"""A folder per class, perhaps below train/, val/ and test/."""

import re
from collections.abc import Mapping
from pathlib import Path

from tachyvox.case import Source
from tachyvox.layouts.classes import Classes, class_names
from tachyvox.layouts.masks import is_named_as_mask
from tachyvox.layouts.sets import SET_WORDS
from tachyvox.system.atomic import as_written

IMAGE_FOLDER = re.compile(r"(images?|imgs?|scans|volumes|inputs?|data|raw)(tr|ts)?", re.IGNORECASE)
OTHER_FOLDER = re.compile(
    r"(.*[\W_])?(images|imgs|masks?|labels?|segs?|segmentations?|annotations?|gt|groundtruth)"
    r"|(sub|subj|subject|pat|patient|participant|case|scan|study|series|site|cent(er|re)|fold|batch)[\W_]?\d+"
    r"|sub-.*|.*part[\W_]?\d+",
    re.IGNORECASE,
)


def classes_from_folders(folder: Path, images: Mapping[str, Source], doubtful: bool) -> Classes | None:
    """Folders that look like patients, or like half a segmentation dataset, are doubtful whatever the caller thinks."""
    of, sets = {}, {}
    for name, source in images.items():
        folders = list((source.series or (source.path,))[0].parent.relative_to(folder).parts)
        if folders and folders[0].lower() in SET_WORDS:
            sets[name] = SET_WORDS[folders.pop(0).lower()]
        if folders and not IMAGE_FOLDER.fullmatch(folders[0]):
            of[name] = (as_written(folders[0]),)
    names = class_names(of.values())
    # Images outside the class folders are expected of a test set, and of little else.
    strays = sum(name not in of and sets.get(name) != "test" for name in images)
    doubtful = doubtful or strays >= len(of) or not _look_like_classes(names, of)
    return Classes(f"the folders in {folder}", of, names, sets=sets, is_doubtful=doubtful) if of else None


def _look_like_classes(names: tuple[str, ...], of: Mapping[str, tuple[str, ...]]) -> bool:
    with_masks = sum(map(is_named_as_mask, of)) >= len(names)
    return 1 < len(names) < len(of) and not with_masks and not any(map(OTHER_FOLDER.fullmatch, names))
