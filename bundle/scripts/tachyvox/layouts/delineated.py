"""Pairs DICOM structure sets and segmentations with the series that they refer to, wherever these lie."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from tachyvox.case import Segment, Source
from tachyvox.draws import file_digest
from tachyvox.errors import UserError, listing
from tachyvox.formats.delineations import Identity, identity_of
from tachyvox.formats.segments import describe_delineation, is_structure_set
from tachyvox.left_out import leave_out
from tachyvox.meanings import letters


class SeriesIndex:
    """Finds the images that a delineation is of."""

    def __init__(self, images: Mapping[str, Source]) -> None:
        self._images = {name: source for name, source in images.items() if source.series}
        self._by_series: dict[str, list[str]] = defaultdict(list)
        self._by_frame: dict[str, list[str]] = defaultdict(list)
        for name, source in self._images.items():
            identity = identity_of(source, with_instances=False)
            for index, uids in ((self._by_series, identity.series), (self._by_frame, identity.frames_of_reference)):
                for uid in uids:
                    index[uid].append(name)

    @cached_property
    def _by_instance(self) -> dict[str, list[str]]:
        """This reads every slice's header again, so it is asked only where the series' UID does not decide."""
        names = defaultdict(list)
        for name, source in self._images.items():
            for uid in identity_of(source, with_instances=True).instances:
                names[uid].append(name)
        return names

    def find(self, referred: Identity) -> list[str]:
        """Returns the images by their series, else by their slices; without either, by their frame of reference."""
        found = _listed(self._by_series, referred.series)
        if len(found) != 1 and referred.instances:
            found = _listed(self._by_instance, referred.instances) or found
        if (
            not (referred.series or referred.instances)
            and len(same := _listed(self._by_frame, referred.frames_of_reference)) == 1
        ):
            return same
        return found


def _listed(index: Mapping[str, list[str]], uids: Iterable[str]) -> list[str]:
    return sorted({name for uid in uids for name in index.get(uid, ())})


def paired_by_uid(
    images: Mapping[str, Source], files: Mapping[str, Source], namesakes: Mapping[str, str]
) -> dict[str, Source]:
    """Returns each image's label, of all the delineations that refer to it. Refuses one whose images are absent.

    `namesakes` gives the image that a file's name fits. That counts where the image or the file has no UIDs to go by.
    """
    index, problems = SeriesIndex(images), []
    found: dict[str, dict[Path, list[Segment]]] = defaultdict(dict)
    approved = set()
    for name, file in files.items():
        try:
            segments, referred, is_approved = describe_delineation(file.path)
        except UserError as error:
            problems.append(str(error))
            continue
        owners, namesake = index.find(referred), namesakes.get(name, "")
        has_uids = (referred.series or referred.instances) and namesake in images and images[namesake].series
        owners = owners or ([namesake] if namesake and not has_uids else [])
        if not owners:
            series = f" (series {', '.join(sorted(referred.series))})" if referred.series else ""
            problems.append(f"{file.path}: the images that it refers to{series} are not in the dataset.")
        for owner in owners:
            found[owner][file.path] = segments
        approved |= {file.path} if is_approved else set()
    if problems:
        raise UserError(listing("These structure sets or segmentations cannot be used. Mend or remove them:", problems))
    kept = {name: _without_superseded(own, approved) for name, own in found.items()}
    return {
        name: Source(min(own), segments=tuple(one for path in own for one in own[path])) for name, own in kept.items()
    }


def _without_superseded(files: dict[Path, list[Segment]], approved: set[Path]) -> dict[Path, list[Segment]]:
    """Drops copies, and the structure sets that an approved one has a structure in common with."""
    if len(files) == 1:
        return files
    firsts = {file_digest(path): path for path in reversed(files)}.values()
    names = {letters(one.name) for path in approved & files.keys() for one in files[path]}
    reasons = {path: "a copy of another file" for path in files if path not in firsts}
    for path in (path for path in firsts if path not in approved and is_structure_set(path)):
        if any(letters(one.name) in names for one in files[path]):
            reasons[path] = "its series also has an approved structure set"
    leave_out({str(path): why for path, why in reasons.items()})
    return {path: own for path, own in files.items() if path not in reasons}
