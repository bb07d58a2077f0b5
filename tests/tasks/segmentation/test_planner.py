"""Plans for scans that would be too large to generate, from their findings alone."""

import math
from dataclasses import replace

import numpy as np
import pytest

from phantoms import save
from planner_inputs import MIDDLE, planned, planner_input
from tachyvox.case import Case, DatasetInfo, Source
from tachyvox.phantom import make_phantom
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.scans.normalization import normalized
from tachyvox.settings import Settings
from tachyvox.tasks.segmentation.fingerprint import Structure
from tachyvox.tasks.segmentation.task import Segmentation


def test_a_larger_device_gets_a_larger_plan_and_only_a_cpu_coarsens():
    tasks = [planned((512, 512, 400), (0.8, 0.8, 1.0), device) for device in ("cpu", "small gpu", "gpu", "large gpu")]
    patches = [math.prod(task.recipe.patch) for task in tasks]
    assert patches[0] < patches[1] <= patches[2] < patches[3]  # counted memory sets the middle two apart
    assert [task.recipe.spacing_mm == (0.8, 0.8, 1.0) for task in tasks] == [False, True, True, True]
    assert tasks[0].plan.network.arguments["features"][-1] < tasks[-1].plan.network.arguments["features"][-1]


def test_a_thin_structure_is_not_coarsened_away():
    spacings = [planned((512, 512, 400), (0.8, 0.8, 1.0), thickness=mm).recipe.spacing_mm for mm in (1.6, 3.0)]
    assert spacings == [(0.8, 0.8, 1.0), (1.5, 1.5, 1.5)]  # two voxels still span it


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_thick_slices_are_treated_as_such(device):
    task = planned((20, 320, 320), (4.0, 0.5, 0.5), device, thickness=1.0)
    network, augmentation = task.plan.network.arguments, task.recipe.augmentation
    assert network["kernels"][0] == [1, 3, 3]
    assert [stride[0] for stride in network["strides"][:3]] == [1, 1, 1]
    assert (augmentation.rotation_degrees[1:], augmentation.flat_axes) == ((0, 0), (0,))
    assert not (np.array(task.recipe.patch) % np.prod(network["strides"], axis=0)).any()


@pytest.mark.parametrize(
    ("centres", "names", "axes"),
    [
        ((MIDDLE,), (), (0, 1, 2)),
        (((0.3, 0.5, 0.5), (0.7, 0.5, 0.5)), (), (1, 2)),
        (((0.49, 0.5, 0.5), (0.51, 0.5, 0.5)), (), (1, 2)),
        (((0.3, 0.5, 0.5),), (), (1, 2)),
        ((MIDDLE, MIDDLE), ("Kidney_L", "Kidney_R"), ()),
        ((MIDDLE, MIDDLE), ("liver", "tumour"), (0, 1, 2)),
    ],
)
def test_no_axis_is_mirrored_along_which_labels_have_sides(centres, names, axes):
    assert planned((40, 40, 40), (1, 1, 1), centres=centres, names=names).recipe.augmentation.mirror_axes == axes


def test_ct_is_recognised_by_its_air():
    (ct,), (mri,) = (planned((40, 40, 40), (1, 1, 1), low=low).recipe.channels for low in (-1024.0, 0.0))
    assert (ct.normalization, mri.normalization) == ("ct", "zscore")
    assert (*ct.clip, ct.mean) == pytest.approx((-100, 300, 100), abs=3)


def test_processes_and_batch_change_neither_network_nor_patch():
    one, many, asked = (
        planned((300, 300, 200), (1, 1, 1), "gpu", **how) for how in ({}, {"processes": 8}, {"batch_size": 7})
    )
    assert (one.plan.network, one.recipe) == (many.plan.network, many.recipe) == (asked.plan.network, asked.recipe)
    assert [task.plan.training.batch_size for task in (one, many, asked)] == [2, 8, 7]


@pytest.mark.parametrize("patch", [(128, 128, 16), (50, 30, 7), (3, 3, 3)])
def test_the_network_fits_any_patch_that_is_asked_for(patch):
    strides = planned((200, 200, 40), (1, 1, 1), patch_size=patch).plan.network.arguments["strides"]
    assert not (np.array(patch) % np.prod(strides, axis=0)).any()


def test_an_unset_batch_is_kept_while_it_can_be_shared_out_and_then_keeps_the_least_steps(caplog):
    def schedule(processes):
        training = PlannerInput(Settings(), DatasetInfo(), {}, {}, "gpu", processes).training(
            4, 3000, (2000, 9000), 0, 1e-3, 0
        )
        return training.batch_size, training.epochs * training.steps_per_epoch

    assert schedule(1) == schedule(3) == schedule(4) == (4, 3000) and not caplog.text
    assert schedule(16) == (16, 2000) and "grows from 4 to 16" in caplog.text


@pytest.mark.parametrize(("cost", "cases"), [(80, None), (40_000, 2)])
def test_validation_takes_about_a_twentieth_however_much_there_is(cost, cases):
    given = PlannerInput(Settings(), DatasetInfo(), {}, dict.fromkeys(range(200)), "cpu", 1)
    training = given.training(2, 6000, (500, 6000), cost, 1e-3, 0)
    assert training.validation_cases == cases
    assert cost * (cases or 200) / 200 / (2 * training.steps_per_epoch) == pytest.approx(0.05, abs=0.015)


def test_a_cpus_network_and_augmentation_grow_with_the_time_allowed():
    tasks = [planned((40, 50, 40), (1, 1, 1), max_minutes=minutes) for minutes in (1, 5, 30)]
    weights = [sum(parameter.numel() for parameter in task.network().parameters()) for task in tasks]
    rotations = [task.recipe.augmentation.rotation_probability for task in tasks]
    assert weights == sorted(set(weights)) and rotations == sorted(set(rotations))


def test_a_cpus_patch_sees_much_of_a_whole_scan_and_a_longer_run_sees_finer():
    short, long = (planned((320, 320, 200), (1, 1, 1.5), max_minutes=minutes).recipe for minutes in (2, 120))
    assert min(np.multiply(short.patch, short.spacing_mm)) > 140 and max(long.spacing_mm) < min(short.spacing_mm)


def test_air_around_a_body_does_not_make_the_plan_coarser(tmp_path):
    image, labels = make_phantom(0, (60, 60, 60))
    spacings = []
    for margin in (0, 30):
        scan, label = (
            save(tmp_path / f"{margin}{name}.nii", np.pad(array, margin, constant_values=fill))
            for name, array, fill in (("image", image.astype(np.float32) + 1, -1024), ("label", labels, 0))
        )
        found = Segmentation.fingerprint_case(Case("a", "a", (Source(scan),), ((Source(label),),)), DatasetInfo(), None)
        plan = Segmentation.make_plan(PlannerInput(Settings(), DatasetInfo(), {"a": found}, {}, "cpu", 1))
        spacings.append(plan.recipe["spacing_mm"])
    assert spacings == [[1, 1, 1]] * 2


def test_only_the_default_network_of_a_cpus_volumes_learns_with_muon_from_the_classes_shares():
    others = [{"device": "gpu"}, {"architecture": "segresnet"}, {"spatial_dims": 2}]
    tasks = [planned((64, 64, 64), (1, 1, 1), **how) for how in ({}, *others)]
    assert [task.plan.training.optimizer for task in tasks] == ["muon", "adamw", "adamw", "adamw"]
    background, structure = tasks[0].network().head.bias
    assert background > structure + 2


def test_a_gpus_plan_grows_with_the_time_allowed_up_to_that_without_a_limit():
    recipes = [
        planned((512, 512, 300), (0.8, 0.8, 1.5), "small gpu", max_minutes=minutes).recipe
        for minutes in (2, 30, 600, None)
    ]
    patches, voxels = ([math.prod(getattr(one, name)) for one in recipes] for name in ("patch", "spacing_mm"))
    assert patches[0] < patches[1] < patches[2] == patches[3] and voxels[0] > voxels[1] > voxels[2] == voxels[3]
    assert recipes[3].spacing_mm == (0.8, 0.8, 1.5) and np.greater_equal(recipes[3].patch, (160, 160, 48)).all()


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_two_minute_run_validates_several_times_on_fewer_cases(device):
    given = planner_input((320, 320, 200), (1, 1, 1.5), device, max_minutes=2)
    training = Segmentation.make_plan(replace(given, validation=given.train)).training
    assert training.steps_per_epoch <= (200 if device == "cpu" else 800) and training.validation_cases < 40


def test_a_wide_ct_window_keeps_the_contrast_of_soft_tissue():
    given = planner_input((40, 40, 40), (1, 1, 1), low=-1024.0)
    found = replace(given.train["0"], intensities=((*np.linspace(-50, 100, 80), *np.linspace(300, 1600, 20)),))
    (channel,) = Segmentation(Segmentation.make_plan(replace(given, train={"0": found}))).recipe.channels
    fat, gland, bone, enamel = normalized(np.array([-40, 40, 1000, 1500]), channel)
    assert gland - fat > enamel - bone > 0


def test_a_long_thin_structure_does_not_make_the_voxels_into_needles():
    given = planner_input((512, 512, 300), (0.8, 0.8, 1.0))
    vessel = replace(given.train["0"], structures=(Structure(0, 1, MIDDLE, (0.01,) * 3, (3.0, 3.0, 300.0)),))
    assert Segmentation(Segmentation.make_plan(replace(given, train={"0": vessel}))).recipe.spacing_mm == (1.5, 1.5, 3)


def test_soft_labels_are_predicted_patch_by_patch():
    hard, soft = (planned((200, 200, 200), (1, 1, 1), soft_labels=soft).recipe for soft in (False, True))
    assert hard.window_voxels and (soft.labels.activation, soft.window_voxels) == ("relu", 0)


def test_scans_with_air_keep_a_z_score_that_their_name_or_the_model_to_fine_tune_asks_for():
    crops = planner_input((40, 40, 40), (1, 1, 1), names=["liver"])
    whole = replace(crops, train={"0": replace(crops.train["0"], air_share=0.5)})
    named = replace(whole, info=replace(whole.info, channels=("zscore",)))
    tuned = replace(whole, info=DatasetInfo(labels={"spleen": (1,)}), base=Segmentation.make_plan(crops))
    chosen = [Segmentation.make_plan(one).recipe["channels"][0]["normalization"] for one in (whole, named, tuned)]
    assert chosen == ["magnitude", "zscore", "zscore"]
