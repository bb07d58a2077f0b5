"""Tells whether two names of a class or a channel mean the same."""

import re
import unicodedata

GENERIC = re.compile(
    r"((label|mask|class|segment(ation)?|seg|manual|foreground|object|roi|image|channel|zscore|nonorm|\d+) ?)*"
    r"|0 1 (rescale|rgb) to"
)


def meaning(name: str) -> str:
    """Returns a form that `Left_Kidney` and `kidneys (left)` share, as do `tumour` and `tumor`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\D)(?=\d)", " ", unicodedata.normalize("NFKC", name)).casefold()
    words = re.findall(r"[^\s_\-.,/()]+", spaced)
    return " ".join(sorted(re.sub(r"(?<=\w{3})s$", "", re.sub("[ao]e", "e", w.replace("our", "or"))) for w in words))


def says_nothing(name: str) -> bool:
    """Returns whether a name, such as `2`, `Segment_1` or `#ff0000`, could stand for any structure or channel."""
    return name.startswith("#") or bool(GENERIC.fullmatch(meaning(name)))


def are_alike(one: str, other: str) -> bool:
    """Returns whether two names mean the same, or differ only in capitals and separators."""
    letters = (re.sub(r"[\s_-]", "", name).casefold() for name in (one, other))
    return meaning(one) == meaning(other) or len(set(letters)) == 1
