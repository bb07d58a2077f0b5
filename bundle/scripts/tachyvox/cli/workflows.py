"""Runs a workflow's YAML file from the short form of the command line."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fire.parser import DefaultParseValue

from tachyvox.bundle_files import CONFIG_FILES
from tachyvox.errors import UserError
from tachyvox.formats.documents import read_yaml
from tachyvox.records import Count, convert, to_plain
from tachyvox.settings import parse_settings, settings_of
from tachyvox.signals import deferring_signals
from tachyvox.workflows.overrides import apply_override, refuse_unknown_ids, shipped_config


def run_workflow(workflow: str, positional: Sequence[str], flags: Mapping[str, str]) -> None:
    names = {entry.name for entry in settings_of(workflow)}
    values = _read_mapping(convert(flags["args_file"], Path, "args_file")) if "args_file" in flags else {}
    values.update(
        {
            name: text if name in names else DefaultParseValue(text)
            for name, text in flags.items()
            if name != "args_file"
        }
    )
    if positional and "dataset_dir" in flags:
        raise UserError(f"Both --dataset_dir and {positional[0]} name the data; give one.")
    if positional:
        values["dataset_dir"] = list(positional)
    processes = convert(values.pop("processes", None), Count | None, "processes")
    overlays = convert(values.pop("config_file", ()), tuple[Path, ...], "config_file")

    config = shipped_config(workflow)
    for overlay in overlays:
        for id, node in _read_mapping(overlay).items():
            apply_override(config, id.lstrip("+"), node)
    for id, node in values.items():
        apply_override(config, id, node)
    refuse_unknown_ids(config, shipped_config(workflow))
    own = {name: value for name, value in values.items() if name in names}
    settings = parse_settings(own, workflow)
    values.update({name: to_plain(getattr(settings, name)) for name in own})  # absolute paths begin with no $ or @
    values["config_file"] = [str(path) for path in (CONFIG_FILES[workflow], *overlays)]

    processes = processes or len(settings.gpu_ids or [0])
    with deferring_signals():
        if processes > 1:
            from tachyvox.cli.launch import launch

            launch(workflow, values, processes, settings.gpu_ids)
        else:
            _run_here(workflow, values)


def _read_mapping(path: Path) -> dict[str, Any]:
    content = read_yaml(path) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `setting: value`.")
    return {str(key): value for key, value in content.items()}


def _run_here(workflow: str, values: dict[str, Any]) -> None:
    import monai.bundle

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "parsing config_file")  # MONAI's caution about configs from strangers
        monai.bundle.run(workflow, **values)
