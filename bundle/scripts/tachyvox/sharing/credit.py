"""What only a model's maker can say about it."""

from dataclasses import dataclass
from pathlib import Path

from tachyvox.errors import UserError
from tachyvox.formats.text import read_text
from tachyvox.records import home_expanded

NO_LICENCE = "Its authors have named no licence for it, so ask them before you use it or pass it on."
CODE_TERMS = "The code and the configs are tachyvox's, under the Apache License 2.0: see docs/code_license.txt."


@dataclass(frozen=True)
class Credit:
    authors: str | None = None
    description: str | None = None
    data_source: str | None = None
    licence: str | None = None  # a name, such as CC-BY-4.0, or a file with the text
    version: str = "1.0.0"

    def __post_init__(self) -> None:
        if self.licence and not self._licence_file and _looks_like_a_file(self.licence):
            raise UserError(f"licence: the file {self.licence} does not exist. Give a file, or a name such as MIT.")

    @property
    def licence_name(self) -> str | None:
        return None if self._licence_file else self.licence

    @property
    def terms(self) -> str:
        """In a sentence or two."""
        if not self.licence:
            return f"The model is in models/. {NO_LICENCE}"
        return f"The model, in models/, is shared under {self.licence_name or 'the licence in the file LICENSE'}."

    def licence_text(self) -> str:
        own = [read_text(self._licence_file, limit_mb=1)] if self._licence_file else []
        return "\n\n".join([self.terms, CODE_TERMS, *own]).rstrip() + "\n"

    @property
    def _licence_file(self) -> Path | None:
        path = home_expanded(self.licence or "")
        return path if len(str(path)) < 255 and path.is_file() else None


def _looks_like_a_file(text: str) -> bool:
    is_path = "/" in text and "://" not in text and " " not in text
    return is_path or text.lower().endswith((".txt", ".md")) or text.upper() in ("LICENSE", "LICENCE", "COPYING")
