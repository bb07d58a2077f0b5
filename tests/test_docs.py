import re
from dataclasses import fields
from pathlib import Path

from tachyvox.settings import Settings

ROOT = Path(__file__).parents[1]
COMMANDS = {"training": "train", "inference": "predict", "evaluation": "evaluate"}


def row(entry):
    default = "" if entry.default is None else f"`{str(entry.default).lower()}`"
    commands = (
        "all" if len(entry.metadata["workflows"]) == 3 else ", ".join(map(COMMANDS.get, entry.metadata["workflows"]))
    )
    return f"| `{entry.name}` | {default} | {commands} | {entry.metadata['meaning']} |"


def test_the_reference_has_every_setting_as_the_code_describes_it():
    documented = [line for line in (ROOT / "docs" / "settings.md").read_text().splitlines() if line.startswith("| `")]
    assert sorted(documented) == sorted(map(row, fields(Settings)))


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", ROOT / "bundle" / "models" / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / name if name else page).read_text(errors="replace")
            headings = [
                re.sub(r"[^\w-]", "", title.lower().replace(" ", "-"))
                for title in re.findall(r"^#+ (.+)", target, re.MULTILINE)
            ]
            assert not anchor or anchor in headings, f"{page.name} links to {name}#{anchor}"
