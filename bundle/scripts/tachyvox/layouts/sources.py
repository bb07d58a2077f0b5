"""Tells each of a dataset's files how it is to be read, from what the dataset and the model say of it.

Above all, a label value must mean the same in every file. The palettes' colours show how.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tachyvox.case import Case, Cohort, DatasetInfo, Query, Source
from tachyvox.errors import UserError
from tachyvox.formats import stacks
from tachyvox.formats.documents import read_json
from tachyvox.formats.images import image_stem, is_picture, mask_colours

WITH_ALPHA = (2, 4)  # channels

LEAST_SHADE = 32  # smaller label values number their classes, and are no greys

Renumbering = dict[int, int]  # a value in the file -> the dataset's value
Renumberings = dict[Source, Renumbering]


def with_reading(cohort: Cohort, query: Query) -> Cohort:
    """Returns the cohort with each file told how to be read: its alpha, its voxel size, and its labels' values."""
    if cohort.task == "reconstruction":
        return cohort
    info = cohort.info
    read_as: dict[Source, Source] = {}
    if all(len(case.labels) == 1 for case in cohort.cases):  # a file for each class says only where it is
        files = (source for case in cohort.cases for source in case.labels[0])
        read_as, info = harmonized(files, info, query.model_labels)
    values = {value for own in (*info.labels.values(), *query.model_labels.labels.values()) for value in own}
    greys = tuple(sorted(values)) if sum(value >= LEAST_SHADE for value in values) > 1 else ()
    channels = query.channels or len(info.channels)
    is_to_segment = cohort.task == "segmentation" and query.task != "classification"

    def image(source: Source, case: Case) -> Source:
        source = replace(source, keeps_alpha=len(case.images) == 1 and channels in WITH_ALPHA and is_picture(source))
        source = replace(source, as_suv=query.as_suv and is_to_segment and bool(source.series))
        return replace(source, voxel_size_mm=_voxel_size(source)) if query.stack_sidecars and is_to_segment else source

    def label(source: Source) -> Source:
        return replace(
            read_as.get(source, source),
            class_values=greys,
            is_soft=query.soft_labels,
            is_partial=bool(query.partial_labels),
        )

    def told(case: Case) -> Case:
        labels = tuple(tuple(map(label, raters)) for raters in case.labels)
        return replace(case, images=tuple(image(source, case) for source in case.images), labels=labels)

    return replace(cohort, cases=tuple(map(told, cohort.cases)), info=info)


def _voxel_size(source: Source) -> tuple[float, ...]:
    """Reads a TIFF stack's spacing from nnU-Net's JSON file of the case's name, where the slices' distance is first."""
    if source.path.suffix.lower() not in stacks.EXTENSIONS:
        return ()
    stem = image_stem(source.path) or ""
    for path in (source.path.with_name(f"{name}.json") for name in (re.sub(r"_\d{4}$", "", stem), stem)):
        content = read_json(path) if path.is_file() else None
        if isinstance(content, dict) and "spacing" in content and not is_picture(source):
            match content["spacing"]:
                case [_, _, _] as steps if all(type(one) in (int, float) and 0 < one < math.inf for one in steps):
                    return tuple(map(float, reversed(steps)))
            raise UserError(f"{path}: 'spacing' must list three sizes in millimetres, the slices' distance first.")
    return ()


def harmonized(
    files: Iterable[Source], info: DatasetInfo, model: DatasetInfo
) -> tuple[dict[Source, Source], DatasetInfo]:
    """Returns how the masks with a palette are to be read, and the dataset with what their colours add to it."""
    by_colour, info = _by_colours(
        [one for one in dict.fromkeys(files) if one.segments is None and not one.renumbering], info, model
    )
    moves = {
        source: tuple((old, new) for old, new in sorted(own.items()) if old != new) for source, own in by_colour.items()
    }
    return {source: replace(source, renumbering=own) for source, own in moves.items()}, info


def _by_colours(sources: list[Source], info: DatasetInfo, model: DatasetInfo) -> tuple[Renumberings, DatasetInfo]:
    """Renumbers masks by their palettes. If these agree, indices stay; else a class is a colour, as without one."""
    palettes = {source: own for source in sources if (own := mask_colours(source)) is not None}
    values = [value for own in model.labels.values() for value in own]
    known = {colour: value for value, colour in model.colours.items()} or {value: value for value in values}
    longest = max(palettes.values(), key=len, default=[])
    if model.colours or any(colour in known for colour in longest if colour >= LEAST_SHADE):
        return {source: _as_in_model(own, known) for source, own in palettes.items()}, info
    if all(own and own == longest[: len(own)] for own in palettes.values()):
        return {}, replace(info, colours=dict(enumerate(longest)))
    return {source: dict(enumerate(own)) for source, own in palettes.items()}, info


def _as_in_model(palette: list[int], known: Mapping[int, int]) -> Renumbering:
    """Maps a palette's indices to the model's values. One with none of the model's colours keeps its indices."""
    if not palette:
        return dict(known)
    if all(known.get(colour, 0) == 0 for colour in palette):
        return {}
    return {index: known.get(colour, colour) for index, colour in enumerate(palette)}
