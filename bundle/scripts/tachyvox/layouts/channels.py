"""nnU-Net's way to store channels: NAME_0000, NAME_0001 and so on, a file each."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tachyvox.case import Case, Query, Source
from tachyvox.errors import UserError, counted, listing
from tachyvox.formats.images import is_picture

NUMBERED = re.compile(r"(.*[^/])_([0-9]{4})")

Numbered = dict[str, dict[int, Source]]  # name without the number -> number -> file


def by_number(images: Mapping[str, Source]) -> Numbered:
    """The files whose names end in four digits. They may be channels, or cases that happen to be numbered so."""
    groups: Numbered = defaultdict(dict)
    for name, source in sorted(images.items()):
        if match := NUMBERED.fullmatch(name):
            groups[match[1]][int(match[2])] = source
    return dict(groups)


def file_names(name: str, group: Mapping[int, Source]) -> list[str]:
    return [f"{name}_{number:04d}" for number in group]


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
    """A classifier's cases are a file each, as they are where they have classes."""
    if query.task == "classification":
        return [Case(name, name, (source,)) for name, source in images.items()]
    return unlabelled_cases(images, query.channels or channel_count or 1)


def unlabelled_cases(images: Mapping[str, Source], channels: int) -> list[Case]:
    """Cases for a model that takes so many channels.

    Only numbers below `channels` are ever grouped, so a case that lacks one has too few files and is refused
    when it is read, without costing the other cases.
    """
    groups = {name: group for name, group in by_number(images).items() if max(group) < channels and name not in images}
    if not any(0 in group for group in groups.values()) or (channels == 1 and len(groups) < len(images)):
        groups = {}
    grouped = {file for name, group in groups.items() for file in file_names(name, group)}
    if any(len(group) == channels for group in groups.values()):
        groups = {name: _with_absent_pictures(group, channels) for name, group in groups.items()}
    return [
        *(Case(name, name, tuple(group.values())) for name, group in groups.items()),
        *(Case(name, name, (source,)) for name, source in images.items() if name not in grouped),
    ]


def _with_absent_pictures(group: dict[int, Source], channels: int) -> dict[int, Source]:
    """A lone picture can be read as any number of colours, so its case names the files that it lacks."""
    number, source = next(iter(group.items()))
    if not is_picture(source):
        return group
    before, _, after = source.path.name.rpartition(f"_{number:04d}")
    return {
        n: group.get(n) or replace(source, path=source.path.with_name(f"{before}_{n:04d}{after}"))
        for n in range(channels)
    }
