import json
import math
import os
import shutil

import numpy as np
import pytest

import faults
from caches import ROOM_FOR_THREE_CASES_GB, entries
from commands import largest_difference, last_weights, refusal, run, train
from phantoms import save, voxels, write_dataset
from tachyvox.case import Preprocessed
from tachyvox.data import datasets, disk_cache
from tachyvox.data.disk_cache import DiskCache, read_entry, write_entry
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import UserError
from tachyvox.scans import reading as scans
from tachyvox.system import machine
from tachyvox.tasks.base import Preprocess
from tachyvox.tasks.segmentation.sample import PatchSampler


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("mode", ["persistent", "memory", "none"])
def test_every_cache_and_number_of_workers_trains_the_same_weights(mode, workers, data, short_run, tmp_path):
    trained = train(data, tmp_path / "run", cache=mode, num_workers=workers, cache_dir=tmp_path / "cache")
    assert largest_difference(last_weights(trained), last_weights(short_run)) == 0
    assert len(entries(tmp_path / "cache")) == (6 if mode == "persistent" else 0)
    assert not entries(tmp_path / "cache", "decoded")


def test_smart_trains_on_every_case_through_a_window(data, tmp_path, monkeypatch):
    seen, cut = [], PatchSampler.__call__
    monkeypatch.setattr(
        PatchSampler,
        "__call__",
        lambda self, entry, rng: seen.append(entry.arrays["image"].tobytes()) or cut(self, entry, rng),
    )
    train(
        data,
        tmp_path,
        cache="smart",
        cache_gb=ROOM_FOR_THREE_CASES_GB,
        fold="all",
        epochs=5,
        steps_per_epoch=2,
        **faults.noting_cases(tmp_path / "noted"),
    )
    assert len(faults.noted_cases(tmp_path / "noted")) <= 2 + 6  # the first window, and one for each move
    assert [len(set(seen[start : start + 4])) for start in range(0, 20, 4)] == [2] * 5
    assert len(set(seen)) == 6


def test_a_file_that_vanishes_under_the_smart_window_ends_the_run(tmp_path, monkeypatch):
    data, cut = write_dataset(tmp_path / "data"), PatchSampler.__call__

    def cut_and_remove(*arguments):
        shutil.rmtree(data / "labels", ignore_errors=True)
        return cut(*arguments)

    monkeypatch.setattr(PatchSampler, "__call__", cut_and_remove)
    smart = {"cache": "smart", "cache_gb": ROOM_FOR_THREE_CASES_GB, "fold": "all", "epochs": 3}
    assert "case_" in refusal(train, data, tmp_path / "run", **smart)


def test_a_source_is_read_once_cold_and_never_warm_but_once_at_the_end(tmp_path, monkeypatch):
    data, reads, read = write_dataset(tmp_path / "data", cases=3), [], scans.read_image
    monkeypatch.setattr(scans, "read_image", lambda source, side: reads.append(source.path.name) or read(source, side))
    for name, surveyed in (("cold", ["case_0", "case_1", "case_2"]), ("warm", [])):
        reads.clear()
        run = train(data, tmp_path / name, cache_dir=tmp_path / "cache", epochs=2)
        split = json.loads((run / "split.json").read_text())
        validated, studied = split["validation"], split["train"]
        assert sorted(reads) == sorted(f"{case}.nii.gz" for case in surveyed + validated + studied)


def test_corrected_labels_reach_a_used_cache_even_with_their_old_time_and_size(tmp_path):
    data = write_dataset(tmp_path / "data", cases=2)
    label = save(data / "labels" / "case_0.nii", voxels(data / "labels" / "case_0.nii.gz"))
    (data / "labels" / "case_0.nii.gz").unlink()
    before = last_weights(train(data, tmp_path / "before", fold="all"))
    status = label.stat()
    save(label, np.array([0, 2, 1], np.uint8)[voxels(label)])
    os.utime(label, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = last_weights(train(data, tmp_path / "after", fold="all"))
    assert largest_difference(after, before) > 1e-3
    assert largest_difference(after, last_weights(train(data, tmp_path / "uncached", fold="all", cache="none"))) == 0


def test_another_preparation_gets_its_own_entries_and_a_copied_dataset_does_not(data, tmp_path):
    train(data, tmp_path / "first", cache_dir=tmp_path / "cache", epochs=1)
    train(shutil.copytree(data, tmp_path / "copy"), tmp_path / "copied", cache_dir=tmp_path / "cache", epochs=1)
    assert len(entries(tmp_path / "cache")) == 6
    train(data, tmp_path / "coarse", cache_dir=tmp_path / "cache", epochs=1, spacing=1.5)
    assert len(entries(tmp_path / "cache")) == 12


def test_damaged_and_missing_entries_are_rebuilt_and_no_others(data, short_run, tmp_path):
    noted = tmp_path / "noted"
    train(data, tmp_path / "first", cache_dir=tmp_path / "cache", epochs=1)
    empty, short, flipped, missing, *_ = entries(tmp_path / "cache")
    empty.write_bytes(b"")
    short.write_bytes(short.read_bytes()[:5000])
    status, content = flipped.stat(), bytearray(flipped.read_bytes())
    content[3000] ^= 0xFF
    flipped.write_bytes(content)
    os.utime(flipped, ns=(status.st_atime_ns, status.st_mtime_ns))
    missing.unlink()
    entries(tmp_path / "cache", "survey")[0].write_bytes(b"rubbish")
    again = train(data, tmp_path / "again", cache_dir=tmp_path / "cache", **faults.noting_cases(noted))
    assert len(faults.noted_cases(noted)) == 4
    assert largest_difference(last_weights(again), last_weights(short_run)) == 0


def test_a_write_to_an_entry_is_noticed_without_a_request_to_verify(tmp_path):
    path = tmp_path / "entry"
    write_entry(
        path, Preprocessed({"a": np.arange(500, dtype=np.float16), "none": np.empty((0, 3), np.int32)}, {"b": [1]}), ""
    )
    assert read_entry(shutil.copy(path, tmp_path / "copy")).arrays["a"][499] == 499
    with path.open("r+b") as file:
        file.seek(600)
        file.write(b"\xff")
    assert read_entry(path) is None


@pytest.mark.parametrize(
    ("disk", "cache_gb", "mode"), [(10**9, 1e-6, "persistent"), (0, 1, "memory"), (0, ROOM_FOR_THREE_CASES_GB, "smart")]
)
def test_auto_follows_the_room_on_disk_and_in_ram(disk, cache_gb, mode, data, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "free_disk_bytes", lambda folder: disk)
    monkeypatch.setattr(datasets, "is_in_memory", lambda folder: False)
    trained = train(data, tmp_path / "run", cache_dir=tmp_path / "cache", cache_gb=cache_gb, epochs=1)
    assert f"Cache: {mode}" in (trained / "train.log").read_text()


def test_the_cache_command_shows_and_clears_only_its_own_files(data, tmp_path, capsys):
    train(data, tmp_path / "run", cache_dir=tmp_path / "cache", epochs=1)
    (tmp_path / "cache" / "thesis.txt").write_text("mine")
    capsys.readouterr()
    run("cache", cache_dir=tmp_path / "cache")
    assert f"6 entries  {data}" in capsys.readouterr().out
    run("cache", "clear", tmp_path / "other", cache_dir=tmp_path / "cache")
    assert len(entries(tmp_path / "cache")) == 6
    run("cache", "clear", cache_dir=tmp_path / "cache")
    assert [path.name for path in (tmp_path / "cache").rglob("*") if path.is_file()] == ["thesis.txt"]


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/step\n",
            {
                "job/memory.max": "3000",
                "job/memory.stat": "anon 1000\nfile 900",
                "job/step/memory.max": "max",
                "job/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job\n",
            {
                "memory/job/memory.limit_in_bytes": "3000",
                "memory/job/memory.stat": "total_rss 1000",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_a_containers_limits_bind(own, files, tmp_path, monkeypatch):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert (machine.available_memory_bytes(), machine.usable_cores()) == (2000, 1)


def test_slurms_limits_and_scratch_folder_bind(tmp_path, monkeypatch):
    for name, value in {
        "SLURM_CPUS_ON_NODE": 1,
        "SLURM_MEM_PER_CPU": 64,
        "SLURM_JOB_ID": 7,
        "TMPDIR": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    assert (machine.available_memory_bytes(), machine.usable_cores()) == (64 * 2**20, 1)
    assert machine.default_cache_dir().parent == tmp_path


@pytest.mark.parametrize(("workers", "steps_per_epoch"), [("auto", 3), (2, 3), (0, 1)])
def test_training_starts_on_a_cold_cache_and_gives_the_same_weights(
    workers, steps_per_epoch, data, tmp_path, monkeypatch
):
    schedule = {"epochs": 6 // steps_per_epoch, "steps_per_epoch": steps_per_epoch}
    prepared_first = train(data, tmp_path / "first", **schedule)
    found, run_trainer = [], SupervisedTrainer.run
    monkeypatch.setattr(datasets, "DEFERRED_BYTES", 0)
    monkeypatch.setattr(
        SupervisedTrainer, "run", lambda self: found.append(entries(tmp_path / "cache")) or run_trainer(self)
    )
    cold = train(data, tmp_path / "cold", cache_dir=tmp_path / "cache", num_workers=workers, **schedule)
    assert largest_difference(last_weights(cold), last_weights(prepared_first)) == 0
    assert (found, len(entries(tmp_path / "cache")), entries(tmp_path / "cache", "decoded")) == ([[]], 6, [])


def test_a_run_by_the_clock_prepares_everything_first(data, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "DEFERRED_BYTES", 0)
    train(data, tmp_path / "run", cache_dir=tmp_path / "cache", epochs=1, steps_per_epoch=1, max_minutes=5)
    assert len(entries(tmp_path / "cache")) == 6


def test_a_case_that_cannot_be_prepared_in_a_cold_cache_is_named(data, tmp_path, monkeypatch):
    def full_disk(self, item):
        raise UserError(f"Cannot write {item.case.name}: No space left on device.")

    monkeypatch.setattr(datasets, "DEFERRED_BYTES", 0)
    monkeypatch.setattr(Preprocess, "__call__", full_disk)
    assert "Cannot write case_" in refusal(train, data, tmp_path / "run", cache_dir=tmp_path / "cache")


def test_beyond_a_buffers_worth_only_cases_that_are_slow_to_read_are_left_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "BUFFERED_BYTES", -math.inf)
    cache, entry = (
        DiskCache(tmp_path, "", machine.free_disk_bytes(tmp_path)),
        Preprocessed({"image": np.zeros(10**5)}),
    )
    for key, seconds in {"quick": 0.001, "slow": 1}.items():
        cache.leave_decoded(key, entry, seconds)
    assert [path.stem for path in entries(tmp_path, "decoded")] == ["slow"]
