"""Pairs a folder of images with a folder of labels by name."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from tachyvox.case import Case, Source
from tachyvox.errors import UserError, listing
from tachyvox.layouts.channels import by_number, file_names, require_all_channels
from tachyvox.left_out import in_lines, leave_out

# A suffix starts with a letter: what follows case_1 in case_10 or case_1_2 is part of another case's name.
SUFFIX_START = re.compile(r"(?<![-_. ])[-_. ]+(?=[^\W\d_][^/]*$)")
LABEL_WORDS = re.compile(r"([-_. ]+(seg|segmentation|masks?|labels?|gt|manual|annotation))*")
NAMING = ". A label needs its image's name, or that plus a suffix"


def pair(root: Path, images: Mapping[str, Source], labels: Mapping[str, Source], channels: int) -> list[Case]:
    """The labelled cases. `channels` is the number that the dataset declares, or 0."""
    numbered = {name: group for name, group in by_number(images).items() if name not in images}
    label_of = _labels_by_owner(root, labels, images.keys() | numbered.keys())
    groups = {name: group for name, group in numbered.items() if name in label_of}
    grouped = {file for name, group in groups.items() for file in file_names(name, group)}
    if both := sorted(grouped & label_of.keys()):
        raise UserError(listing(f"In {root}, these have a label of their own and another as a channel:", both))
    require_all_channels(root, groups, channels)

    cases = [
        Case(name, name, tuple(groups[name].values()) if name in groups else (images[name],), ((labels[label],),))
        for name, label in label_of.items()
    ]
    left_out = {str(images[name].path): "no label" for name in sorted(images.keys() - label_of.keys() - grouped)}
    left_out |= {str(labels[name].path): "no image" for name in sorted(labels.keys() - set(label_of.values()))}
    report_left_out(root, cases, left_out)
    return cases


def report_left_out(root: Path, cases: Sequence[Case], left_out: Mapping[str, str], advice: str = NAMING) -> None:
    """One warning for all that could not be used, or a refusal when nothing could."""
    if not cases and not left_out:
        raise UserError(f"{root} has no usable case: found no images in it.")
    if not cases:
        raise UserError(listing(f"{root} has no usable case{advice}:", in_lines(left_out)))
    leave_out(left_out)


def _labels_by_owner(root: Path, labels: Mapping[str, Source], names: Container[str]) -> dict[str, str]:
    claims = defaultdict(list)
    for label in sorted(labels):
        if (owner := _owner(label, names)) is not None:
            claims[owner].append(label)
    if ambiguous := [f"{name}: {', '.join(found)}" for name, found in claims.items() if len(found) > 1]:
        raise UserError(listing(f"In {root}, several labels fit one image. Keep one label file for each:", ambiguous))
    suffixes = {name: found[0][len(name) :].lower() for name, found in claims.items()}
    counts = Counter(suffixes.values())
    usual = min(counts, key=lambda suffix: (-counts[suffix], len(suffix)), default="")
    # An unusual suffix, as in case_1_followup, more likely marks the label of an image that is absent.
    return {name: claims[name][0] for name, end in suffixes.items() if end == usual or LABEL_WORDS.fullmatch(end)}


def _owner(label: str, names: Container[str]) -> str | None:
    """The longest name that is the label's own, with or without a suffix."""
    ends = [len(label), *reversed([match.start() for match in SUFFIX_START.finditer(label)])]
    return next((label[:end] for end in ends if label[:end] in names), None)
