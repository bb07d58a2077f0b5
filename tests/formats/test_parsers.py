"""Whatever a file holds, our parsers give a result or a UserError. The damage is drawn from a seed."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import dicom_series as dicom
import volume_files as volumes
from ivadomed_configs import SOFTSEG
from kspace_files import HEADER
from tachyvox.bundle_files import BUNDLE_ROOT
from tachyvox.case import Case
from tachyvox.data.split import read_split
from tachyvox.errors import UserError
from tachyvox.formats.documents import read_json, read_yaml
from tachyvox.formats.fastmri import parse_encoding
from tachyvox.formats.images import read_labels
from tachyvox.formats.listing import find_images
from tachyvox.formats.refusal import reading
from tachyvox.formats.tables import read_rows, write_rows
from tachyvox.ivadomed import import_configuration
from tachyvox.layouts.bids.files import compose, parse
from tachyvox.layouts.dataset_json import read_description
from tachyvox.plan import Plan
from tachyvox.records import convert, field_types
from tachyvox.settings import Settings
from tachyvox.tasks.segmentation.plan import SegmentationPlan
from tiff_files import IMAGEJ, PAGES, stack

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
ODD_TEXT = (
    "",
    " ",
    "x",
    "0",
    "-1",
    "1e999",
    "nan",
    "²",
    "~nobody-here/a",
    "a\0b",
    "\ud800",
    "9" * 5000,
    "[a",
    "{a",
    "a=b",
)
ODD_VALUES = (
    *ODD_TEXT,
    None,
    True,
    0,
    -1,
    1.5,
    10**400,
    float("nan"),
    [],
    [[]],
    [None],
    ["a", 1],
    {},
    {"a": {}},
    {"0": 0},
)
PIECES = (*b"\"',;\t\n:[]{}&*!%#-=09e <>/\0\xff", *b"\n\n  ")
PLAN = (BUNDLE_ROOT / "models" / "plan.yaml").read_text()
DESCRIPTIONS = [
    {"modality": {"0": "CT"}, "labels": {"0": "background", "1": "a"}, "training": [{"image": "a", "label": "b"}]},
    {
        "channel_names": {"0": "T1", "1": "T2"},
        "labels": {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3},
        "regions_class_order": [1, 2],
        "dataset": {"a": {"images": ["a"], "label": "b"}},
    },
]


def damaged(content, count, reach=None):
    """Copies of the bytes with a few changed, added or dropped, within the first `reach`."""
    draw = random.Random(0)
    for _ in range(count):
        changed = bytearray(content)
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(reach or len(content))
            changed[at : at + draw.choice((0, 1, 1, 1, 4))] = draw.choices(PIECES, k=draw.choice((0, 1, 1, 1, 2)))
        yield bytes(changed)


def places(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from places(node[key], (*path, key))


def with_odd_values(document, count):
    """Copies of the document with one node replaced."""
    choices = [(path, value) for path in places([document]) if path for value in ODD_VALUES]
    for (*parents, last), value in random.Random(0).sample(choices, min(count, len(choices))):
        node = holder = copy.deepcopy([document])
        for key in parents:
            node = node[key]
        node[last] = value
        yield holder[0]


def assert_read_or_refused(read, path, contents):
    outcomes = set()
    for content in contents:
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        try:
            read(path)
            outcomes.add("read")
        except UserError as error:
            assert str(path.parent) in str(error) or read in (read_plan, import_ivadomed), error
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}  # else the damage misses the parser, or never lets it get far


def read_plan(path):
    convert(Plan.from_plain(read_json(path), str(path)).recipe, SegmentationPlan, "recipe")


def import_ivadomed(path):
    path.with_suffix(".yaml").unlink(missing_ok=True)
    import_configuration(path, path.with_suffix(".yaml"))


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (read_rows, 'id;site;age\n007;"a; b";1,5\n8;c;\n'),
        (read_json, json.dumps(DESCRIPTIONS)),
        (read_yaml, "a: &a {b: [1, 1e-4, 010, 2020-01-01]}\nc:\n  <<: *a\n  d: !!int 3\n"),
    ],
    ids=["table", "json", "yaml"],
)
def test_damaged_text(tmp_path, read, text):
    assert_read_or_refused(read, tmp_path / "a", damaged(text.encode(), 300))


@pytest.mark.parametrize("description", DESCRIPTIONS, ids=["decathlon", "nnunet"])
def test_odd_descriptions(tmp_path, description):
    documents = with_odd_values(description, 500)
    assert_read_or_refused(lambda path: read_description(path.parent), tmp_path / "dataset.json", documents)


def test_odd_splits(tmp_path):
    cases, splits = [Case(name, name, ()) for name in "ab"], [{"train": ["a"], "val": ["b"]}]
    assert_read_or_refused(lambda path: read_split(path, cases, 0), tmp_path / "a", with_odd_values(splits, 200))


def test_odd_plans(tmp_path):
    assert_read_or_refused(read_plan, tmp_path / "a", with_odd_values(yaml.safe_load(PLAN), 250))


def test_odd_ivadomed_configurations(tmp_path):
    assert_read_or_refused(import_ivadomed, tmp_path / "a.json", with_odd_values(SOFTSEG, 150))


def test_odd_settings():
    for name, kind in field_types(Settings).items():
        for value in ODD_VALUES:
            try:
                converted = convert(value, kind, name)
            except UserError as error:
                assert name in str(error)
            else:
                assert convert(converted, kind, name) == converted


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.nii", "a.mgh", "a.nrrd", "a.nhdr", "a.mha", "a.mhd", "a.dcm", "a.tif"])
def test_damaged_headers(tmp_path, name):
    path, reach = tmp_path / name, {"a.mgh": 90, "a.dcm": 700}.get(name, 330)
    if name == "a.dcm":
        dicom.save(path, dicom.STORED, ImagePositionPatient=[0, 0, 0], PixelSpacing=[1, 2], RescaleSlope=2)
    elif name == "a.tif":
        stack(path, PAGES, IMAGEJ.format("slices=6"))
    else:
        volumes.save(path)
    content = path.read_bytes()

    def read(path):
        for source in find_images(path).values():
            assert np.isfinite(read_labels(source).affine).all()

    assert_read_or_refused(read, path, damaged(content, 80, min(reach, len(content))))


def test_damaged_ismrmrd_headers(tmp_path):
    def read(path):
        with reading(path):
            encoding = parse_encoding(path.read_bytes(), 32, 32)
        first, end = encoding.padding or (0, 32)
        assert 0 <= first < end <= 32 and min(encoding.image_shape or [1]) > 0

    assert_read_or_refused(read, tmp_path / "a", damaged(HEADER.format(32, 32, 16, 16, 8, 8, 27, 14).encode(), 300))


@seeded
@given(st.text("sub-_1T.", max_size=20))
def test_any_bids_name_is_parsed_and_comes_back(stem):
    name = parse(stem)
    assert parse(compose(name.entities, name.suffix)) == name


@seeded
@given(
    cells=st.lists(
        st.tuples(*[st.text("a1'\"=+,;\t\né ", min_size=1).map("{}x".format).map(str.strip)] * 2), min_size=1
    )
)
def test_any_table_that_is_written_is_read_back(tmp_path_factory, cells):
    path, table = Path(tmp_path_factory.getbasetemp(), "table.csv"), [{"a": a, "b": b} for a, b in cells]
    write_rows(path, table)
    assert read_rows(path) == table
