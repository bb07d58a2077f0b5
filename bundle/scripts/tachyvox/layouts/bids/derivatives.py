"""Names and describes results for BIDS input, so that they form a derivatives dataset."""

import csv
import io
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from tachyvox import __version__
from tachyvox.case import Case
from tachyvox.errors import UserError
from tachyvox.formats.documents import read_json
from tachyvox.formats.tables import read_rows
from tachyvox.layouts.bids.names import DESC_JOINER, compose, parse
from tachyvox.outputs import Outputs
from tachyvox.system.atomic import write_json, write_text

PIPELINE = "tachyvox"
BIDS_VERSION = "1.10.1"


def derivative_path(case: Case, suffix: str, label: str | None = None, desc: str | None = None) -> PurePosixPath:
    """Where a result goes below the output folder, without extension. `suffix` is dseg, mask or probseg.

    The image's contrast moves into `desc-`: sub-01_run-2_T2w gives sub-01_run-2_label-cord_desc-T2w_mask.
    """
    path = PurePosixPath(case.name)
    source = parse(path.name)
    entities = {**source.entities, "desc": source.derived_desc}
    if label is not None:
        entities["label"] = _entity_value(label)
    if desc is not None:
        entities["desc"] += DESC_JOINER + _entity_value(desc)
    return path.with_name(compose(entities, suffix))


def describe_derivatives(outputs: Outputs, labels: Mapping[int, str]) -> None:
    """Writes dataset_description.json and, when there are `labels` to name, dseg.tsv. What was added to them stays."""
    path, table = outputs.folder / "dataset_description.json", outputs.folder / "dseg.tsv"
    if path.is_symlink() or (path.exists() and not _generated_here(path)):
        raise UserError(
            f"output_dir {outputs.folder} is a dataset that {PIPELINE} did not make. "
            f"Choose a folder of its own, such as derivatives/{PIPELINE}."
        )
    description = {
        "Name": f"{PIPELINE} predictions",
        "BIDSVersion": BIDS_VERSION,
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": PIPELINE, "Version": __version__}],
    }
    listed = {(row.get("index"), row.get("name")) for row in read_rows(table)} if table.exists() else set()
    with outputs.writing() as folder:
        if not path.exists():
            write_json(folder / path.name, description)
        if not listed >= {(str(value), name) for value, name in labels.items()}:
            text = io.StringIO()
            csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
                [("index", "name"), *sorted(labels.items())]
            )
            write_text(folder / table.name, text.getvalue())


def _generated_here(path: Path) -> bool:
    match read_json(path):
        case {"GeneratedBy": [{"Name": name}, *_]}:
            return bool(name == PIPELINE)
    return False


def _entity_value(text: str) -> str:
    """Letters and digits only, with the words kept apart: "left lung" gives leftLung, and "C1-2" gives C1+2."""
    text = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    text = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):x}", text)
    text = re.sub(r"(?<=[0-9])[\W_]+(?=[0-9])", "+", text)
    first, *others = re.findall(r"[A-Za-z0-9+]+", text) or ["x" + text.encode().hex()]
    return first + "".join(word[0].upper() + word[1:] for word in others)
