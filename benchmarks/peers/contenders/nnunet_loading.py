"""nnU-Net's loader on its own preprocessed files, with its own transforms for the common augmentation."""

import itertools
import math
import operator

from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from peers.contenders import nnunet_setup as setup
from peers.contenders import rates
from peers.contenders.rates import BATCH, EDGE, WORKER_COUNTS, patches_per_second, rate, scan_files

pair = operator.itemgetter("data", "target")


def patches(scans: str, seconds: float) -> dict:
    folder = str(setup.preprocessed() / f"nnUNetPlans_{setup.CONFIGURATION}")
    names = sorted(nnUNetDatasetBlosc2.get_identifiers(folder))[: len(scan_files(scans))]
    labels = PlansManager(setup.read("nnUNetPlans.json")).get_label_manager(setup.read("dataset.json"))
    dataset, found = nnUNetDatasetBlosc2(folder, names), []
    for augmented, workers in itertools.product((False, True), WORKER_COUNTS):
        source, changes = (rates.SOURCE_EDGE, _augmentation()) if augmented else (EDGE, None)
        loader = nnUNetDataLoader(dataset, BATCH, (source,) * 3, (EDGE,) * 3, labels, 0.33, transforms=changes)
        if workers:
            loader = NonDetMultiThreadedAugmenter(loader, None, workers, num_cached=6, wait_time=0.002)
        found.append(rate(augmented, 1, workers, patches_per_second(loader, pair, seconds, max(1, workers))))
        if workers:
            loader._finish()
    return {"rates": found}


def _augmentation() -> ComposeTransforms:
    """Labels are resampled by the nearest voxel, as the other peers' are; nnU-Net's default costs more."""
    angle = math.radians(rates.DEGREES)
    spatial = SpatialTransform(
        (EDGE,) * 3,
        patch_center_dist_from_border=0,
        random_crop=False,
        p_rotation=1,
        rotation=(-angle, angle),
        p_scaling=1,
        scaling=rates.SCALES,
        p_synchronize_scaling_across_axes=1,
        mode_seg="nearest",
    )
    intensity = [
        GaussianNoiseTransform((0, rates.NOISE), p_per_channel=1),
        MultiplicativeBrightnessTransform(rates.BRIGHTNESS, synchronize_channels=False, p_per_channel=1),
        GammaTransform(rates.GAMMA, p_invert_image=0, synchronize_channels=False, p_per_channel=1, p_retain_stats=1),
    ]
    return ComposeTransforms([spatial, *intensity])
