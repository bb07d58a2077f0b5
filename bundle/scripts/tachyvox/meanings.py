"""Tells whether two names of a class or a channel mean the same."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import lru_cache
from itertools import combinations_with_replacement

LESION_NAME = re.compile(
    r"lesion|tumou?r|cancer|carcinoma|sarcoma|metasta|nodule|plaque|infarct|stroke|bleed|ha?emorrhage|polyp"
    r"|(?<![a-z])(cysts?|wmh|gtv)(?![a-z])",
    re.IGNORECASE,
)
NEAR = 0.75
SIDES = {**dict.fromkeys(("l", "lt", "left"), "left"), **dict.fromkeys(("r", "rt", "right"), "right")}
GENERIC = re.compile(
    r"((label|mask|class|segment(ation)?|seg|manual|foreground|object|roi|image|channel|zscore|nonorm|\d+) ?)*"
    r"|0 1 (rescale|rgb) to"
)


@lru_cache(maxsize=2**14)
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
    return meaning(one) == meaning(other) or letters(one) == letters(other)


def letters(name: str) -> str:
    """Returns a name without its capitals, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name)).casefold()


def near_misses(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields the pairs that may name one structure, such as `Parotid_L` and `Lt Parotid`. Sides and numbers agree."""
    by_kind: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        words = sorted(SIDES.get(word, word) for word in meaning(name).split())
        marks = tuple(word for word in words if word in SIDES.values() or word.isdecimal())
        by_kind[marks][" ".join(word for word in words if word not in marks)].append(name)
    for by_words in by_kind.values():
        for one, other in combinations_with_replacement(by_words, 2):
            short, long = sorted(({*one.split()}, {*other.split()}), key=len)
            if (
                one == other
                or (short and short < long)
                or len(short & long) > 1
                or get_close_matches(one, [other], cutoff=NEAR)
            ):
                yield from ((a, b) for a in by_words[one] for b in by_words[other] if one != other or a < b)
