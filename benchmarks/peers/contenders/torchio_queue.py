"""TorchIO's queue, over subjects that are already in memory. Its uniform sampler is its quickest."""

import itertools

import numpy as np
import torch
import torchio

from peers.contenders import rates
from peers.contenders.race import Race
from peers.contenders.rates import BATCH, EDGE, patches_per_second, rate, scan_files

MANY_PER_SCAN = 16


def learn(**rules: object) -> dict:
    """TorchIO has no network or optimizer of its own, so it gets the reference recipe's, without an end."""
    from peers.contenders import monai_unet, reference

    race = Race(**rules)
    subjects = [_subject(files) for files in race.cases("train").values()]
    subjects = [_padded(subject, monai_unet.PATCH) for subject in subjects]
    sampler = torchio.UniformSampler(monai_unet.PATCH)
    queue = torchio.Queue(torchio.SubjectsDataset(subjects), 128, 4, sampler)
    loader = torch.utils.data.DataLoader(queue, reference.BATCH, collate_fn=_stacked)
    return reference.train(race, monai_unet.endless(loader), lambda _seconds: 1)


def patches(scans: str, seconds: float) -> dict:
    """The queue's workers would only send whole scans between processes, so it has none."""
    subjects, found = torchio.SubjectsDataset([_subject(files) for files in scan_files(scans)]), []
    for augmented, per_scan in itertools.product((False, True), (1, MANY_PER_SCAN)):
        length = max(per_scan, BATCH)
        queue = torchio.Queue(subjects, length, per_scan, torchio.UniformSampler(EDGE))
        change = _augmentation() if augmented else lambda patch: patch
        loader = torch.utils.data.DataLoader(queue, BATCH, collate_fn=list)
        value = patches_per_second(loader, lambda batch, f=change: _stacked(map(f, batch)), seconds, length // BATCH)
        found.append(rate(augmented, per_scan, 0, value))
    return {"rates": found}


def _subject(files: dict[str, str]) -> torchio.Subject:
    """Its ZNormalization, without the copies that a mask of the whole scan would cost."""
    image, label = torchio.ScalarImage(files["image"]), torchio.LabelMap(files["label"])
    values = image.data.float().contiguous()
    image.set_data((values - values.mean()) / values.std())
    label.set_data(label.data.to(torch.uint8).contiguous())
    return torchio.Subject(image=image, label=label)


def _padded(subject: torchio.Subject, least: tuple[int, ...]) -> torchio.Subject:
    lacking = np.maximum(np.subtract(least, subject.spatial_shape), 0)
    return torchio.Pad(tuple(lacking.tolist()))(subject) if lacking.any() else subject


def _augmentation() -> torchio.Compose:
    """Applied to the patch alone, with no margin: the queue's own transform would resample whole scans."""
    changes = [
        torchio.RandomAffine(rates.SCALES, rates.DEGREES, isotropic=True, default_pad_value=0, copy=False),
        torchio.RandomNoise(std=(0, rates.NOISE), copy=False),
        torchio.Lambda(lambda values: values * np.random.uniform(*rates.BRIGHTNESS), [torchio.INTENSITY], copy=False),
        torchio.RandomGamma(tuple(np.log(rates.GAMMA).tolist()), copy=False),
    ]
    return torchio.Compose(changes, copy=False)


def _stacked(batch: list[torchio.Subject]) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.stack, zip(*((patch.image.data, patch.label.data) for patch in batch), strict=True)))
