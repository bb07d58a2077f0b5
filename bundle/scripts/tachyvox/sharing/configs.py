"""The JSON configs of a packed bundle. `monai.bundle.load` reads no YAML, and does not put the bundle on sys.path."""

from typing import Any

from tachyvox.workflows.overrides import shipped_config

IMPORTS = ["$import inspect", "$import pathlib", "$import sys"]
# This must find the package, so it cannot be in the package. MONAI tells a config nothing of its own file, which is
# therefore taken from the workflow, or from a tool such as verify_net_in_out, on the stack.
_CONFIG_FILE = (
    "next(filter(None, (scope['self'].config_root_path / 'config' "
    "if isinstance(scope.get('self'), monai.bundle.ConfigWorkflow) else scope.get('config_file_') "
    "for scope in (entry.frame.f_locals for entry in inspect.stack(0)))))"
)
BUNDLE_ROOT = (
    "$(lambda root: sys.path.append(root) or root)"
    f"(str(pathlib.Path(monai.utils.ensure_tuple({_CONFIG_FILE})[0]).resolve().parents[1]))"
)


def inference_config() -> dict[str, Any]:
    """inference.yaml, able to build its network outside `run`."""
    config = shipped_config("inference")
    # MONAI builds a node's references in order, and the others need the package.
    trained = {"bundle_root": "@bundle_root", **config["trained"]}
    return {"imports": IMPORTS, **config, "bundle_root": BUNDLE_ROOT, "trained": trained}


def network_config() -> dict[str, Any]:
    """For train.json, which `load` reads by default. The network of train.yaml depends on a dataset."""
    return {
        "imports": IMPORTS,
        "bundle_root": BUNDLE_ROOT,
        "trained": {"_target_": "tachyvox.workflows.trained.open_models", "locations": ["@bundle_root"], "trust": True},
        "network_def": shipped_config("inference")["network_def"],
        "training": "$sys.exit('train.json is only for monai.bundle.load. To train, give train.yaml as config_file.')",
        "run": "@training",
    }
