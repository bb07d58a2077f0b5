"""Runs a workflow's YAML file in this process, or builds some of its nodes."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from configparser import ConfigParser as IniParser
from contextlib import contextmanager
from typing import Any

from monai.bundle import ConfigWorkflow, create_workflow

from tachyvox.bundle_files import BUNDLE_ROOT
from tachyvox.errors import causes, user_error_in
from tachyvox.launching.restoring import process_restored
from tachyvox.system.logs import log_levels
from tachyvox.workflows.config import Nodes


def run_here(workflow: str, arguments: Mapping[str, Any]) -> None:
    """Runs a workflow in this process."""
    with _opened(workflow, arguments) as config:
        config.run()
        config.finalize()


@contextmanager
def nodes_of(workflow: str, arguments: Mapping[str, Any]) -> Iterator[Callable[[str], Any]]:
    """Yields a function that builds the node with an id. It raises a failure's cause, which MONAI wraps."""

    def node(id: str) -> Any:
        try:
            return config.parser.get_parsed_content(id)
        except RuntimeError as error:
            *_, root = causes(error)
            raise user_error_in(error) or root from None

    with _opened(workflow, arguments) as config:
        Nodes(config.parser).check_overrides(node("request"))
        yield node


@contextmanager
def _opened(workflow: str, arguments: Mapping[str, Any]) -> Iterator[ConfigWorkflow]:
    with process_restored(), log_levels(_levels_of_other_packages()):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "parsing config_file")  # MONAI's caution about configs from strangers
            config = create_workflow(run_id=workflow, logging_file=False, **arguments)
        yield config


def _levels_of_other_packages() -> dict[str, str]:
    """Returns the levels in logging.conf. MONAI would apply all of it, which closes every handler of the process."""
    file = IniParser(interpolation=None)
    file.read(BUNDLE_ROOT / "configs" / "logging.conf", encoding="utf-8")
    levels = {part["qualname"]: part["level"] for part in file.values() if "qualname" in part}
    del levels["tachyvox"]
    return {**levels, "monai.bundle.workflows": "ERROR"}  # it warns that the file is skipped
