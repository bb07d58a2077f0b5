"""Default training on ISIC's pictures, scored at native size on the folds that were not trained on.

python benchmarks/skin_lesions.py DATA [--minutes 5] [--folds 3] [--pretrained NAME] [--folder FOLDER]

The last epoch's weights are scored, so that the pictures which are scored have chosen nothing.
"""

import shutil
import statistics

import fire
import torch

from harness import interval, summary, tachyvox, workspace


def main(data: str, minutes: float = 5, folds: int = 3, folder: str | None = None, **settings: object) -> None:
    work, scores = workspace(folder), []
    for fold in range(folds):
        run, last = work / f"run{fold}", work / f"last{fold}"
        tachyvox("train", data, output_dir=run, fold=fold, max_minutes=minutes, **settings)
        shutil.copytree(run, last, dirs_exist_ok=True)
        torch.save(torch.load(run / "checkpoint.pt")["network"], last / "models" / "model.pt")
        tachyvox("evaluate", data, model=last, subset="validation", output_dir=work / f"scores{fold}")
        scores.append(summary(work / f"scores{fold}"))
    for metric in ("jaccard", "thresholded_jaccard"):
        mean = statistics.mean(fold["metrics"][metric]["mean"] for fold in scores)
        print(f"Mean {metric} {mean:.4f}; by fold:", ", ".join(interval(fold, metric) for fold in scores))


if __name__ == "__main__":
    fire.Fire(main)
