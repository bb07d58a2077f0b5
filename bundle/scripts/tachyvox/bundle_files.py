"""Where this package's own configs and model are: inside a wheel, or around the package in a bundle."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
BUNDLE_ROOT = PACKAGE / "_bundle" if (PACKAGE / "_bundle").is_dir() else PACKAGE.parents[1]
CONFIG_FILES = {
    workflow: BUNDLE_ROOT / "configs" / name
    for workflow, name in (("training", "train.yaml"), ("inference", "inference.yaml"), ("evaluation", "evaluate.yaml"))
}
CODE_LICENCE = "docs/code_license.txt"  # in a wheel or a packed bundle; a checkout has it as LICENSE


def code_licence() -> Path:
    """Returns the file with the licence of tachyvox's code."""
    return BUNDLE_ROOT / CODE_LICENCE if (BUNDLE_ROOT / CODE_LICENCE).is_file() else BUNDLE_ROOT.parent / "LICENSE"
