"""From what the user gave as `model` to the files of each model there."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tachyvox.engine.run_folder import CROSSVAL_RECORD, RunFolder
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.records import home_expanded
from tachyvox.workflows.models.archives import WEIGHTS, parse_checksum, require_checksum, unpack
from tachyvox.workflows.models.downloads import REPOSITORY, Repository, download
from tachyvox.workflows.provenance import without_secrets


@dataclass(frozen=True)
class Source:
    name: str  # fit to be shown and stored
    folder: RunFolder  # for a zip or a URL, none of its files exists
    plan: Path
    weights: Path

    @property
    def is_run(self) -> bool:
        return self.plan == self.folder.plan and not (self.folder.path / "configs" / "metadata.json").exists()


def expanded(locations: Sequence[str]) -> list[str]:
    """With a cross-validation's folds in the place of its folder."""
    return [one for location in locations for one in ([location] if _is_url(location) else _runs_in(_path(location)))]


def checked_checksum(checksum: str | None, locations: Sequence[str]) -> str | None:
    if checksum is None:
        return None
    if len(locations) != 1 or not _is_zip(locations[0]):
        raise UserError("checksum applies only where model is one zip, or its URL. On Hugging Face, name a commit.")
    return parse_checksum(checksum)


@contextmanager
def opened(location: str, checksum: str | None) -> Iterator[Source]:
    """What was downloaded or unpacked is gone after the block."""
    name = without_secrets(location) if _is_url(location) else location
    if repository := Repository.at(location):
        yield Source(name, RunFolder(Path(name)), *repository.files())
    elif _is_zip(location):
        with TemporaryDirectory(prefix="tachyvox-") as folder:
            archive = Path(folder, "bundle.zip") if _is_url(location) else Path(location)
            try:
                if _is_url(location):
                    download(location, archive)
                if checksum:
                    require_checksum(archive, checksum)
                yield Source(name, RunFolder(Path(name)), *unpack(archive, Path(folder)))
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


def _path(location: str) -> Path:
    return home_expanded(location).absolute()


def _runs_in(path: Path) -> list[str]:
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


def _in_folder(path: Path) -> Source:
    """`path` is a run, a bundle, or a file in either."""
    if not path.exists():
        raise UserError(f"model: {path} does not exist. {_advice(path)}")
    parent = path.parent if path.is_file() else path
    folder = RunFolder(parent.parent if parent.name == "models" and not (parent / "models").is_dir() else parent)
    weights = path if path.is_file() and path.suffix != ".yaml" else folder.weights
    plan = next((plan for plan in (folder.plan, folder.weights.with_name("plan.yaml")) if plan.is_file()), None)
    if plan is None or not weights.is_file():
        raise UserError(f"model: {path} holds no trained model: it has no {WEIGHTS if plan else 'plan.yaml'}.")
    return Source(str(folder.path), folder, plan, weights)


def _advice(missing: Path) -> str:
    typed = missing.relative_to(Path.cwd()).as_posix() if missing.is_relative_to(Path.cwd()) else ""
    hub = f" For a repository on Hugging Face, write hf://{typed}" if re.fullmatch(f"{REPOSITORY}(@.+)?", typed) else ""
    return f"Give the output_dir of a training run, or a bundle, its zip or URL.{hub}"
