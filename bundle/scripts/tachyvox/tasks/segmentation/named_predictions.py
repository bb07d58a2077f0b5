"""Matches stored predictions that name their structures with the cases and the classes that they are scored on."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tachyvox.case import Case, DatasetInfo, Segment, Source
from tachyvox.errors import UserError, listing
from tachyvox.formats.segments import describe_delineation, is_structure_set
from tachyvox.layouts.case_folders import label_of
from tachyvox.layouts.delineated import SeriesIndex
from tachyvox.layouts.names import ClassIndex
from tachyvox.meanings import says_nothing
from tachyvox.settings import Settings
from tachyvox.tasks.segmentation.label_choice import check_names
from tachyvox.tasks.segmentation.plan import LabelScheme

logger = logging.getLogger(__name__)

Files = dict[str, list[Source]]  # by case


def found_otherwise(cases: Sequence[Case], files: Mapping[str, Source]) -> Files:
    """Returns the predictions that have not their case's name: DICOM that refers to it, or a folder of masks."""
    index, drawn = SeriesIndex({case.name: case.images[0] for case in cases}), defaultdict(list)
    folders: dict[str, dict[str, Source]] = defaultdict(dict)
    for name, source in files.items() if cases else ():
        if source.is_delineation:
            for owner in index.find(describe_delineation(source.path)[1]) or [name.removesuffix("_seg")]:
                drawn[owner].append(source)
        else:
            folders[name.rpartition("/")[0].removesuffix("/segmentations")][name] = source
    found = {case.name: [label_of(case.name, folders[case.name])] for case in cases if case.name in folders}
    for name in (case.name for case in cases if case.name in drawn):
        found[name] = [one for one in drawn[name] if not is_structure_set(one.path)] or drawn[name]  # voxels are exact
        if len(found[name]) > 1:
            raise UserError(
                listing(f"These are all predictions of {name}. Keep one:", (str(one.path) for one in found[name]))
            )
    return found


def with_values_of(
    labels: LabelScheme, files: Files, beside: DatasetInfo, dataset: DatasetInfo, settings: Settings, has_model: bool
) -> Files:
    """Returns the predictions, told which class each structure is. `beside` is what their folder says of its values."""
    merged = ClassIndex({one.name: (one.name,) for one in labels.classes})(settings.merged_classes)
    names = {one.name: [one.name] for one in labels.classes}
    for name, own in merged.items():
        for one in own:
            names[one] += settings.merged_classes[name]
    index, sources = ClassIndex(names), [source for own in files.values() for source in own]
    values = {one.name: one.written if labels.file_per_class else one.values[0] for one in labels.classes}
    told = {one: replace(one, segments=_as_classes(one.segments, index, values)) for one in sources if one.segments}
    if told and not any(one.segments for one in told.values()):
        theirs = sorted({segment.name for one in told for segment in one.segments or ()})
        heading = (
            f"The classes are {', '.join(values)}, but the predictions name only these. Merge them with --classes:"
        )
        raise UserError(listing(heading, theirs))
    short = (one for one, own in told.items() if {segment.value for segment in own.segments or ()} < {*values.values()})
    if unused := {own.name for one in short for own in one.segments or ()} - {
        own.name for one in told.values() for own in one.segments or ()
    }:
        heading = "Some predictions lack a class, and have these names, which are not scored. Merge any with --classes:"
        logger.warning(listing(heading, sorted(unused)))

    maps = [one for one in sources if one.segments is None]
    by_name = {
        own[0]: found for (_, own), found in zip(beside.labels.items(), index(beside.labels).values(), strict=True)
    }
    has_others = dataset.structures or (len(by_name) > len(values) == sum(map(bool, by_name.values())))
    if maps and has_others and not has_model and not beside.region_order and any(by_name.values()):
        moves = tuple((old, values[found[0]] if found else 0) for old, found in by_name.items())
        told |= {one: replace(one, renumbering=moves) for one in maps}
    elif maps and not (dataset.is_numbered or has_model):
        raise UserError(
            "The references name their structures, but the predictions only number theirs. List the names in the "
            "order of their numbers with --classes, or give the --model that made them."
        )
    elif maps:
        check_names(labels, beside, "the predictions", "the model" if has_model else "the dataset")
    return {name: [told.get(one, one) for one in own] for name, own in files.items()}


def _as_classes(segments: Sequence[Segment], index: ClassIndex, values: Mapping[str, int]) -> tuple[Segment, ...]:
    """Returns the segments that are classes. Where either side's names say nothing, their values decide."""
    classes_of = index([one.name for one in segments])
    if any(classes_of.values()):
        return tuple(replace(one, value=values[name]) for one in segments for name in classes_of[one.name])
    if not (all(map(says_nothing, values)) or all(says_nothing(one.name) for one in segments)):
        return ()
    if len(values) == len(segments) == 1:
        return (replace(segments[0], value=next(iter(values.values()))),)
    return tuple(one for one in segments if one.value)
