"""Looks at every case once, on all processes together, and remembers what it found until the files change."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from isal import isal_zlib

from tachyvox import __version__
from tachyvox.case import Case
from tachyvox.data.disk_cache import DiskCache
from tachyvox.data.prefetch import attempt, divide
from tachyvox.data.preprocessed import Preprocessed
from tachyvox.data.signatures import content_digest, file_signature
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.errors import UserError, counted, listing
from tachyvox.records import convert, to_plain
from tachyvox.scans.reading import Scan

PLACE = "\0"


@dataclass(frozen=True, kw_only=True)
class CaseStats:
    content_hash: str  # of the case's content: the same wherever the dataset is copied
    image_hash: str  # without the labels, to find an image that is there twice
    value_hash: str = ""  # likewise, but the same in any type of number
    notes: tuple[str, ...] = ()
    traits: dict[str, float] = field(default_factory=dict)  # by which a later scan can be unlike this one
    file_signature: str = ""

    @property
    def hashes(self) -> set[str]:
        """All by which a run may have recorded this image."""
        return {self.content_hash, self.image_hash, self.value_hash} - {""}

    @property
    def cache_key(self) -> str:
        """Changes whenever anything that a preparation reads does."""
        return self.content_hash


class Surveyor(ABC):
    """Its repr is part of the key of its findings, so it lists all that they depend on."""

    stats: ClassVar[type[CaseStats]]

    @abstractmethod
    def __call__(self, case: Case) -> CaseStats:
        """Raises UserError for a case that cannot be trained on."""


def survey(cases: Sequence[Case], surveyor: Surveyor, disk: DiskCache | None, group: Group) -> dict[str, Any]:
    """Each case's findings, by its name. If any case cannot be used, all such are refused."""
    stats, refused = survey_what_is_usable(cases, surveyor, disk, group)
    require_none(refused)
    return stats


def survey_what_is_usable(
    cases: Sequence[Case], surveyor: Surveyor, disk: DiskCache | None, group: Group
) -> tuple[dict[str, Any], dict[Case, str]]:
    """The findings of those cases, and what is wrong with the others."""

    def look_at(case: Case) -> CaseStats:
        files = file_signature(case)
        key = digest(files, repr(surveyor), __version__)
        remembered = disk and disk.load("survey", key)
        if remembered:
            return convert(remembered.meta, surveyor.stats, "findings")
        stats = replace(surveyor(case), file_signature=files)
        if disk and disk.free_bytes() > 2**20:
            disk.save("survey", key, Preprocessed({}, to_plain(stats)))
        return stats

    def outcome(case: Case) -> CaseStats | str:
        found = attempt(look_at, case)
        return str(found) if isinstance(found, UserError) else found

    outcomes = list(zip(cases, divide(outcome, cases, group, "The survey"), strict=True))
    stats = {case.name: found for case, found in outcomes if not isinstance(found, str)}
    return stats, {case: problem for case, problem in outcomes if isinstance(problem, str)}


def duplicate_images(stats: Mapping[str, CaseStats]) -> list[list[str]]:
    """Groups of cases that hold the same image."""
    names: dict[str, list[str]] = {}
    for name, found in stats.items():
        names.setdefault(found.value_hash or found.image_hash, []).append(name)
    return [group for group in names.values() if len(group) > 1]


def require_none(refused: Mapping[Case, str]) -> None:
    if refused:
        heading = (
            f"The survey found {counted(len(refused), 'case')} that cannot be used. Replace or remove their files."
        )
        raise UserError("\n".join([heading, *_by_cause(refused)]))


def _by_cause(refused: Mapping[Case, str]) -> Iterator[str]:
    """Messages have one cause if they differ only in their file and their numbers."""
    causes: dict[str, dict[str, str]] = defaultdict(dict)
    for case, message in refused.items():
        culprit = _culprit(case, message)
        template = message.replace(culprit, PLACE, 1)
        causes[re.sub(r"[\d.]*\d", "", template)][culprit] = template
    for templates in causes.values():
        messages = [template.replace(PLACE, culprit) for culprit, template in templates.items()]
        first = next(iter(templates.values()))
        if len(templates) == 1:
            yield messages[0]
        elif set(templates.values()) == {first} and PLACE in first:
            heading = first.replace(PLACE, f"each of these {len(templates)}")
            yield listing(heading[0].upper() + heading[1:], templates)
        else:
            yield listing(f"{len(messages)} of one kind:", messages)


def _culprit(case: Case, message: str) -> str:
    sources = (*case.images, *(source for raters in case.labels for source in raters))
    named = (str(path) for source in sources for path in (source.path, *source.series) if str(path) in message)
    return max(named, key=len, default=case.name)


def image_hash(case: Case, scan: Scan) -> str:
    """Of the voxels. A picture that was shrunk has lost some of those, so its files' bytes stand for it."""
    return content_digest(case) if scan.is_shrunk else digest(scan.image)


def value_hash(scan: Scan) -> str:
    """Of the voxels as single precision, so that a copy in another type of number shares it."""
    planes = (plane.astype(np.float32) for channel in scan.image for plane in channel)
    return "" if scan.is_shrunk else digest(scan.image.shape, [isal_zlib.crc32(plane.data) for plane in planes])
