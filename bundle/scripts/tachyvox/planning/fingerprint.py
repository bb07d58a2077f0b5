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
from tachyvox.data.disk_cache import Store
from tachyvox.data.prefetch import attempt, divide
from tachyvox.data.preprocessed import Entry
from tachyvox.data.signatures import content_digest, stamp
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.errors import UserError, listing
from tachyvox.records import convert, to_plain
from tachyvox.scans.reading import Scan

PLACE = "\0"


@dataclass(frozen=True, kw_only=True)
class Findings:
    fingerprint: str  # of the case's content: the same wherever the dataset is copied
    image_fingerprint: str  # without the labels, to find an image that is there twice
    value_fingerprint: str = ""  # likewise, but the same in any type of number
    notes: tuple[str, ...] = ()
    traits: dict[str, float] = field(default_factory=dict)  # by which a later scan can be unlike this one
    stamp: str = ""

    @property
    def fingerprints(self) -> set[str]:
        """All by which a run may have recorded this image."""
        return {self.fingerprint, self.image_fingerprint, self.value_fingerprint} - {""}

    @property
    def cache_key(self) -> str:
        """Changes whenever anything that a preparation reads does."""
        return self.fingerprint


class Surveyor(ABC):
    """Its repr is part of the key of its findings, so it lists all that they depend on."""

    findings: ClassVar[type[Findings]]

    @abstractmethod
    def __call__(self, case: Case) -> Findings:
        """Raises UserError for a case that cannot be trained on."""


def survey(cases: Sequence[Case], surveyor: Surveyor, store: Store | None, group: Group) -> dict[str, Any]:
    """Each case's findings, by its name. If any case cannot be used, all such are refused."""
    findings, refused = survey_what_is_usable(cases, surveyor, store, group)
    require_none(refused)
    return findings


def survey_what_is_usable(
    cases: Sequence[Case], surveyor: Surveyor, store: Store | None, group: Group
) -> tuple[dict[str, Any], dict[Case, str]]:
    """The findings of those cases, and what is wrong with the others."""

    def look_at(case: Case) -> Findings:
        files = stamp(case)
        key = digest(files, repr(surveyor), __version__)
        remembered = store and store.load("survey", key)
        if remembered:
            return convert(remembered.meta, surveyor.findings, "findings")
        findings = replace(surveyor(case), stamp=files)
        if store and store.free_bytes() > 2**20:
            store.save("survey", key, Entry({}, to_plain(findings)))
        return findings

    def outcome(case: Case) -> Findings | str:
        found = attempt(look_at, case)
        return str(found) if isinstance(found, UserError) else found

    outcomes = list(zip(cases, divide(outcome, cases, group, "The survey"), strict=True))
    findings = {case.name: found for case, found in outcomes if not isinstance(found, str)}
    return findings, {case: problem for case, problem in outcomes if isinstance(problem, str)}


def twins(findings: Mapping[str, Findings]) -> list[list[str]]:
    """Groups of cases that hold the same image."""
    names: dict[str, list[str]] = {}
    for name, found in findings.items():
        names.setdefault(found.value_fingerprint or found.image_fingerprint, []).append(name)
    return [group for group in names.values() if len(group) > 1]


def require_none(refused: Mapping[Case, str]) -> None:
    if refused:
        heading = f"The survey found {len(refused)} case(s) that cannot be used. Replace or remove their files."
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


def image_fingerprint(case: Case, scan: Scan) -> str:
    """Of the voxels. A picture that was shrunk has lost some of those, so its files' bytes stand for it."""
    return content_digest(case) if scan.is_shrunk else digest(scan.image)


def value_fingerprint(scan: Scan) -> str:
    """Of the voxels as single precision, so that a copy in another type of number shares it."""
    planes = (plane.astype(np.float32) for channel in scan.image for plane in channel)
    return "" if scan.is_shrunk else digest(scan.image.shape, [isal_zlib.crc32(plane.data) for plane in planes])
