"""Finds the image that a list means by a path or a name, and names the listed files that lie elsewhere."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.images import image_extension
from tachyvox.formats.listing import find_images
from tachyvox.records import home_expanded


def normal_path(folder: Path, text: str = "") -> str:
    """Absolute, with links left as they are. Lists are often written on Windows."""
    return os.path.abspath(folder / home_expanded(text.replace("\\", "/")))  # noqa: PTH100


def only_image(path: Path) -> Source:
    """The one image that a listed file or folder is."""
    found = list(find_images(path).values())
    if len(found) != 1:
        raise UserError(f"{path} is listed as one image, but it holds {len(found)}.")
    return found[0]


class FileIndex:
    def __init__(self, folder: Path, images: Mapping[str, Source]) -> None:
        """Relative paths start in `folder`. `images` are those known so far, by case name."""
        self.folder = folder
        self.images = dict(images)
        self._inside = normal_path(folder).rstrip("/") + "/"
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._by_tail: dict[str, list[str]] = defaultdict(list)
        for name, source in images.items():
            path = normal_path(source.path)
            for spelling in {path, _stem(path)}:
                self._by_path[spelling].append(name)
            for tail in {*_tails(name), *_tails(_stem(path.removeprefix(self._inside)))}:
                self._by_tail[tail.lower()].append(name)

    def known(self, text: str) -> list[str]:
        """The names of the known images that fit: by their path, else by its end, in any case and extension."""
        if not text:
            return []
        tail = _stem(text.replace("\\", "/").removeprefix("./").rstrip("/")).lower()
        path = normal_path(self.folder, text)
        moved = (self._by_path.get(self._inside + end) for end in _tails(path) if "/" in tail)  # with its dataset
        return (
            self._by_path.get(path)
            or self._by_tail.get(tail)
            or self._by_tail.get(tail.removesuffix(".0"))  # spreadsheets write 1.0 for 1
            or next(filter(None, moved), [])
        )

    def fits(self, text: str) -> bool:
        is_path = "/" in text or "\\" in text or image_extension(text)
        return bool(self.known(text) or (is_path and os.path.lexists(normal_path(self.folder, text))))

    def find(self, text: str) -> list[str]:
        """As `known`, but a path that exists comes before a namesake."""
        known = self.known(text)
        name = self.at(text) if image_extension(text) or (text.strip("./") and not known) else None
        return [name] if name else known

    def at(self, text: str) -> str | None:
        """The name of the image at exactly this path, which becomes known. None if nothing is there."""
        path = normal_path(self.folder, text)
        if len(self._by_path.get(path, ())) != 1:
            if not os.path.lexists(path):
                return None
            source = only_image(Path(path))
            self._by_path[path] = self._by_path.get(normal_path(source.path)) or [self._add(path, source)]
        return self._by_path[path][0]

    def _add(self, path: str, source: Source) -> str:
        """A name never leads upwards: a file from elsewhere keeps as few of its folders as tell it apart."""
        below = _stem(path.removeprefix(self._inside)).lstrip("/")
        if path.startswith(self._inside):
            choices = [below.removeprefix("images/"), below]
        else:
            choices = list(_tails(below))[::-1][1:]
        choices.append(below + image_extension(path).replace(".", "_"))
        name = next((name for name in choices if name not in self.images), choices[-1])
        while name in self.images or name.rpartition("/")[2] in ("", ".", ".."):
            name += "_"
        self.images[name] = source
        return name


def _stem(path: str) -> str:
    return path[: len(path) - len(image_extension(path))]


def _tails(path: str) -> Iterator[str]:
    parts = path.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))
