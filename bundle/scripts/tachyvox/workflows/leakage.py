"""Finds the test cases that a model has been trained on, by their content."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tachyvox.case import Case, CaseStats, Cohort
from tachyvox.data.prefetch import attempt, divide
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.errors import UserError, counted, listing
from tachyvox.layouts.subjects import person_in
from tachyvox.planning.fingerprint import HIGH, LOW, Fingerprint
from tachyvox.runs.folder import RunFolder, TrainingImage
from tachyvox.tasks import task_class

Traits = Mapping[str, float]


@dataclass(frozen=True)
class Seen:
    """A model's training cases: the name of one for each hash, and for each subject."""

    hashes: dict[str, str]
    subjects: dict[str, str]
    hints: set[str]


def training_image(case: Case, stats: CaseStats) -> TrainingImage:
    """Returns the image's hash and patient id, for the leak check. The id is empty if the dataset gives none."""
    subject = "" if case.subject == case.name else case.subject
    return TrainingImage(stats.value_hash or stats.image_hash, _hints(stats.traits), subject)


def inherited_from(base: RunFolder) -> dict[str, TrainingImage]:
    """Returns what a model to fine-tune was trained on, without the ids: in another dataset sub-01 is someone else."""
    return {f"{name} (before fine-tuning)": replace(image, subject="") for name, image in _trained_on(base).items()}


def seen_by(runs: Sequence[RunFolder]) -> Seen:
    """Returns what these runs were trained on."""
    hashes: dict[str, str] = {}
    subjects: dict[str, str] = {}
    hints: set[str] = set()
    for run in runs:
        inherited = run.read_record().inherited if run.record.is_file() else {}
        for name, image in _trained_on(run).items():
            hashes[image.fingerprint] = min(name, hashes.get(image.fingerprint, name))
            subject = image.subject or (person_in(name) if name not in inherited else "")
            subjects[subject] = min(name, subjects.get(subject, name))
            hints.update(image.hints)
    subjects.pop("", None)
    return Seen(hashes, subjects, hints)


def known_to(base: RunFolder, fingerprint: Fingerprint) -> set[str]:
    """Returns the cases that a model was trained on, by their images, or by their subjects' ids.

    Where every id is known but no image, this is another dataset that counts its subjects alike.
    """
    seen, cases, stats = seen_by([base]), fingerprint.cohort.cases, fingerprint.stats
    images = {name for name, own in stats.items() if own.image_hashes & seen.hashes.keys()}
    namesakes = {case.name for case in cases if case.subject in seen.subjects and case.subject != case.name}
    return images | namesakes if len(namesakes) < len(cases) else images


def leaks(seen: Seen, cohort: Cohort, traits: Mapping[str, Traits], group: Group) -> dict[str, str]:
    """Returns what each leaked case has in common with training. All processes call it.

    Only cases whose `traits` match a training case's are read again, so a clean test set costs next to nothing.
    """
    if not seen.hashes:
        return {}
    hints = {name: _hints(own) for name, own in traits.items() if own}
    suspects = [case for case in cohort.cases if case.name not in hints or not seen.hints.isdisjoint(hints[case.name])]
    hashes = divide(lambda case: _hashes(cohort, case), suspects, group, "Comparing with the training data")
    leaked = {
        case.name: f"has the subject id of the training case {seen.subjects[case.subject]}"
        for case in cohort.cases
        # Two datasets may both call their first case patient001.
        if case.subject in seen.subjects and not case.subject == case.name == seen.subjects[case.subject]
    }
    for case, own in zip(suspects, hashes, strict=True):
        if original := next((seen.hashes[one] for one in own if one in seen.hashes), None):
            leaked[case.name] = f"is the same image as the training case {original}"
    examples = {case.subject: case.name for case in cohort.cases if case.name in leaked}
    related = (case for case in cohort.cases if case.subject in examples)
    others = {case.name: f"has the subject of {examples[case.subject]}" for case in related}
    return dict(sorted((others | leaked).items()))


def leak_warning(leaked: Mapping[str, str], cases: int) -> str:
    """Says which of so many test cases were trained on, and what follows."""
    are_all = len(leaked) >= cases
    effect = "There are no others, so the scores flatter the model" if are_all else "They are left out of the scores"
    heading = f"The training data held {len(leaked)} of the {counted(cases, 'test case')}. {effect}:"
    return listing(heading, (f"{name} {how}" for name, how in leaked.items()))


def _trained_on(run: RunFolder) -> dict[str, TrainingImage]:
    """Returns a run's training images. A bundle holds no record of its cases, and gives none."""
    record = run.read_record() if run.record.is_file() else None
    return {**record.inherited, **record.images} if record else {}


def _hints(traits: Traits) -> tuple[str, ...]:
    """Returns hashes of the sizes and the intensities. A copy keeps one, even at another scale or with a new header."""
    sizes = {name: value for name, value in traits.items() if name not in (LOW, HIGH)}
    intensities = {name: value for name, value in traits.items() if name in (LOW, HIGH)}
    return tuple(digest({name: float(part[name]) for name in part})[:8] for part in (sizes, intensities) if part)


def _hashes(cohort: Cohort, case: Case) -> list[str]:
    stats = attempt(task_class(cohort.task).fingerprint_case, case, cohort.info, None)
    return [] if isinstance(stats, UserError) else sorted(stats.image_hashes)  # training would have refused it too
