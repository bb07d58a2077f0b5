"""Folders of generated scans, which share their files."""

from pathlib import Path

from peers.bench import Bench
from peers.contenders.rates import EDGE

LIKE_WORK = {"spacing": 1, "patch_size": EDGE, "fold": "all"}  # every scan at its own spacing, as the peers take them


def scans(bench: Bench, count: int, shape: tuple[int, ...]) -> Path:
    name = "x".join(map(str, shape))
    pool, folder = bench.work / f"scans-{name}", bench.work / f"scans-{name}-{count}"

    def make() -> None:
        bench.own("inputs:scans", folder=pool, count=count, shape=shape)
        bench.fresh(folder.name)
        for kind in ("imagesTr", "labelsTr"):
            (folder / kind).mkdir(parents=True)
            for file in sorted((pool / kind).glob("scan_*.nii.gz"))[:count]:
                (folder / kind / file.name).hardlink_to(file)

    bench.once(folder.name, make)
    return folder
