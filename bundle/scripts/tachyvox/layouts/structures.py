"""Makes one set of classes from the structures that label files, or the dataset.json of several datasets, name.

Each label is told the value that its structures get, and the classes that it says nothing of.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from tachyvox.case import Case, Cohort, DatasetInfo, Query, Segment, Source
from tachyvox.errors import UserError, listing, suggestion
from tachyvox.formats.segments import NRRD, is_structure_set, segments_in
from tachyvox.layouts.names import Classes, ClassIndex, grouped, require_found, spelling, survey
from tachyvox.left_out import leave_out
from tachyvox.meanings import are_alike, letters, says_nothing
from tachyvox.settings import SEGMENTATION

logger = logging.getLogger(__name__)

LEAST_INSTANCES = 10
BACKGROUND, IGNORE = "background", "ignore"


@dataclass(frozen=True)
class Label:
    """A case's label, and what names its structures: the file itself, its dataset.json, or nothing."""

    case: Case
    info: DatasetInfo  # of its own dataset
    segments: tuple[Segment, ...] | None

    @property
    def source(self) -> Source:
        return self.case.labels[0][0]

    @property
    def structures(self) -> Sequence[Segment]:
        """The file's own, without Slicer's marks of scribbles; else those that dataset.json lists."""
        if self.segments is None:
            return [Segment(name, self.source.path, value=own[0]) for name, own in self.info.labels.items()]
        return [one for one in self.segments if not _is_mark(one)]

    @property
    def names(self) -> list[str]:
        return [one.name for one in self.structures]


def _is_slicers(path: Path) -> bool:
    return path.suffix.lower() in NRRD


def _is_mark(segment: Segment) -> bool:
    return letters(segment.name) in (BACKGROUND, IGNORE) and segment.number is not None and _is_slicers(segment.path)


def with_classes(parts: Sequence[Cohort], query: Query) -> Sequence[Cohort]:
    """Returns the datasets with the same classes in all. Where names decide nothing, label values stay as they are."""
    cases = [(case, part.info) for part in parts for case in part.cases]
    if {part.task for part in parts} != {SEGMENTATION} or not query.labelled:
        return parts
    if any(list(map(len, case.labels)) != [1] for case, _ in cases):
        _refuse_classes(query, "label_suffix chooses the classes of this dataset")
        return parts
    labels = [Label(case, info, segments_in(case.labels[0][0])) for case, info in cases]
    _warn_of_unnamed(parts, labels)
    if not _go_by_names(labels, query):
        if all(one.segments is None for one in labels):
            return parts
        _require_one_source(labels, [{"": list(one.segments or ())} for one in labels], query)
        return _with_labels(parts, [replace(one.source, segments=one.segments) for one in labels])

    classes = _classes(labels, query)
    index, names = ClassIndex(classes), [one.names for one in labels]
    members = [_members(one, index) for one in labels]
    rows = survey(names, classes)
    found = {name for own in members for name in own}
    require_found(classes if not found or (query.classes and not _model_classes(query)) else (), found, names)
    _require_one_source(labels, members, query)
    values, is_numbered = _values(classes, labels, members, query)
    _require_same_values(labels, members, values)
    if (numbers := query.model_labels.labels) and not (is_numbered or _model_classes(query)):
        example = {number: [name] for number, name in zip(numbers, values, strict=False)}
        raise UserError(
            f'The model\'s classes have no names. Say which structure each is, as with --classes "{example}".'
        )
    ignore = _ignore_value(labels, values.values())
    told = [_told(one, own, values, ignore, query) for one, own in zip(labels, members, strict=True)]
    kept = [source if len(source.unknown_values) < len(values) else None for source in told]
    blank = (one.case for one, source in zip(labels, kept, strict=True) if source is None)
    leave_out({str(case.images[0].path): "its label has none of the classes" for case in blank})
    return _with_labels(
        parts,
        kept,
        labels={name: (value,) for name, value in sorted(values.items(), key=lambda item: item[1])},
        ignore=ignore,
        class_colours=_colours(members),
        structures=rows,
        is_numbered=is_numbered,
    )


def _with_labels(parts: Sequence[Cohort], sources: Iterable[Source | None], **info: Any) -> list[Cohort]:
    """Returns the datasets with these labels, case after case, and with this `info`. None drops its case."""
    labels, changed = iter(sources), []
    for part in parts:
        cases = tuple(
            replace(case, labels=((label,),)) for case, label in zip(part.cases, labels, strict=False) if label
        )
        changed += [replace(part, cases=cases, info=replace(part.info, **info))] if cases else []
    return changed


def _warn_of_unnamed(parts: Sequence[Cohort], labels: Sequence[Label]) -> None:
    """Says what the values of a dataset without names are taken for, beside one that has them."""
    if named := next((part for part in parts if part.info.labels), None):
        unnamed = {id(one.info) for one in labels if one.segments is None and not one.info.labels}
        for part in (part for part in parts if id(part.info) in unnamed):
            logger.warning(
                f"{part.roots[0]} does not name its labels, so they are taken for those of {named.roots[0]}: "
                f"{', '.join(named.info.labels)}. If they are others, give it a dataset.json."
            )


def _refuse_classes(query: Query, reason: str) -> None:
    if "classes" in query.told:
        raise UserError(f"classes can have no effect, as {reason}. Leave it out.")


def _model_classes(query: Query) -> dict[str, int]:
    """Returns the values of the model's classes, if their names mean something."""
    labels = query.model_labels.labels
    is_named = not all(map(says_nothing, labels)) or any(name in query.classes for name in labels)
    has_regions = any(len(own) > 1 for own in labels.values())
    return {name: own[0] for name, own in labels.items() if is_named and not has_regions}


def _go_by_names(labels: Sequence[Label], query: Query) -> bool:
    labels = list({id(one.info if one.segments is None else one): one for one in labels}.values())
    structures = [one for label in labels for one in label.structures]
    if not structures or any(one.info.region_order for one in labels):
        _refuse_classes(query, "the labels are regions" if structures else "no dataset.json names the labels' values")
        return False
    if "classes" in query.told or not all(one.value for one in structures):
        return True
    names, model = {one.name for one in structures}, _model_classes(query)
    if query.classes and any(ClassIndex(query.classes)(names).values()):
        return True
    if any(one.segments is not None for one in labels):
        numbered = query.model_labels.labels or (query.base_labels if query.is_continued else {})
        if _are_lone_segments(labels) and numbered and all(map(says_nothing, numbered)):
            return False  # as the model was trained on them
        has_marks = any(_is_mark(segment) for one in labels for segment in one.segments or ())
        share_a_value = any(len({own.value for own in one.structures}) < len({*one.names}) for one in labels)
        return has_marks or share_a_value or not all(map(says_nothing, names))
    if any(map(says_nothing, names)) or not all(one.info.labels for one in labels):
        return False
    # One dataset with all of a model's classes under other numbers is more likely a slip, and is refused later.
    differ = any(one.info.labels != labels[0].info.labels for one in labels) or len(names) < len(model)
    return differ and all(any(are_alike(name, other) for other in model) for name in names if model)


def _are_lone_segments(labels: Sequence[Label]) -> bool:
    """Returns whether all labels are Slicer's, with one segment each: people then name it as they please."""
    return all(len(one.structures) <= 1 and not one.info.labels and _is_slicers(one.source.path) for one in labels)


def _classes(labels: Sequence[Label], query: Query) -> Classes:
    """Returns the model's classes, else those asked for, else those that dataset.json lists or the files name."""
    asked = {name: (name, *own) for name, own in query.classes.items()}
    if len({*map(spelling, asked)}) < len(asked):
        raise UserError("classes names one class twice, in different spellings.")
    if model := _model_classes(query):
        as_in_model = {name: next((own for own in model if are_alike(own, name)), None) for name in asked}
        for name in (name for name, own in as_in_model.items() if own is None):
            raise UserError(f"classes names '{name}', which is no class of the model. {suggestion(name, model)}")
        merged = {as_in_model[name]: own for name, own in asked.items()}
        return {name: merged.get(name, ()) if asked else (name,) for name in model}
    if asked:
        return asked
    classes = grouped([list(one.info.labels) or one.names for one in labels])
    uses = Counter(spelling(one.name) for label in labels for one in label.segments or () if one.number is None)
    if len(labels) > 1 and len(uses) >= LEAST_INSTANCES and max(uses.values()) == 1:
        raise UserError(
            "No two cases have a mask of the same name, so the names are no structures. Name each mask after its "
            "structure, or join a case's masks into one label."
        )
    if len(classes) > 1 and _are_lone_segments(labels):
        heading = (
            "Each label file has one segment, but their names differ. Merge those that are one structure, or list "
            "them as they are, with --classes:"
        )
        raise UserError(listing(heading, classes))
    return classes


def _members(label: Label, index: ClassIndex) -> dict[str, list[Segment]]:
    """Returns a case's structures by class. One whose name says nothing goes by its value in dataset.json."""
    classes_of, members = index(label.names), defaultdict(list)
    declared = {own[0]: name for name, own in label.info.labels.items()}
    only = next(iter(declared.values())) if len(declared) == 1 else None
    named = {own for found in classes_of.values() for own in found}
    for one in label.structures:
        is_lone = only and len(classes_of) == 1 and _is_slicers(one.path)
        is_nameless = label.segments is not None and one.value and (says_nothing(one.name) or is_lone)
        name = (only or declared.get(one.value)) if is_nameless else None
        for own in classes_of[one.name] or (set(index([name])[name]) - named if name else ()):
            members[own].append(one)
    if label.segments is None and max(Counter(one for own in members.values() for one in own).values(), default=0) > 1:
        raise UserError("classes puts one value of a label map into two classes. List regions in dataset.json instead.")
    return members


def _require_one_source(labels: Sequence[Label], members: Sequence[Mapping[str, list[Segment]]], query: Query) -> None:
    """Refuses files that each say where one structure is. Structure sets are joined only if classes asks for it."""
    rivals = []
    for label, by_class in zip(labels, members, strict=True):
        used = [(name, one) for name, own in by_class.items() for one in own]
        if len(paths := {one.path for _, one in used}) < 2:
            continue
        sets = set(filter(is_structure_set, paths))
        files: dict[object, set[Path]] = defaultdict(set)
        for name, one in used:
            files[spelling(one.name)].add(one.path)
            files[name if query.classes else "", "in a set"] |= sets & {one.path}
        if several := next((own for own in files.values() if len(own) > 1), None):
            rivals.append(f"{label.case.name}: {' and '.join(map(str, sorted(several)))}")
    if rivals:
        heading = (
            "These scans have several structure sets or segmentations, and nothing says which is right. Remove all "
            "but one, or pick structures with --classes that only one has:"
        )
        raise UserError(listing(heading, rivals))


def _values(
    classes: Classes, labels: Sequence[Label], members: Sequence[Mapping[str, list[Segment]]], query: Query
) -> tuple[dict[str, int], bool]:
    """Returns each class's label value, and whether the user can know it from anything but the alphabet."""
    declared = (pair for one in {id(one.info): one.info for one in labels}.values() for pair in one.labels.items())
    stated = [*query.model_labels.labels.items(), *query.base_labels.items(), *declared]
    wishes = [
        (name, own[0])
        for other, own in stated
        for name in classes
        if any(are_alike(other, one) for one in (name, *classes[name]))
    ]
    if query.classes and not wishes:
        wishes = list(zip(classes, count(1)))
    stored = Counter((name, one.value) for own in members for name, segments in own.items() for one in segments[:1])
    values: dict[str, int] = {}
    for name, value in (*wishes, *(pair for pair, _ in stored.most_common())):
        if value and name not in values and value not in values.values():
            values[name] = value
    free = (value for value in count(1) if value not in values.values())
    return values | {name: next(free) for name in classes if name not in values}, len(classes) in (1, len(values))


def _require_same_values(
    labels: Sequence[Label], members: Sequence[Mapping[str, list[Segment]]], values: Mapping[str, int]
) -> None:
    """Refuses label maps without names beside files whose own numbers do not show what the maps' values mean."""
    moved = any(one.value != values[name] for own in members for name, segments in own.items() for one in segments)
    if moved and len(values) > 1 and any(one.segments is None and not one.info.labels for one in labels):
        raise UserError(
            "The segments' numbers differ between the label files, and some files do not name theirs. "
            "List the classes under 'labels' in a dataset.json."
        )


def _ignore_value(labels: Sequence[Label], values: Iterable[int]) -> int | None:
    stated, taken = [one.info.ignore for one in labels if one.info.ignore], set(values)
    if not (stated or any(_is_mark(one) for label in labels for one in label.segments or ())):
        return None
    return stated[0] if stated and stated[0] not in taken else max(taken) + 1


def _told(
    label: Label, members: Mapping[str, list[Segment]], values: Mapping[str, int], ignore: int | None, query: Query
) -> Source:
    """Returns the label's source, with the values to read it as."""
    if label.segments is None and not label.info.labels:
        return label.source
    unknown = () if query.partial_labels is False else tuple(sorted(values[name] for name in values.keys() - members))
    used = [replace(one, value=values[name]) for name, own in members.items() for one in own]
    if label.segments is not None:
        marks = [
            replace(one, value=(ignore or 0) * (letters(one.name) == IGNORE)) for one in label.segments if _is_mark(one)
        ]
        return replace(
            label.source, segments=(*used, *marks), ignore=(ignore or 0) * bool(marks), unknown_values=unknown
        )
    moves = {one.value: 0 for one in label.structures}
    moves |= {one.value: values[name] for name, own in members.items() for one in own}
    moves |= {label.info.ignore: ignore} if label.info.ignore and ignore else {}
    changed = tuple((old, new) for old, new in sorted(moves.items()) if old != new)
    return replace(label.source, renumbering=changed, declared_values=tuple(sorted(moves)), unknown_values=unknown)


def _colours(members: Sequence[Mapping[str, list[Segment]]]) -> dict[str, str]:
    uses = Counter((name, one.colour) for own in members for name, segments in own.items() for one in segments)
    return {name: colour for (name, colour), _ in reversed(uses.most_common()) if colour}
