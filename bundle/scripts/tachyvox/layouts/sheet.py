"""Reads a dataset's CSV and TSV tables into one sheet, and finds the image that each row means."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tachyvox.case import Source
from tachyvox.errors import UserError, listing
from tachyvox.formats.images import image_extension
from tachyvox.formats.listing import find_scans
from tachyvox.formats.tables import read_table
from tachyvox.layouts.columns import SET_WORDS, is_number, plain_value, set_in
from tachyvox.layouts.pairing import MASK_WORD
from tachyvox.outputs import own_results
from tachyvox.records import home_expanded

EXTENSIONS = (".csv", ".tsv")
RESULTS = re.compile(r"predictions|metrics|history|.*submission.*", re.IGNORECASE)  # they hold guesses, not the truth
BLANKS = frozenset({"", "n/a", "#n/a", "nan", "null", "?"})
FILE_COLUMN = re.compile(r"image|img|file|path|scan")
MASK_COLUMN = re.compile(rf"(^|[\W_])({MASK_WORD})s?($|[\W_]|path|file)")
ID_WORDS = ("patient|pat|pid|mrn", "subject|subj", "participant|person|volunteer|donor|animal|mouse|rat", "lesion")
SUBJECT_COLUMNS = [
    re.compile(rf"({words})[\W_]*(u?id|identifier|no|nr|num|number|code|name)?\W*") for words in ID_WORDS
]
PATIENT_COLUMN = re.compile("|".join(pattern.pattern for pattern in SUBJECT_COLUMNS[:-1]))
CASE_COLUMN = re.compile(r"(case|image|img|file|scan|path|volume|series)[\W_]?(id|name|path)?")
# What people write where a class or a subject is not known.
UNKNOWN = re.compile(
    r"n\.?[ad]\.?|-+|[–—]|.*\?|\.|#\w+[!?]|unk(nown)?|undetermined|uncertain|unsure|missing|unlabell?ed|tbd"
    r"|not[ _](available|known|sure|reported|assessed)",
    re.IGNORECASE,
)
SET_COLUMNS = ("set", "split", "subset", "partition")

Row = dict[str, str]


def normal_path(folder: Path, text: str = "") -> str:
    """Returns a listed path as an absolute one, with links left as they are. Lists are often written on Windows."""
    return os.path.abspath(folder / home_expanded(text.replace("\\", "/")))  # noqa: PTH100


def only_image(path: Path) -> Source:
    """Returns the one image that a listed file or folder holds, and refuses any other number."""
    found = list(find_scans(path).values())
    if len(found) != 1:
        raise UserError(f"{path} is listed as one image, but it holds {len(found)}.")
    return found[0]


class FileIndex:
    """Finds the image that a list means by a path or a name, and names the listed files that lie elsewhere."""

    def __init__(self, folder: Path, images: Mapping[str, Source]) -> None:
        self.folder = folder  # where relative paths start
        self.images = dict(images)  # those known so far, by case name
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
        """Returns the names of the known images that fit: by their path, else by its end, in any case and extension."""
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
        """Returns whether the text names a known image, or a path that exists."""
        is_path = "/" in text or "\\" in text or image_extension(text)
        return bool(self.known(text) or (is_path and os.path.lexists(normal_path(self.folder, text))))

    def find(self, text: str) -> list[str]:
        """Returns the names that fit, as `known` does, but a path that exists comes before a namesake."""
        known = self.known(text)
        name = self.at(text) if image_extension(text) or (text.strip("./") and not known) else None
        return [name] if name else known

    def at(self, text: str) -> str | None:
        """Returns the name of the image at exactly this path, which becomes known; None if nothing is there."""
        path = normal_path(self.folder, text)
        if len(self._by_path.get(path, ())) != 1:
            if not os.path.lexists(path) or (Path(path).is_dir() and not find_scans(Path(path))):
                return None  # an archive's table also lists the folders of structure sets and reports
            source = only_image(Path(path))
            self._by_path[path] = self._by_path.get(normal_path(source.path)) or [self._add(path, source)]
        return self._by_path[path][0]

    def _add(self, path: str, source: Source) -> str:
        """Adds an image and returns its name. One from elsewhere keeps as few folders as tell it apart, never `..`."""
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


def is_table(path: Path) -> bool:
    """Returns whether the path is a CSV or TSV file."""
    return path.name.lower().endswith(EXTENSIONS) and not path.is_dir()


def tables_in(folder: Path) -> list[Path]:
    """Returns the tables in a folder, less hidden ones and those that hold results."""
    found = (path for path in folder.iterdir() if is_table(path) and not path.name.startswith((".", "~$")))
    is_result = own_results(folder)
    return sorted(path for path in found if not (RESULTS.fullmatch(path.stem) or is_result(path.name)))


class Sheet:
    """What several tables say of each image, joined. A table that names none of the images is passed over."""

    def __init__(self, tables: Iterable[Path], index: FileIndex) -> None:
        self.index = index
        self.tables: list[Path] = []
        self.rows: dict[str, list[Row]] = defaultdict(list)  # case name -> its rows, without their blank cells
        self.columns: list[str] = []  # all but those of files
        self.spellings: dict[str, str] = {}  # a column's name, which is in lower case here, as its table has it
        self.mask_column: str | None = None
        self.absent: dict[str, str] = {}  # the rows whose image was not found
        self.strangers: list[Path] = []  # tables of cases and their subjects that name none of the images
        self.problems: dict[Path, UserError] = {}  # of tables that cannot be used, and that may not be needed
        self._given = list(tables)
        for path in self._given:
            try:
                self._add(path)
            except UserError as error:
                self.problems[path] = error

    @property
    def title(self) -> str:
        """The tables' paths, for messages."""
        return " and ".join(map(str, self.tables))

    @property
    def lacks_labels(self) -> str:
        """The message for tables that give neither masks nor classes."""
        return (
            f"{self.title} lists images, but no masks and no classes. If one of its columns holds the classes, "
            f"name it in class_column. It has: {', '.join(self.columns) or 'no other column'}."
        )

    def about(self, images: Mapping[str, Source]) -> "Sheet":
        """Returns a sheet of the same tables, read for other images."""
        return Sheet(self._given, FileIndex(self.index.folder, images))

    def require_readable(self) -> None:
        """Raises the error of the first table that could not be used."""
        for problem in self.problems.values():
            raise problem

    def keep_listed(self) -> None:
        """Forgets the images that have no row. This is for a table that is itself the dataset."""
        self.require_readable()
        if not self.rows:
            raise UserError(f"No column of {self._given[0]} names an image in or below its folder, or the path of one.")
        self.index.images = {name: source for name, source in self.index.images.items() if name in self.rows}

    def column(self, column: str) -> dict[str, str]:
        """Returns a column's value for each case that has one. Rows of one image that disagree are refused."""
        found = {name: {row[column] for row in rows if column in row} for name, rows in self.rows.items()}
        if faults := [f"{name}: {' and '.join(sorted(values))}" for name, values in found.items() if len(values) > 1]:
            raise UserError(listing(f"In {self.title}, rows of one image disagree on '{column}':", faults))
        return {name: values.pop() for name, values in found.items() if values}

    def values(self, column: str) -> list[str]:
        """Returns every cell of a column that is not blank."""
        return [row[column] for rows in self.rows.values() for row in rows if column in row]

    def subject_columns(self) -> list[str]:
        """Returns the columns of subjects' ids, patients first. A `lesion` of only 0 and 1 is a flag, and no id."""
        found = [column for pattern in SUBJECT_COLUMNS for column in self.columns if pattern.fullmatch(column)]
        return [column for column in found if column != "lesion" or not set(self.values(column)) <= {"0", "1"}]

    def _add(self, path: Path) -> None:
        rows, spellings = read_table(path)
        mask_column = next((c for c in _columns(rows) if MASK_COLUMN.search(c) and _holds_paths(rows, c)), None)
        file_column = self._file_column(rows, mask_column)
        if file_column is None:
            has_both = all(any(map(pattern.fullmatch, _columns(rows))) for pattern in (CASE_COLUMN, PATIENT_COLUMN))
            if has_both and not _is_measured(rows):
                self.strangers.append(path)
            return
        if self.index.fits(file_column) and not FILE_COLUMN.fullmatch(file_column):
            rows, file_column = _with_header_as_row(rows, file_column), "file"
        if not self.index.fits(rows[0][file_column]) and _starts_with_a_header(rows):
            raise UserError(f"{path} has two rows of column names. Keep one.")
        rows = _with_sets(path, rows)
        found = [(self.index.find(row[file_column]), row) for row in rows]
        if several := [f"{row[file_column]}: {', '.join(names[:3])}" for names, row in found if len(names) > 1]:
            raise UserError(listing(f"In {path}, these fit several images. Give their full paths:", several))
        for names, row in found:
            if names:
                cells = ((column, cell) for column, cell in row.items() if column != file_column)
                self.rows[names[0]].append({c: plain_value(cell) for c, cell in cells if cell.lower() not in BLANKS})
            else:
                self.absent[row[file_column] or "a row with no file"] = f"listed in {path.name}, but absent"
        self.tables.append(path)
        self.spellings = {**spellings, **self.spellings}
        self.mask_column = self.mask_column or mask_column
        self.columns += [c for c in _columns(rows) if c not in (file_column, mask_column, *self.columns)]

    def _file_column(self, rows: Sequence[Row], mask_column: str | None) -> str | None:
        """Returns the column that names most images. Row numbers may fit too, so a telling name counts first."""
        columns = [column for column in _columns(rows) if column != mask_column]
        counts = {column: sum(map(self.index.fits, {row[column] for row in rows})) for column in columns}
        enough = [column for column, count in counts.items() if count and 2 * count >= max(counts.values())]
        return max(enough, key=lambda c: (_holds_paths(rows, c), bool(FILE_COLUMN.search(c)), counts[c]), default=None)


def _columns(rows: Sequence[Row]) -> list[str]:
    return list(rows[0]) if rows else []


def _is_measured(rows: Sequence[Row]) -> bool:
    """Returns whether a column such as `volume` holds measurements, and so names no case."""
    return any(is_number(row[c]) and "." in row[c] for c in _columns(rows) if CASE_COLUMN.fullmatch(c) for row in rows)


def _holds_paths(rows: Sequence[Row], column: str) -> bool:
    return any(image_extension(row[column]) for row in rows)


def _starts_with_a_header(rows: Sequence[Row]) -> bool:
    """Returns whether the first row is a second header: text above a column of numbers."""
    texts = (column for column, cell in rows[0].items() if cell.lower() not in BLANKS and not is_number(cell))
    return any(all(is_number(row[column]) for row in rows[1:]) for column in texts)


def _with_header_as_row(rows: Sequence[Row], file_column: str) -> list[Row]:
    """Restores the first row of a table with no header. It came in lower case, and takes the others' spelling."""
    others = [column for column in rows[0] if column != file_column]
    names = {file_column: "file"}
    names |= {column: "class" if len(others) == 1 else f"column {n}" for n, column in enumerate(others, 2)}
    first = {column: next((row[column] for row in rows if row[column].lower() == column), column) for column in names}
    return [{names[column]: cell for column, cell in row.items()} for row in (first, *rows)]


def _with_sets(path: Path, rows: list[Row]) -> list[Row]:
    """Gives the rows a column "set", from their own column of sets or from a table's name such as train.csv."""
    for column in (column for column in SET_COLUMNS if column in rows[0]):
        words = {row[column].lower() for row in rows} - BLANKS
        if words & SET_WORDS.keys():
            if unknown := sorted(words - SET_WORDS.keys()):
                raise UserError(f"{path}: '{column}' must be train, validation or test, not '{unknown[0]}'.")
            return [{**row, "set": SET_WORDS.get(row[column].lower(), "")} for row in rows]
    named = set_in(path.stem)
    return [{"set": named, **row} for row in rows] if named else rows
