"""Finds and scores predictions that are already on disk, from any tool."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePosixPath

import numpy as np

from tachyvox.case import Case, Cohort, DatasetInfo, Item, Segment, Source
from tachyvox.data.prefetch import divide
from tachyvox.distributed import Group
from tachyvox.errors import UserError, listing
from tachyvox.formats.images import image_stem, mask_colours, read_image
from tachyvox.formats.listing import find_images
from tachyvox.formats.segments import segments_in
from tachyvox.layouts.dataset_json import read_description
from tachyvox.layouts.sources import harmonized
from tachyvox.outputs import Outputs
from tachyvox.scans.labels import label_values, labels_on_grid
from tachyvox.scans.reading import VoxelGrid, scan_of
from tachyvox.scans.resampling import PREVIEW_SIDE
from tachyvox.settings import Settings
from tachyvox.tasks.base import StoredPredictions
from tachyvox.tasks.segmentation.cleanup import Cleanup, asked_of
from tachyvox.tasks.segmentation.label_choice import check_names, classes_of
from tachyvox.tasks.segmentation.named_predictions import found_otherwise, with_values_of
from tachyvox.tasks.segmentation.partial_labels import ask_before_scoring
from tachyvox.tasks.segmentation.pictures import Backdrop
from tachyvox.tasks.segmentation.plan import LabelScheme, SegmentationPlan
from tachyvox.tasks.segmentation.score import ReferenceLabels, checked_files, reference_files
from tachyvox.tasks.segmentation.write import Output

logger = logging.getLogger(__name__)

SUFFIXES = ("_seg", "", "_pred", "_prediction", "_mask", "_label", "_segmentation", "_dseg", ".seg")


@dataclass(frozen=True)
class StoredMasks:
    """A prediction as its files hold it."""

    labels: LabelScheme
    files: Sequence[np.ndarray]
    cleanup: Cleanup
    voxel_mm3: float

    def plane(self, index: int) -> np.ndarray:
        """Returns one class's mask, after the clean-up that the settings ask for."""
        return self.cleanup.mask(self.labels.mask(self.files, index), self.voxel_mm3)


def find_masks(cohort: Cohort, settings: Settings, recipe: SegmentationPlan | None, group: Group) -> StoredPredictions:
    """Pairs each case with its files in `settings.predictions`. Without a recipe, the classes are the data's."""
    info, folder = cohort.info, settings.predictions
    labels = recipe.labels if recipe else classes_of(info, [[(1,)] * len(cohort.cases[0].labels)])
    files = group.on_rank_zero(
        lambda: _read_as_references(_find_predictions(folder, cohort, labels), cohort, settings, recipe)
    )
    if recipe is None and not labels.file_per_class and not info.labels:
        references = divide(label_values, [case.labels[0][0] for case in cohort.cases], group, "Reading the labels")
        maps = [source for source in chain(*files.values()) if source.segments is None]
        predicted = divide(label_values, maps, group, "Reading the predictions")
        labels = classes_of(info, [[own] for own in (*references, *predicted)])
        _require_same_values(labels, references, predicted)
    check_names(labels, info)
    files = group.on_rank_zero(
        lambda: with_values_of(labels, files, _info_beside(folder), info, settings, recipe is not None)
    )
    ask_before_scoring(labels, cohort, settings, group)
    items: list[Item] = [Item(case) for case in cohort.cases]
    return StoredPredictions(items, lambda item: _read_pair(item.case, files[item.case.name], labels, info, settings))


def _read_pair(
    case: Case, predicted: Sequence[Source], labels: LabelScheme, info: DatasetInfo, settings: Settings
) -> tuple[StoredMasks, ReferenceLabels]:
    """Reads the prediction as another label of the case, which puts it on the same grid."""
    case = replace(case, images=case.images[:1], labels=tuple(raters[:1] for raters in case.labels))
    scan = scan_of(image := read_image(case.images[0], PREVIEW_SIDE), case, PREVIEW_SIDE)
    found = labels_on_grid(replace(case, labels=tuple((file,) for file in predicted)), image, scan.notes)
    for note in scan.notes:
        logger.warning(note)
    true, files, grid = reference_files(scan, labels, info, (0, 1, 2)), [own[0] for own in found], VoxelGrid.of(scan)
    if labels.file_per_class and len(predicted) == 1:  # one map, with the classes numbered from 1
        if files[0].dtype.kind == "f" or files[0].max() > len(labels.classes):
            raise UserError(f"The prediction of {case.name} must number its classes from 1, or be a file each.")
        files = [np.any([layer == one.written for layer in files], axis=0) for one in labels.classes]
    files = checked_files(files, labels, info, f"The prediction of {case.name}")
    if threshold := settings.threshold:
        files = [(file >= threshold).view(np.uint8) if file.dtype.kind == "f" else file for file in files]
    backdrop = Backdrop(scan.image, np.multiply(scan.shape, scan.spacing_mm).tolist(), scan.picture)
    masks = StoredMasks(labels, files, Cleanup(**asked_of(settings)), grid.voxel_volume)
    return masks, ReferenceLabels.of_files(labels, true, case, info, grid, backdrop, settings)


def _find_predictions(folder: Path | None, cohort: Cohort, labels: LabelScheme) -> dict[str, list[Source]]:
    if folder is None or not folder.exists():
        raise UserError(f"predictions: {folder} does not exist.")
    scans = {source.path for case in cohort.cases for source in case.images}
    found = find_images(folder, results=True)
    files = {name: source for name, source in found.items() if source.path not in scans}
    labelled = (source for case in cohort.cases for raters in case.labels for source in raters)
    references = {
        path for one in labelled for path in (one.path, *one.further_masks, *(s.path for s in one.segments or ()))
    }
    others = {name: source for name, source in files.items() if source.path not in references}
    if files and not others:
        if len(files) < len(found):
            raise UserError(f"predictions: {folder} holds only the dataset's own scans and labels.")
        logger.warning("predictions holds only the dataset's own labels, which are scored against themselves.")
    files = others or files
    maps = {name: source for name, source in files.items() if not source.is_delineation}
    index = {**_by_base_name(maps), **maps}
    paired = {case.name: _files_of(case, labels, cohort, index) for case in cohort.cases}
    paired |= found_otherwise([case for case in cohort.cases if not paired[case.name]], files)
    claims = Counter(source for own in paired.values() for source in own)
    if shared := [name for name, own in paired.items() if any(claims[source] > 1 for source in own)]:
        raise UserError(listing(f"These cases fit the same file in {folder}; give each its subfolder there:", shared))
    if missing := [name for name, own in paired.items() if not own]:
        heading = f"{folder} has no prediction for these cases (looked for NAME, NAME_seg, NAME_pred and the like):"
        raise UserError(listing(heading, missing))
    return paired


def _read_as_references(
    files: dict[str, list[Source]], cohort: Cohort, settings: Settings, recipe: SegmentationPlan | None
) -> dict[str, list[Source]]:
    """Lists the predictions' segments, and gives their palettes' colours the references' values."""
    reference = cohort.cases[0].labels[0][0]
    known = recipe.info if recipe else cohort.info
    if not known.colours and (
        (reference.renumbering and not reference.declared_values) or mask_colours(reference) == []
    ):  # its classes are colours
        palettes = (mask_colours(source) or () for own in files.values() for source in own)
        known = replace(known, colours={colour: colour for palette in palettes for colour in palette})
    read_as = {
        source: replace(source, segments=segments_in(source, undrawn=True)) for own in files.values() for source in own
    }
    if all(len(own) == 1 for own in files.values()):
        read_as |= harmonized(read_as, DatasetInfo(), known)[0]
    values = {value for own in known.labels.values() for value in own}
    for case in cohort.cases if recipe is None and len(cohort.roots) == 1 else ():  # as `classes` merges the references
        if (label := case.labels[0][0]).declared_values and (own := files[case.name][0]).segments is None:
            read_as[own] = replace(
                read_as[own], renumbering=tuple(move for move in label.renumbering if move[0] not in values)
            )
    is_soft = reference.is_soft or settings.threshold is not None
    return {
        name: [replace(read_as[source], class_values=reference.class_values, is_soft=is_soft) for source in own]
        for name, own in files.items()
    }


def _require_same_values(
    labels: LabelScheme, references: Sequence[Sequence[int]], predicted: Sequence[Sequence[int]]
) -> None:
    """Refuses another numbering, which shows where one class is only predicted and another only in the references."""
    true, found = ({value for own in side for value in own} for side in (references, predicted))
    if true - found and found - true and not labels.are_masks:
        raise UserError(
            f"The predictions are numbered otherwise than the references: {sorted(found - true)[:10]} is only "
            f"predicted, and {sorted(true - found)[:10]} is only in the references. Renumber them. If the values are "
            "right, list the classes under 'labels' in the dataset's dataset.json."
        )


def _info_beside(folder: Path | None) -> DatasetInfo:
    """Returns the classes that a folder of predictions names: nnU-Net's in a dataset.json, and ours in their ledger."""
    if folder is None or not folder.is_dir():
        return DatasetInfo()
    outputs = Outputs(folder, "predict")
    noted = next((entry["labels"] for name in outputs.names if "labels" in (entry := outputs.entry(name))), None)
    if noted:
        return DatasetInfo(labels={name: tuple(own) for name, own in noted.items()})
    return read_description(folder).info


def _by_base_name(files: Mapping[str, Source]) -> dict[str, Source]:
    """Returns the files by their base names, where these are unique: other tools flatten or add folders."""
    owners: dict[str, list[Source]] = {}
    for name, source in files.items():
        owners.setdefault(PurePosixPath(name).name, []).append(source)
    return {name: sources[0] for name, sources in owners.items() if len(sources) == 1}


def _files_of(case: Case, labels: LabelScheme, cohort: Cohort, index: Mapping[str, Source]) -> list[Source]:
    bids, classes = cohort.layout == "bids", range(len(labels.classes))
    choices = []
    masks = [Output("mask", k).name(case, labels, bids) for k in classes]
    if not labels.are_masks and all(name in index for name in masks):  # classes that overlap
        segments = (Segment(one.name, index[name].path) for one, name in zip(labels.classes, masks, strict=True))
        return [Source(index[masks[0]].path, segments=tuple(segments))]
    if labels.are_masks:
        choices.append(masks)
        choices.append([f"{case.name}_class-{k}_pred" for k in classes])
    choices.append([Output("dseg").name(case, labels, bids)])
    stems = (image_stem(raters[0].path) or "_" for raters in case.labels)
    choices.append([str(PurePosixPath(case.name).with_name(stem)) for stem in stems])
    choices += [[case.name + suffix] for suffix in SUFFIXES]
    for names in choices:
        sources = [index.get(name) or index.get(PurePosixPath(name).name) for name in names]
        if all(source is not None for source in sources):
            return [source for source in sources if source is not None]
    return []
