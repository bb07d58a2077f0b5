"""The errors that end a command without a traceback, and the wording that they share."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from difflib import get_close_matches

listed_at_most: ContextVar[int | None] = ContextVar("listed_at_most", default=20)
BAD_INPUT_STATUS = 2
INTERRUPTED_STATUS = 75  # EX_TEMPFAIL: try again
MEMORY_ADVICE = (
    "for training, try --recompute true; for segmentation then --accumulation 2 or a smaller patch_size; "
    "then --parallel model on several devices."
)


class UserError(Exception):
    """Bad input or settings. The message names the file or setting, and the cause."""


class Interrupted(Exception):
    """A signal asked the run to stop, and repeating the command continues it."""


def listing(heading: str, lines: Iterable[str]) -> str:
    """Returns a heading over indented lines, cut short when there are many."""
    lines = list(lines)
    shown = lines[: listed_at_most.get()]
    if len(lines) > len(shown):
        shown.append(f"... and {len(lines) - len(shown)} more")
    return "\n  ".join([heading, *shown])


def counted(count: float | str, noun: str, plural: str = "") -> str:
    """Returns "1 case" or "15 cases". Give `plural` where an added s does not make it."""
    number = f"{count:g}" if isinstance(count, float) else str(count)
    return f"{number} {noun if number == '1' else plural or noun + 's'}"


def require_all(*checks: Callable[[], object]) -> None:
    """Runs every check, and refuses once for all that fail: one problem must not hide the next."""
    problems = []
    for check in checks:
        try:
            check()
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))


def suggestion(name: str, valid: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest valid name, or all of them when none is near."""
    valid = sorted(valid)
    nearest = get_close_matches(name, valid, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Valid names: {', '.join(valid)}."


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and those behind it. MONAI wraps whatever a component or a transform raises."""
    while error is not None:
        yield error
        error = error.__cause__


def user_error_in(error: BaseException) -> UserError | None:
    """Returns the UserError that an error is or was caused by; None if there is none."""
    return next((cause for cause in causes(error) if isinstance(cause, UserError)), None)
