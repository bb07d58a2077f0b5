"""Every setting: its type, its meaning, and the workflows that take it."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from tachyvox import records
from tachyvox.errors import UserError, suggestion
from tachyvox.records import Count, Fraction, Index, Location, NonNegative, Positive, Range

TRAIN, INFER, EVALUATE = ("training",), ("inference",), ("evaluation",)
APPLY = INFER + EVALUATE
ALL = TRAIN + APPLY
SEGMENTATION, RECONSTRUCTION, CLASSIFICATION = "segmentation", "reconstruction", "classification"

INCLUDED_MODEL = "included"
MAY_LIST_NOTHING = ("trackers", "group_by")

CacheMode = Literal["auto", "persistent", "smart", "memory", "none"]
Framing = Literal["whole", "patches"]
MaskType = Literal["random", "equispaced", "equispaced_fraction", "magic", "magic_fraction"]
OutputFormat = Literal["nifti", "seg_nrrd", "dicom_seg", "rtstruct"]
SliceFilter = Literal["none", "empty_input", "empty_mask", "absent_class"]


def setting(
    default: Any, workflows: tuple[str, ...], meaning: str, *tasks: str, free: bool = False, kept: bool = False
) -> Any:
    """Declares a setting. A `free` one may change when a run continues; a `kept` one is a default in the plan."""
    metadata = {"workflows": workflows, "meaning": meaning, "tasks": tasks, "free": free, "kept": kept}
    return field(default=default, metadata=metadata)


# fmt: off
@dataclass(frozen=True)
class Settings:
    """What a user has set, converted and checked. `--help` is made from this table."""
    dataset_dir: tuple[Path, ...] | None = setting(
        None, ALL, "A dataset in a known layout, or several. For inference, any folder of images, or one file.",
        free=True)
    output_dir: Path | None = setting(
        None, ALL, "Where results go. Nothing is written anywhere else, the cache aside.", free=True)
    model: tuple[Location, ...] | None = setting(
        None, ALL, "The model to apply or to fine-tune: a run, a bundle, its zip or URL, "
        "hf://OWNER/NAME, included or zero_filled. Several, or a cross-validation's folder, are an ensemble.",
        free=True)
    checksum: str | None = setting(None, ALL, "The SHA-256 that the model's zip must have.", free=True)
    trust: bool = setting(
        False, ALL, "Let a shared model's plan name any installed network, whose code then runs.", free=True)
    task: str = setting(
        "auto", ALL, "What to do with the data; auto tells from the layout.", free=True)

    plan: Path | None = setting(
        None, TRAIN, "Train from this plan file, perhaps edited, instead of making one.", free=True)
    epochs: Count | None = setting(
        None, TRAIN, "Length of training; the plan chooses when unset. Raising it extends a run.", free=True)
    steps_per_epoch: Count | None = setting(
        None, TRAIN, "Optimizer steps between validations; the plan chooses when unset.", free=True)
    max_minutes: Positive | None = setting(
        None, TRAIN, "Fit the whole schedule into this much training time. The clock then sets the step count.",
        free=True)
    batch_size: Count | None = setting(
        None, TRAIN, "Samples per optimizer step, over all processes together.", free=True)
    learning_rate: Positive | None = setting(
        None, TRAIN, "The schedule's peak; the plan chooses when unset.", free=True)
    patience: Count | None = setting(
        None, TRAIN, "Stop early after this many epochs without a better validation score.", free=True)
    min_improvement: NonNegative = setting(
        0.0, TRAIN, "For patience, smaller gains of the validation score do not count.", free=True)
    architecture: str | None = setting(
        None, TRAIN, "The network, by name. Segmentation: unet, attention_unet, segresnet, swin_unetr. "
        "Reconstruction: varnet, unet, varnet_published, unet_published. Classification: resnet.")

    folds: Annotated[int, Range(2)] = setting(5, TRAIN, "Into how many folds the subjects are split.")
    fold: Index | Literal["all"] = setting(0, TRAIN, "The fold to validate on; all trains on everything.")
    seed: Annotated[int, Range(0, 2**32 - 1)] = setting(0, TRAIN, "Seeds the split, the weights and every sample.")
    split: Path | None = setting(
        None, TRAIN, "Take the split from nnU-Net's splits_final.json, or from another run's split.json.", free=True)
    subject_pattern: str | None = setting(
        None, ALL, "A regular expression whose first group, found in a case's name, is its subject.",
        free=True, kept=True)
    stratify_by: str | None = setting(None, TRAIN, "A column whose values every fold gets in equal shares.")
    hold_out: dict[str, tuple[str, ...]] | None = setting(
        None, TRAIN, "Keep these subjects aside as the test set: COLUMN=VALUE,VALUE.")
    balance_by: str | None = setting(
        None, TRAIN, "Draw these equally often: class, label (present or not), contrast, or any column's values.")

    amp: bool = setting(
        True, ALL, "Mixed precision where the hardware has it natively; else fp32. The log says which.")
    gpu_ids: tuple[Index, ...] | None = setting(
        None, ALL, "The only GPUs that may be touched, counted within CUDA_VISIBLE_DEVICES.", free=True)
    num_workers: Index | Literal["auto"] = setting(
        "auto", ALL, "Loader workers for each process; 0 loads in the process itself.", free=True)
    cache: CacheMode = setting("auto", TRAIN, "Where preprocessed cases are kept.", free=True)
    cache_dir: Path | None = setting(
        None, TRAIN, "The cache's folder. Default: the job's node-local scratch, else the user's cache folder.",
        free=True)
    cache_gb: Positive | None = setting(
        None, TRAIN, "The most RAM that caches may hold on a machine. Default: half of what is available.", free=True)
    parallel: Literal["data", "model"] = setting(
        "data", TRAIN, "data copies the network to each process; model shards it with FSDP2.", free=True)
    recompute: bool | None = setting(
        None, TRAIN, "Recompute activations in the backward pass: less memory, the same result. Default: where a "
        "step would not fit the GPU.", free=True)
    compile: bool = setting(
        False, TRAIN, "Fuse the U-Net's norms and activations, and the loss, with torch.compile.", free=True)
    accumulation: Count = setting(
        1, TRAIN, "Take each batch in this many passes: less memory, other batch-norm statistics.")
    trackers: tuple[Literal["tensorboard", "mlflow", "wandb"], ...] | None = setting(
        None, TRAIN, "Also send each epoch's figures to these.", free=True)

    pretrained: str | None = setting(
        None, TRAIN, "2D: start from this ImageNet ResNet, which is downloaded from Hugging Face, such as "
        "timm/resnet18.a1_in1k; or from its .safetensors file.", SEGMENTATION, CLASSIFICATION)
    patch_size: tuple[Count, ...] | None = setting(
        None, TRAIN, "Voxels per training patch, in RAS order; or the frame that whole images are fitted into.",
        SEGMENTATION, CLASSIFICATION)
    augmentation: NonNegative | None = setting(
        None, TRAIN, "Multiplies the probability of every augmentation; 0 switches them off.",
        SEGMENTATION, CLASSIFICATION)
    threshold: Annotated[float, Range(0, 1, includes_low=False)] | None = setting(
        None, ALL, "The probability from which a class is predicted. Default: the likeliest class, or 0.5.",
        SEGMENTATION, CLASSIFICATION, kept=True)
    mirror: bool = setting(
        False, APPLY, "Average over mirrored copies, along the axes that training mirrored.",
        SEGMENTATION, CLASSIFICATION)

    framing: Framing | None = setting(
        None, TRAIN, "Pictures: whole at low resolution, or patches at their own. Default: by the objects' size.",
        SEGMENTATION)
    contrasts: tuple[str, ...] | None = setting(
        None, ALL, "BIDS: the image suffixes to use, such as T1w,T2w. Default: all.", SEGMENTATION, kept=True)
    multichannel: bool | None = setting(
        None, ALL, "BIDS: the contrasts are the channels of one case, not a case each.", SEGMENTATION, kept=True)
    label_suffix: tuple[tuple[str, ...], ...] | None = setting(
        None, TRAIN + EVALUATE, "BIDS: the labels' suffix; a list has one per class, a nested list their raters.",
        SEGMENTATION, kept=True)
    soft_labels: bool | None = setting(
        None, TRAIN, "Labels are fractions; trains with the SoftSeg recipe.", SEGMENTATION)
    classes: dict[str, tuple[str, ...]] | tuple[str, ...] | None = setting(
        None, TRAIN + EVALUATE, "The named structures to learn: a list, or each class with the names that it merges. "
        "Default: all.", SEGMENTATION, kept=True)
    partial_labels: bool | None = setting(
        None, TRAIN + EVALUATE, "Whether a class that a label lacks is unknown there, rather than absent. Default: "
        "only where its name is missing too.", SEGMENTATION, kept=True)
    spatial_dims: Literal[2, 3] | None = setting(
        None, TRAIN, "2 trains on slices, 3 on blocks. Default: 3 for volumes, 2 for pictures.", SEGMENTATION)
    slice_axis: Literal[0, 1, 2, "sagittal", "coronal", "axial"] | None = setting(
        None, TRAIN, "2D: the axis to slice along, in RAS order. Default: the coarse axis, else axial.", SEGMENTATION)
    slice_filter: SliceFilter = setting("empty_input", TRAIN, "2D: the slices that training leaves out.", SEGMENTATION)
    spacing: tuple[Positive, ...] | None = setting(
        None, TRAIN, "Millimetres per voxel to train at, in RAS order; in-plane only for 2D.", SEGMENTATION)
    loss_name: str | None = setting(
        None, TRAIN, "dice_ce, present_dice_ce, dice, ce, focal, dice_focal, tversky or adaptive_wing.", SEGMENTATION)
    keep_largest: bool | None = setting(
        None, ALL, "Keep only each class's largest object. Default: as the run chose.", SEGMENTATION, kept=True)
    fill_holes: bool | None = setting(None, ALL, "Fill the holes in each predicted class.", SEGMENTATION, kept=True)
    remove_small_mm3: NonNegative | None = setting(
        None, ALL, "Remove predicted objects smaller than this. Default: as the run chose.", SEGMENTATION, kept=True)
    overlap: Annotated[float, Range(0, 0.9)] = setting(
        0.5, APPLY, "The share of a patch by which neighbouring windows overlap.", SEGMENTATION)
    output_format: tuple[OutputFormat, ...] | None = setting(
        None, INFER, "The formats of the segmentation. Default: the input's; NIfTI for DICOM.", SEGMENTATION)
    probabilities: bool = setting(False, INFER, "Also write a probability map for each class.", SEGMENTATION)
    uncertainty: bool = setting(
        False, INFER, "Average over augmented copies, and write the entropy of the result.", SEGMENTATION)
    tolerance_mm: Positive = setting(1.0, EVALUATE, "The tolerance of surface Dice.", SEGMENTATION)
    lesion_overlap: Count = setting(
        3, EVALUATE, "The voxels of a lesion that must be hit for it to count as found.", SEGMENTATION)

    accelerations: tuple[Annotated[float, Range(1)], ...] | None = setting(
        None, ALL, "By how much k-space is undersampled. Default: 4.", RECONSTRUCTION, kept=True)
    center_fractions: tuple[Fraction, ...] | None = setting(
        None, ALL, "The fully sampled centre, for each acceleration. Default: 0.32 over the acceleration.",
        RECONSTRUCTION, kept=True)
    mask_type: MaskType | None = setting(
        None, ALL, "How the other lines are chosen. Default: random.", RECONSTRUCTION, kept=True)
    nifti: bool = setting(False, INFER, "Also write each reconstruction as NIfTI.", RECONSTRUCTION)

    class_column: tuple[str, ...] | None = setting(
        None, TRAIN + EVALUATE, "The table's column of classes, or its columns of 0 and 1. Default: found unasked.",
        CLASSIFICATION, kept=True)

    positive_class: str | None = setting(
        None, ALL, "Of two classes, the one that threshold, sensitivity and specificity are about.",
        CLASSIFICATION, kept=True)

    accept_unusual: bool = setting(
        False, INFER, "Also write results for scans that are not of the kind that the model was trained on.", free=True)
    contact_sheet: bool = setting(False, INFER, "Also write a page with a picture of each prediction.", free=True)
    predictions: Path | None = setting(
        None, EVALUATE, "Score these existing files, from any tool, instead of running a model.")
    subset: Literal["train", "validation", "test"] | None = setting(
        None, EVALUATE, "Score only these cases of the split of the run given as model.")
    group_by: tuple[str, ...] | None = setting(
        None, EVALUATE, "Also break the scores down by these columns. Contrast is included unasked.")
    # fmt: on

    def inheriting(self, defaults: Mapping[str, Any]) -> "Settings":
        """Returns these settings, with what was not given taken from a plan's `defaults`."""
        kept = [entry.name for entry in fields(self) if entry.metadata["kept"]]
        inherited = _converted(defaults, kept, "The plan's defaults: ")
        if self.accelerations is not None:
            inherited.pop("center_fractions", None)  # they belong to the plan's accelerations
        return replace(self, **{name: value for name, value in inherited.items() if getattr(self, name) is None})

    def given(self, **metadata: Any) -> dict[str, Any]:
        """Returns the plain values that differ from their defaults, among the settings with this metadata."""
        return {
            entry.name: records.to_plain(getattr(self, entry.name))
            for entry in fields(self)
            if getattr(self, entry.name) != entry.default and metadata.items() <= entry.metadata.items()
        }

    def require_task(self, task: str) -> None:
        """Refuses what would have no effect on `task`."""
        if self.task not in ("auto", task):
            raise UserError(f"task is {self.task}, but the data is for {task}.")
        others = {entry.name for entry in fields(self) if task not in (entry.metadata["tasks"] or [task])}
        foreign = self.given().keys() & others
        if foreign:
            raise UserError(f"{', '.join(sorted(foreign))} does not apply to {task}; leave it out.")

    @property
    def merged_classes(self) -> dict[str, tuple[str, ...]]:
        """Each class of `classes`, with the names of its structures."""
        return self.classes if isinstance(self.classes, dict) else {name: (name,) for name in self.classes or ()}

    @property
    def roots(self) -> tuple[Path, ...]:
        """The folders of `dataset_dir`, which must be set."""
        if not self.dataset_dir:
            raise UserError("dataset_dir is not set: give the folder of your data.")
        return self.dataset_dir

    @property
    def output(self) -> Path:
        """The folder `output_dir`, which must be set."""
        if self.output_dir is None:
            raise UserError("output_dir is not set: give a folder for the results, as --output_dir FOLDER.")
        return self.output_dir


def settings_of(workflow: str) -> list[Field]:
    """Returns the fields of the settings that a workflow takes."""
    return [entry for entry in fields(Settings) if workflow in entry.metadata["workflows"]]


def parse_settings(values: Mapping[str, Any], workflow: str) -> Settings:
    """Converts a user's values to settings. Refuses a bad value, or a name that the workflow does not take."""
    return Settings(**_converted(values, [entry.name for entry in settings_of(workflow)]))


def refuse_idle(told: Container[str], names: Iterable[str], reason: str) -> None:
    """Refuses those of the named settings that the user gave, since for this reason they would do nothing."""
    if idle := [name for name in names if name in told]:
        raise UserError(f"{' and '.join(idle)} can have no effect, as {reason}. Leave it out.")

def unknown_setting(name: str, valid: list[str]) -> UserError:
    """Returns the refusal of a name, which says where it belongs or offers the nearest valid one."""
    elsewhere = next((entry.metadata["workflows"] for entry in fields(Settings) if entry.name == name), None)
    if elsewhere:
        return UserError(f"The setting '{name}' does not apply here; it belongs to {' and '.join(elsewhere)}.")
    return UserError(f"There is no setting '{name}'. {suggestion(name, valid)}")


def _converted(values: Mapping[str, Any], valid: list[str], origin: str = "") -> dict[str, Any]:
    kinds = records.field_types(Settings)
    for name in values:
        if name not in valid:
            raise UserError(f"{origin}{unknown_setting(name, valid)}")
    given = {name: None if name in MAY_LIST_NOTHING and value in ([], ()) else value for name, value in values.items()}
    return {name: records.convert_given(value, kinds[name], f"{origin}{name}") for name, value in given.items()}




# The settings of evaluation that a cross-validation takes beside training's.
SCORING = {one.name for one in {*settings_of("evaluation")} - {*settings_of("training")}} - {"predictions", "subset"}
