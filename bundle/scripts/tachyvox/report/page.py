"""A page that opens offline: one file, no script, and a policy that lets the browser fetch nothing."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from tachyvox import __version__
from tachyvox.system.atomic import write_text

# Okabe and Ito's colours, which stay apart under every common kind of colour-blindness.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, YELLOW = COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#f0e442"),
)
LONGEST_WORD = 80  # characters; a longer one may be broken anywhere on a page
SCORE_NAMES = {
    "expected_dice": "expected Dice",
    "dice": "Dice",
    "jaccard": "Jaccard",
    "thresholded_jaccard": "Thresholded Jaccard",
    "precision": "Precision",
    "recall": "Recall",
    "volume_difference": "Relative volume difference",  # signed, as a share of the reference's volume
    "hd95": "HD95",
    "surface_dice": "Surface Dice",
    "lesion_detection_rate": "Lesion detection rate",
    "lesion_false_discovery_rate": "Lesion false discovery rate",
    "agreement": "Agreement with the scribbles",
    "ssim": "SSIM",
    "psnr": "PSNR (dB)",
    "nmse": "NMSE",
    "zero_filled_ssim": "Zero-filled SSIM",
    "zero_filled_psnr": "Zero-filled PSNR (dB)",
    "zero_filled_nmse": "Zero-filled NMSE",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "soft_balanced_accuracy": "Soft balanced accuracy",
    "auc": "AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "log_loss": "Log loss",
}


@dataclass(frozen=True)
class Section:
    """A titled part of a page."""

    title: str
    blocks: Sequence[Markup | str]  # from `report.blocks`; plain text is a paragraph
    note: str = ""  # how to read it


def write_page(
    path: Path, title: str, subtitle: str, sections: Sequence[Section], warnings: Sequence[str] = ()
) -> None:
    """Writes the sections as one HTML file. All text is escaped, and a section without blocks is left out."""
    filled = [section for section in sections if any(section.blocks)]
    page = render("page", title=title, subtitle=subtitle, sections=filled, warnings=warnings, version=__version__)
    write_text(path, page)


def is_our_page(path: Path) -> bool:
    """Tells by its footer whether tachyvox wrote a page. This is for the pages of 0.1.0, which no ledger lists."""
    return path.is_file() and b"<footer>Made by tachyvox" in path.read_bytes()


def render(template: str, **values: Any) -> Markup:
    """Fills in one of the files in templates/, and escapes the values."""
    return Markup(_environment().get_template(f"{template}.html").render(values))


def score_name(metric: str, summary: Mapping[str, Any] | None = None) -> str:
    """Returns a metric's name for readers, such as "HD95 (mm)". An unknown metric keeps its own.

    Lengths come from the summary's "unit" and "tolerance", and are left out where it does not give them.
    """
    name, unit, tolerance = SCORE_NAMES.get(metric, metric), *map((summary or {}).get, ("unit", "tolerance"))
    if metric == "hd95" and unit:
        return f"{name} ({unit})"
    if metric == "surface_dice" and unit and tolerance is not None:
        return f"{name} ({tolerance:g} {unit.removesuffix('s') if tolerance == 1 else unit})"
    return name


def shown(value: Any) -> str:
    """Returns a cell's text: a number to about four digits, and a dash for one that is undefined."""
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "–"
    if isinstance(value, Integral) or not isinstance(value, Real):
        return str(value)
    size = abs(float(value))
    style = ".4f" if size < 1 else ".3f" if size < 10 else ".2f" if size < 1000 else ".0f"
    return format(float(value), ".2g" if 0 < size < 0.001 else style).replace("-", "−")


def whole_words(text: str, longest: int = LONGEST_WORD) -> Markup:
    """Escapes text, and keeps a browser from breaking its words, even at a hyphen.

    A word of more than `longest` characters may break: after a slash if it has one, else after another separator.
    """
    most = f".{{1,{longest - 1}}}"
    pieces = re.compile(f".{{1,{longest}}}$|{most}/|{most}[_|]|{most}[-.]|{most}.")

    def kept(piece: str) -> Markup:
        return Markup('<span class="word">{}</span>').format(piece) if re.search("[-–/|].", piece) else escape(piece)

    return Markup(re.sub(r"\S+", lambda word: "<wbr>".join(map(kept, pieces.findall(word[0]))), str(text)))


@cache
def _environment() -> Environment:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(shown=shown, whole_words=whole_words)
    return environment
