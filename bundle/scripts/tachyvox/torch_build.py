"""Finds the build of torch that this machine's NVIDIA driver and cards can run.

`make install` runs this module before anything is installed, so it uses only the standard library. It prints pip's
arguments for that build, or nothing on a machine without a card.
"""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

QUERY = ("--query-gpu=driver_version,compute_cap,name", "--format=csv,noheader")


@dataclass(frozen=True)
class Card:
    """An NVIDIA GPU, as its driver lists it."""

    name: str
    driver: int = 0  # its major version; 0 if it is too old to tell the capability
    capability: float = 0.0


@dataclass(frozen=True)
class Build:
    """A release of torch for one version of CUDA."""

    version: str
    cuda: str
    least_driver: int
    capabilities: tuple[float, float]  # the oldest and the newest that it has kernels for

    def runs_on(self, card: Card) -> bool:
        """Returns whether the card's driver is new enough, and this build has kernels for the card."""
        return card.driver >= self.least_driver and self.capabilities[0] <= card.capability <= self.capabilities[1]

    @property
    def pip_arguments(self) -> str:
        # With its suffix, the version replaces another build of the same release.
        return f"torch=={self.version}+{self.cuda} --index-url https://download.pytorch.org/whl/{self.cuda}"


BUILDS = (  # by preference, from the support matrix in PyTorch's RELEASE.md
    Build("2.13.0", "cu130", 580, (7.5, float("inf"))),
    Build("2.13.0", "cu126", 525, (5.0, 9.0)),
    Build("2.11.0", "cu128", 570, (7.5, 12.1)),
)


def nvidia_cards() -> list[Card]:
    """Returns the cards that the driver lists, whether or not torch can use them."""
    cards = []
    for line in _nvidia_smi(*QUERY):
        with suppress(ValueError):  # a card that the driver cannot reach has "[N/A]" in its fields
            driver, capability, name = line.split(", ", 2)
            cards.append(Card(name, int(driver.split(".")[0]), float(capability)))
    return cards or [Card(line.partition(": ")[2].partition(" (")[0]) for line in _nvidia_smi("-L") if "GPU" in line]


def build_for(cards: Sequence[Card]) -> Build | None:
    """Returns the first of BUILDS that runs on all the cards; None if none does."""
    return next((build for build in BUILDS if all(map(build.runs_on, cards))), None)


def remedy(cards: Sequence[Card]) -> str:
    """Says in a sentence how to get a torch that runs these cards."""
    if build := build_for(cards):
        return f"Install the build that fits: pip install {build.pip_arguments}"
    return (
        "No build of torch fits. It needs NVIDIA's driver 525 or later and a card from Maxwell on; "
        "Blackwell needs driver 570, and cannot share a build with cards before Turing."
    )


def _nvidia_smi(*arguments: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    with suppress(subprocess.SubprocessError, OSError):
        command = ["nvidia-smi", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    return []


if __name__ == "__main__" and (found := nvidia_cards()):
    if fitting := build_for(found):
        print(fitting.pip_arguments)
    else:
        print(f"{remedy(found)} The CPU build is installed instead.", file=sys.stderr)
