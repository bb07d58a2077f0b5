"""The package away from the checkout: as a wheel, and as a bundle that is not installed."""

import re
import shutil
import sysconfig
import zipfile
from pathlib import Path

from commands import SHORT, Process, arguments, predict
from servers import serving
from shared_models import pack

CHECKOUT = Path(__file__).parents[1]
# Without the site module, the dependencies are found but the editable install is not.
ISOLATED = {"PYTHONPATH": sysconfig.get_path("purelib"), "PYTHONNOUSERSITE": "1"}
UNINSTALLED = "import importlib.util, sys; assert importlib.util.find_spec('tachyvox') is None; "
JUNK = shutil.ignore_patterns("__pycache__", "*.egg-info")


def test_a_wheel_holds_the_configs_and_the_model_and_runs_from_elsewhere(data, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "bundle", source / "bundle", ignore=JUNK)
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    Process("-m", "build", "--no-isolation", "--outdir", tmp_path, source).succeed()  # the wheel is made from the sdist
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    shutil.rmtree(source)
    commands = [
        arguments("train", data, output_dir="run", **SHORT),
        arguments("predict", data, output_dir="out", model="included", accept_unusual=True),
    ]
    commands.append(arguments("pack", "run", output="shared.zip"))
    script = f"{UNINSTALLED}sys.path.append('site'); from tachyvox.cli import main; [main(one) for one in {commands}]"
    Process("-S", "-c", script, cwd=tmp_path, **ISOLATED).succeed()
    from_checkout = pack(tmp_path / "run", tmp_path / "checkout" / "shared.zip")
    assert (tmp_path / "shared.zip").read_bytes() == from_checkout.read_bytes()
    assert len(list((tmp_path / "out").glob("*_seg.nii.gz"))) == 6
    assert "does not look like the training scans" in (tmp_path / "out" / "quality.csv").read_text()


def test_a_copied_bundle_runs_its_own_model_without_being_installed(data, model, tmp_path):
    bundle = shutil.copytree(CHECKOUT / "bundle", tmp_path / "bundle", ignore=JUNK)
    for path in (model / "plan.yaml", model / "models" / "model.pt"):
        shutil.copy(path, bundle / "models")
    flags = arguments("inference", config_file="bundle/configs/inference.yaml", dataset_dir=data, output_dir="out")
    script = f"{UNINSTALLED}import runpy; runpy.run_module('monai.bundle', run_name='__main__')"
    assert f"Model: {bundle}" in Process("-S", "-c", script, "run", *flags, cwd=tmp_path, **ISOLATED).succeed().output
    assert len(list((tmp_path / "out").glob("*_seg.nii.gz"))) == 6


def test_a_downloaded_bundle_loads_and_predicts_the_same_where_tachyvox_is_not_installed(data, model, tmp_path):
    expected = predict(data, tmp_path / "expected", model=model)
    flags = arguments("inference", dataset_dir=data, amp=False, device="cpu")
    with serving({"/a.zip": pack(model, tmp_path / "shared.zip").read_bytes()}) as server:
        script = f"""{UNINSTALLED}import monai.bundle, runpy, torch
monai.bundle.download(name="shared", url="{server.url}/a.zip", bundle_dir="zoo")
network = monai.bundle.load("shared", bundle_dir="zoo", workflow_type="inference", device="cpu")
torch.testing.assert_close(network.state_dict(), torch.load(r"{model}/models/model.pt"), rtol=0, atol=0)
for kind in ("yaml", "json"):
    sys.argv[1:] = ["run", *{flags}, f"--config_file=zoo/shared/configs/inference.{{kind}}", f"--output_dir={{kind}}"]
    runpy.run_module("monai.bundle", run_name="__main__")
"""
        Process("-S", "-c", script, cwd=tmp_path, **ISOLATED).succeed()
    names = [f"case_{index}_seg.nii.gz" for index in range(6)]
    for kind in ("yaml", "json"):
        assert all((tmp_path / kind / name).read_bytes() == (expected / name).read_bytes() for name in names)


def test_the_tests_mirror_the_package_and_import_none_of_their_kind():
    tests, package = CHECKOUT / "tests", CHECKOUT / "bundle" / "scripts" / "tachyvox"
    files = list(tests.rglob("test_*.py"))
    assert [path for path in files if not (package / path.parent.relative_to(tests)).is_dir()] == []
    assert [path for path in tests.rglob("*.py") if re.search(r"(?m)^\s*(from|import) test_", path.read_text())] == []


def test_monai_verifies_a_packed_network_where_tachyvox_is_not_installed(model, tmp_path):
    shutil.unpack_archive(pack(model, tmp_path / "shared.zip"), tmp_path / "zoo")
    configs = tmp_path / "zoo" / "shared" / "configs"
    assert "inspect" not in "".join(path.read_text() for path in configs.glob("*.yaml"))
    script = f"{UNINSTALLED}import runpy; runpy.run_module('monai.bundle', run_name='__main__')"
    files = ["--meta_file", configs / "metadata.json", "--config_file", "zoo/shared/configs/inference.yaml"]
    done = Process("-S", "-c", script, "verify_net_in_out", "network_def", *files, cwd=tmp_path, **ISOLATED).succeed()
    assert "verified with no error" in done.output
