"""What surrounds every workflow: its log, its signals, and an end with a status and a few lines, not a traceback."""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tachyvox.distributed import Group
from tachyvox.distributed.devices import describe_device
from tachyvox.distributed.lifeline import INTERRUPTION, Failure, record_outcome
from tachyvox.distributed.startup import own_rank
from tachyvox.errors import BAD_INPUT_STATUS, INTERRUPTED_STATUS, MEMORY_ADVICE, Interrupted, causes, user_error_in
from tachyvox.system.logs import logging_of_process
from tachyvox.system.signals import deferring_signals
from tachyvox.workflows.config import Nodes

logger = logging.getLogger(__name__)

MEMORY_SIGNS = ("out of memory", "can't allocate memory", "killed by signal: killed")  # the last, of a loader worker


@contextmanager
def running() -> Iterator[Nodes]:
    """Yields the nodes of the running config, once its request is checked and its processes have met.

    A failure leaves through SystemExit, the only exception that MONAI does not wrap. The cause is chained to it.
    """
    node, group = Nodes.running(), None
    with logging_of_process(own_rank()), deferring_signals():
        try:
            node.check_overrides(node("request"))
            group = node("group")
            devices = group.gather(f"{describe_device(group.device)}, pid {os.getpid()}")
            for rank, device in enumerate(devices if group.is_rank_zero else []):
                logger.info("Process %d of %d: %s.", rank, group.size, device)
            yield node
        except (Exception, KeyboardInterrupt) as error:
            _exit(error, group)
        group.leave()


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
    """Returns the failure, and a traceback if the cause is not the user's."""
    if problem := user_error_in(error):
        return Failure(BAD_INPUT_STATUS, str(problem)), ""
    if isinstance(root, KeyboardInterrupt):
        return Failure(INTERRUPTED_STATUS, "Stopped at once. Repeat the command to continue from what was saved."), ""
    cause = f"{type(root).__name__}: {root}".strip()
    if isinstance(root, MemoryError) or any(sign in cause.lower() for sign in MEMORY_SIGNS):
        return Failure(1, f"Out of memory; {MEMORY_ADVICE}\n  {cause.splitlines()[0][:300]}"), ""
    return Failure(1, cause), "".join(traceback.format_exception(root)[:-1])
