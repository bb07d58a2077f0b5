"""Runs a workflow's nodes, and ends it with a status and a few lines instead of a traceback."""

import logging
import os
import traceback
from contextlib import closing
from typing import Any, NoReturn

from monai.bundle import ConfigParser

from tachyvox.distributed import Group
from tachyvox.distributed.devices import describe_device
from tachyvox.distributed.lifeline import INTERRUPTION, Failure, record_outcome
from tachyvox.distributed.startup import own_rank
from tachyvox.errors import (
    BAD_INPUT_STATUS,
    INTERRUPTED_STATUS,
    MEMORY_ADVICE,
    Interrupted,
    UserError,
    causes,
    user_error_in,
)
from tachyvox.system.logs import logging_of_process
from tachyvox.system.signals import deferring_signals
from tachyvox.workflows.config import calling

logger = logging.getLogger(__name__)

MEMORY_SIGNS = ("out of memory", "can't allocate memory", "killed by signal: killed")  # the last, of a loader worker


def run(engine: str) -> dict[str, Any]:
    """Builds `request`, `group` and `job`, runs the node `engine`, and gives the job's result in every process.

    It exits through SystemExit, the only exception that MONAI does not wrap. The cause is chained to it.
    """
    parser = calling(ConfigParser)
    assert parser is not None, "only a MONAI config can call this"
    group = None
    with logging_of_process(own_rank()), deferring_signals():
        try:
            request = parser.get_parsed_content("request")
            group = parser.get_parsed_content("group")
            _announce_devices(group)
            with closing(parser.get_parsed_content("job")) as job:
                if job.result is None:
                    job.check_nodes()
                    for id in request.overrides:
                        _build_override(parser, id)
                    job.run(parser.get_parsed_content(engine))
        except (Exception, KeyboardInterrupt) as error:
            _exit(error, group)
        group.leave()
    return dict(job.result)


def _announce_devices(group: Group) -> None:
    devices = group.gather(f"{describe_device(group.device)}, pid {os.getpid()}")
    for rank, device in enumerate(devices if group.is_rank_zero else []):
        logger.info("Process %d of %d: %s.", rank, group.size, device)


def _build_override(parser: ConfigParser, id: str) -> None:
    try:
        parser.get_parsed_content(id)
    except (RuntimeError, ValueError, KeyError, SyntaxError) as error:
        *_, root = causes(error)
        if isinstance(root, UserError | Interrupted) or user_error_in(error):
            raise
        raise UserError(f"The override of {id} cannot be built: {type(root).__name__}: {root}") from error


def _exit(error: BaseException, group: Group | None) -> NoReturn:
    *_, root = causes(error)
    if isinstance(root, Interrupted):  # all processes have agreed on it
        if group is None or group.is_rank_zero:
            logger.warning(INTERRUPTION.message)
        record_outcome(INTERRUPTION)
        if group is not None:
            group.leave()
        raise SystemExit(INTERRUPTED_STATUS) from root
    failure, details = _explain(error, root)
    if group is not None and group.lifeline is not None:
        group.lifeline.fail(failure, details)
    logger.error("%s%s", details, failure.message)
    record_outcome(failure)
    raise SystemExit(failure.status) from user_error_in(error) or root


def _explain(error: BaseException, root: BaseException) -> tuple[Failure, str]:
    """The failure, and a traceback if the cause is not the user's."""
    if problem := user_error_in(error):
        return Failure(BAD_INPUT_STATUS, str(problem)), ""
    if isinstance(root, KeyboardInterrupt):
        return Failure(INTERRUPTED_STATUS, "Stopped at once. Repeat the command to continue from what was saved."), ""
    cause = f"{type(root).__name__}: {root}".strip()
    if isinstance(root, MemoryError) or any(sign in cause.lower() for sign in MEMORY_SIGNS):
        return Failure(1, f"Out of memory; {MEMORY_ADVICE}\n  {cause.splitlines()[0][:300]}"), ""
    return Failure(1, cause), "".join(traceback.format_exception(root)[:-1])
