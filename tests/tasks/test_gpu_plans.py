"""Plans for GPUs: counted against each class of card, and trained with real numbers on the CPU."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from commands import column, last_weights, train
from kspace_files import write_kspace_file
from phantoms import write_dataset
from planner_inputs import MIDDLE, planner_input
from tachyvox.case import Case, DatasetInfo, Source
from tachyvox.distributed.devices import Hardware
from tachyvox.engine.memory import Step, peak_bytes
from tachyvox.networks.losses import SegmentationLoss
from tachyvox.networks.unet import ResidualUNet
from tachyvox.phantom import write_classes
from tachyvox.planning.planner_input import PlannerInput, device_kind
from tachyvox.settings import Settings
from tachyvox.tasks.classification.task import Classification
from tachyvox.tasks.fitting import fitted_plan, plan_memory
from tachyvox.tasks.reconstruction.task import Reconstruction
from tachyvox.tasks.segmentation.task import Segmentation

GB = 2**30
SMALLEST_CARDS = {"small gpu": 7.6, "gpu": 14.6, "large gpu": 39.4}  # what an RTX 3070, a T4 and an A100 report


def card(gigabytes, dtype=torch.float16):
    return Hardware(dtype, int(gigabytes * GB))


def fit(kind, given, hardware):
    given = replace(given, device=device_kind(hardware))
    task = kind(fitted_plan(kind, given, hardware))
    return task, plan_memory(task, given, hardware)


def whole_body(classes=13, **settings):
    return planner_input((512, 512, 400), (0.8, 0.8, 1.0), centres=(MIDDLE,) * classes, **settings)


def voxels(task):
    return math.prod(task.recipe.patch)


@pytest.mark.parametrize("kind", SMALLEST_CARDS)
@pytest.mark.parametrize("job", ["volumes", "slices", "class volumes", "class pictures", "k-space"])
def test_a_default_plan_leaves_a_fifth_of_the_smallest_card_of_its_class_free(job, kind, tmp_path):
    hardware = card(SMALLEST_CARDS[kind])
    assert device_kind(hardware) == kind
    _, memory = fit(*large_job(job, tmp_path), hardware)
    assert 0.01 * hardware.memory_bytes < memory.peak_bytes < 0.8 * hardware.memory_bytes


def large_job(job, folder):
    """Returns a task, and the brief of a dataset that is larger than any patch or frame."""
    if job in ("volumes", "slices"):
        return Segmentation, whole_body(spatial_dims=3 if job == "volumes" else 2)
    if job == "k-space":
        write_kspace_file(folder / "scan.h5")
        found = Reconstruction.fingerprint_case(
            Case("scan", "scan", (Source(folder / "scan.h5"),)), DatasetInfo(), None
        )
        knee = replace(found, header=replace(found.header, coils=15, shape=(640, 368), crop=(320, 320)))
        return Reconstruction, PlannerInput(Settings(), DatasetInfo(), {"knee": knee}, {}, "cpu", 1)
    write_classes(folder, range(3), (16,) * (3 if job == "class volumes" else 2))
    cases = [Case(path.name, path.name, (Source(path),), classes=(path.parent.name,)) for path in folder.glob("*/*")]
    found = {case.name: Classification.fingerprint_case(case, DatasetInfo(), None) for case in cases}
    large = {name: replace(one, shape=tuple(size**3 // 8 or 1 for size in one.shape)) for name, one in found.items()}
    return Classification, PlannerInput(
        Settings(), DatasetInfo(classes=tuple(case.classes[0] for case in cases)), large, {}, "cpu", 1
    )


def test_the_count_is_what_a_real_step_allocates():
    def step():
        network = ResidualUNet(3, 1, 5, [8, 16], [[1] * 3, [2] * 3], [[3] * 3] * 2)
        return Step(
            network, SegmentationLoss("dice_ce", "softmax"), lambda: [torch.zeros(2, 1, 48, 48, 48) for _ in "xy"]
        )

    real = step()
    with torch.profiler.profile(profile_memory=True) as profile:
        inputs, target = real.blank_batch()
        real.loss(real.network(inputs), target).backward()
    events = sorted((one.start_ns(), one.nbytes()) for one in profile.profiler.kineto_results.events())
    allocated = torch.tensor([nbytes for _, nbytes in events]).cumsum(0).max().item()
    assert peak_bytes(step(), half_precision=False, recompute=False) == pytest.approx(allocated, rel=0.15)


def test_the_patch_shrinks_for_less_memory_more_classes_and_more_precision():
    usual = voxels(fit(Segmentation, whole_body(), card(14.6))[0])
    for given, gigabytes in ((whole_body(), 7.6), (whole_body(104), 14.6), (whole_body(amp=False), 14.6)):
        task, memory = fit(Segmentation, given, card(gigabytes))
        assert voxels(task) < usual and memory.peak_bytes < 0.8 * gigabytes * GB and not memory.recompute


def test_another_architecture_is_counted_too():
    usual, _ = fit(Segmentation, whole_body(), card(39.4))
    task, memory = fit(Segmentation, whole_body(architecture="swin_unetr"), card(39.4))
    assert voxels(task) < voxels(usual) and memory.peak_bytes < 0.8 * 39.4 * GB


def test_a_larger_cards_model_is_fine_tuned_with_its_patch_by_recomputing():
    large, _ = fit(Segmentation, whole_body(), card(39.4))
    task, memory = fit(Segmentation, replace(whole_body(), base=large.plan), card(19.6))
    assert task.recipe.patch == large.recipe.patch and memory.recompute and memory.peak_bytes < 0.8 * 19.6 * GB


@pytest.mark.parametrize("task", ["segmentation", "classification", "reconstruction"])
def test_a_gpus_plan_trains_in_fp16_and_the_scaler_skips_steps_that_overflow(task, tmp_path, monkeypatch):
    data, smaller = tmp_path / "data", {"network_def#cascades": 2} if task == "reconstruction" else {}
    if task == "segmentation":
        write_dataset(data, 3, (16, 16, 1))
    elif task == "classification":
        write_classes(data, range(9), (16, 16))
    else:
        for seed in range(2):
            write_kspace_file(data / f"{seed}.h5", 1, 2, (16, 16), seed=seed)
    monkeypatch.setattr(Hardware, "of", lambda device: card(7.6))
    monkeypatch.setattr(
        torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=2.0**40, backoff_factor=2**-15)
    )
    run = train(data, tmp_path / "run", amp=True, batch_size=2, epochs=2, steps_per_epoch=8, **smaller)
    assert "fp16 with loss scaling" in (log := (run / "train.log").read_text()) and "of the GPU's 8" in log
    first, second = column(run / "history.csv", "train_loss")
    assert second < first and all(weight.isfinite().all() for weight in last_weights(run).values())
    saved = torch.load(run / "checkpoint.pt")
    assert saved["loss_scaler"]["scale"] < 2**40 and 8 < saved["optimizer"][0]["step"] < 16
