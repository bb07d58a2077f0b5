"""What made a result: the command, the versions and the hardware."""

import json
import platform
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Any

import ignite
import monai
import numpy as np
import torch

from tachyvox import __version__
from tachyvox.distributed import Group
from tachyvox.errors import counted
from tachyvox.system.machine import usable_cores
from tachyvox.system.redaction import last_part, without_secrets
from tachyvox.workflows.request import Request


def provenance(verb: str, request: Request, group: Group) -> dict[str, Any]:
    """Returns the command, in its short form, with the versions and the hardware. All processes call it."""
    libraries = {"monai": monai, "torch": torch, "ignite": ignite, "numpy": np}
    versions = {name: str(module.__version__) for name, module in libraries.items()}
    if group.device.type == "cuda":
        versions["cuda"] = str(torch.version.cuda)
    counts = Counter(group.gather(_device_name(group.device)))
    devices = ", ".join(f"{count} × {name}" for name, count in counts.items())
    return {
        "command": _command(verb, request),
        "versions": {"tachyvox": __version__, "python": platform.python_version(), **versions},
        "hardware": {"devices": devices, "cores": usable_cores(), "system": platform.platform()},
    }


def provenance_in_words(made: Mapping[str, Any]) -> dict[str, str]:
    """Returns what `provenance` gave as lines for a page, without absolute paths."""
    hardware = made["hardware"]
    return {
        "Command": shlex.join(map(_without_path, shlex.split(made["command"]))),
        "Versions": ", ".join(f"{name} {version}" for name, version in made["versions"].items()),
        "Hardware": f"{hardware['devices']}; {counted(hardware['cores'], 'core')}; {hardware['system']}",
    }


def _without_path(word: str) -> str:
    """Shortens the absolute paths in a word of a command, which is a value or JSON that holds several."""
    return re.sub(r'"((?:[^"\\]|\\.)*)"', lambda text: f'"{last_part(text[1])}"', last_part(word))


def _command(verb: str, request: Request) -> str:
    given = without_secrets({**request.settings.given(), **request.overrides})
    words = ["tachyvox", verb, *given.pop("dataset_dir", ())]
    for name, value in given.items():
        value = value[0] if name == "model" and len(value) == 1 else value
        words += [f"--{name}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]
    return shlex.join(words).encode("utf-8", "replace").decode()  # a path need not be valid Unicode


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
