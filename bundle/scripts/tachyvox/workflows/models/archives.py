"""Takes the plan and the weights out of a bundle's zip, and nothing else."""

import re
import shutil
import stat
import zipfile
from pathlib import Path, PurePosixPath, PureWindowsPath

from tachyvox.draws import file_digest
from tachyvox.errors import UserError
from tachyvox.formats.refusal import check_present, reading

WEIGHTS = "models/model.pt"
PLANS = ("models/plan.yaml", "plan.yaml")  # a bundle's, a run's
MAX_BYTES = 8 * 2**30
MAX_PLAN_BYTES = 4 * 2**20
MAX_EXPANSION = 20  # trained weights shrink by about a tenth
SMALL_BYTES = 16 * 2**20  # which may have shrunk by any factor


def require_checksum(path: Path, checksum: str) -> None:
    with reading(path):
        found = file_digest(path)
    if found != checksum:
        raise UserError(f"checksum: {path} has the SHA-256 {found}, not {checksum}. It is damaged, or another file.")


def parse_checksum(text: str) -> str:
    found = re.fullmatch(r"(?:sha-?256[:=])?([0-9a-f]{64})", text.strip().lower())
    if not found:
        raise UserError(f"checksum must be a SHA-256, which has 64 hexadecimal digits, not {text[:80]!r}.")
    return found[1]


def require_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(f"model: {name} is larger than the limit of {limit / 2**20:,.0f} MB.")


def unpack(path: Path, folder: Path) -> tuple[Path, Path]:
    """The plan and the weights, under names of our own in `folder`."""
    check_present(path)
    files = folder / "plan.yaml", folder / "model.pt"
    with reading(path), zipfile.ZipFile(path) as archive:
        plan, weights = _model_in(archive)
        require_size(f"the plan in {path}", plan.file_size, MAX_PLAN_BYTES)
        require_size(f"the weights file in {path}", weights.file_size, MAX_BYTES)
        if weights.file_size > max(SMALL_BYTES, MAX_EXPANSION * path.stat().st_size):
            raise ValueError(f"its weights would unpack to more than {MAX_EXPANSION} times its size")
        for member, file in zip((plan, weights), files, strict=True):
            # Only for these does zipfile stop inflating at the size that the member declares.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed by another method than deflate")
            with archive.open(member) as source, file.open("wb") as target:
                shutil.copyfileobj(source, target)
    return files


def require_plain_tensors(path: Path) -> None:
    """A weights file is itself a zip. torch allocates what it declares, and never compresses it."""
    check_present(path)
    with reading(path), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
            raise ValueError("it would unpack to more than its own size, so torch did not write it")


def _model_in(archive: zipfile.ZipFile) -> tuple[zipfile.ZipInfo, zipfile.ZipInfo]:
    for member in archive.infolist():
        name = PureWindowsPath(member.filename)  # which splits at both kinds of slash
        if name.anchor or ".." in name.parts or stat.S_ISLNK(member.external_attr >> 16):
            raise ValueError(f"its member {member.filename[:80]!r} is a link, or would unpack outside its folder")
    members = {PurePosixPath(*PureWindowsPath(one.filename).parts): one for one in archive.infolist()}
    tops = [name.parents[1] for name in members if name.match(WEIGHTS) and len(name.parts) <= 3]
    if len(tops) != 1:
        raise ValueError(f"it holds {len(tops) or 'no'} {WEIGHTS}, where a packed bundle has one")
    plan = next((members[tops[0] / name] for name in PLANS if tops[0] / name in members), None)
    if plan is None:
        raise ValueError(f"it has no {PLANS[0]}, so `tachyvox pack` did not write it")
    return plan, members[tops[0] / WEIGHTS]
