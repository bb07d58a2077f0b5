"""The words by which datasets name their own training, validation and test sets."""

import re

SET_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def set_in(name: str) -> str:
    """The set that a word in a file's or folder's name stands for; empty if there is none, or several."""
    sets = {SET_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SET_WORDS}
    return sets.pop() if len(sets) == 1 else ""
