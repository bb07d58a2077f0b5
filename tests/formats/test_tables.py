import numpy as np
import pytest

from tachyvox.errors import UserError
from tachyvox.formats.documents import read_json, read_yaml, write_yaml
from tachyvox.formats.tables import read_rows, write_rows
from yaml_aliases import DOUBLING


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        'id,site,age\n007,"é, b",\n',
        "\ufeffID ; Site;AGE;;\r\n;;;;\r\n007;é, b;;;\r\n\r\n",
        "\nid\tsite\tage\r007\té, b\r",
        "id\tsite\tage\n007\té, b\t\n",
        "sep=|\nid|site|age\n007|é, b|",
        "Patients, as exported\n# in May\n\nid;site;age\n007;é, b;\n;;",
        '"id", "site", "age"\n"007", "é, b", ""',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    assert read_rows(saved(tmp_path / "a.csv", text)) == [{"id": "007", "site": "é, b", "age": ""}]


def test_a_table_of_one_column_or_with_an_unnamed_index_keeps_its_header(tmp_path):
    assert read_rows(saved(tmp_path / "a.csv", "file\na;b\nc")) == [{"file": "a;b"}, {"file": "c"}]
    assert read_rows(saved(tmp_path / "a.csv", ",file\n0,a\n1,b")) == [{"file": "a"}, {"file": "b"}]


def test_written_rows_keep_precision_and_text(tmp_path):
    rows = [
        {"case": "=1+1", "dice": np.float64(1 / 3)},
        {"case": "'-a,b", "dice": np.nan, "n": -2},
        {"n": None, "case": "x"},
    ]
    write_rows(tmp_path / "a.csv", rows)
    assert (tmp_path / "a.csv").read_text() == "case,dice,n\n'=1+1,0.3333333333333333,\n\"''-a,b\",,-2\nx,,\n"
    assert [row["case"] for row in read_rows(tmp_path / "a.csv")] == ["=1+1", "'-a,b", "x"]


def test_yaml_means_what_it_says_and_comes_back(tmp_path):
    content = read_yaml(saved(tmp_path / "a.yaml", "\ufeffrate: 1e-4\nid: 010\nname: '1e3'\nb: &b [1, 2]\na: *b"))
    assert content == {"rate": 1e-4, "id": "010", "name": "1e3", "b": [1, 2], "a": [1, 2]}
    write_yaml(tmp_path / "b.yaml", content)
    assert (tmp_path / "b.yaml").read_text() == "rate: 0.0001\nid: '010'\nname: '1e3'\nb: [1, 2]\na: [1, 2]\n"
    merged = read_yaml(saved(tmp_path / "c.yaml", "a: &a {x: 1}\nb: &b {<<: *a, x: 2020-01-02}\nc: {<<: *b}"))
    assert merged["c"] == {"x": "2020-01-02"}
    assert read_json(saved(tmp_path / "a.json", '\ufeff{"a": [1]}')) == {"a": [1]}


REFUSED = {
    "line 2 has 3 cells": (read_rows, "a,b\n1,2,3"),
    "quotation": (read_rows, 'a,b\n"1,2\n3,4'),
    "'a' appears twice": (read_rows, "a,A\n1,2"),
    "UTF-8": (read_rows, "a\né".encode("utf-16")),
    "empty": (read_rows, ""),
    "line 2: Expecting": (read_json, '{"a": 1,\n"b"}'),
    "nested": (read_json, "[" * 10**6),
    "deeper": (read_json, "[" * 100 + "]" * 100),
    "line 2: ": (read_yaml, "a: 1\n\tb: 2"),
    "64 levels": (read_yaml, "[" * 100 + "]" * 100),
    "nest": (read_yaml, "[" * 10**6),
    "aliases": (read_yaml, DOUBLING),
    "aliases stand": (read_yaml, "&a [*a]"),
    "line 1: 'a' appears twice, with": (read_yaml, "a: 1\nb: 2\na: 3"),
    "'b' appears twice": (read_json, '{"a": 1, "a": 1, "b": 1, "b": 2}'),
    "python/tuple": (read_yaml, "!!python/tuple [1]"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_files_are_refused_with_their_cause(tmp_path, cause):
    read, content = REFUSED[cause]
    with pytest.raises(UserError, match=f"bad.txt: .*{cause}"):
        read(saved(tmp_path / "bad.txt", content))


def test_a_file_over_the_size_limit_is_refused(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(65 * 2**20)
    with pytest.raises(UserError, match="limit of 64 MB"):
        read_json(tmp_path / "a.json")
