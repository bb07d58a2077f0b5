"""A page that opens offline: one file, no script, and a policy that lets the browser fetch nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from tachyvox import __version__
from tachyvox.system.atomic import write_text

# Okabe and Ito's colours, which stay apart under every common kind of colour-blindness.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, YELLOW = COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#f0e442"),
)


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Markup | str]  # from `report.blocks`; plain text is a paragraph
    note: str = ""  # how to read it


def write_page(
    path: Path, title: str, subtitle: str, sections: Sequence[Section], warnings: Sequence[str] = ()
) -> None:
    """All text is escaped. A section without blocks is left out."""
    filled = [section for section in sections if any(section.blocks)]
    page = render("page", title=title, subtitle=subtitle, sections=filled, warnings=warnings, version=__version__)
    write_text(path, page)


def is_our_page(path: Path) -> bool:
    """For the pages of 0.1.0, which no ledger lists."""
    return path.is_file() and b"<footer>Made by tachyvox" in path.read_bytes()


def render(template: str, **values: Any) -> Markup:
    return Markup(_environment().get_template(f"{template}.html").render(values))


def shown(value: Any) -> str:
    """A cell's text: a number to about four digits, and a dash for one that is undefined."""
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "–"
    if isinstance(value, Integral) or not isinstance(value, Real):
        return str(value)
    size = abs(float(value))
    style = (
        ".2g" if 0 < size < 0.001 else ".4f" if size < 1 else ".3f" if size < 10 else ".2f" if size < 1000 else ".0f"
    )
    return format(float(value), style).replace("-", "−")


@cache
def _environment() -> Environment:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shown"] = shown
    return environment
