"""From what the user gave as `model` to each model's plan, weights and calibration. A zip yields only these."""

import re
import shutil
import stat
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from tempfile import TemporaryDirectory

import torch

from tachyvox.draws import file_digest
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.formats.refusal import check_present, reading
from tachyvox.models.downloads import (
    CALIBRATION,
    MAX_BYTES,
    PLANS,
    REPOSITORY,
    WEIGHTS,
    Repository,
    download,
    require_size,
)
from tachyvox.quality.calibration import CALIBRATION_NAME
from tachyvox.records import home_expanded
from tachyvox.runs.folder import CROSSVAL_RECORD, RunFolder
from tachyvox.system.redaction import without_secrets

MAX_PLAN_BYTES, MAX_CALIBRATION_BYTES = 4 * 2**20, 32 * 2**20
MAX_EXPANSION = 20  # trained weights shrink by about a tenth
SMALL_BYTES = 16 * 2**20  # which may have shrunk by any factor

Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class ModelFiles:
    """Where a model's plan and weights are."""

    name: str  # fit to be shown and stored
    folder: RunFolder  # for a zip or a URL, none of its files exists
    plan: Path
    weights: Path

    @property
    def calibration(self) -> Path:
        """Where its calibration is, if it has one."""
        return self.weights.with_name(CALIBRATION_NAME)

    @property
    def is_run(self) -> bool:
        return self.plan == self.folder.plan and not (self.folder.path / "configs" / "metadata.json").exists()


def expanded(locations: Sequence[str]) -> list[str]:
    """Returns the locations, with a cross-validation's folds in the place of its folder."""
    return [one for location in locations for one in ([location] if _is_url(location) else _runs_in(location))]


def checked_checksum(checksum: str | None, locations: Sequence[str]) -> str | None:
    """Returns the checksum as 64 hexadecimal digits. Refuses it unless the model is one zip."""
    if checksum is None:
        return None
    if len(locations) != 1 or not _is_zip(locations[0]):
        raise UserError("checksum applies only where model is one zip, or its URL. On Hugging Face, name a commit.")
    match = re.fullmatch(r"(?:sha-?256[:=])?([0-9a-f]{64})", checksum.strip().lower())
    if not match:
        raise UserError(f"checksum must be a SHA-256, which has 64 hexadecimal digits, not {checksum[:80]!r}.")
    return match[1]


@contextmanager
def opened(location: str, checksum: str | None) -> Iterator[ModelFiles]:
    """Yields a model's files. What was downloaded or unpacked is gone after the block."""
    name = without_secrets(location) if _is_url(location) else location
    if repository := Repository.at(location):
        yield ModelFiles(name, RunFolder(Path(name)), *repository.files())
    elif _is_zip(location):
        with TemporaryDirectory(prefix="tachyvox-") as folder:
            archive = Path(folder, "bundle.zip") if _is_url(location) else Path(location)
            try:
                if _is_url(location):
                    download(location, archive)
                if checksum:
                    _require_checksum(archive, checksum)
                yield ModelFiles(name, RunFolder(Path(name)), *unpack(archive, Path(folder)))
            except UserError as error:  # the temporary names would mean nothing to the user
                raise UserError(str(error).replace(str(archive), name).replace(folder, name)) from error.__cause__
    else:
        yield _in_folder(Path(location))


def _is_url(location: str) -> bool:
    return "://" in location


def _is_zip(location: str) -> bool:
    if _is_url(location):
        return Repository.at(location) is None
    return location.lower().endswith(".zip") and Path(location).is_file()


def _runs_in(location: str) -> list[str]:
    path = home_expanded(location).absolute()
    index = path / CROSSVAL_RECORD
    if not index.is_file():
        return [str(path)]
    content = read_json(index)
    names = content.get("folds") if isinstance(content, dict) else None
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise UserError(f"{index} lists no folds.")
    runs = [RunFolder(path / name) for name in names]
    if unfinished := [run.path.name for run in runs if not (run.record.is_file() and run.read_record().result)]:
        heading = f"model: these folds of {path} are not finished; repeat the crossval command to continue them:"
        raise UserError(listing(heading, unfinished))
    return [str(run.path) for run in runs]


def _in_folder(path: Path) -> ModelFiles:
    """Finds the plan and the weights at `path`, which is a run, a bundle, or a file in either."""
    if not path.exists():
        raise UserError(f"model: {path} does not exist. {_advice(path)}")
    parent = path.parent if path.is_file() else path
    folder = RunFolder(parent.parent if parent.name == "models" and not (parent / "models").is_dir() else parent)
    weights = path if path.is_file() and path.suffix != ".yaml" else folder.weights
    plan = next((plan for plan in (folder.plan, folder.weights.with_name("plan.yaml")) if plan.is_file()), None)
    if plan is None or not weights.is_file():
        raise UserError(f"model: {path} holds no trained model: it has no {WEIGHTS if plan else 'plan.yaml'}.")
    return ModelFiles(str(folder.path), folder, plan, weights)


def _advice(missing: Path) -> str:
    typed = missing.relative_to(Path.cwd()).as_posix() if missing.is_relative_to(Path.cwd()) else ""
    hub = f" For a repository on Hugging Face, write hf://{typed}" if re.fullmatch(f"{REPOSITORY}(@.+)?", typed) else ""
    return f"Give the output_dir of a training run, or a bundle, its zip or URL.{hub}"


def _require_checksum(path: Path, checksum: str) -> None:
    with reading(path):
        found = file_digest(path)
    if found != checksum:
        raise UserError(f"checksum: {path} has the SHA-256 {found}, not {checksum}. It is damaged, or another file.")


def unpack(path: Path, folder: Path) -> tuple[Path, Path]:
    """Unpacks the plan, the weights and any calibration, under names of our own in `folder`. Returns the first two."""
    check_present(path)
    files = folder / "plan.yaml", folder / "model.pt", folder / CALIBRATION_NAME
    with reading(path), zipfile.ZipFile(path) as archive:
        plan, weights, *others = _model_in(archive)
        for calibration in others:
            require_size(f"the calibration in {path}", calibration.file_size, MAX_CALIBRATION_BYTES)
        require_size(f"the plan in {path}", plan.file_size, MAX_PLAN_BYTES)
        require_size(f"the weights file in {path}", weights.file_size, MAX_BYTES)
        if weights.file_size > max(SMALL_BYTES, MAX_EXPANSION * path.stat().st_size):
            raise ValueError(f"its weights would unpack to more than {MAX_EXPANSION} times its size")
        for member, file in zip((plan, weights, *others), files, strict=False):
            # Only for these does zipfile stop inflating at the size that the member declares.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed by another method than deflate")
            with archive.open(member) as source, file.open("wb") as target:
                shutil.copyfileobj(source, target)
    return files[:2]


def require_plain_tensors(path: Path) -> None:
    """Refuses weights that would unpack to more than their file: torch allocates what the zip in it declares."""
    check_present(path)
    with reading(path), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
            raise ValueError("it would unpack to more than its own size, so torch did not write it")


def _model_in(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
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
    return [plan, *(members[tops[0] / name] for name in (WEIGHTS, CALIBRATION) if tops[0] / name in members)]
