"""Groups files into cases by their names: tells masks from images, gathers channels, and pairs images with labels.

Channels are stored as in nnU-Net: NAME_0000, NAME_0001 and so on, a file each.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tachyvox.case import Case, Query, Segment, Source
from tachyvox.errors import UserError, counted, listing
from tachyvox.formats.images import is_picture
from tachyvox.formats.segments import segments_in
from tachyvox.layouts import case_folders
from tachyvox.layouts.case_folders import MASK_WORD, is_segmentation_file, masks_by_folder
from tachyvox.layouts.delineated import paired_by_uid
from tachyvox.left_out import in_lines, leave_out
from tachyvox.meanings import letters

# A suffix starts with a letter: what follows case_1 in case_10 or case_1_2 is part of another case's name.
SUFFIX_START = re.compile(r"(?<![-_. ])[-_. ]+(?=[^\W\d_][^/]*$)")
LABEL_WORDS = re.compile(r"([-_. ]+(seg|segmentation|masks?|labels?|gt|manual|annotation))*")
NAMING = ". A label needs its image's name, or that plus a suffix"

NUMBERED = re.compile(r"(.*[^/])_([0-9]{4})")

Numbered = dict[str, dict[int, Source]]  # name without the number -> number -> file

MASK_SUFFIX = re.compile(rf"(.*[^/_. -])([_. -]+(?:{MASK_WORD}))(?:_\d+)?", re.IGNORECASE)
FURTHER_MASK = re.compile(rf"([_. -]+(?:{MASK_WORD}))(?:[_ -]?\d+)?", re.IGNORECASE)  # BUSI has _mask and _mask_1
NEITHER = "_superpixels"  # ISIC puts these beside its photographs

Images = dict[str, Source]


def pair(root: Path, images: Images, labels: Images, channels: int, query: Query) -> list[Case]:
    """Returns a case for each image that has a label. `channels` is the dataset's own count, or 0."""
    drawn = {name: source for name, source in labels.items() if source.is_delineation}
    drawn |= {f"images/{name}": source for name, source in images.items() if source.is_delineation}
    images, labels = ({name: one for name, one in own.items() if not one.is_delineation} for own in (images, labels))
    numbered = {name: group for name, group in by_number(images).items() if name not in images}
    names = images.keys() | numbered.keys()
    label_of = _by_names(root, labels, names, query)
    whole = {name: group for name, group in numbered.items() if list(group) == list(range(channels or len(group)))}
    scans = whole.keys() | images.keys() - _file_names(whole)
    unclaimed = {name: source for name, source in labels.items() if _owner(name, names) is None}
    for name, masks in masks_by_folder(scans, unclaimed, only_evident=bool(label_of)).items():
        label_of.setdefault(name, case_folders.label_of(name, masks))
    label_of |= _by_uids(images, drawn, whole if channels else {}, label_of)

    groups = {name: group for name, group in numbered.items() if name in label_of}
    grouped = _file_names(groups)
    if both := sorted(grouped & label_of.keys()):
        raise UserError(listing(f"In {root}, these have a label of their own and another as a channel:", both))
    require_all_channels(root, groups, channels)
    cases = [
        Case(name, name, tuple(groups[name].values()) if name in groups else (images[name],), ((label,),))
        for name, label in label_of.items()
    ]
    used = {
        path
        for one in label_of.values()
        for path in (one.path, *one.further_masks, *(s.path for s in one.segments or ()))
    }
    left_out = {str(images[name].path): "no label" for name in sorted(images.keys() - label_of.keys() - grouped)}
    left_out |= {str(source.path): "no image" for _, source in sorted(labels.items()) if source.path not in used}
    report_left_out(root, cases, left_out)
    return cases


def _by_uids(images: Images, drawn: Images, groups: Numbered, others: Images) -> Images:
    """Returns the labels that are DICOM. Refuses an image that has one of the `others` too."""
    if not drawn:
        return {}
    names = images.keys() | groups.keys()
    namesakes = {name: owner for owner, own in masks_by_folder(images, drawn).items() for name in own}
    namesakes |= {name: owner for name in drawn if (owner := _owner(name, names))}
    case_of = {f"{name}_0000": name for name in groups}
    found = {case_of.get(name, name): label for name, label in paired_by_uid(images, drawn, namesakes).items()}
    if both := [f"{name}: {found[name].path} and {others[name].path}" for name in found if name in others]:
        raise UserError(listing("These images have a label in DICOM, and another. Keep one for each:", both))
    return found


def report_left_out(root: Path, cases: Sequence[Case], left_out: Mapping[str, str], advice: str = NAMING) -> None:
    """Warns once of all the files that could not be used, or refuses the dataset if it has no case."""
    if not cases and not left_out:
        raise UserError(f"{root} has no usable case: found no images in it.")
    if not cases:
        raise UserError(listing(f"{root} has no usable case{advice}:", in_lines(left_out)))
    leave_out(left_out)


def _by_names(root: Path, labels: Images, names: Container[str], query: Query) -> Images:
    """Returns the labels that have their image's name, or that and a suffix."""
    claims: dict[str, Images] = defaultdict(dict)  # by suffix
    for name, source in sorted(labels.items()):
        if (owner := _owner(name, names)) is not None:
            claims[owner][name[len(owner) :]] = source
    asked = {letters(name) for first, own in query.classes.items() for name in (first, *own)}
    if any(letters(end) in asked and segments_in(one) is None for own in claims.values() for end, one in own.items()):
        return {name: _named_by_suffix(own) for name, own in claims.items()}
    counts_vary = len({len(own) for own in claims.values()}) > 1
    claims = {name: _with_further_masks(own, counts_vary) for name, own in claims.items()}
    if ambiguous := [f"{name}: {', '.join(name + end for end in own)}" for name, own in claims.items() if len(own) > 1]:
        heading = (
            f"In {root}, several labels fit one image. Keep one label file for each, or if their suffixes name "
            "structures, list those in --classes:"
        )
        raise UserError(listing(heading, ambiguous))
    found = [(name, end.lower(), source) for name, own in claims.items() for end, source in own.items()]
    counts = Counter(end for _, end, _ in found)
    usual = min(counts, key=lambda suffix: (-counts[suffix], len(suffix)), default="")
    # An unusual suffix, as in case_1_followup, more likely marks the label of an image that is absent.
    return {name: source for name, end, source in found if end == usual or LABEL_WORDS.fullmatch(end)}


def _named_by_suffix(masks: Images) -> Source:
    segments = tuple(Segment(end.lstrip("-_. ") or "label", source.path) for end, source in masks.items())
    return Source(segments[0].path, segments=segments)


def _with_further_masks(masks: Images, counts_vary: bool) -> Images:
    """Joins a picture's numbered masks. If every picture has as many, and all have numbers, they may be classes."""
    ends = {match[1] if (match := FURTHER_MASK.fullmatch(end)) else None for end in masks}
    if len(ends) > 1 or (end := ends.pop()) is None or not (counts_vary or end in masks):
        return masks
    first, *others = masks.values()
    return {end: replace(first, further_masks=tuple(one.path for one in others))} if is_picture(first) else masks


def _owner(label: str, names: Container[str]) -> str | None:
    """Returns the longest name that is the label's own, with or without a suffix."""
    ends = [len(label), *reversed([match.start() for match in SUFFIX_START.finditer(label)])]
    return next((label[:end] for end in ends if label[:end] in names), None)


def by_number(images: Mapping[str, Source]) -> Numbered:
    """Groups the files whose names end in four digits. They may be channels, or cases that are numbered so."""
    groups: Numbered = defaultdict(dict)
    for name, source in sorted(images.items()):
        if match := NUMBERED.fullmatch(name):
            groups[match[1]][int(match[2])] = source
    return dict(groups)


def _file_names(groups: Numbered) -> set[str]:
    return {f"{name}_{number:04d}" for name, group in groups.items() for number in group}


def require_all_channels(root: Path, groups: Numbered, channel_count: int) -> None:
    """Refuses the cases whose files are not numbered like the others', or as dataset.json declares."""
    count = max((max(group) + 1 for group in groups.values()), default=0)
    colours_in_one_file = count == 1 and all(is_picture(group[0]) for group in groups.values())
    expected = set(range(channel_count if channel_count and not colours_in_one_file else count))
    faults = [
        f"{name}_{number:04d} is {'missing' if number in expected else 'one too many'}"
        for name, group in groups.items()
        for number in sorted(expected ^ group.keys())
    ]
    if faults:
        raise UserError(listing(f"Every case in {root} needs {counted(len(expected), 'channel file')}, but:", faults))


def input_cases(images: Mapping[str, Source], query: Query, channel_count: int = 0) -> list[Case]:
    """Returns the cases to predict on, with their channels gathered. A classifier's are a file each, as in training."""
    if query.task == "classification":
        return [Case(name, name, (source,)) for name, source in images.items()]
    return unlabelled_cases(images, query.channels or channel_count or 1)


def unlabelled_cases(images: Mapping[str, Source], channels: int) -> list[Case]:
    """Groups the images into cases for a model that takes so many channels.

    Only numbers below `channels` are ever grouped, so a case that lacks one has too few files and is refused
    when it is read, without costing the other cases.
    """
    images = {name: source for name, source in images.items() if not source.is_delineation}
    groups = {name: group for name, group in by_number(images).items() if max(group) < channels and name not in images}
    if not any(0 in group for group in groups.values()) or (channels == 1 and len(groups) < len(images)):
        groups = {}
    grouped = _file_names(groups)
    if any(len(group) == channels for group in groups.values()):
        groups = {name: _with_absent_pictures(group, channels) for name, group in groups.items()}
    return [
        *(Case(name, name, tuple(group.values())) for name, group in groups.items()),
        *(Case(name, name, (source,)) for name, source in images.items() if name not in grouped),
    ]


def _with_absent_pictures(group: dict[int, Source], channels: int) -> dict[int, Source]:
    """Adds the files that a case of pictures lacks, since a lone picture can be read as any number of colours."""
    number, source = next(iter(group.items()))
    if not is_picture(source):
        return group
    before, _, after = source.path.name.rpartition(f"_{number:04d}")
    paths = (source.path.with_name(f"{before}_{n:04d}{after}") for n in range(channels))
    return {n: group.get(n) or replace(source, path=path) for n, path in enumerate(paths)}


def without_superpixels(images: Mapping[str, Source]) -> Images:
    """Returns the images less ISIC's maps of superpixels."""
    return {name: source for name, source in images.items() if not name.lower().endswith(NEITHER)}


def separate(images: Mapping[str, Source]) -> tuple[Images, Images]:
    """Returns the inputs, and the masks beside them. A suffix marks masks once any image has a namesake with it."""
    exported = {f"{name[:-4]}-label" for name, source in images.items() if is_segmentation_file(source)}  # by Slicer
    images = {name: source for name, source in without_superpixels(images).items() if name not in exported}
    suffixed = {name: match for name in images if (match := MASK_SUFFIX.fullmatch(name))}
    suffixes = {match[2].lower() for match in suffixed.values() if match[1] in images}
    masks = {name: images[name] for name, match in suffixed.items() if match[2].lower() in suffixes}
    masks |= {name: source for name, source in images.items() if is_segmentation_file(source)}
    return {name: source for name, source in images.items() if name not in masks}, masks


def is_named_as_mask(name: str) -> bool:
    """Returns whether the name ends like a mask's. Unlike `separate`, it asks for no image of the same name."""
    return bool(MASK_SUFFIX.fullmatch("any_" + name.rpartition("/")[2]))
