"""The CUDA and NCCL paths, against the CPU's."""

import pytest
import torch

import faults
from commands import SHORT, Process, arguments, column, evaluate, launch, train
from kspace_files import write_kspace_file
from photograph_files import lesion, write_photographs
from stopping import stop
from tachyvox.bundle_files import CONFIG_FILES
from tachyvox.phantom import write_classes

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda", "amp": True}


def on_one_card(group, processes, data, run, **settings):
    flags = {"config_file": CONFIG_FILES["training"], "dataset_dir": data, "output_dir": run}
    flags["group"] = {"_target_": f"groups.{group}", "device": settings["device"]}
    return Process(
        *("-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={processes}"),
        *("-m", "tachyvox.launching.worker", "run", *arguments("training", **flags, **settings)),
    )


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_a_gpu_learns_and_its_model_scores_alike_on_a_cpu(workers, data, tmp_path):
    run = train(data, tmp_path / "run", epochs=2, steps_per_epoch=150, num_workers=workers, **ON_GPU)
    on_gpu, on_cpu = (evaluate(data, tmp_path / str(index), model=run, **how) for index, how in enumerate((ON_GPU, {})))
    assert on_gpu["metrics"]["dice"]["mean"] == pytest.approx(on_cpu["metrics"]["dice"]["mean"], abs=0.01)
    assert on_gpu["metrics"]["dice"]["mean"] > 0.75


def test_fp16s_loss_scale_survives_a_stop(data, tmp_path, monkeypatch):
    monkeypatch.setattr("tachyvox.distributed.devices.fastest_dtype", lambda device: torch.float16)
    stop("SIGTERM:0:1", monkeypatch, data, tmp_path, **ON_GPU, **faults.in_training())
    assert torch.load(tmp_path / "checkpoint.pt")["loss_scaler"]["scale"] > 1
    assert column(train(data, tmp_path, **ON_GPU, **faults.in_training()) / "history.csv", "step") == [3, 6]


def test_varnet_keeps_tiny_kspace_under_mixed_precision(tmp_path):
    for seed in range(3):
        write_kspace_file(tmp_path / "data" / f"{seed}.h5", seed=seed, unit=1e-7)
    history = train(tmp_path / "data", tmp_path / "run", steps_per_epoch=50, recompute=True, **ON_GPU) / "history.csv"
    assert column(history, "val_ssim")[-1] > column(history, "val_zero_filled_ssim")[-1]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("parallel", ["data", "model"])
def test_two_gpus_follow_one(parallel, data, tmp_path):
    settings = {**SHORT, "device": "cuda", "batch_size": 3}
    launch("train", data, output_dir=tmp_path / "two", gpu_ids="1,0", parallel=parallel, **settings)
    losses = (
        column(run / "history.csv", "train_loss")
        for run in (tmp_path / "two", train(data, tmp_path / "one", **settings))
    )
    assert next(losses) == pytest.approx(next(losses), abs=5e-3)  # TF32 rounds coarsely
    assert "Process 0 of 2: cuda:1" in (tmp_path / "two" / "train.log").read_text()


@pytest.mark.parametrize("parallel", ["data", "model"])
@pytest.mark.parametrize(("group", "processes"), [("of_one", 1), ("sharing_a_card", 2)])
def test_a_group_on_one_card_follows_a_single_process(group, processes, parallel, data, tmp_path):
    settings = {**SHORT, "device": "cuda", "batch_size": 3}
    together = on_one_card(group, processes, data, tmp_path / "group", parallel=parallel, **settings)
    alone = column(train(data, tmp_path / "alone", **settings) / "history.csv", "train_loss")
    assert "Grad strides" not in together.succeed().output
    assert column(tmp_path / "group" / "history.csv", "train_loss") == pytest.approx(alone, abs=5e-3)


@pytest.mark.parametrize("extra", [{}, {"parallel": "model", "recompute": True}])
def test_compiled_training_in_a_group_follows_plain_training(extra, data, tmp_path):
    settings = {**SHORT, "device": "cuda", "batch_size": 2, "patch_size": 64}  # large enough to be fused
    together = on_one_card("of_one", 1, data, tmp_path / "group", compile=True, **settings, **extra)
    alone = column(train(data, tmp_path / "alone", **settings) / "history.csv", "train_loss")
    assert "torch.compile failed" not in together.succeed().output
    assert column(tmp_path / "group" / "history.csv", "train_loss") == pytest.approx(alone, abs=5e-3)


def test_photographs_are_segmented_on_a_gpu(tmp_path):
    data = write_photographs(tmp_path / "data", map(lesion, range(6)))
    run = train(data, tmp_path / "run", steps_per_epoch=100, **ON_GPU)
    assert evaluate(data, tmp_path / "scores", model=run, **ON_GPU)["metrics"]["dice"]["mean"] > 0.8


@pytest.mark.parametrize("shape", [(64, 64), (32, 32, 32)])
def test_a_gpus_classifier_learns_and_scores_alike_on_a_cpu(shape, tmp_path):
    data = tmp_path / "data"
    write_classes(data, range(60), shape)
    run = train(data, tmp_path / "run", steps_per_epoch=150, **ON_GPU)
    on_gpu, on_cpu = (evaluate(data, tmp_path / str(index), model=run, **how) for index, how in enumerate((ON_GPU, {})))
    assert on_gpu["metrics"]["auc"]["mean"] == pytest.approx(on_cpu["metrics"]["auc"]["mean"], abs=0.02)
    assert on_gpu["metrics"]["auc"]["mean"] > 0.8
