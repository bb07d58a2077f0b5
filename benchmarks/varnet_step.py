"""Times VarNet's training step and the loading of slices against the `fastmri` package, at equal sizes, in fp32.

Install the package as `fastmri_agreement.py` describes, then:

    PYTHONPATH=build/peers .venv/bin/python benchmarks/varnet_step.py

The two sides take turns, and each figure is a median. A step is the forward pass, the SSIM loss, the backward pass
and Adam. Loading is reading one slice from the page cache, masking it and making tensors.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy as np
import torch
from fastmri.data import SliceDataset
from fastmri.data.subsample import RandomMaskFunc
from fastmri.data.transforms import VarNetDataTransform, center_crop
from fastmri.losses import SSIMLoss
from fastmri.models import VarNet as PeerVarNet

from tachyvox.augment.undersampling import draw_mask
from tachyvox.case import Case, Cohort, DatasetInfo, Source
from tachyvox.data.disk_cache import read_entry, write_entry
from tachyvox.distributed import Group
from tachyvox.networks.reconstruction import SsimLoss
from tachyvox.networks.varnet import VarNet
from tachyvox.simulate import simulate
from tachyvox.tasks.base import Preprocess
from tachyvox.tasks.reconstruction.preprocess import slice_items
from tachyvox.tasks.reconstruction.sample import Masking
from tachyvox.tasks.reconstruction.task import Reconstruction

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SMALL = (3, 8, 2, 4, 2)  # cascades, filters, poolings, sensitivity filters and poolings
PUBLISHED = (12, 18, 4, 8, 4)
STEPS = (  # sizes, k-space shape, crop, rounds
    (SMALL, (8, 96, 96), (96, 96), 15),
    (PUBLISHED, (8, 96, 96), (96, 96), 5),
    (SMALL, (15, 320, 184), (160, 160), 3),  # a knee scan at half size; rows outside the crop cost us nothing
)
LOADS = ((8, 96, 200), (15, 480, 30))  # coils, size (15×480×480 is about a knee slice), rounds
SLICES = 4


def report(title: str, ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> None:
    seconds: dict[Callable[[], object], list[float]] = {ours: [], theirs: []}
    for _ in range(1 + rounds):
        for work, times in seconds.items():
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
    our_ms, their_ms = (1e3 * statistics.median(times[1:]) for times in seconds.values())
    print(f"{title:58} {our_ms:9.2f} ms {their_ms:9.2f} ms {their_ms / our_ms:6.2f}×", flush=True)


def training_step(network: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Callable[[], float]:
    optimizer = torch.optim.Adam(network.parameters(), 3e-4)

    def step() -> float:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.item()  # waits for a GPU

    return step


def time_step(sizes: tuple[int, ...], shape: tuple[int, int, int], crop: tuple[int, int], rounds: int) -> None:
    cascades, filters, poolings, sensitivity_filters, sensitivity_poolings = sizes
    ours = VarNet(*sizes).to(DEVICE)
    theirs = PeerVarNet(cascades, sensitivity_filters, sensitivity_poolings, filters, poolings).to(DEVICE)
    assert sum(p.numel() for p in ours.parameters()) == sum(p.numel() for p in theirs.parameters())
    columns, lines = draw_mask(shape[-1], "random", [4], [0.08], np.random.RandomState(0))
    mask, centre_lines = torch.from_numpy(columns)[None].to(DEVICE), torch.tensor([lines], device=DEVICE)
    kspace = torch.randn(1, *shape, dtype=torch.complex64, device=DEVICE) * mask
    target, one = torch.rand(1, *crop, device=DEVICE), torch.ones(1, device=DEVICE)
    our_ssim, their_ssim = SsimLoss(), SSIMLoss().to(DEVICE)

    def their_loss() -> torch.Tensor:
        image = theirs(torch.view_as_real(kspace), mask.view(1, 1, 1, -1, 1), centre_lines)
        return their_ssim(center_crop(image, crop)[:, None], target[:, None], one)

    report(
        f"step, VarNet {'/'.join(map(str, sizes))}, {'×'.join(map(str, shape))} to {crop[0]}×{crop[1]}",
        training_step(ours, lambda: our_ssim(ours(kspace, mask, centre_lines, crop), target)),
        training_step(theirs, their_loss),
        rounds,
    )


def time_loading(folder: Path, coils: int, size: int, rounds: int) -> None:
    rng = np.random.RandomState(0)
    nibabel.save(nibabel.Nifti1Image(rng.rand(32, 32, SLICES).astype(np.float32), np.eye(4)), folder / "scan.nii")
    [path] = simulate(folder / "scan.nii", folder / "kspace", coils=coils, size=size)
    transform = VarNetDataTransform(RandomMaskFunc([0.08], [4]), use_seed=False)
    dataset = SliceDataset(path.parent, "multicoil", transform)

    case = Case(path.stem, path.stem, (Source(path),))
    cohort = Cohort("fastmri", "reconstruction", (path.parent,), (case,), DatasetInfo())
    items = slice_items([case], Reconstruction.fingerprint_cohort(cohort, None, Group(DEVICE)).stats)
    read = Preprocess(Reconstruction(Reconstruction.untrained_models["zero_filled"]))
    masking, draws = Masking("random", (4,), (0.08,)), np.random.default_rng(0)
    for item in items:
        write_entry(folder / f"{item.slice}", read(item), "")

    def ours() -> object:
        return masking(read(items[rng.randint(SLICES)]), draws)

    def cached() -> object:
        return masking(read_entry(folder / f"{rng.randint(SLICES)}"), draws)

    for title, work in {"loading": ours, "loading from a persistent cache": cached}.items():
        report(f"{title}, {coils}×{size}×{size}", work, lambda: dataset[rng.randint(SLICES)], rounds)


def main() -> None:
    torch.manual_seed(0)
    print(f"{f'{DEVICE}, {torch.get_num_threads()} threads':58} {'tachyvox':>12} {'fastMRI':>12} {'faster':>7}")
    for step in STEPS:
        time_step(*step)
    for load in LOADS:
        with tempfile.TemporaryDirectory() as folder:
            time_loading(Path(folder), *load)


if __name__ == "__main__":
    main()
