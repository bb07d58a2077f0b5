"""A packed bundle's model card, in the Markdown that Hugging Face shows."""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from tachyvox.errors import counted
from tachyvox.models.trained_model import TrainedModel
from tachyvox.sharing.metadata import Credit, public_plan, training_of

HUB_LICENCES = r"apache-2\.0|mit|bsd-[23]-clause|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|[al]?gpl-3\.0"
USE = """\
With tachyvox, which reads only the weights and the plan:

```sh
tachyvox predict SCANS --model {archive} --output_dir OUT
```

Without it, after unpacking. This runs the code in the bundle:

```sh
pip install monai torch {packages}
python -m monai.bundle run inference --config_file {config} --dataset_dir SCANS --output_dir OUT
```

The network alone, with its weights:

```python
network = monai.bundle.load({name!r}, bundle_dir=".", workflow_type="inference").eval()
```"""


def model_card(facts: Mapping[str, Any], model: TrainedModel, credit: Credit) -> str:
    """Returns the card's text. `facts` is the bundle's metadata."""
    name, scores = facts["name"], facts["eval_metrics"]
    table = ["| Score | Value |", "|---|---|", *(f"| {_text(key)} | {value:.4g} |" for key, value in scores.items())]
    use = USE.format(
        name=name,
        archive=shlex.quote(f"{name}.zip"),
        config=shlex.quote(f"{name}/configs/inference.yaml"),
        packages=" ".join(facts["required_packages_version"]),
    )
    parts = [
        _front_matter(model.plan.task, credit),
        f"# {_text(name)}",
        _text(facts["description"]),
        _items([f"Authors: {facts['authors']}", f"Data: {facts['data_source']}", f"Version: {facts['version']}"]),
        f"{facts['intended_use']} It may fail, without warning, on scans unlike those that it was trained on.",
        *("## Use", use),
        *("## Scores", facts["eval_metrics_note"], *(["\n".join(table)] if scores else [])),
        *("## Training", _items(_training(model))),
        *("## Input and output", *_interface(facts)),
        *("## Licence", _text(facts["copyright"])),
    ]
    return "\n\n".join(parts) + "\n"


def _front_matter(task: str, credit: Credit) -> str:
    """Returns the card's YAML header. The hub refuses a licence that is not on its list."""
    name = (credit.licence_name or "").lower()
    licence = name if re.fullmatch(HUB_LICENCES, name) else "other" if credit.licence else "unknown"
    return f"---\nlicense: {licence}\ntags: [monai, tachyvox, medical-imaging, {task}]\n---"


def _training(model: TrainedModel) -> Iterable[str]:
    for index, member in enumerate(model.members):
        training, pretrained = training_of(member), member.plan.training.pretrained
        origin = [
            *([f"trained on {counted(training.train_cases, 'case')}"] if training else []),
            *(["fine-tuned from another model, whose licence may apply"] if training and training.fine_tuned else []),
            *(["started from ImageNet weights, whose licence may apply"] if pretrained else []),
        ]
        label = f"Member {index}" if len(model.members) > 1 else "Network"
        plan_in_words = type(member.task)(public_plan(member)).describe()
        yield "; ".join([f"{label}: {member.plan.network.name}", *origin, *plan_in_words])


def _interface(facts: Mapping[str, Any]) -> list[str]:
    formats = facts["network_data_format"]
    tensors = {"Input": formats["inputs"]["image"], "Output": formats["outputs"]["pred"]}
    shapes = [
        f"{role}: {one['dtype']}, ({', '.join(map(str, ['batch', one['num_channels'], *one['spatial_shape']]))}). "
        f"Channels: {', '.join(one['channel_def'].values())}."
        for role, one in tensors.items()
    ]
    differing = (
        "The members each need an input of their own. This is for `network(image, member=0)`; "
        "`members` in configs/metadata.json describes the others."
    )
    return [
        *([differing] if "members" in facts else []),
        _items(shapes),
        "The workflows take these steps themselves. Before the network:",
        _items(facts["preprocessing"]),
        "After it:",
        _items(facts["postprocessing"]),
    ]


def _items(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _text(text: str) -> str:
    """Escapes a name or description, so that it stays text whatever Markdown or HTML it resembles."""
    escaped = re.sub(r"[\\`*\[\]|#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")
