"""What the calls return: plain values from their folders. Each can be given wherever its folder can."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from markupsafe import Markup

from tachyvox.formats.documents import read_json, read_yaml
from tachyvox.quality.verdicts import DOUBTS_FILE, QUALITY_FILE
from tachyvox.report.blocks import OPEN_ROWS, table
from tachyvox.report.page import score_name
from tachyvox.report.scores import read_as_written
from tachyvox.studies.compare import PAGE, ComparedResults, as_text, in_words, write_comparison_page
from tachyvox.studies.folds import CrossvalFolder

Rows = list[dict[str, Any]]

FRAME_PIXELS = 640


@dataclass(frozen=True)
class _Folder:
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def report(self) -> Path:
        return self.path / "report.html"


@dataclass(frozen=True)
class Run(_Folder):
    """A finished training run."""

    scores: dict[str, float | None]  # on the validation cases, at the best epoch
    best_epoch: int | None
    history: Rows = field(repr=False)  # history.csv
    plan: dict[str, Any] = field(repr=False)  # plan.yaml

    @staticmethod
    def read(path: Path) -> "Run":
        """Reads the run in this folder."""
        result, history = read_json(path / "run.json")["result"], read_as_written(path / "history.csv")
        return Run(path, result["scores"], result["best_epoch"], history, read_yaml(path / "plan.yaml"))

    @property
    def weights(self) -> Path:
        return self.path / "models" / "model.pt"

    def _repr_html_(self) -> str:
        best = {"epochs": len(self.history), "best_epoch": self.best_epoch, **self.scores}
        return view(f"Run in {self.path}", rows_table([best]), framed(self.report))


@dataclass(frozen=True)
class Scores(_Folder):
    """The results of an evaluation."""

    scores: dict[str, float | None]  # each metric over all cases
    summary: dict[str, Any] = field(repr=False)  # summary.json, with the intervals
    rows: Rows = field(repr=False)  # metrics.csv
    doubtful_labels: Rows = field(repr=False)  # doubtful_labels.csv

    @staticmethod
    def read(path: Path) -> "Scores":
        """Reads the scores in this folder."""
        summary = read_json(path / "summary.json")
        scores = {name: score["mean"] for name, score in summary["metrics"].items()}
        doubts = read_as_written(path / DOUBTS_FILE) if (path / DOUBTS_FILE).exists() else []
        return Scores(path, scores, summary, read_as_written(path / "metrics.csv", summary.get("groups", ())), doubts)

    def _repr_html_(self) -> str:
        metrics = self.summary.get("metrics", {})
        rows = [{"score": score_name(name, self.summary), **score} for name, score in metrics.items()]
        return view(f"Scores in {self.path}", rows_table(rows), framed(self.report))


@dataclass(frozen=True)
class CrossValidation(Scores):
    """Out-of-fold scores. They are empty until every fold is done, as after a call with `fold`."""

    folds: list[Run] = field(repr=False)  # those that are finished

    @staticmethod
    def read(path: Path) -> "CrossValidation":
        folder = CrossvalFolder(path)
        done = [fold for fold in range(len(folder.read_record().folds)) if folder.stamp(fold).exists()]
        pooled = Scores.read(path) if (path / "summary.json").exists() else Scores(path, {}, {}, [], [])
        return CrossValidation(**vars(pooled), folds=[Run.read(folder.run(fold)) for fold in done])


@dataclass(frozen=True)
class Predictions(_Folder):
    """A folder of predictions."""

    files: list[Path] = field(repr=False)  # the predictions in the folder, earlier calls' included
    rows: Rows = field(repr=False)  # classification: predictions.csv
    quality: Rows = field(repr=False)  # quality.csv, worst first
    volumes: Rows = field(repr=False)  # segmentation: volumes.csv

    @staticmethod
    def read(path: Path) -> "Predictions":
        """Lists the predictions in this folder, and reads its tables."""
        tables = [path / name for name in ("predictions.csv", QUALITY_FILE, "volumes.csv")]
        visible = (file for file in sorted(path.rglob("[!.]*")) if file.is_file())
        files = [file for file in visible if file.suffix not in (".html", ".json", ".tsv", ".csv") or file == tables[0]]
        return Predictions(path, files, *(read_as_written(one) if one.exists() else [] for one in tables))

    def _repr_html_(self) -> str:
        rows = self.rows or [{"file": str(file.relative_to(self.path))} for file in self.files]
        sheets = map(framed, sorted(self.path.glob("*.html"))[:1])
        return view(f"Predictions in {self.path}", rows_table(rows), rows_table(self.quality), *sheets)


@dataclass(frozen=True, repr=False)
class Comparison(ComparedResults):
    """The paired differences between results, which print as a table."""

    def __repr__(self) -> str:
        return "\n".join([as_text(self), *self.notes])

    def _repr_html_(self) -> str:
        columns = ("result", "metric", "baseline_score", "score", "difference", "low", "high", "verdict")
        rows = [{name: row[name] for name in columns} for row in self.rows if not row["label"]]
        with tempfile.TemporaryDirectory(prefix="tachyvox-") as folder:
            write_comparison_page(self, Path(folder, PAGE))
            return view(in_words(self), rows_table(rows), framed(Path(folder, PAGE)))


def view(heading: str, *parts: Markup) -> str:
    """Returns a notebook's HTML: a heading over these parts."""
    text = Markup("<div><p><b>{}</b></p>{}</div>").format(heading, Markup().join(parts))
    return str(text).encode("utf-8", "replace").decode()  # a file's name need not be valid Unicode


def rows_table(rows: Sequence[Mapping[str, Any]]) -> Markup:
    """Returns the rows as an HTML table, of which only the first are unfolded."""
    return table(rows, OPEN_ROWS)


def framed(page: Path) -> Markup:
    """Returns a report with its pictures, which stays in the notebook when the file is gone. Empty if there is none."""
    if not page.is_file():
        return Markup()
    frame = Markup('<iframe sandbox title="{}" style="width:100%;height:{}px;border:0" srcdoc="{}"></iframe>')
    return frame.format(page.name, FRAME_PIXELS, page.read_text(encoding="utf-8"))
