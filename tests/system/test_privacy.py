"""What a stranger's folder may do, who may read the cache, and what pages and exports tell of this machine."""

import json
import os
import shutil
import stat
import zipfile

import pytest
import yaml

from commands import evaluate, predict, refusal, run, train
from tachyvox.bundle_files import PACKAGE
from tachyvox.runs.folder import read_plan
from tachyvox.runs.resuming import plan_hash
from tachyvox.system.atomic import PARTIAL_PREFIX

OWN_NETWORK = {"network_def": {"_target_": "faults.TinyNetwork", "width": 2}}


def test_only_the_user_who_trained_a_run_trusts_its_network(data, tmp_path, monkeypatch):
    scan, folder = data / "images" / "case_0.nii.gz", train(data, tmp_path / "run", epochs=1, **OWN_NETWORK)
    predict(scan, tmp_path / "own", model=shutil.copytree(folder, tmp_path / "moved"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "someone else"))
    train(data, tmp_path / "theirs", epochs=1, **OWN_NETWORK)  # so they have a key too
    assert "--trust true" in refusal(predict, scan, tmp_path / "out", model=folder)
    predict(scan, tmp_path / "out", model=folder, trust=True)
    assert stat.S_IMODE((tmp_path / "someone else" / "tachyvox" / "signing-key").stat().st_mode) == 0o600


def test_a_forged_run_is_neither_applied_nor_continued(data, short_run, tmp_path, monkeypatch):
    (tmp_path / "payload.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    monkeypatch.syspath_prepend(tmp_path)
    folder = shutil.copytree(short_run, tmp_path / "run")
    plan, record = yaml.safe_load((folder / "plan.yaml").read_text()), json.loads((folder / "run.json").read_text())
    (folder / "plan.yaml").write_text(yaml.safe_dump({**plan, "network": {"name": "payload.Net", "arguments": {}}}))
    forged = {"plan": plan_hash(read_plan(folder / "plan.yaml")), "signature": "0" * 64}
    (folder / "run.json").write_text(json.dumps({**record, **forged}))
    assert "--trust true" in refusal(predict, data, tmp_path / "out", model=folder)
    assert "--trust true" in refusal(train, data, folder, epochs=3)
    assert not (tmp_path / "ran").exists()


def test_only_its_owner_can_read_the_cache_and_clearing_spares_what_is_being_written(data, tmp_path):
    (tmp_path / "cache" / "prepared").mkdir(0o755, parents=True)
    train(data, tmp_path / "run", cache="persistent", cache_dir=tmp_path / "cache", epochs=1)
    entries = list((tmp_path / "cache").glob("*/*/*"))
    assert entries and not any(path.stat().st_mode & 0o077 for path in (*entries, *(tmp_path / "cache").iterdir()))
    writing = entries[0].with_name(PARTIAL_PREFIX + entries[0].name)
    writing.touch()
    run("cache", "clear", cache_dir=tmp_path / "cache")
    assert list((tmp_path / "cache").glob("*/*/*")) == [writing]


def test_pages_name_no_absolute_path(data, short_run, tmp_path, tmp_path_factory):
    folder = train(data, tmp_path / "a b" / "run", model=short_run, split=short_run / "split.json", epochs=1)
    out = predict(data, tmp_path / "out", model=[str(folder), str(short_run)], contact_sheet=True)
    evaluate(data, tmp_path / "scores", model=folder)
    evaluate(data, tmp_path / "files", predictions=out)
    pages = [*tmp_path.rglob("*.html"), *tmp_path.rglob("summary.json"), *tmp_path.rglob(".tachyvox-outputs")]
    assert len(pages) == 10
    assert not [page for page in pages if f"{tmp_path_factory.getbasetemp()}" in page.read_text()]


@pytest.mark.parametrize("name", ["model.ts", "model.onnx"])
def test_exports_name_no_absolute_path(short_run, tmp_path, name, optional_packages):
    run("export", short_run, output=tmp_path / name)
    content = (tmp_path / name).read_bytes() + (tmp_path / f"{name}.json").read_bytes()
    if name == "model.ts":
        with zipfile.ZipFile(tmp_path / name) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    assert not [path for path in (PACKAGE, "site-packages", tmp_path.parent) if os.fsencode(path) in content]
