"""`tachyvox export`, checked in the other runtime on inputs that the command never saw."""

import json
import sys

import pytest
import torch

from commands import refusal, run
from shared_models import edited, trained  # noqa: F401
from tachyvox.workflows.trained import open_models

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.load")


class Branching(torch.nn.Conv3d):
    def forward(self, image):
        return super().forward(image) * (1 if image.mean() < 0.2 else 2)


def export(model, output, **settings):
    run("export", model, output=output, **settings)
    return json.loads(output.with_name(f"{output.name}.json").read_text())


def original(folder):
    model = open_models([str(folder)])
    return model.load_into(model.network()).eval().requires_grad_(False)


@pytest.mark.parametrize("kind", ["volumes", "slices", "classes"])
def test_onnx_runtime_reproduces_the_network(kind, trained, optional_packages, tmp_path, capsys):  # noqa: F811
    import onnxruntime

    _, folder = trained(kind)
    facts = export(folder, tmp_path / "net.onnx")
    assert all(step in capsys.readouterr().out for step in facts["preprocessing"][1:2])
    taken = facts["network_data_format"]["inputs"]["image"]
    image = torch.randn(5, taken["num_channels"], *taken["spatial_shape"])
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (found,) = session.run(None, {"image": image.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), original(folder)(image), rtol=1e-3, atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["metadata.json"])["call"] == facts["call"]


def test_an_ensemble_is_exported_as_its_mean(short_run, model, optional_packages, tmp_path):
    assert export(f"{short_run},{model}", tmp_path / "net.onnx")["largest_relative_difference"] < 1e-4
    facts = export(f"{short_run},{model}", tmp_path / "net.pt")
    image = torch.randn(4, 1, *facts["parameters"]["patch"])
    mean = (original(short_run)(image).softmax(1) + original(model)(image).softmax(1)) / 2
    torch.testing.assert_close(torch.jit.load(tmp_path / "net.pt")(image), mean)
    assert facts["parameters"]["activation"] is None


@pytest.mark.parametrize("kind", ["varnet", "kspace_unet"])
def test_reconstruction_becomes_torchscript_for_any_coils_and_size(kind, trained, tmp_path):  # noqa: F811
    _, folder = trained(kind)
    export(folder, tmp_path / "net.ts")
    mask = torch.rand(1, 101) < 0.5
    inputs = torch.randn(1, 5, 140, 101, dtype=torch.complex64) * mask * 1e-5, mask, torch.tensor([8])
    found = torch.jit.load(tmp_path / "net.ts")(*inputs, torch.tensor([67, 80]))
    torch.testing.assert_close(found, original(folder)(*inputs, (67, 80)), rtol=1e-3, atol=1e-9)
    assert "NAME.ts" in refusal(export, folder, tmp_path / "net.onnx")


def test_a_file_that_disagrees_is_not_left(short_run, tmp_path):
    network = {"name": "test_export.Branching", "arguments": {"in_channels": 1, "out_channels": 3, "kernel_size": 1}}
    folder = edited(short_run, tmp_path / "run", lambda plan: plan.update(network=network))
    torch.save(Branching(1, 3, 1).state_dict(), folder / "models" / "model.pt")
    assert "differs from the original's" in refusal(export, folder, tmp_path / "out" / "net.ts", trust=True)
    assert not list((tmp_path / "out").iterdir())


def test_bad_outputs_and_missing_packages_are_refused(short_run, tmp_path, monkeypatch):
    assert ".onnx, .ts, .pt" in refusal(export, short_run, tmp_path / "net.h5")
    assert "model.pt: not ours" in refusal(export, short_run, short_run / "models" / "model.pt")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'tachyvox[onnx]'" in refusal(export, short_run, tmp_path / "net.onnx")
