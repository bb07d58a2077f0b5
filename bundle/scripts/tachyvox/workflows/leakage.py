"""Finds the test cases that a model has been trained on, by their content."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tachyvox.case import Case, Cohort
from tachyvox.data.prefetch import attempt, divide
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.errors import counted, listing
from tachyvox.formats.documents import read_json
from tachyvox.layouts.subjects import person_in
from tachyvox.planning.fingerprint import CaseStats, Surveyor
from tachyvox.planning.traits import HIGH, LOW
from tachyvox.runs.folder import RunFolder, TrainingImage
from tachyvox.tasks import task_named

Traits = Mapping[str, float]


@dataclass(frozen=True)
class Seen:
    """A model's training cases: the name of one for each fingerprint, and for each subject."""

    hashes: dict[str, str]
    subjects: dict[str, str]
    hints: set[str] | None  # None if a run recorded none


def training_image(case: Case, found: CaseStats) -> TrainingImage:
    """A subject that is only the case's name says nothing of who it is."""
    return TrainingImage(
        found.value_hash or found.image_hash,
        _hints(found.traits),
        "" if case.subject == case.name else case.subject,
    )


def inherited_from(base: RunFolder) -> dict[str, TrainingImage]:
    """Without the subjects: a model is mostly fine-tuned on another dataset, where sub-01 is someone else."""
    return {f"{name} (before fine-tuning)": replace(image, subject="") for name, image in _trained_on(base).items()}


def seen_by(runs: Sequence[RunFolder]) -> Seen:
    hashes: dict[str, str] = {}
    subjects: dict[str, str] = {}
    hints = []
    for run in runs:
        inherited = run.read_record().inherited if run.record.is_file() else {}
        for name, image in _trained_on(run).items():
            hashes[image.fingerprint] = min(name, hashes.get(image.fingerprint, name))
            subject = image.subject or (person_in(name) if name not in inherited else "")
            subjects[subject] = min(name, subjects.get(subject, name))
            hints.append(image.hints)
    subjects.pop("", None)
    return Seen(hashes, subjects, {hint for own in hints for hint in own} if all(hints) else None)


def known_to(base: RunFolder, cases: Sequence[Case], stats: Mapping[str, CaseStats]) -> set[str]:
    """Returns the cases that a model was trained on, by their images, or by their subjects' ids.

    Where every id is known but no image, this is another dataset that counts its subjects alike.
    """
    seen = seen_by([base])
    images = {name for name, found in stats.items() if found.hashes & seen.hashes.keys()}
    namesakes = {case.name for case in cases if case.subject in seen.subjects and case.subject != case.name}
    return images | namesakes if len(namesakes) < len(cases) else images


def leaks(seen: Seen, cohort: Cohort, traits: Mapping[str, Traits], group: Group) -> dict[str, str]:
    """What each leaked case has in common with training. All processes call it.

    Only cases whose `traits` match a training case's are read again, so a clean test set costs next to nothing.
    """
    if not seen.hashes:
        return {}
    suspects = [case for case in cohort.cases if _may_be_among(seen, traits.get(case.name, {}))]
    surveyor = task_named(cohort.task).surveyor(cohort.info, None)
    prints = divide(lambda case: _hashes(surveyor, case), suspects, group, "Comparing with the training data")
    found = {
        case.name: f"has the subject id of the training case {seen.subjects[case.subject]}"
        for case in cohort.cases
        # Two datasets may both call their first case patient001.
        if case.subject in seen.subjects and not case.subject == case.name == seen.subjects[case.subject]
    }
    for case, own in zip(suspects, prints, strict=True):
        if twin := next((seen.hashes[one] for one in own if one in seen.hashes), None):
            found[case.name] = f"is the same image as the training case {twin}"
    examples = {case.subject: case.name for case in cohort.cases if case.name in found}
    others = {
        case.name: f"has the subject of {examples[case.subject]}" for case in cohort.cases if case.subject in examples
    }
    return dict(sorted((others | found).items()))


def leak_warning(found: Mapping[str, str], cases: int) -> str:
    effect = (
        "They are left out of the scores"
        if len(found) < cases
        else "There are no others, so the scores flatter the model"
    )
    heading = f"The training data held {len(found)} of the {counted(cases, 'test case')}. {effect}:"
    return listing(heading, (f"{name} {how}" for name, how in found.items()))


def _trained_on(run: RunFolder) -> dict[str, TrainingImage]:
    """A bundle holds no record of its cases, and gives none. An older run knows images only with their labels."""
    if not (run.record.is_file() and run.split.is_file()):
        return {}
    record = run.read_record()
    names = sorted(record.cases.keys() & set(read_json(run.split)["train"]))
    return {**record.inherited, **{name: record.images.get(name, TrainingImage(record.cases[name])) for name in names}}


def _may_be_among(seen: Seen, traits: Traits) -> bool:
    return seen.hints is None or not traits or not seen.hints.isdisjoint(_hints(traits))


def _hints(traits: Traits) -> tuple[str, ...]:
    """A copy keeps its sizes, even if it is read at another scale; and its intensities, even with another header."""
    sizes = {name: value for name, value in traits.items() if name not in (LOW, HIGH)}
    intensities = {name: value for name, value in traits.items() if name in (LOW, HIGH)}
    return tuple(digest({name: float(part[name]) for name in part})[:8] for part in (sizes, intensities) if part)


def _hashes(surveyor: Surveyor, case: Case) -> tuple[str, ...]:
    found = attempt(surveyor, case)  # a case that training would refuse was not trained on
    return tuple(sorted(found.hashes)) if isinstance(found, CaseStats) else ()
