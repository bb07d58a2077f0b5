"""Times tachyvox and the BIDS libraries on finding the images and labels of a generated dataset.

    python -m venv /tmp/peers && /tmp/peers/bin/pip install pybids bids2table ancpbids
    python benchmarks/bids_index.py --peers_python /tmp/peers/bin/python

Each contender runs in a process of its own, and its time leaves out its imports. The libraries only list the files;
tachyvox also pairs them and joins participants.tsv.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

CONTRASTS = ("T1w", "T2w")
# name -> (imports, code that indexes `root` and sets `images` and `labels` to what it found)
CONTENDERS = {
    "tachyvox": (
        "from tachyvox.case import Query; from tachyvox.layouts import find_cases",
        "cases = find_cases([root], Query(labelled=True)).cases\n"
        "images, labels = len(cases), sum(len(case.labels) for case in cases)",
    ),
    "pybids": (
        "from bids import BIDSLayout, BIDSLayoutIndexer",
        "indexer = BIDSLayoutIndexer(validate=False, index_metadata=False)\n"
        "layout = BIDSLayout(root, validate=False, derivatives=True, indexer=indexer)\n"
        "images = len(layout.get(scope='raw', extension='.nii.gz', return_type='filename'))\n"
        "labels = len(layout.get(scope='derivatives', extension='.nii.gz', return_type='filename'))",
    ),
    "bids2table": (
        "from bids2table import index_dataset",
        "images = index_dataset(root).column('ext').to_pylist().count('.nii.gz')\n"
        "rows = index_dataset(root / 'derivatives/labels').to_pylist()\n"
        "labels = sum(row['path'].endswith('_seg-manual.nii.gz') for row in rows)",
    ),
    "ancpbids": (
        "from ancpbids import load_dataset",
        "dataset = load_dataset(str(root))\n"
        "images = len(dataset.query(scope='raw', extension='.nii.gz'))\n"
        "labels = sum(p.endswith('.nii.gz') for p in dataset.query(scope='derivatives', return_type='files'))",
    ),
}
PROGRAM = """
import sys, time, pathlib
{imports}
root, start = pathlib.Path(sys.argv[1]), time.perf_counter()
{code}
print(f"{{time.perf_counter() - start:.2f}} s, {{images}} images, {{labels}} labels")
"""


def generate(root: Path, subjects: int) -> None:
    """Per subject and contrast: an empty image, its sidecar, and a label named as ivadomed names them."""
    names = [f"sub-{number:05d}" for number in range(subjects)]
    pipeline = root / "derivatives" / "labels"
    for name in names:
        for base, endings in ((root, (".nii.gz", ".json")), (pipeline, ("_seg-manual.nii.gz",))):
            (base / name / "anat").mkdir(parents=True)
            for file_name in (f"{name}_{contrast}{ending}" for contrast in CONTRASTS for ending in endings):
                (base / name / "anat" / file_name).write_text("{}" if file_name.endswith(".json") else "")
    description = {"Name": "generated", "BIDSVersion": "1.10.0"}
    derived = {**description, "DatasetType": "derivative", "GeneratedBy": [{"Name": "labels"}]}
    (root / "dataset_description.json").write_text(json.dumps(description))
    (pipeline / "dataset_description.json").write_text(json.dumps(derived))
    (root / "participants.tsv").write_text("participant_id\tsite\n" + "".join(f"{name}\tA\n" for name in names))


def measure(python: str, name: str, root: Path, limit_s: float) -> str:
    imports, code = CONTENDERS[name]
    command = [python, "-c", PROGRAM.format(imports=imports, code=code), str(root)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=limit_s)
    except subprocess.TimeoutExpired:
        return f"over {limit_s:g} s"
    return done.stdout.strip() if done.returncode == 0 else f"failed: {done.stderr.strip().splitlines()[-1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--subjects", type=int, default=10_000)
    parser.add_argument("--limit_s", type=float, default=60)
    parser.add_argument("--peers_python", default=sys.executable, help="a Python that has the BIDS libraries")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder), arguments.subjects)
        for name in CONTENDERS:
            python = sys.executable if name == "tachyvox" else arguments.peers_python
            print(f"{name:<12}{measure(python, name, Path(folder), arguments.limit_s)}", flush=True)


if __name__ == "__main__":
    main()
