"""A volume of k-space, which is read a slice at a time, and what the fingerprint holds of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tachyvox.case import Case, CaseStats, Item, Preprocessed
from tachyvox.crop import SSIM_WINDOW
from tachyvox.draws import digest
from tachyvox.errors import UserError
from tachyvox.formats.fastmri import KspaceHeader, KspaceSlice, check_stored_target, read_slice, read_target
from tachyvox.planning.fingerprint import COILS
from tachyvox.records import to_plain


@dataclass(frozen=True, kw_only=True)
class KspaceStats(CaseStats):
    """What the fingerprint holds of a file of k-space."""

    header: KspaceHeader

    @property
    def cache_key(self) -> str:
        return self.file_signature  # the content hash does not cover all of k-space


@dataclass(frozen=True)
class KspaceScan:
    """A volume of k-space, or one of its slices, that has not been read yet."""

    case: Case
    header: KspaceHeader
    file_name: str  # which seeds its mask outside training
    read_slice: Callable[[int], KspaceSlice]
    slice: int | None = None
    notes: tuple[str, ...] = ()

    @staticmethod
    def of(case: Case, header: KspaceHeader, slice: int | None = None) -> "KspaceScan":
        """Returns the scan in a case's file, or one of its slices."""
        path = case.images[0].path
        return KspaceScan(case, header, path.name, partial(read_slice, path), slice)

    def traits(self) -> dict[str, float]:
        """Returns the figures by which it can be unlike the training data. The networks scale intensity themselves."""
        header = self.header
        traits = {COILS: header.coils, "size (rows)": header.crop[0], "size (columns)": header.crop[1]}
        spacings = zip(("spacing (rows)", "spacing (columns)"), header.pixel_size_mm or (), strict=False)
        return {name: float(value) for name, value in (*traits.items(), *spacings)}

    def preprocessed(self, index: int) -> Preprocessed:
        """Returns one slice's `kspace`, with its `target` and its `mask` where the file has them."""
        header = self.header
        meta = {
            "file_name": self.file_name,
            "crop": list(header.crop),
            "padding": list(header.padding),
            "maximum": header.maximum,
            "centre_lines": header.num_low_frequency,
        }
        return Preprocessed({name: one for name, one in vars(self.read_slice(index)).items() if one is not None}, meta)


def measure_kspace(scan: KspaceScan) -> KspaceStats:
    """Returns a file's figures, from its target and one slice of k-space: all of it would be over a terabyte."""
    path, header = scan.case.images[0].path, scan.header
    if header.maximum is None:
        raise UserError(f"{path} is already undersampled and has no target, so only inference can use it.")
    if min(header.crop) < SSIM_WINDOW:
        raise UserError(f"{path} has images of {header.crop}; SSIM needs {SSIM_WINDOW} pixels each way.")
    check_stored_target(path)
    image = digest(read_target(path), scan.read_slice(header.slices // 2).kspace)
    notes = () if header.maximum > 0 else (f"{path} is empty: its target is 0 everywhere.",)
    content = digest(image, to_plain(header))
    return KspaceStats(content_hash=content, image_hash=image, notes=notes, traits=scan.traits(), header=header)


def slice_items(cases: Sequence[Case], stats: Mapping[str, KspaceStats]) -> list[Item]:
    """Returns an item for each slice of each case."""
    items = []
    for case in cases:
        header = stats[case.name].header
        nbytes = 8 * header.coils * header.shape[0] * header.shape[1] + 4 * header.crop[0] * header.crop[1]
        items += [Item(case, index, stats[case.name], nbytes) for index in range(header.slices)]
    return items
