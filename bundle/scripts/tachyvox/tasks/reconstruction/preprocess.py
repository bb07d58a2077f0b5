"""The index of a k-space dataset, and reading one of its slices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from monai.transforms import Transform

from tachyvox.case import Case
from tachyvox.crop import SSIM_WINDOW
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.data.signatures import require_unchanged
from tachyvox.draws import digest
from tachyvox.errors import UserError
from tachyvox.formats.fastmri import KspaceHeader, check_stored_target, read_header, read_slice, read_target
from tachyvox.planning.fingerprint import CaseStats, Surveyor
from tachyvox.planning.traits import COILS
from tachyvox.records import to_plain


@dataclass(frozen=True, kw_only=True)
class KspaceStats(CaseStats):
    header: KspaceHeader

    @property
    def cache_key(self) -> str:
        return self.file_signature  # the fingerprint does not cover all of k-space


@dataclass(frozen=True)
class KspaceSurveyor(Surveyor):
    """Reads the target and one slice of k-space: all of it would be over a terabyte."""

    stats = KspaceStats
    revision: int = 3

    def __call__(self, case: Case) -> KspaceStats:
        path = case.images[0].path
        header = read_header(path)
        if header.maximum is None:
            raise UserError(f"{path} is already undersampled and has no target, so only inference can use it.")
        if min(header.crop) < SSIM_WINDOW:
            raise UserError(f"{path} has images of {header.crop}; SSIM needs {SSIM_WINDOW} pixels each way.")
        check_stored_target(path)
        image = digest(read_target(path), read_slice(path, header.slices // 2).kspace)
        notes = () if header.maximum > 0 else (f"{path} is empty: its target is 0 everywhere.",)
        return KspaceStats(
            content_hash=digest(image, to_plain(header)),
            image_hash=image,
            notes=notes,
            traits=traits_of(header),
            header=header,
        )


def traits_of(header: KspaceHeader) -> dict[str, float]:
    """Intensity is none of them: the networks scale each slice themselves."""
    traits = {COILS: header.coils, "size (rows)": header.crop[0], "size (columns)": header.crop[1]}
    spacings = zip(("spacing (rows)", "spacing (columns)"), header.pixel_size_mm or (), strict=False)
    return {name: float(value) for name, value in (*traits.items(), *spacings)}


def slice_items(cases: Sequence[Case], stats: Mapping[str, KspaceStats]) -> list[Item]:
    items = []
    for case in cases:
        header = stats[case.name].header
        nbytes = 8 * header.coils * header.shape[0] * header.shape[1] + 4 * header.crop[0] * header.crop[1]
        items += [Item(case, index, stats[case.name], nbytes) for index in range(header.slices)]
    return items


@dataclass(frozen=True)
class SliceReader(Transform):
    revision: int = 1

    def __call__(self, item: Item) -> Preprocessed:
        assert item.slice is not None
        require_unchanged(item.case, item.stats.file_signature)
        return read_entry(item.case.images[0].path, item.slice, item.stats.header)


def read_entry(path: Path, index: int, header: KspaceHeader) -> Preprocessed:
    arrays = {name: array for name, array in vars(read_slice(path, index)).items() if array is not None}
    meta = {
        "file_name": path.name,
        "crop": list(header.crop),
        "padding": list(header.padding),
        "maximum": header.maximum,
        "centre_lines": header.num_low_frequency,
    }
    return Preprocessed(arrays, meta)
