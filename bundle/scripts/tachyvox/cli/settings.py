"""Turns the short form of the command line into a workflow's settings and overrides."""

from collections.abc import Mapping, Sequence
from typing import Any

from fire.parser import DefaultParseValue

from tachyvox.errors import UserError
from tachyvox.records import field_types
from tachyvox.settings import Settings


def given_values(positional: Sequence[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A setting stays text, as its type decides what it means. A node's value is read as MONAI's command reads it."""
    typed = {*field_types(Settings), "args_file"}
    values = {name: text if name in typed or text is True else DefaultParseValue(text) for name, text in flags.items()}
    if positional and "dataset_dir" in flags:
        raise UserError(f"Both --dataset_dir and {positional[0]} name the data; give one.")
    return {**values, "dataset_dir": list(positional)} if positional else values
