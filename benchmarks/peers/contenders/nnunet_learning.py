"""nnU-Net's own plan, loader, augmentation and training step, with its schedule fitted to the time limit."""

import json
import os

import numpy as np
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from peers.contenders import nnunet_setup as setup
from peers.contenders.race import WORKERS, Race, autocast


def learn(**rules: object) -> dict:
    race = Race(**rules)
    trainer = _trainer(race)
    predictor = nnUNetPredictor(use_mirroring=False, device=trainer.device, allow_tqdm=False)
    managers = trainer.plans_manager, trainer.configuration_manager
    predictor.manual_initialization(trainer.network, *managers, None, trainer.dataset_json, "nnUNetTrainer", None)
    _, unseen = trainer.get_tr_and_val_datasets()

    def step(seconds: float) -> None:
        trainer.network.train()
        trainer.set_deep_supervision_enabled(True)
        trainer.lr_scheduler.step(seconds / race.limit * trainer.num_epochs)
        trainer.train_step(next(trainer.dataloader_train))

    def predict(name: str) -> np.ndarray:
        trainer.set_deep_supervision_enabled(False)
        image, _, _, properties = unseen.load_case(name)
        logits = predictor.predict_sliding_window_return_logits(torch.from_numpy(image[:]))
        return convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, *managers, trainer.label_manager, properties, num_threads_torch=torch.get_num_threads()
        ).T  # ITK counts the axes backwards

    return race.run(step, predict)


def _trainer(race: Race) -> nnUNetTrainer:
    train, unseen = race.cases("train"), race.cases("validation")
    setup.plan([*train.values(), *unseen.values()], "MRI")
    setup.preprocess()
    (setup.preprocessed() / "splits_final.json").write_text(json.dumps([{"train": [*train], "val": [*unseen]}]))
    os.environ["nnUNet_n_proc_DA"] = str(WORKERS)  # noqa: SIM112
    torch.manual_seed(race.seed)
    np.random.seed(race.seed)
    plans = {**setup.read("nnUNetPlans.json"), "continue_training": False}
    trainer = nnUNetTrainer(plans, setup.CONFIGURATION, 0, setup.read("dataset.json"), torch.device("cpu"))
    trainer.initialize()
    trainer.dataloader_train, trainer.dataloader_val = trainer.get_dataloaders()
    _speed_up(trainer.network)
    return trainer


def _speed_up(network: torch.nn.Module) -> None:
    """nnU-Net mixes precisions on a GPU only. This gives it the same on a CPU. Channels last does not help it."""
    plain = network.forward

    def forward(images: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        with autocast():
            output = plain(images)
        return [level.float() for level in output] if isinstance(output, list) else output.float()

    network.forward = forward
