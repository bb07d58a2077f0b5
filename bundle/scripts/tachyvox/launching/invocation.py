"""A workflow with a user's settings, checked before torch is imported."""

import gc
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from tachyvox.bundle_files import CONFIG_FILES
from tachyvox.errors import UserError
from tachyvox.formats.documents import read_yaml
from tachyvox.records import Count, convert_given, to_plain
from tachyvox.runs.overrides import is_expression, shipped_config
from tachyvox.settings import INCLUDED_MODEL, Settings, settings_of
from tachyvox.system.signals import deferring_signals, stop_requested
from tachyvox.workflows.request import Request, apply_override, parse_request


@dataclass(frozen=True)
class Invocation:
    """A request, and the arguments with which MONAI runs it."""

    request: Request
    arguments: dict[str, Any]
    processes: int

    @property
    def settings(self) -> Settings:
        return self.request.settings

    @staticmethod
    def of(workflow: str, given: Mapping[str, Any]) -> "Invocation":
        """Checks `given`: settings, overrides of nodes, and perhaps `args_file`, `config_file` and `processes`."""
        values = with_args_file(given)
        processes = convert_given(values.pop("processes", None), Count | None, "processes")
        overlays = convert_given(values.pop("config_file", None), tuple[Path, ...] | None, "config_file") or ()
        config = shipped_config(workflow)
        for overlay in overlays:
            for id, node in _read_mapping(overlay).items():
                apply_override(config, id.lstrip("+"), node)
        for id, node in values.items():
            apply_override(config, id, node)

        def value_of(id: str) -> Any:
            return ... if is_expression(config[id]) and (id == "device" or id not in values) else config[id]

        request = parse_request(config, workflow, value_of)
        settings, is_wired = request.settings, any(id.startswith("trained") for id in request.overrides)
        needs_model = workflow != "training" and not (settings.predictions or is_wired)
        if needs_model and not (settings.model or value_of("model") is ...):
            raise UserError(
                "model is not set: give a run or a bundle as --model RUN. For the hippocampus model that comes with "
                f"tachyvox, give --model {INCLUDED_MODEL}."
            )
        names = [entry.name for entry in settings_of(workflow) if entry.name in values]
        values.update({name: to_plain(getattr(settings, name)) for name in names})  # an absolute path begins with no $
        values["config_file"] = [str(path) for path in (CONFIG_FILES[workflow], *overlays)]
        return Invocation(request, values, processes or len(settings.gpu_ids or [0]))

    @staticmethod
    def rehearsal(given: Mapping[str, Any], command: str) -> "Invocation":
        """Returns train.yaml with `check` or `profile` in the place of training, and without a run's folder."""
        targets = {"training": f"rehearsals.{command}", "setup::run": "stages.rehearsed_run"}
        own = {f"{id}::_target_": f"tachyvox.workflows.{name}" for id, name in targets.items()}
        return Invocation.of("training", {**given, **own})

    def run(self) -> None:
        """Runs the workflow. A failure is reported on screen, and ends in SystemExit with its status and its cause."""
        with deferring_signals():
            import_quickly("torch" if self.processes > 1 else "monai.bundle")
            if self.processes > 1:
                from tachyvox.launching.torchrun import run_in_processes

                run_in_processes(self.request.workflow, self.arguments, self.processes, self.settings.gpu_ids)
            else:
                from tachyvox.launching.here import run_here

                run_here(self.request.workflow, self.arguments)


def with_args_file(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings, with those of their `args_file` where they give none."""
    values = dict(given)
    path = convert_given(values.pop("args_file", None), Path | None, "args_file")
    return {**_read_mapping(path), **values} if path else values


def _read_mapping(path: Path) -> dict[str, Any]:
    content = read_yaml(path) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `setting: value`.")
    return {str(key): value for key, value in content.items()}


def import_quickly(*modules: str) -> None:
    """Imports torch or MONAI in two thirds of the time, and holds an interrupt back, which would leave them broken.

    Their millions of objects live for ever, yet the collector would search them again and again, and at exit.
    """
    is_worth_it = "torch" not in sys.modules and gc.isenabled()
    with deferring_signals(), ExitStack() as stack:
        if is_worth_it:
            gc.disable()
            stack.callback(gc.enable)
            stack.callback(gc.freeze)
        for module in modules:
            import_module(module)
        interrupted = stop_requested.is_set()
    if interrupted and not stop_requested.is_set():  # no workflow around this call is left to answer it
        raise KeyboardInterrupt
