"""Turns an ivadomed configuration into a settings file, and accounts for each of its keys."""

import shlex
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError
from tachyvox.formats.documents import write_yaml
from tachyvox.ivadomed.reasons import reason_for
from tachyvox.ivadomed.rules import RULES
from tachyvox.ivadomed.translation import Translation, printable
from tachyvox.records import to_plain
from tachyvox.settings import parse_settings
from tachyvox.system.atomic import atomic_path

WIDTH = 116
PLACEHOLDERS = {"dataset_dir": ["DATA"], "output_dir": ["--output_dir", "RUN"]}


def import_configuration(source: Path, output: Path) -> str:
    """Writes the settings file, and gives what the user should read."""
    if output.suffix not in (".yaml", ".yml"):
        raise UserError(f"output must end in .yaml, or MONAI will not read it: {output}")
    translation = Translation(source)
    for rule in RULES:
        rule(translation)
    settings = to_plain(translation.settings)
    _require_text(settings, source)
    parse_settings(settings, "training")
    if output.exists():
        raise UserError(f"{output} exists. Remove it, or name another file with --output.")

    missing = [word for name, words in PLACEHOLDERS.items() if name not in settings for word in words]
    command = shlex.join(["tachyvox", "train", *missing, "--args_file", str(output)])
    report = [*_section("No equal here:", _unused(translation)), *_section("Differs:", translation.remarks)]
    used = _section("Translated:", {"": translation.used_keys()})
    with atomic_path(output) as partial:
        write_yaml(partial, settings)
        with partial.open("a", encoding="utf-8") as file:
            file.write("\n")
            for line in [f"Imported from {source}. Train with:", f"  {command}", "", *report, *used]:
                file.write(f"# {printable(line)}".rstrip() + "\n")
    return "\n".join([*map(printable, report), f"Wrote {output}. Train with:", f"  {command}"])


def _unused(translation: Translation) -> dict[str, list[str]]:
    by_reason = defaultdict(list)
    for key, value in translation.unused_leaves():
        by_reason[translation.reasons.get(key) or reason_for(key, value)].append(key)
    return by_reason


def _section(heading: str, keys_by_text: dict[str, list[str]]) -> list[str]:
    lines = [heading]
    for text, keys in keys_by_text.items():
        for indent, paragraph in (("  ", ", ".join(keys)), ("      ", text)):
            wrapped = textwrap.wrap(printable(paragraph), WIDTH - 6, break_long_words=False, break_on_hyphens=False)
            lines += [indent + line for line in wrapped]
    return [*lines, ""] if keys_by_text else []


def _require_text(value: Any, source: Path) -> None:
    """MONAI runs or resolves such text, and has no way to escape it."""
    if isinstance(value, str) and (value.startswith(("$", "@", "%")) or value == "_target_"):
        raise UserError(f"{source}: MONAI would read {value!r} as code, not as text. Rename it.")
    if isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _require_text(item, source)
