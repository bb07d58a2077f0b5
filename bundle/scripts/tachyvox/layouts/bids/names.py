"""The grammar of BIDS file names: key-value entities, then a suffix, joined by underscores."""

from collections.abc import Mapping
from dataclasses import dataclass

ENTITY_ORDER = (
    *("sub", "tpl", "ses", "cohort", "sample", "task", "tracksys", "acq", "nuc", "voi", "ce", "trc", "stain", "rec"),
    *("dir", "run", "mod", "echo", "flip", "inv", "mt", "part", "proc", "hemi", "space", "split", "recording"),
    *("chunk", "atlas", "seg", "scale", "res", "den", "label", "desc"),
)
LABEL_SUFFIXES = ("dseg", "mask", "probseg", "seg")
DESC_JOINER = "+"  # the one character that an entity's value may hold besides letters and digits


@dataclass(frozen=True)
class Name:
    entities: Mapping[str, str]
    suffix: str  # all that follows the entities: "T2w" for an image, "T2w_seg-manual" for an ivadomed label

    @property
    def is_scan(self) -> bool:
        return self.suffix.isalnum() and self.suffix not in LABEL_SUFFIXES and "label" not in self.entities

    @property
    def derived_desc(self) -> str:
        """The `desc-` that ties a derivative to this image. Without the contrast, T1w and T2w would share a name."""
        return DESC_JOINER.join(filter(None, [self.entities.get("desc"), self.suffix]))


def parse(stem: str) -> Name:
    words = stem.split("_")
    count = next((index for index, word in enumerate(words) if "-" not in word), len(words))
    entities = {key: value for key, _, value in (word.partition("-") for word in words[:count])}
    return Name(entities, "_".join(words[count:]))


def compose(entities: Mapping[str, str], suffix: str) -> str:
    """The entities in the standard's order. Those that it does not know come before `label-` and `desc-`."""
    unknown = ENTITY_ORDER.index("label") - 0.5
    keys = sorted(entities, key=lambda key: ENTITY_ORDER.index(key) if key in ENTITY_ORDER else unknown)
    return "_".join([*(f"{key}-{entities[key]}" for key in keys), suffix])
