"""Turns an ivadomed configuration into a settings file, and explains each key that could not be translated."""

import shlex
import textwrap
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError
from tachyvox.formats.documents import write_yaml
from tachyvox.ivadomed.rules import EMPTY, RULES, Translation, printable
from tachyvox.records import to_plain
from tachyvox.settings import parse_settings
from tachyvox.system.atomic import atomic_path

WIDTH = 116
PLACEHOLDERS = {"dataset_dir": ["DATA"], "output_dir": ["--output_dir", "RUN"]}

# Patterns, apart by spaces, and their reason. The first that fits wins.
REASONS = {
    "command": "The command chooses this: tachyvox train, predict or evaluate.",
    "model_name": "The model is always models/model.pt in output_dir.",
    "debugging log_file": "The whole log is always in train.log.",
    "random_seed": "One seed serves both the split and training.",
    "wandb*": "Tracking is by the setting trackers, and the WANDB_* environment variables.",
    "object_detection_params* *.roi_params* transformation.ROICrop*": (
        "Nothing is cropped to a region; a share of the patches is placed on the labels instead."
    ),
    "*.extensions *.bids_config *.bids_validate": "Every readable scan with a BIDS name is used, without a validator.",
    "*.subject_selection*": "Every labelled subject is used. To choose, list the cases in a file for --split.",
    "*.contrast_params.testing": "Give these to tachyvox evaluate, as --contrasts.",
    "*.contrast_params.balance*": "No images are dropped. balance_by: contrast draws the contrasts equally often.",
    "*.slice_filter_params*": "slice_filter is for 2D only, and goes by the image and its labels.",
    "*.patch_filter_params*": "Patches are not filtered; a share of them is placed on the labels.",
    "*.fname_split": "A joblib file can run code, so it is not read. --split takes a JSON file of case names.",
    "*.split_method split_dataset.method": "The split is always by subject.",
    "*.test_fraction *.center_test *.data_testing*": (
        "No test set is drawn at random: all subjects train or validate, unless hold_out names them (COLUMN=VALUE)."
    ),
    "*.train_fraction": "The fractions leave nothing to validate on. Here one fold validates, unless fold is all.",
    "*.loss.name": "No such loss here, so the plan chooses. See loss_name in tachyvox train --help.",
    "*.loss.*": "The losses that loss_name chooses have fixed constants.",
    "*.lr_scheduler*": "The rate warms up, holds, and then falls in a straight line to zero.",
    "*.balance_samples*": "Balancing is not applied; the setting is balance_by.",
    "*.transfer_learning*": (
        "ivadomed's weights fit only its own networks. --model RUN fine-tunes all layers of a tachyvox run."
    ),
    "*.final_activation": "The labels decide: normalized ReLU if soft, sigmoid if classes overlap, else softmax.",
    "*.stride_2D *.stride_3D": "Training draws patches at random. For prediction, use --overlap.",
    "*.length_2D *.length_3D": "It belongs to a model that is not applied.",
    "default_model* Modified3DUNet* UNet3D*": "The plan sizes the network. To change it, edit plan.yaml for --plan.",
    "FiLMedUnet* HeMISUnet* Countception* resnet18* densenet121*": (
        "No such model here. Even if it was applied, these settings train a U-Net that segments."
    ),
    "transformation.Resample*": "Images and labels are always resampled together; in 2D, only within the slice.",
    "transformation.CenterCrop*": "Scans are not cropped to a size. patch_size sets what the network sees at once.",
    "transformation.NormalizeInstance* transformation.NumpyToTensor*": "The plan chooses the normalization.",
    "transformation*": "The plan chooses preprocessing and augmentation. Scale the latter with augmentation.",
    "postprocessing.remove_small*": (
        "remove_small_mm3 is one size for all classes, in mm³: multiply a count of voxels by a voxel's volume."
    ),
    "postprocessing.binarize_*": "Unless threshold is set, the likeliest class wins; --probabilities true writes maps.",
    "postprocessing*": "The clean-ups here are threshold, keep_largest, fill_holes and remove_small_mm3.",
    "uncertainty*": "tachyvox predict --uncertainty true maps it from augmented copies; there is no dropout sampling.",
    "evaluation_parameters*": "tachyvox evaluate takes --lesion_overlap, in voxels. It has no bins by size.",
}


def import_configuration(source: Path, output: Path) -> str:
    """Writes the settings file for an ivadomed configuration, and returns the report for the user."""
    if output.suffix not in (".yaml", ".yml"):
        raise UserError(f"output must end in .yaml, or MONAI will not read it: {output}")
    translation = Translation(source)
    for rule in RULES:
        rule(translation)
    settings = to_plain(translation.settings)
    _require_text(settings, source)
    parse_settings(settings, "training")
    if output.exists():
        raise UserError(f"{output} exists. Remove it, or name another file with --output.")

    missing = [word for name, words in PLACEHOLDERS.items() if name not in settings for word in words]
    command = shlex.join(["tachyvox", "train", *missing, "--args_file", str(output)])
    report = [*_section("No equal here:", _unused(translation)), *_section("Differs:", translation.remarks)]
    used = _section("Translated:", {"": translation.used_keys()})
    with atomic_path(output) as partial:
        write_yaml(partial, settings)
        with partial.open("a", encoding="utf-8") as file:
            file.write("\n")
            for line in [f"Imported from {source}. Train with:", f"  {command}", "", *report, *used]:
                file.write(f"# {printable(line)}".rstrip() + "\n")
    return "\n".join([*map(printable, report), f"Wrote {output}. Train with:", f"  {command}"])


def _unused(translation: Translation) -> dict[str, list[str]]:
    by_reason = defaultdict(list)
    for key, value in translation.unused_leaves():
        by_reason[translation.reasons.get(key) or reason_for(key, value)].append(key)
    return by_reason


def _section(heading: str, keys_by_text: dict[str, list[str]]) -> list[str]:
    lines = [heading]
    for text, keys in keys_by_text.items():
        for indent, paragraph in (("  ", ", ".join(keys)), ("      ", text)):
            wrapped = textwrap.wrap(printable(paragraph), WIDTH - 6, break_long_words=False, break_on_hyphens=False)
            lines += [indent + line for line in wrapped]
    return [*lines, ""] if keys_by_text else []


def _require_text(value: Any, source: Path) -> None:
    """Refuses text that MONAI would run or resolve, since it has no way to escape it."""
    if isinstance(value, str) and (value.startswith(("$", "@", "%")) or value == "_target_"):
        raise UserError(f"{source}: MONAI would read {value!r} as code, not as text. Rename it.")
    if isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _require_text(item, source)


def reason_for(key: str, value: Any) -> str:
    """Returns why a key that no rule has used has no equal here, and what to do instead."""
    if value in EMPTY:
        return "Empty, so nothing is lost."
    fitting = (text for patterns, text in REASONS.items() if any(fnmatchcase(key, one) for one in patterns.split()))
    return next(fitting, "tachyvox has nothing like it.")
