"""The text of --help, from the table of settings."""

import textwrap

from tachyvox.records import describe, field_types
from tachyvox.settings import Settings, settings_of

WIDTH = 100
OVERRIDES = (
    "Any node of the workflow's YAML can be overridden too, such as --loss, --network_def or --optimizer#lr. "
    "--args_file FILE reads settings from a YAML or JSON file."
)


def workflow_help(workflow: str, usage: str, more: str = "") -> str:
    lines = [f"Usage: {usage} [--SETTING VALUE ...]", *(["", textwrap.fill(more, WIDTH)] if more else [])]
    entries = settings_of(workflow)
    for tasks in dict.fromkeys(entry.metadata["tasks"] for entry in entries):
        lines += ["", f"Settings for {' and '.join(tasks)}:" if tasks else "Settings:"]
        for entry in (entry for entry in entries if entry.metadata["tasks"] == tasks):
            default = "" if entry.default is None else f"; default {str(entry.default).lower()}"
            lines.append(f"  --{entry.name}  ({describe(field_types(Settings)[entry.name])}{default})")
            lines += textwrap.wrap(entry.metadata["meaning"], WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join([*lines, "", textwrap.fill(OVERRIDES, WIDTH)])
