"""Translates ivadomed's keys into settings, by a rule for each topic. The defaults here are ivadomed's, not ours."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from tachyvox.errors import UserError
from tachyvox.formats.documents import read_json
from tachyvox.records import Count, Fraction, Index, NonNegative, Positive, convert, field_types
from tachyvox.settings import Settings

EMPTY: tuple[Any, ...] = (None, "", [])
LOADER, SPLIT, TRAINING = "loader_parameters", "split_dataset", "training_parameters"
SECTIONS = (LOADER, TRAINING, SPLIT, "default_model", "Modified3DUNet")
RESAMPLE = "transformation.Resample"

# The RAS axes that ivadomed calls height, width and depth. For a picture the first two are its rows and columns.
HWD_AXES = {"sagittal": (2, 1, 0), "coronal": (2, 0, 1), "axial": (0, 1, 2)}
SLICE_FILTERS = {"absent_class": False, "empty_mask": False, "empty_input": True}  # the strictest first
LOSSES = {
    "DiceLoss": "dice",
    "MultiClassDiceLoss": "dice",
    "BinaryCrossEntropyLoss": "ce",
    "AdapWingLoss": "adaptive_wing",
}
NEAREST_LOSSES = {
    "GeneralizedDiceLoss": "dice",
    "FocalLoss": "focal",
    "FocalDiceLoss": "dice_focal",
    "TverskyLoss": "tversky",
    "FocalTverskyLoss": "tversky",
}
WANDB_VARIABLES = {"project_name": "WANDB_PROJECT", "group_name": "WANDB_RUN_GROUP", "run_name": "WANDB_NAME"}


class Translation:
    """An ivadomed configuration, which of its keys were used, and the settings made so far. Keys are dotted paths."""

    def __init__(self, source: Path) -> None:
        self._source, self._content = source, read_json(source)
        if not isinstance(self._content, dict) or not self._content.keys() & set(SECTIONS):
            raise UserError(f"{source} is not an ivadomed configuration: it has none of {', '.join(SECTIONS)}.")
        self._used: set[tuple[str, ...]] = set()
        self.settings: dict[str, Any] = {}
        self.reasons: dict[str, str] = {}  # why a key has no equal, where that depends on its value
        self.remarks: dict[str, list[str]] = defaultdict(list)  # the keys that each applies to

    def has(self, key: str) -> bool:
        """Returns whether the key has a value. An empty one counts as omitted."""
        return self._find(key) not in EMPTY

    def spelling(self, key: str, older: str) -> str:
        """Returns `key`, or its older name if the configuration has only that."""
        return older if self.has(older) and not self.has(key) else key

    def peek(self, key: str, kind: Any, default: Any = None) -> Any:
        """Returns the key's value as the type `kind`, or the default, without marking the key as used."""
        return convert(self._find(key), kind, f"{self._source}: {key}") if self.has(key) else default

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        """Returns what `peek` does, and marks the key as used."""
        self.use(key)
        return self.peek(key, kind, default)

    def use(self, key: str) -> None:
        """Marks the key as used, so that it is reported as translated."""
        self._used.add(tuple(key.split(".")))

    def copy(self, key: str, setting: str, default: Any = None, remark: str = "") -> None:
        """Gives a setting the key's value, or else the default, if there is either."""
        if (value := self.take(key, field_types(Settings)[setting], default)) is not None:
            self.settings[setting] = value
            if remark:
                self.remark(key, remark)

    def remark(self, key: str, text: str) -> None:
        """Notes for the report how the key's translation differs from ivadomed."""
        self.remarks[text].append(key)

    def refusal(self, cause: str) -> UserError:
        """Returns an error that names the configuration's file."""
        return UserError(f"{self._source}: {cause}")

    def used_keys(self) -> list[str]:
        """Returns the configuration's keys that were translated."""
        return [".".join(path) for path, _ in _leaves(self._content) if path in self._used]

    def unused_leaves(self) -> list[tuple[str, Any]]:
        """Returns the keys that no rule has used, each with its value."""
        return [(".".join(path), value) for path, value in _leaves(self._content) if path not in self._used]

    def _find(self, key: str) -> Any:
        node, parts = self._content, key.split(".")
        for depth, part in enumerate(parts):
            if node in EMPTY:
                return None
            if not isinstance(node, dict):  # the value is not quoted, since it may be a secret
                raise self.refusal(f"{'.'.join(parts[:depth])} must be an object, in braces.")
            node = node.get(part)
        return node


def printable(text: str) -> str:
    """Returns the text with line breaks and other controls escaped, so that a comment stays one."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def _leaves(node: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in node.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def data(config: Translation) -> None:
    """Translates the paths, the contrasts and the labels' suffixes."""
    config.copy(config.spelling(f"{LOADER}.path_data", f"{LOADER}.bids_path"), "dataset_dir")
    config.copy(config.spelling("path_output", "log_directory"), "output_dir")
    config.copy(f"{LOADER}.contrast_params.training_validation", "contrasts")
    config.copy(f"{LOADER}.multichannel", "multichannel", False)
    config.copy(f"{LOADER}.target_suffix", "label_suffix")
    config.copy(f"{LOADER}.soft_gt", "soft_labels", False)
    activation = "default_model.final_activation"
    if config.settings["soft_labels"] and config.peek(activation, str) == "relu":
        config.use(activation)


def geometry(config: Translation) -> None:
    """Translates the choice of 2D or 3D, the slices' axis and filter, the patch and the spacing."""
    unet = config.spelling("Modified3DUNet", "UNet3D")
    is_2d, in_blocks = config.take("default_model.is_2d", bool, True), config.take(f"{unet}.applied", bool, False)
    dims = config.settings["spatial_dims"] = 2 if is_2d and not in_blocks else 3
    axis = config.take(f"{LOADER}.slice_axis", Literal["sagittal", "coronal", "axial"], "axial")
    if dims == 2:
        prefix = f"{LOADER}.slice_filter_params.filter_"
        on = [name for name, default in SLICE_FILTERS.items() if config.take(prefix + name, bool, default)]
        config.settings.update(slice_axis=axis, slice_filter=on[0] if on else "none")
        _set_in_ras_order(config, "patch_size", axis, config.take("default_model.length_2D", tuple[Count, ...]))
    elif in_blocks:
        lengths = config.take(f"{unet}.length_3D", tuple[Count, ...], (128, 128, 16))
        _set_in_ras_order(config, "patch_size", axis, lengths)
        if config.take(f"{unet}.attention", bool, False):
            config.settings["architecture"] = "attention_unet"
            config.remark(f"{unet}.attention", "This is MONAI's attention U-Net, not ivadomed's.")
    if config.peek(RESAMPLE, dict[str, Any]):
        defaults = [("hspace", None), ("wspace", None), ("dspace", 1.0)][:dims]
        spacing = [config.take(f"{RESAMPLE}.{name}", Positive, default) for name, default in defaults]
        _set_in_ras_order(config, "spacing", axis, spacing)


def split(config: Translation) -> None:
    """Translates the seed, the held-out subjects, and the fractions, which become a number of folds."""
    seed = config.spelling(f"{SPLIT}.random_seed", "random_seed")
    config.copy(seed, "seed", 6, "The same seed gives another split than in ivadomed; here it also seeds training.")
    config.copy(f"{SPLIT}.balance", "stratify_by")
    method = config.peek(f"{SPLIT}.split_method", str, "participant_id")
    if method == "participant_id":
        config.use(f"{SPLIT}.split_method")
    if values := config.take(f"{SPLIT}.data_testing.data_value", tuple[str, ...]):
        config.settings["hold_out"] = {config.take(f"{SPLIT}.data_testing.data_type", str, method): values}

    train, test = f"{SPLIT}.train_fraction", f"{SPLIT}.test_fraction"
    test_share = config.peek(test, Fraction, 0.2)
    validation_share = 1 - test_share - config.peek(train, Fraction, 0.6)
    if validation_share > 1e-6:
        folds = config.settings["folds"] = max(2, round((1 - test_share) / validation_share))
        config.use(train)
        config.remark(train, f"Became {folds} folds: one of them validates, and the others train.")
    if values or not test_share:
        config.use(test)
    elif not config.has(test):
        config.remark(test, "ivadomed would set a fifth of the subjects aside; here only hold_out does that.")


def training(config: Translation) -> None:
    """Translates the batch, epochs, early stopping, learning rate, balancing and the model to start from."""
    time = f"{TRAINING}.training_time"
    config.copy(f"{TRAINING}.batch_size", "batch_size", 18)
    epoch = (
        "An epoch here is steps_per_epoch steps, which the plan chooses, not one pass over the data. For ivadomed's "
        "length, set steps_per_epoch to your slices or patches over batch_size; or remove epochs, and the plan chooses."
    )
    config.copy(f"{time}.num_epochs", "epochs", 100, epoch)
    stopping = "Early stopping watches the best validation Dice, not the validation loss."
    config.copy(f"{time}.early_stopping_patience", "patience", 50, stopping)
    config.copy(f"{time}.early_stopping_epsilon", "min_improvement", 0.001, stopping)
    rate = (
        "Adam's rate is on the same scale as our AdamW's, where it is the peak after a warm-up. But it was tuned for "
        "another network: if learning is slow, remove learning_rate, and the plan chooses."
    )
    config.copy(f"{TRAINING}.scheduler.initial_lr", "learning_rate", 0.001, rate)
    if config.take(f"{TRAINING}.balance_samples.applied", bool, False):
        column = config.take(f"{TRAINING}.balance_samples.type", str, "gt")
        config.settings["balance_by"] = "label" if column == "gt" else column
    earlier = f"{TRAINING}.transfer_learning.retrain_model"
    if config.has(earlier) and os.access(config.peek(earlier, Path) / "plan.yaml", os.R_OK):  # a run of ours
        config.settings["model"] = config.take(earlier, Path)


def loss(config: Translation) -> None:
    """Translates the loss into the same one here, or the nearest."""
    key = f"{TRAINING}.loss.name"
    name = config.peek(key, str, "DiceLoss")
    if ours := LOSSES.get(name) or NEAREST_LOSSES.get(name):
        config.use(key)
        config.settings["loss_name"] = ours
        if name in NEAREST_LOSSES:
            config.remark(key, f"{ours} is the nearest loss to {name}; its formula or constants may differ.")


def postprocessing(config: Translation) -> None:
    """Translates the threshold and the clean-ups of a prediction."""
    threshold = "postprocessing.binarize_prediction.thr"
    if config.peek(threshold, float, 0) > 0:
        config.copy(threshold, "threshold")
    for name in ("keep_largest", "fill_holes"):
        if config.take(f"postprocessing.{name}", dict[str, Any]) is not None:
            config.settings[name] = True
    small = "postprocessing.remove_small"
    sizes = set(config.peek(f"{small}.thr", tuple[NonNegative, ...], ()))
    if config.peek(f"{small}.unit", str) == "mm3" and len(sizes) == 1:
        config.use(f"{small}.unit")
        config.use(f"{small}.thr")
        config.settings["remove_small_mm3"] = sizes.pop()


def machine(config: Translation) -> None:
    """Explains why the GPUs' ids are left out, and accepts the command `train`."""
    if gpus := config.peek("gpu_ids", tuple[Index, ...]):
        ids = ",".join(map(str, gpus))
        config.reasons["gpu_ids"] = f"Left out, so that the file runs on any machine. To choose, add --gpu_ids {ids}"
    if config.peek("command", str) == "train":
        config.use("command")


def tracking(config: Translation) -> None:
    """Switches on the wandb tracker if there is a key, and names the environment variables for its options."""
    if config.has("wandb.wandb_api_key"):
        config.settings["trackers"] = ["wandb"]
        config.reasons["wandb.wandb_api_key"] = (
            "Switched the tracker on, but the key is never copied. Use `wandb login`, or set WANDB_API_KEY."
        )
        for key, variable in WANDB_VARIABLES.items():
            if text := config.peek(f"wandb.{key}", str):
                config.reasons[f"wandb.{key}"] = f"Set the environment variable {variable}={shlex.quote(text)}"


def _set_in_ras_order(config: Translation, setting: str, slice_axis: str, hwd: Sequence[float | None] | None) -> None:
    if hwd is not None:
        axes = HWD_AXES[slice_axis][: config.settings["spatial_dims"]]
        if len(hwd) != len(axes) or None in hwd:
            keys = "Resample needs hspace and wspace" if setting == "spacing" else f"length_{len(axes)}D is wrong"
            raise config.refusal(f"{keys}: a {len(axes)}D model takes {len(axes)} values.")
        config.settings[setting] = [hwd[axes.index(axis)] for axis in sorted(axes)]


RULES = (data, geometry, split, training, loss, postprocessing, machine, tracking)
