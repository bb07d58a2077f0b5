"""`tachyvox pack`, and MONAI's own tools on what it writes."""

import hashlib
import json
import re
import shutil
import zipfile

import monai.bundle
import pytest
import torch

from commands import largest_difference, refusal, weights
from shared_models import CLASSES, edited, pack, trained  # noqa: F401
from tachyvox.bundle_files import BUNDLE_ROOT
from tachyvox.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


def contents(archive):
    with zipfile.ZipFile(archive) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def unpacked(model, folder, **settings):
    shutil.unpack_archive(pack(model, folder / "shared.zip", **settings), folder)
    return json.loads((folder / "shared" / "configs" / "metadata.json").read_text())


@pytest.fixture
def verify_metadata(optional_packages, monkeypatch):
    import jsonschema

    monkeypatch.setattr("monai.bundle.scripts.validate", jsonschema.validate)  # MONAI looked for it on import
    monkeypatch.setattr("monai.bundle.scripts.ValidationError", jsonschema.ValidationError)
    return lambda configs: monai.bundle.verify_metadata(
        str(configs / "metadata.json"), str(configs / "metadata_schema.json")
    )


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs"),
    [("volumes", 1, 3), ("slices", 1, 3), ("varnet", 1, 1), ("kspace_unet", 1, 1), ("classes", 3, 2)],
)
def test_monai_verifies_and_loads_a_bundle(kind, inputs, outputs, trained, verify_metadata, tmp_path):  # noqa: F811
    _, run = trained(kind)
    facts, configs = unpacked(run, tmp_path), tmp_path / "shared" / "configs"
    verify_metadata(configs)
    for name in ("inference.json", "inference.yaml"):
        monai.bundle.verify_net_in_out("network_def", str(configs / "metadata.json"), str(configs / name))
    for settings in ({"workflow_type": "inference"}, {}):
        network = monai.bundle.load("shared", bundle_dir=tmp_path, device="cpu", **settings)
        assert largest_difference(network.state_dict(), weights(run)) == 0
    formats, scores = facts["network_data_format"], json.loads((run / "run.json").read_text())["result"]["scores"]
    assert (formats["inputs"]["image"]["num_channels"], formats["outputs"]["pred"]["num_channels"]) == (inputs, outputs)
    assert facts["eval_metrics"] == {name: value for name, value in scores.items() if value is not None} != {}


def test_the_shipped_metadata_is_valid_and_lists_every_dependency(verify_metadata, tmp_path):
    configs = shutil.copytree(BUNDLE_ROOT / "configs", tmp_path / "configs")
    verify_metadata(configs)
    facts = json.loads((configs / "metadata.json").read_text())
    required = re.search(r"install_requires =\n((?: .*\n)+)", (BUNDLE_ROOT.parent / "setup.cfg").read_text())[1]
    names = set(re.findall(r"^ +([\w-]+)", required, re.MULTILINE))
    assert names - {"monai", "torch", "numpy"} == set(facts["required_packages_version"])
    del facts["network_data_format"]["inputs"]["image"]["num_channels"]
    (configs / "metadata.json").write_text(json.dumps(facts))
    with pytest.raises(ValueError, match="num_channels"):
        verify_metadata(configs)


def test_a_bundle_is_repeatable_and_holds_nothing_private(trained, tmp_path, capsys):  # noqa: F811
    data, run = trained("classes")
    start = str(tmp_path / "private.safetensors")
    copies = [edited(run, tmp_path / name, lambda plan: plan["training"].update(pretrained=start)) for name in "ab"]
    first, second = (pack(copy, copy / "shared.zip") for copy in copies)
    assert first.read_bytes() == second.read_bytes()
    assert hashlib.sha256(first.read_bytes()).hexdigest() in capsys.readouterr().out
    files = contents(first)
    assert all(name.startswith("shared/") and not name.endswith((".pyc", ".png")) for name in files)
    for secret in (start, tmp_path.parent, data, BUNDLE_ROOT, "case_3", "Vanderbilt", "CC-BY-SA"):
        assert not [name for name, content in files.items() if str(secret).encode() in content], secret
    card = files["shared/README.md"].decode()
    assert "&lt;b>lean" in card and CLASSES[1] not in card
    assert b"named no licence" in files["shared/LICENSE"]


def test_the_credit_is_the_users(short_run, tmp_path):
    (tmp_path / "terms.txt").write_text("For teaching only.")
    description = f"$import pathlib; open('{tmp_path}/planted', 'w')"
    facts = unpacked(
        short_run, tmp_path, authors="A lab, B lab", description=description, licence=tmp_path / "terms.txt"
    )
    assert facts["authors"] == "A lab, B lab"
    assert facts["description"] == f" {description}"  # which MONAI does not take for code
    assert "For teaching only." in (tmp_path / "shared" / "LICENSE").read_text()
    assert str(tmp_path) not in facts["copyright"]
    assert "CC-BY-4.0" in unpacked(short_run, tmp_path, licence="CC-BY-4.0")["copyright"]


def test_what_cannot_be_packed_is_refused(trained, short_run, tmp_path):  # noqa: F811
    output = tmp_path / "shared.zip"
    assert "NAME.zip" in refusal(pack, short_run, tmp_path / "shared.tar")
    assert "does not exist" in refusal(pack, short_run, output, licence="missing.txt")
    assert "its own credit" in refusal(pack, BUNDLE_ROOT, output)
    with_path = edited(short_run, tmp_path / "a", lambda plan: plan["network"]["arguments"].update(norm="/home/me/x"))
    assert "/home/me/x" in refusal(pack, with_path, output)
    assert not output.exists()


def test_a_loaded_ensemble_averages_unless_its_members_take_other_inputs(short_run, model, tmp_path):
    facts = unpacked(f"{short_run},{model}", tmp_path)
    network = monai.bundle.load("shared", bundle_dir=tmp_path, workflow_type="inference", device="cpu").eval()
    assert largest_difference(network[1].state_dict(), weights(model)) == 0
    image = torch.randn(1, 1, *facts["network_data_format"]["inputs"]["image"]["spatial_shape"])
    torch.testing.assert_close(network(image), (network[0](image).softmax(1) + network[1](image).softmax(1)) / 2)

    coarser = edited(model, tmp_path / "coarser", lambda plan: plan["recipe"].update(spacing_mm=[2, 2, 2]))
    facts = unpacked(f"{short_run},{coarser}", tmp_path)
    assert facts["members"][1]["parameters"]["spacing_mm"] == [2, 2, 2]
    network = monai.bundle.load("shared", bundle_dir=tmp_path, device="cpu").eval()
    with pytest.raises(UserError, match="member=NUMBER"):
        network(image)
    assert torch.equal(network(image, member=1), network[1](image))
