"""Which samples are drawn, without training on them."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.bundle import ConfigWorkflow
from monai.data import Dataset

from phantoms import save, write_dataset
from tachyvox.bundle_files import CONFIG_FILES
from tachyvox.data.sampling import BatchLayout, DistributedSampler, balancing_weights
from tachyvox.distributed import Group
from tachyvox.phantom import make_phantom


def global_order(cases, batch, steps, passes, processes, weigh=None):
    """The case in each slot of two epochs, put together from what each process draws."""
    drawn = {}
    for rank in range(processes):
        layout = BatchLayout.of(batch, steps, passes, True, Group(torch.device("cpu"), rank, processes))
        sampler = DistributedSampler(Dataset(list(range(cases))), layout, seed=3, weigh=weigh)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            places = [(step, slot) for step in layout.steps(epoch) for slots in layout.own_slots for slot in slots]
            assert not drawn.keys() & set(places)
            drawn.update(zip(places, sampler, strict=True))
    return [drawn[step, slot] for step in range(2 * steps) for slot in range(batch)]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 12), st.integers(1, 7), st.integers(1, 6), st.integers(1, 3), st.integers(2, 5))
def test_every_case_comes_once_per_round_whatever_the_number_of_processes(cases, batch, steps, passes, processes):
    order = global_order(cases, batch, steps, min(passes, batch), processes)
    assert order == global_order(cases, batch, steps, 1, 1)
    assert all(len(set(order[at : at + cases])) == len(order[at : at + cases]) for at in range(0, len(order), cases))


def test_balancing_draws_each_kind_equally_and_alike_on_any_number_of_processes():
    kinds = ["rare", *["common"] * 8, "other", "other"]
    orders = [global_order(11, 5, 300, 1, processes, lambda items: balancing_weights(kinds)) for processes in (1, 3)]
    assert orders[0] == orders[1]
    assert [count / 3000 for count in Counter(kinds[case] for case in orders[0]).values()] == pytest.approx(
        [1 / 3] * 3, abs=0.03
    )


def drawn_labels(data, folder, **settings):
    """The labels of 600 samples, as the loss gets them."""
    settings = {"fold": "all", "augmentation": 0, "batch_size": 20, "steps_per_epoch": 30, "device": "cpu", **settings}
    workflow = ConfigWorkflow(str(CONFIG_FILES["training"]), dataset_dir=str(data), output_dir=str(folder), **settings)
    workflow.initialize()
    trainer = workflow.trainer
    labels = [trainer.prepare_batch(one.batch)[1] for step in trainer.loader for one in step]
    workflow.parser.get_parsed_content("setup::run").lock.release()
    return torch.cat(labels).flatten(1)


@pytest.mark.parametrize(("empty_cases", "spatial_dims"), [(4, 3), (4, 2), (0, 2)])
def test_balancing_by_label_gives_half_of_the_samples_a_label(empty_cases, spatial_dims, tmp_path):
    write_dataset(tmp_path / "data", cases=1)
    data = write_dataset(tmp_path / "data", cases=empty_cases, first=1, relabel=np.zeros_like)
    labels = drawn_labels(data, tmp_path / "run", balance_by="label", spatial_dims=spatial_dims)
    assert labels.any(1).float().mean() == pytest.approx(0.5, abs=0.06)


def test_slice_filters_leave_out_what_they_name(data, tmp_path):
    usual, labelled, complete = (
        drawn_labels(data, tmp_path / name, slice_axis="coronal", slice_filter=name)
        for name in ("none", "empty_mask", "absent_class")
    )
    assert not usual.any(1).all()
    assert labelled.any(1).all()
    assert not (labelled == 2).any(1).all()
    assert (complete == 2).any(1).all()


def test_two_thirds_of_the_patches_find_a_tiny_structure(tmp_path):
    labels = np.zeros((90, 90, 90), np.uint8)
    labels[80:82, 5:7, 40:42] = 1
    save(tmp_path / "data" / "images" / "a.nii", make_phantom(0, labels.shape)[0])
    save(tmp_path / "data" / "labels" / "a.nii", labels)
    assert drawn_labels(tmp_path / "data", tmp_path / "run", patch_size=16).any(1).float().mean() == pytest.approx(
        0.66, abs=0.06
    )


def test_each_sample_draws_one_rater(tmp_path):
    image, labels = make_phantom(0, (16, 16, 16))
    save(tmp_path / "data/sub-1/anat/sub-1_T2w.nii.gz", image)
    for rater, mask in (("a", labels > 0), ("b", labels == 2)):
        save(tmp_path / f"data/derivatives/labels/sub-1/anat/sub-1_T2w_seg-{rater}.nii.gz", np.uint8(mask))
    sizes = drawn_labels(tmp_path / "data", tmp_path / "run", label_suffix=[["_seg-a", "_seg-b"]]).sum(1)
    assert set(sizes.tolist()) <= {(labels > 0).sum(), (labels == 2).sum()}
    assert (sizes == (labels == 2).sum()).float().mean() == pytest.approx(0.5, abs=0.06)


def test_fractions_survive_resampling_and_augmentation(tmp_path):
    data = write_dataset(
        tmp_path / "data", cases=1, shape=(32, 32, 32), relabel=lambda labels: np.float32([0, 0.3, 0.9])[labels]
    )
    labels = drawn_labels(data, tmp_path / "run", soft_labels=True, spacing=0.7, augmentation=5, steps_per_epoch=1)
    assert (labels[labels > 0] * 100).round().mode().values == 30
    assert labels.max() == pytest.approx(0.9, abs=0.01)
