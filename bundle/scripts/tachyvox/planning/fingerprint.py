"""The dataset's fingerprint: the figures of every case, from one reading, remembered until the files change."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np
from isal import isal_zlib

from tachyvox import __version__
from tachyvox.case import Case, CaseStats, Cohort, Preprocessed, Stats
from tachyvox.data.disk_cache import DiskCache
from tachyvox.data.prefetch import attempt, divide
from tachyvox.data.signatures import content_digest, file_signature
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.errors import UserError, counted, listing
from tachyvox.records import convert, to_plain
from tachyvox.scans.reading import Scan

PLACE = "\0"


@dataclass(frozen=True)
class Fingerprint(Generic[Stats]):
    """A cohort, and what reading each of its cases has shown."""

    cohort: Cohort
    stats: dict[str, Stats]  # by name, for the cases that can be used
    refused: dict[Case, str]  # what is wrong with the others
    disk: DiskCache | None  # which may hold the cases decoded, so that preprocessing need not read them again

    def require_all_usable(self) -> None:
        """Refuses the cases that could not be read, with a paragraph for each cause."""
        if self.refused:
            heading = f"Found {counted(len(self.refused), 'case')} that cannot be used. Replace or remove the files."
            raise UserError("\n".join([heading, *_by_cause(self.refused)]))

    def duplicate_images(self) -> list[list[str]]:
        """Returns the groups of cases that hold the same image."""
        names = defaultdict(list)
        for name, stats in self.stats.items():
            names[stats.value_hash or stats.image_hash].append(name)
        return [group for group in names.values() if len(group) > 1]


def take_fingerprint(
    cohort: Cohort, measure: Callable[[Case], Stats], kind: type[Stats], key: str, disk: DiskCache | None, group: Group
) -> Fingerprint[Stats]:
    """Measures every case, on all processes together. `key` names all that the figures depend on besides the files."""

    def remembered_or_measured(case: Case) -> Stats:
        files = file_signature(case)
        own_key = digest(files, key, __version__)
        if remembered := disk and disk.load("survey", own_key):
            return convert(remembered.meta, kind, "The remembered fingerprint")
        stats = replace(measure(case), file_signature=files)
        if disk and disk.free_bytes() > 2**20:
            disk.save("survey", own_key, Preprocessed({}, to_plain(stats)))
        return stats

    def outcome(case: Case) -> Stats | str:
        result = attempt(remembered_or_measured, case)
        return str(result) if isinstance(result, UserError) else result

    outcomes = list(zip(cohort.cases, divide(outcome, cohort.cases, group, "The fingerprint"), strict=True))
    stats = {case.name: result for case, result in outcomes if not isinstance(result, str)}
    return Fingerprint(cohort, stats, {case: result for case, result in outcomes if isinstance(result, str)}, disk)


def basic_stats(scan: Scan, *content: Any) -> CaseStats:
    """Returns the figures that every task needs of a scan. Without `content`, its labels and classes are hashed."""
    labels = [array for raters in scan.labels for array in raters]
    # A picture that was shrunk has lost voxels, so its files' bytes stand for it.
    image = content_digest(scan.case) if scan.is_shrunk else digest(scan.image)
    planes = (plane.astype(np.float32) for channel in scan.image for plane in channel)
    return CaseStats(
        content_hash=digest(image, scan.spacing_mm, *(content or (sorted(scan.case.classes), *labels))),
        image_hash=image,
        value_hash="" if scan.is_shrunk else digest(scan.image.shape, [isal_zlib.crc32(one.data) for one in planes]),
        notes=tuple(scan.notes),
        traits=scan.traits(),
        decoded_bytes=sum(array.nbytes for array in (scan.image, *labels)),
    )


def _by_cause(refused: Mapping[Case, str]) -> Iterator[str]:
    """Yields a paragraph for each cause. Messages have one cause if they differ only in file and numbers."""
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
