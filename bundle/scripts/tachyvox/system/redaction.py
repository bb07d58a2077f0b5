"""Takes passwords and this machine's folders out of text that is stored, or passed on to others."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

HIDDEN = "***"
SECRET_NAME = re.compile(r"(^|[\W_])(password|passwd|secret|token|api_?key|credentials?)$", re.IGNORECASE)
REVISED_REPOSITORY = r"(?<=hf://)[\w.-]+/[\w.-]+@"  # this @ ends no login
URL = re.compile(rf"://((?!{REVISED_REPOSITORY})[^\s?]*@)?(?P<place>[^\s?]*)\S*")


def without_secrets(value: Any) -> Any:
    """Returns plain values less the logins and queries of URLs, and with whatever is named like a password hidden."""
    if isinstance(value, Mapping):
        return {key: HIDDEN if SECRET_NAME.search(str(key)) else without_secrets(one) for key, one in value.items()}
    if isinstance(value, list):
        return [without_secrets(one) for one in value]
    return URL.sub(r"://\g<place>", value) if isinstance(value, str) else value


def without_folders(text: str, roots: Sequence[Path]) -> str:
    """Returns a message with the paths in it made relative to the datasets."""
    for root in roots:
        text = text.replace(f"{root if root.is_dir() else root.parent}{os.sep}", "")
    return text


def last_part(location: str) -> str:
    """Returns an absolute path's own name, and any other text as it is. Pages are passed on to others."""
    return Path(location).name if Path(location).is_absolute() else location
