"""DeepHealth's dataset YAML, or the folder that holds one: images with masks or classes, features and a split."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tachyvox.case import Case, Cohort, DatasetInfo, Query, Source
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import YAML_LIMIT_MB
from tachyvox.formats.refusal import read_text
from tachyvox.layouts.case_tables import with_tables_beside
from tachyvox.layouts.choosing import note_both_tasks
from tachyvox.layouts.classes import Classes
from tachyvox.layouts.columns import SETS
from tachyvox.layouts.deephealth_yaml import Sample, read_samples
from tachyvox.layouts.file_index import FileIndex
from tachyvox.layouts.pairing import report_left_out
from tachyvox.layouts.sheet import BLANKS, PATIENT_COLUMN, SUBJECT_COLUMNS

logger = logging.getLogger(__name__)

EXTENSIONS = (".yml", ".yaml")
LISTS_IMAGES = re.compile(r"""(^\{?images|["']images["']) *:(\s|#.*\n)*[-\[]""", re.MULTILINE)


def recognises(root: Path) -> bool:
    return bool(_files(root))


def read(root: Path, query: Query) -> Cohort:
    path = _choose(root, query)
    samples, names = read_samples(path)
    has_masks = any(sample.mask for sample in samples)
    if has_masks and any(sample.classes for sample in samples):
        raise UserError(f"{path} gives some images a mask as their label, and others a class. Keep one kind in a file.")
    task = "classification" if names and not has_masks else "segmentation"
    images, masks = FileIndex(path.parent, {}), FileIndex(path.parent, {})
    cases: dict[str, Case] = {}
    sets: dict[str, set[str]] = {}
    left_out = {}
    for sample in samples:
        case = _case(path, sample, images, masks if query.labelled else None)
        if isinstance(case, str):
            left_out[sample.planes[0]] = case
        elif replace(cases.setdefault(case.name, case), columns=case.columns) != case:
            raise UserError(f"{path} lists {sample.planes[0]} twice, with different labels or planes.")
        else:
            sets.setdefault(case.name, set()).update(sample.sets)
    found = _in_sets(path, list(cases.values()), sets)
    report_left_out(path, found, left_out, "")
    cohort = Cohort("deephealth", "segmentation", (root,), tuple(found), subjects_from=_origin(path, found, query))
    if not query.labelled or task == "segmentation":
        return with_tables_beside(cohort, path.parent, query)
    classes = Classes(str(path), {case.name: case.classes for case in found}, names)
    info = DatasetInfo(classes=names, multi_label=query.multi_label or any(len(c.classes) != 1 for c in found))
    cohort = replace(cohort, task=task, cases=tuple(map(classes.described, found)), info=info)
    return with_tables_beside(cohort, path.parent, query)


def _origin(path: Path, cases: Sequence[Case], query: Query) -> str:
    """Returns the feature that gives the subjects, in words. Every case needs its patient, if any has one."""
    for column in dict.fromkeys(column for case in cases for column in case.columns):
        if PATIENT_COLUMN.fullmatch(column):
            unknown = [case.name for case in cases if case.subject == case.name and column not in case.columns]
            if unknown and query.labelled and not query.is_continued:
                raise UserError(listing(f"{path} gives no {column} for these, so they could leak. Add it:", unknown))
            return f"the feature {column} of {path.name}"
    return ""


def _files(root: Path) -> list[Path]:
    if not root.is_dir():
        return [root] if root.suffix.lower() in EXTENSIONS else []
    paths = (path for path in root.iterdir() if path.suffix.lower() in EXTENSIONS and not path.name.startswith("."))
    # By its text, so that a list with a mistake in it is refused instead of passed over.
    return sorted(path for path in paths if path.is_file() and LISTS_IMAGES.search(read_text(path, YAML_LIMIT_MB)))


def _choose(root: Path, query: Query) -> Path:
    """A folder may hold a file for each task."""
    files = _files(root)
    if len(files) == 1:
        return files[0]
    with_masks = [path for path in files if any(sample.mask for sample in read_samples(path)[0])]
    others = [path for path in files if path not in with_masks]
    fitting = (others if query.task == "classification" else with_masks) or files
    if len(fitting) > 1:
        raise UserError(listing(f"{root} holds several datasets. Give one of these as dataset_dir:", map(str, fitting)))
    if query.labelled and not query.task:
        note_both_tasks(root, " and ".join(map(str, others)))
    return fitting[0]


def _case(path: Path, sample: Sample, images: FileIndex, masks: FileIndex | None) -> Case | str:
    """The case, or why there is none. Without `masks` no label is needed."""
    names = [images.at(plane) for plane in sample.planes]
    if not any(names):
        return "listed, but absent"
    if None in names:
        raise UserError(f"{path} lists the plane {sample.planes[names.index(None)]}, which is absent.")
    name, *_ = found = [name for name in names if name]
    labels: tuple[tuple[Source, ...], ...] = ()
    if masks is not None and sample.mask:
        if (mask := masks.at(sample.mask)) is None:
            return f"its mask {Path(sample.mask).name} is absent"
        labels = ((masks.images[mask],),)
    elif masks is not None and sample.classes is None:
        return "no label"
    columns = {column: value for column, value in sample.columns.items() if value.lower() not in BLANKS}
    subjects = (value for pattern in SUBJECT_COLUMNS for column, value in columns.items() if pattern.fullmatch(column))
    classes = sample.classes if masks is not None else None
    return Case(name, next(subjects, name), tuple(images.images[n] for n in found), labels, columns, classes or ())


def _in_sets(path: Path, cases: Sequence[Case], sets: dict[str, set[str]]) -> list[Case]:
    if several := [name for name, found in sets.items() if len(found) > 1]:
        logger.warning(listing(f"{path} has these in several sets; test counts first, then validation:", several))
    last = {name: max(found, key=SETS.index) for name, found in sets.items() if found}
    return [replace(c, columns={**c.columns, "set": last[c.name]}) if c.name in last else c for c in cases]
