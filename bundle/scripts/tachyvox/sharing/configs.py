"""The configs in which a packed bundle differs from this one, so that MONAI's tools can build its network.

`load` and `verify_net_in_out` do not put the bundle on sys.path, and `load` reads only JSON.
"""

import json
import re
from typing import Any

import yaml

from tachyvox.bundle_files import CONFIG_FILES

IMPORTS = ["$import inspect", "$import pathlib", "$import pydoc", "$import sys"]
# This must find the package, so it cannot be in the package. MONAI tells a config nothing of its own file, which is
# therefore taken from the workflow, or from a tool such as verify_net_in_out, on the stack. Our API has neither.
_CONFIG_FILE = (
    "next(filter(None, (scope['self'].config_root_path / 'config' "
    "if isinstance(scope.get('self'), monai.bundle.ConfigWorkflow) else scope.get('config_file_') "
    "for scope in (entry.frame.f_locals for entry in inspect.stack(0)))), None) "
    "or pydoc.locate('tachyvox.bundle_files').CONFIG_FILES['inference']"
)
BUNDLE_ROOT = (
    "$(lambda root: sys.path.append(root) or root)"
    f"(str(pathlib.Path(monai.utils.ensure_tuple({_CONFIG_FILE})[0]).resolve().parents[1]))"
)


def inference_yaml() -> str:
    """Changed as text, which keeps its comments."""
    text = CONFIG_FILES["inference"].read_text(encoding="utf-8")
    root = (
        f"imports: {json.dumps(IMPORTS)}\n"
        "# The folder above this file's, which also joins sys.path so that the bundle's code is found.\n"
        f"bundle_root: {json.dumps(BUNDLE_ROOT)}\n"
    )
    text = re.sub(r"^bundle_root:\n(  .*\n)+", root, text, flags=re.MULTILINE)
    # MONAI builds a node's references in order, and the others need the package.
    return re.sub(r"^(trained:.*\n)((?:  .*\n)*)(  bundle_root: .*\n)", r"\1\3\2", text, flags=re.MULTILINE)


def inference_config() -> dict[str, Any]:
    return dict(yaml.safe_load(inference_yaml()))


def network_config() -> dict[str, Any]:
    """For train.json, which `load` reads by default. The network of train.yaml depends on a dataset."""
    return {
        "imports": IMPORTS,
        "bundle_root": BUNDLE_ROOT,
        "trained": {"_target_": "tachyvox.workflows.trained.open_models", "locations": ["@bundle_root"], "trust": True},
        "network_def": inference_config()["network_def"],
        "training": "$sys.exit('train.json is only for monai.bundle.load. To train, give train.yaml as config_file.')",
        "run": "@training",
    }
