"""What a notebook shows of a result. All text is escaped, and no style reaches the notebook's own page."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from tachyvox.report.blocks import OPEN_ROWS, table

FRAME_PIXELS = 640


def view(heading: str, *parts: Markup) -> str:
    text = Markup("<div><p><b>{}</b></p>{}</div>").format(heading, Markup().join(parts))
    return str(text).encode("utf-8", "replace").decode()  # a file's name need not be valid Unicode


def rows_table(rows: Sequence[Mapping[str, Any]]) -> Markup:
    return table(rows, OPEN_ROWS)


def paragraphs(texts: Iterable[str]) -> Markup:
    return Markup().join(Markup("<p>{}</p>").format(text) for text in texts)


def framed(page: Path) -> Markup:
    """A report with its pictures, which stays in the notebook when the file is gone. Empty if there is none."""
    if not page.is_file():
        return Markup()
    frame = Markup('<iframe sandbox title="{}" style="width:100%;height:{}px;border:0" srcdoc="{}"></iframe>')
    return frame.format(page.name, FRAME_PIXELS, page.read_text(encoding="utf-8"))
