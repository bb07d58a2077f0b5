"""Looks at every case once, on all processes together, and remembers what it found until the files change."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from tachyvox import __version__
from tachyvox.case import Case
from tachyvox.data.entries import Entry
from tachyvox.data.prefetch import attempt, divide
from tachyvox.data.stamps import stamp
from tachyvox.data.store import Store
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.errors import UserError
from tachyvox.planning.refusals import require_none
from tachyvox.records import convert, to_plain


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
