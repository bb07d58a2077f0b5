"""The dataset's fingerprint: the figures of every case from one reading, their ranges, and the cases that stand out."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np
from isal import isal_zlib

from tachyvox import __version__
from tachyvox.case import Case, CaseStats, Cohort, Preprocessed, Stats
from tachyvox.data.disk_cache import DiskCache, content_digest, file_signature
from tachyvox.data.prefetch import attempt, divide
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.errors import UserError, counted, listing
from tachyvox.records import convert, to_plain
from tachyvox.scans.reading import Scan

PLACE = "\0"

Ranges = Mapping[str, Sequence[float]]  # a trait's lowest and highest

LOW, HIGH, COILS = "low intensity", "high intensity", "coils"

FENCE_IQRS = 3  # Tukey's "far out"
LEAST_FACTOR = 1.5
LEAST_CASES = 5
WRONG_FACTORS = (8, 4)  # along one axis, or along each of two
WRONG_FACTOR_OF_PICTURES = 20  # micrographs of one study differ in magnification
WRONG_DEVIATIONS = 5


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


def trait_ranges(scans: Iterable[Mapping[str, float | Sequence[float]]]) -> dict[str, tuple[float, ...]]:
    """Returns each trait's lowest and highest, over scans' traits or over several models' ranges."""
    values: dict[str, list[float]] = {}
    for traits in scans:
        for name, value in traits.items():
            values.setdefault(name, []).extend(value if isinstance(value, Sequence) else [value])
    return {name: (_rounded(min(own)), _rounded(max(own))) for name, own in sorted(values.items()) if own}


def range_in_words(ends: Sequence[float]) -> str:
    """Returns "1 to 2", or one number where the ends are alike."""
    return " to ".join(dict.fromkeys(f"{end:.4g}" for end in ends))


def middle_spacing(ranges: Ranges) -> list[float]:
    """Returns the middle of the training volumes' spacings, in RAS order; 1 where it is not known."""
    ends = (ranges.get(f"spacing ({name})", (1.0,)) for name in ("left–right", "back–front", "foot–head"))
    return [sum(own) / len(own) for own in ends]


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def trait_table(stats: Mapping[str, CaseStats]) -> list[dict[str, Any]]:
    """Returns a row for each trait, with its lowest, median and highest value over the cases."""
    rows = []
    for trait, values in _by_trait(stats).items():
        lowest, median, highest = np.percentile([*values.values()], [0, 50, 100]).tolist()
        rows.append({"trait": trait, "lowest": lowest, "median": median, "highest": highest})
    return rows


def outliers(stats: Mapping[str, CaseStats]) -> dict[str, list[str]]:
    """Returns what is odd about each case. Traits are compared as ratios, so those that reach zero are passed over."""
    reasons = defaultdict(list)
    for trait, values in _by_trait(stats).items():
        if len(values) < LEAST_CASES or min(values.values()) <= 0:
            continue
        low, median, high = np.percentile([*values.values()], [25, 50, 75])
        factor = max(LEAST_FACTOR, (high / low) ** FENCE_IQRS)
        for name, value in values.items():
            if not low / factor <= value <= high * factor:
                reasons[name].append(f"{trait} is {value:.4g}, where the median is {median:.4g}")
    return dict(sorted(reasons.items()))


def refuse_wrong_spacings(stats: Mapping[str, CaseStats]) -> None:
    """Refuses the scans whose spacing and size are both many times the others', as with a wrong unit."""
    traits, factors = _by_trait(stats), defaultdict(list)
    for trait, spacings in traits.items():
        if trait.startswith("spacing"):
            far = [_far_factors(own) for own in (spacings, traits[trait.replace("spacing", "size")])]
            for name in far[0].keys() & far[1].keys():
                if (far[0][name] > 1) == (far[1][name] > 1):
                    factors[name].append((min(max(one[name], 1 / one[name]) for one in far), trait))
    lines = []
    for name, own in sorted(factors.items()):
        own.sort(reverse=True)
        limits = (WRONG_FACTOR_OF_PICTURES,) if "spacing (width)" in stats[name].traits else WRONG_FACTORS
        if any(factor >= limit for (factor, _), limit in zip(own, limits, strict=False)):
            trait = own[0][1]
            median = np.median([*traits[trait].values()])
            lines.append(f"{name}: {trait} is {traits[trait][name]:.4g}, where the median is {median:.4g}")
    if lines:
        heading = "By their headers, these scans are many times larger or smaller than the others. Mend their spacing:"
        raise UserError(listing(heading, lines))


def _far_factors(values: Mapping[str, float]) -> dict[str, float]:
    """Returns each value over the median, for those that lie far outside the others' spread."""
    logs = np.log([*values.values()])
    logs -= np.median(logs)
    far = np.abs(logs) > WRONG_DEVIATIONS * np.median(np.abs(logs))
    return {name: float(np.exp(log)) for name, log, is_far in zip(values, logs, far, strict=True) if is_far}


def _by_trait(stats: Mapping[str, CaseStats]) -> dict[str, dict[str, float]]:
    traits: dict[str, dict[str, float]] = defaultdict(dict)
    for name, case in stats.items():
        for trait, value in case.traits.items():
            traits[trait][name] = value
    return traits
