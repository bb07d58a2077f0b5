import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

import tachyvox
from tachyvox.settings import Settings

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
COMMANDS = {"training": "train", "inference": "predict", "evaluation": "evaluate"}


def row(entry):
    default = "" if entry.default is None else f"`{str(entry.default).lower()}`"
    commands = (
        "all" if len(entry.metadata["workflows"]) == 3 else ", ".join(map(COMMANDS.get, entry.metadata["workflows"]))
    )
    return f"| `{entry.name}` | {default} | {commands} | {entry.metadata['meaning']} |"


def links(page):
    """Returns the file name and the anchor of each link that stays within the repository."""
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


def github_anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


def test_the_reference_has_every_setting_as_the_code_describes_it():
    lines = (DOCS / "reference" / "settings.md").read_text().splitlines()
    assert sorted(line for line in lines if line.startswith("| `")) == sorted(map(row, fields(Settings)))


def test_every_link_works_on_github():
    """MkDocs checks neither the notebooks nor the pages outside docs/, and it has its own rule for anchors."""
    outside = [*ROOT.glob("*.md"), *ROOT.glob("bundle/**/*.md"), *ROOT.glob("benchmarks/**/*.md")]
    for page in [*outside, *DOCS.rglob("*.md"), *DOCS.glob("*/*.ipynb")]:
        for name, anchor in links(page):
            target = page.parent / name if name else page
            assert target.is_file(), f"{page} links to {name}"
            assert not anchor or anchor in github_anchors(target), f"{page} links to {name}#{anchor}"


@pytest.mark.parametrize("contents", [ROOT / "README.md", DOCS / "index.md"], ids=["readme", "index"])
def test_the_tables_of_contents_list_every_page(contents):
    listed = {contents.parent / name for name, _ in links(contents)}
    assert set(DOCS.glob("*/*.md")) - listed == set()


@pytest.mark.parametrize(
    ("page", "text", "complaint"),
    [
        ("index.md", "[gone](gone.md)", "gone.md"),
        ("index.md", "[gone](reference/settings.md#gone)", "#gone"),
        ("unlisted.md", "# Unlisted", "unlisted.md"),
    ],
    ids=["link", "anchor", "navigation"],
)
def test_a_fault_fails_the_build_of_the_manual(tmp_path, page, text, complaint):
    shutil.copytree(DOCS, tmp_path / "docs")
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)
    with (tmp_path / "docs" / page).open("a") as file:
        file.write(f"\n{text}\n")
    build = subprocess.run([sys.executable, "-m", "mkdocs", "build"], cwd=tmp_path, capture_output=True, text=True)
    assert build.returncode == 1
    assert complaint in build.stderr and "1 warnings in strict mode" in build.stdout + build.stderr


def test_the_citation_names_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == tachyvox.__version__
