"""Tells each of a dataset's files how it is to be read, from what the dataset and the model say of it."""

import math
import re
from dataclasses import replace

from tachyvox.case import Case, Cohort, Query, Source
from tachyvox.errors import UserError
from tachyvox.formats import stacks
from tachyvox.formats.documents import read_json
from tachyvox.formats.images import image_stem, is_picture
from tachyvox.layouts.legends import LEAST_SHADE, harmonized

WITH_ALPHA = (2, 4)  # channels


def with_reading(cohort: Cohort, query: Query) -> Cohort:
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

    def image(source: Source, case: Case) -> Source:
        source = replace(source, keeps_alpha=len(case.images) == 1 and channels in WITH_ALPHA and is_picture(source))
        has_sidecar = query.stack_sidecars and cohort.task == "segmentation" and query.task != "classification"
        return replace(source, voxel_size_mm=_voxel_size(source)) if has_sidecar else source

    def label(source: Source) -> Source:
        return replace(read_as.get(source, source), class_values=greys, is_soft=query.soft_labels)

    cases = tuple(
        replace(
            case,
            images=tuple(image(source, case) for source in case.images),
            labels=tuple(tuple(map(label, raters)) for raters in case.labels),
        )
        for case in cohort.cases
    )
    return replace(cohort, cases=cases, info=info)


def _voxel_size(source: Source) -> tuple[float, ...]:
    """nnU-Net keeps a TIFF stack's spacing in a JSON file that has the case's name, the slices' distance first."""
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
