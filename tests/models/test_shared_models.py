"""`model` as a zip, a URL or a repository, from friends and from strangers."""

import base64
import hashlib
import io
import shutil
import sys
import zipfile

import pytest
import torch
import yaml

from commands import predict, refusal, train, weights
from servers import serving
from shared_models import edited, pack, trained  # noqa: F401
from tachyvox.errors import UserError
from tachyvox.workflows.trained import open_models

STOCK_UNET = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3, "channels": [2, 4], "strides": [2]}


@pytest.fixture(scope="module")
def archive(short_run, tmp_path_factory):
    return pack(short_run, tmp_path_factory.mktemp("packed") / "shared.zip")


@pytest.fixture(scope="module")
def segmented(data, tmp_path_factory):
    def segment(model, **settings):
        folder = predict(data / "images" / "case_0.nii.gz", tmp_path_factory.mktemp("out"), model=model, **settings)
        return (folder / "case_0_seg.nii.gz").read_bytes()

    return segment


def rezipped(archive, path, changes, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(path, "w", method) as new:
        kept = {name: old.read(name) for name in old.namelist() if "/models/" in name}
        for name, content in {**kept, **changes}.items():
            if content is not None:
                new.writestr(name, content)
    return path


def with_network(archive, path, name, arguments, tensors=None):
    plan = yaml.safe_load(zipfile.ZipFile(archive).read("shared/models/plan.yaml"))
    own = plan["network"]["arguments"] if name == "unet" else {}
    changes = {
        "shared/models/plan.yaml": yaml.safe_dump({**plan, "network": {"name": name, "arguments": own | arguments}})
    }
    if tensors is not None:
        torch.save(tensors, saved := io.BytesIO())
        changes["shared/models/model.pt"] = saved.getvalue()
    return rezipped(archive, path, changes)


def refused(location, **settings):
    with pytest.raises(UserError) as error:
        open_models([str(location)], **settings)
    return str(error.value)


def test_a_zip_and_its_url_predict_as_the_run_does_without_running_its_code(archive, short_run, segmented, tmp_path):
    code = f"open(r'{tmp_path / 'planted'}', 'w')"
    planted = rezipped(archive, tmp_path / "a.zip", {"shared/tachyvox.py": code, "shared/configs/inference.json": code})
    with serving({"/a.zip": planted.read_bytes()}) as server:
        checksum = hashlib.sha256(planted.read_bytes()).hexdigest().upper()
        assert segmented(f"{server.url}/a.zip", checksum=checksum) == segmented(planted) == segmented(short_run)
    assert not (tmp_path / "planted").exists()


def test_fine_tuning_from_a_url_sends_its_credentials_and_keeps_none(archive, data, short_run, tmp_path, capsys):
    with serving({"/a.zip": archive.read_bytes()}) as server:
        url = server.url.replace("//", "//me:hush%21@") + "/a.zip?token=hush"
        run = train(data, tmp_path / "run", model=url, epochs=1, steps_per_epoch=1, learning_rate=1e-9)
        assert "hush" not in refusal(predict, data, tmp_path / "out", model=url.replace("a.zip", "b.zip"))
    assert server.requests[0] == ("/a.zip?token=hush", f"Basic {base64.b64encode(b'me:hush!').decode()}")
    torch.testing.assert_close(weights(run)["head.weight"], weights(short_run)["head.weight"])
    assert "hush" not in "".join(capsys.readouterr())
    assert not [path for path in run.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


def test_failed_downloads_and_checksums_are_explained(archive, short_run, monkeypatch):
    body = archive.read_bytes()
    files = {"/a.zip": body, "/cut.zip": body[:99], "/huge.zip": b"", "/page.zip": b"<html>"}
    with serving(files, {"/cut.zip": len(body), "/huge.zip": 2**40}) as server:
        assert "hush" not in refused(server.url.replace("//", "//me:hush/hush@") + "/a.zip")
        assert "404" in refused(f"{server.url}/none.zip")
        assert "ended after 99" in refused(f"{server.url}/cut.zip")
        assert "larger than the limit" in refused(f"{server.url}/huge.zip")
        assert f"{server.url}/page.zip: File is not a zip" in refused(f"{server.url}/page.zip")
        assert hashlib.sha256(body).hexdigest() in refused(f"{server.url}/a.zip", checksum="0" * 64)
    assert "64 hexadecimal" in refused(archive, checksum="abc")
    for location in (short_run, "hf://owner/name"):
        assert "checksum applies only" in refused(location, checksum="0" * 64)
    assert "neither an http(s) URL" in refused(archive.as_uri())
    assert "write hf://owner/name" in refused("owner/name")


def test_a_repository_on_the_hub_gives_only_its_plan_weights_and_calibration(archive, short_run, tmp_path, monkeypatch):
    with zipfile.ZipFile(archive) as opened:
        files = {name.replace("shared", "/lab/net/resolve/v1", 1): opened.read(name) for name in opened.namelist()}
    with serving(files) as server:
        from huggingface_hub import constants  # which has read HF_ENDPOINT by now

        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in {**settings, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}.items():
            monkeypatch.setattr(constants, name, value)
        for location in ("hf://lab/net@v1", "https://huggingface.co/lab/net/tree/v1"):
            assert open_models([location]).content_hash == open_models([str(short_run)]).content_hash
        asked = {path.rpartition("/v1/")[2] for path, _ in server.requests if path.startswith("/lab")}
        assert asked == {"models/plan.yaml", "models/model.pt", "models/calibration.json"}
        assert "cannot find models/plan.yaml in lab/other" in refused("hf://lab/other")


def test_hostile_and_incomplete_zips_are_refused(archive, tmp_path):
    with zipfile.ZipFile(inner := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as compressed:
        compressed.writestr("archive/data/0", bytes(10**6))
    for changes, message in [
        ({"../escaped": ""}, "outside its folder"),
        ({"shared\\..\\..\\escaped": ""}, "outside its folder"),
        ({str(tmp_path / "escaped"): ""}, "outside its folder"),
        ({"shared/models/model.pt": bytes(20 * 2**20)}, "20 times its size"),
        ({"shared/models/model.pt": inner.getvalue()}, "torch did not write it"),
        ({"shared/models/plan.yaml": bytes(5 * 2**20)}, "larger than the limit"),
        ({"shared/models/plan.yaml": "format_version: 9"}, "a.zip/plan.yaml has format version 9"),
        ({"shared/models/plan.yaml": None}, "no models/plan.yaml"),
        ({"other/models/model.pt": ""}, "holds 2 models/model.pt"),
    ]:
        assert message in refused(rezipped(archive, tmp_path / "a.zip", changes))
    assert "another method" in refused(rezipped(archive, tmp_path / "a.zip", {}, zipfile.ZIP_BZIP2))
    assert [path.name for path in tmp_path.iterdir()] == ["a.zip"]


def test_a_shared_plan_imports_nothing(archive, short_run, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("from faults import TinyNetwork")
    monkeypatch.syspath_prepend(tmp_path)
    for name, arguments in [
        ("planted.TinyNetwork", {}),
        ("UNet", {**STOCK_UNET, "act": [{"_target_": "planted.TinyNetwork"}]}),
        ("monai.networks.nets.TorchVisionFCModel", {}),
        ("DenseNet121", {"pretrained": True}),
        ("EfficientNetBN", {"model_name": "efficientnet-b0"}),  # which downloads by default
    ]:
        assert "--trust true" in refused(with_network(archive, tmp_path / "a.zip", name, arguments))
    copied = edited(short_run, tmp_path / "run", lambda plan: plan["network"].update(name="planted.TinyNetwork"))
    assert "--trust true" in refused(copied)
    assert "planted" not in sys.modules


def test_a_shared_plan_cannot_ask_for_a_huge_network(archive, tmp_path):
    wide = {"in_channels": 60000, "out_channels": 60000, "kernel_size": 9, "bias": False}
    for name, arguments, tensors, message in [
        ("unet", {"features": [60000] * 3, "strides": [[1] * 3] * 3, "kernels": [[9] * 3] * 3}, None, "does not fit"),
        ("unet", {"depth": 60000}, {}, "far more layers"),
        ("unet", {"depth": 10**9}, None, "one above"),
        ("torch.nn.Conv3d", {**wide, "device": "cpu"}, None, "names a device"),
        ("torch.nn.Conv3d", wide, {"weight": torch.zeros(()).expand(60000, 60000, 9, 9, 9)}, "far more than its"),
    ]:
        assert message in refused(with_network(archive, tmp_path / "a.zip", name, arguments, tensors))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("monai.networks.nets.UNet", STOCK_UNET),
        ("SwinUNETR", {"in_channels": 1, "out_channels": 3, "feature_size": 12}),
    ],
)
def test_monais_networks_need_no_trust(name, arguments, archive, tmp_path):
    from monai.networks import nets

    tensors = getattr(nets, name.rpartition(".")[2])(**arguments).state_dict()
    model = open_models([str(with_network(archive, tmp_path / "a.zip", name, arguments, tensors))])
    assert model.load_into(model.network()).state_dict().keys() == tensors.keys()


def test_a_network_of_ones_own_needs_trust_once_it_is_shared(trained, segmented, tmp_path, monkeypatch):  # noqa: F811
    _, run = trained("own")
    archive = pack(run, tmp_path / "own.zip")
    shutil.unpack_archive(archive, tmp_path)
    for name in ("run.json", "plan.yaml"):  # a bundle that poses as a run
        shutil.copy(run / name, tmp_path / "own")
    expected = segmented(run)
    assert "--trust true" in refused(archive)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    assert "--trust true" in refused(tmp_path / "own")
    assert segmented(archive, trust=True) == expected


def test_a_shared_plan_cannot_ask_for_a_huge_patch(archive, tmp_path):
    plan = yaml.safe_load(zipfile.ZipFile(archive).read("shared/models/plan.yaml"))
    plan["recipe"]["patch"] = [4096] * 3
    huge = rezipped(archive, tmp_path / "a.zip", {"shared/models/plan.yaml": yaml.safe_dump(plan)})
    assert "voxels. If you trust" in refused(huge)
