"""What a process does with the hardware that it finds. A script stands in for NVIDIA's nvidia-smi."""

import os
import sys

import pytest
import torch

from commands import Process, refusal, run, train
from tachyvox.distributed import join
from tachyvox.distributed.devices import Hardware, choose_device, fastest_dtype, take
from tachyvox.errors import UserError

GB = 2**30


@pytest.fixture
def cards(tmp_path, monkeypatch):
    def plug_in(*lines):
        script = tmp_path / "nvidia-smi"
        script.write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        script.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    return plug_in


def test_each_process_takes_its_own_of_the_allowed_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [choose_device((3, 1), None, rank, 2).index for rank in (0, 1)] == [3, 1]
    assert [choose_device(None, None, rank, 2).index for rank in (0, 1)] == [0, 1]
    assert choose_device(None, "cpu", 1, 8) == torch.device("cpu")
    for ids, processes, message in [
        ((4,), 1, "CUDA_VISIBLE_DEVICES=4,5,6,7"),
        ((1, 1), 2, "twice"),
        ((0,), 2, "share"),
    ]:
        with pytest.raises(UserError, match=message):
            choose_device(ids, None, 0, processes)


def test_idle_gpus_are_refused_with_the_install_line_unless_the_cpu_is_asked_for(cards, data, tmp_path):
    cards(*["535.104.05, 7.0, Tesla V100-SXM2-16GB"] * 2)
    message = refusal(run, "train", data, output_dir=tmp_path / "run")
    assert all(part in message for part in ("2 GPUs (Tesla V100", "--device cpu", "pip install torch==", "cu126"))
    assert not (tmp_path / "run").exists()
    assert (train(data, tmp_path / "run", device="cpu") / "models" / "model.pt").exists()


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_gpus_that_the_user_hides_are_left_idle(hidden, cards, monkeypatch):
    cards("580.65.06, 8.6, NVIDIA GeForce RTX 3090")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert join().device.type == "cpu"


def test_gpus_that_slurm_grants_count_without_nvidia_smi(cards, monkeypatch):
    cards()
    assert join().device.type == "cpu"
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    with pytest.raises(UserError, match="8 GPU"):
        join()


@pytest.mark.parametrize(
    ("found", "printed"),
    [
        (["580.65.06, 9.0, NVIDIA H100"], "+cu130"),
        (["580.65.06, 7.0, Tesla V100", "580.65.06, 8.0, NVIDIA A100"], "+cu126"),
        (["550.54.15, 8.0, NVIDIA A100"], "+cu126"),
        (["570.86.10, 12.0, NVIDIA GeForce RTX 5090"], "+cu128"),
        (["520.61.05, 8.0, NVIDIA A100"], "driver 525 or later"),
    ],
)
def test_the_build_of_torch_follows_driver_and_card(found, printed, cards):
    cards(*found)
    assert printed in Process("-m", "tachyvox.torch_build").succeed().output


@pytest.mark.parametrize(
    ("cause", "advice"), [("no kernel image is available", "cu126"), ("out of memory", "choose a free one")]
)
def test_a_card_that_cannot_compute_is_refused_with_the_remedy(cause, advice, cards, monkeypatch):
    def fail(device):
        raise RuntimeError(f"CUDA error: {cause}\nCompile with TORCH_USE_CUDA_DSA")

    cards("580.65.06, 7.0, Tesla V100")
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    with pytest.raises(UserError, match=f"{cause}\n.*{advice}"):
        take(torch.device("cuda", 0))


def test_a_group_takes_the_least_precision_and_memory_and_no_mix_with_cpus():
    turing, ampere = Hardware(torch.float16, 11 * GB), Hardware(torch.bfloat16, 8 * GB)
    assert Hardware.common_to([ampere, turing]) == Hardware(torch.float16, 8 * GB)
    with pytest.raises(UserError, match="others have none"):
        Hardware.common_to([ampere, Hardware(torch.float32, None)])


def test_a_cpu_uses_bf16_only_with_kernels_for_it(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": True}, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert fastest_dtype(torch.device("cpu")) == torch.float32


def test_several_processes_on_windows_are_pointed_to_wsl(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(UserError, match="WSL"):
        join()
