"""Reconstruction, as the workflows see it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from monai.inferers import SimpleInferer
from torch import nn

from tachyvox.case import Case, DatasetInfo
from tachyvox.data.disk_cache import DiskCache
from tachyvox.data.loading import DrawSample
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.engine.inference import Inference
from tachyvox.engine.procedure import Procedure
from tachyvox.errors import UserError
from tachyvox.formats.kspace import combined_magnitude
from tachyvox.networks.reconstruction import ReconstructionUNet, SsimLoss, ZeroFilled
from tachyvox.networks.varnet import VarNet
from tachyvox.plan import Network, Plan, Training
from tachyvox.planning.fingerprint import Surveyor, survey
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.report.pictures import THUMBNAIL_SIDE, Panel, picture_panel
from tachyvox.settings import RECONSTRUCTION, Settings
from tachyvox.tasks.base import Assignment, Task
from tachyvox.tasks.interface import Interface
from tachyvox.tasks.reconstruction import interface, planner
from tachyvox.tasks.reconstruction.preprocess import KspaceStats, KspaceSurveyor, SliceReader, slice_items
from tachyvox.tasks.reconstruction.sample import Masking
from tachyvox.tasks.reconstruction.score import FileScoring, ModelScoring, Validation, find_reconstructions
from tachyvox.tasks.reconstruction.write import ReconstructionWriter


class Reconstruction(Task):
    key_metric = "ssim"
    architectures: ClassVar[Mapping[str, type[nn.Module]]] = {
        "varnet": VarNet,
        "unet": ReconstructionUNet,
        "zero_filled": ZeroFilled,
    }
    untrained_models: ClassVar[Mapping[str, Plan]] = {
        "zero_filled": Plan(RECONSTRUCTION, Network("zero_filled"), Training(1, 1, 1.0, 0.0, epochs=1))
    }
    samples_stack = False
    worth_caching = False  # a slice lies uncompressed in its file; reading it is a sliver of the step
    max_gradient_norm = 1.0

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.masking = Masking.of(Settings().inheriting(plan.defaults))

    @classmethod
    def surveyor(cls, info: DatasetInfo, disk: DiskCache | None) -> Surveyor:
        return KspaceSurveyor()

    @classmethod
    def make_plan(cls, given: PlannerInput) -> Plan:
        return planner.make_plan(given)

    def check(self, given: PlannerInput) -> None:
        _check_masks(self.masking, {**given.train, **given.validation})
        asked, name = given.settings.architecture, self.plan.network.name
        if asked and asked.removesuffix(planner.PUBLISHED) != name:
            raise UserError(f"architecture is {asked}, but the plan has {name}. Leave it out, or edit the plan.")
        network, trial = self.network(), torch.ones(1, 2, 32, 32, dtype=torch.complex64)
        try:
            network(trial, torch.ones(1, 32, dtype=torch.bool), torch.tensor([4]), (16, 16)).sum().backward()
        except (RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"The network '{name}' cannot learn as network(kspace, mask, centre_lines, crop): {error}"
            ) from error

    def describe(self) -> list[str]:
        sizes = ", ".join(f"{name} {value}" for name, value in self.plan.network.arguments.items())
        pairs = zip(self.masking.accelerations, self.masking.center_fractions, strict=True)
        masks = ", ".join(f"{factor:g}× with a centre of {fraction:.3g}" for factor, fraction in pairs)
        return [f"{self.masking.mask_type} masks: {masks}", f"network sizes: {sizes}; loss 1 − SSIM"]

    def panels(self, item: Item, entry: Preprocessed) -> list[Panel]:
        return [picture_panel(entry.arrays["target"][None], side=THUMBNAIL_SIDE)]

    def items(self, cases: Sequence[Case], stats: Mapping[str, Any], training: bool) -> list[Item]:
        return slice_items(cases, stats)

    def preprocess(self, disk: DiskCache | None) -> SliceReader:
        return SliceReader()

    def cut(self, items: Sequence[Item], balance_by: str | None) -> DrawSample:
        return self.masking

    def prepare_batch(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        crop = tuple(batch["host"]["crop"][0].tolist())
        return batch["kspace"], batch["target"], batch["mask"], batch["centre_lines"], crop

    def blank_batch(self, samples: int, stats: Sequence[Any]) -> tuple[Any, ...]:
        header = max((found.header for found in stats), key=lambda one: one.coils * math.prod(one.shape))
        kspace = torch.zeros(samples, header.coils, *header.shape, dtype=torch.complex64)
        mask, centre_lines = torch.zeros(samples, header.shape[1]).bool(), torch.zeros(samples).long()
        return kspace, torch.zeros(samples, *header.crop), mask, centre_lines, header.crop

    def sample_view(self, image: np.ndarray, target: np.ndarray) -> tuple[list[Panel], str]:
        planes = (np.log1p(np.abs(image[0]) / (np.abs(image).mean() or 1)), combined_magnitude(image), target)
        return [picture_panel(plane[None], side=THUMBNAIL_SIDE) for plane in planes], "k-space, zero-filled, target"

    def loss(self) -> nn.Module:
        return SsimLoss()

    def validation(self, items: Sequence[Item]) -> Procedure:
        return Validation(items, self.masking)

    def inferer(self, settings: Settings | None = None) -> Callable:
        return SimpleInferer()

    def inference(self, assignment: Assignment) -> Procedure:
        cases, settings = assignment.cohort.cases, assignment.settings
        return Inference(ReconstructionWriter(settings), cases, settings.output, assignment.origins, assignment.group)

    def evaluation(self, assignment: Assignment) -> Procedure:
        return ModelScoring(slice_items(assignment.cohort.cases, _index(assignment)), assignment.settings)

    @classmethod
    def evaluation_of_files(cls, assignment: Assignment, plan: Plan | None) -> Procedure:
        cases, folder = assignment.cohort.cases, assignment.settings.predictions
        assert folder is not None
        files, stats = assignment.group.on_rank_zero(lambda: find_reconstructions(folder, cases)), _index(assignment)
        return FileScoring([Item(case, None, stats[case.name]) for case in cases], assignment.settings, files)

    def interface(self) -> Interface:
        return interface.describe(self.masking)

    def with_one_input(self, network: nn.Module) -> nn.Module:
        return interface.taking_kspace_alone(network)


def _index(assignment: Assignment) -> dict[str, KspaceStats]:
    stats = survey(assignment.cohort.cases, KspaceSurveyor(), None, assignment.group)
    _check_masks(Masking.of(assignment.settings), stats)
    return stats


def _check_masks(masking: Masking, stats: Mapping[str, KspaceStats]) -> None:
    for columns in {found.header.shape[1] for found in stats.values() if not found.header.has_mask}:
        masking.draw(columns, np.random.RandomState(0))
