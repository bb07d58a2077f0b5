"""Runs one tracker's process. It answers each line of JSON with one: null, or why it has failed."""

import json
import os
import queue
import re
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote

from tachyvox.trackers.services import SERVICES, TrackedRun

SECRET_NAME = re.compile("KEY|TOKEN|PASSWORD|SECRET")
ADDRESS = re.compile(r"\S*(://|@|\?\S+=)\S*")
SHORTEST_SECRET = 4  # variables such as KEYTIMEOUT=1 are no secrets


def without_credentials(text: str) -> str:
    """Returns an error's text with secrets and addresses hidden. Libraries quote those, and servers' replies."""
    secrets = [value for name, value in os.environ.items() if SECRET_NAME.search(name.upper())]
    for value in os.environ.values():
        if login := re.search("://(.+)@", value):
            secrets += [*login[1].split(":", 1), *unquote(login[1]).split(":", 1)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "[hidden]")
    return ADDRESS.sub("[address]", text)


def serve(name: str) -> NoReturn:
    """Passes the messages on standard input to the named tracker, and exits after the last or on an error."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the library prints is no answer
    messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[messages], daemon=True).start()
    try:
        opening = messages.get()
        service = SERVICES[name](TrackedRun(opening["id"], Path(opening["folder"]), opening["parameters"]))
        print("null", file=answers)
        while "ending" not in (message := messages.get()):
            if message["epoch"] > service.last_epoch:
                service.log(**message)
            print("null", file=answers)
        service.close(**message)
        print("null", file=answers)
    except Exception as error:
        cause = without_credentials(f"{type(error).__name__}: {error}")
        print(json.dumps(" ".join(cause.split())[:300]), file=answers)
    os._exit(0)  # the libraries' exit hooks wait for their servers


def _listen(messages: queue.SimpleQueue[dict[str, Any]]) -> NoReturn:
    try:
        for line in sys.stdin:
            messages.put(json.loads(line))
    finally:
        os._exit(1)  # training was killed; even a tracker that hangs goes with it


if __name__ == "__main__":
    serve(sys.argv[1])
