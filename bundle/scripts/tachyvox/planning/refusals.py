"""Words the cases that the survey refused, a paragraph for each cause."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from tachyvox.case import Case
from tachyvox.errors import UserError, listing

PLACE = "\0"


def require_none(refused: Mapping[Case, str]) -> None:
    if refused:
        heading = f"The survey found {len(refused)} case(s) that cannot be used. Replace or remove their files."
        raise UserError("\n".join([heading, *_by_cause(refused)]))


def _by_cause(refused: Mapping[Case, str]) -> Iterator[str]:
    """Messages have one cause if they differ only in their file and their numbers."""
    causes: dict[str, dict[str, str]] = defaultdict(dict)
    for case, message in refused.items():
        culprit = _culprit(case, message)
        template = message.replace(culprit, PLACE, 1)
        causes[re.sub(r"[\d.]*\d", "", template)][culprit] = template
    for templates in causes.values():
        messages = [template.replace(PLACE, culprit) for culprit, template in templates.items()]
        first = next(iter(templates.values()))
        if len(templates) == 1:
            yield messages[0]
        elif set(templates.values()) == {first} and PLACE in first:
            heading = first.replace(PLACE, f"each of these {len(templates)}")
            yield listing(heading[0].upper() + heading[1:], templates)
        else:
            yield listing(f"{len(messages)} of one kind:", messages)


def _culprit(case: Case, message: str) -> str:
    sources = (*case.images, *(source for raters in case.labels for source in raters))
    named = (str(path) for source in sources for path in (source.path, *source.series) if str(path) in message)
    return max(named, key=len, default=case.name)
