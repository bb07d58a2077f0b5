"""Tells by their names which of a folder's images are inputs, which are masks, and which are neither."""

import re
from collections.abc import Mapping

from tachyvox.case import Source

MASK_WORD = "seg|segmentation|mask|label|gt|annotation"
MASK_SUFFIX = re.compile(rf"(.*[^/_. -])([_. -]+(?:{MASK_WORD}))(?:_\d+)?", re.IGNORECASE)
MASK_FOLDER = re.compile(r"masks|labels(tr|ts)?|annotations|segmentations|gt|ground[_ -]?truths?", re.IGNORECASE)
NEITHER = "_superpixels"  # ISIC puts these beside its photographs

Images = dict[str, Source]


def without_superpixels(images: Mapping[str, Source]) -> Images:
    return {name: source for name, source in images.items() if not name.lower().endswith(NEITHER)}


def separate(images: Mapping[str, Source]) -> tuple[Images, Images]:
    """(inputs, the masks that lie beside them). A suffix marks masks once any image has a namesake with it."""
    images = without_superpixels(images)
    suffixed = {name: match for name in images if (match := MASK_SUFFIX.fullmatch(name))}
    suffixes = {match[2].lower() for match in suffixed.values() if match[1] in images}
    masks = {name: images[name] for name, match in suffixed.items() if match[2].lower() in suffixes}
    return {name: source for name, source in images.items() if name not in masks}, masks


def in_mask_folder(name: str) -> bool:
    return any(map(MASK_FOLDER.fullmatch, name.split("/")[:-1]))


def is_named_as_mask(name: str) -> bool:
    """Weaker evidence than `separate` asks for: no namesake is needed."""
    return bool(MASK_SUFFIX.fullmatch("any_" + name.rpartition("/")[2]))
