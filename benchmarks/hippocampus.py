"""Default training on the Decathlon's Hippocampus task, from a cold cache.

python benchmarks/hippocampus.py DATA [--minutes 5] [--folder FOLDER]
"""

import fire

from harness import history, interval, summary, tachyvox, workspace


def main(data: str, minutes: float = 5, folder: str | None = None) -> None:
    work = workspace(folder)
    training = tachyvox("train", data, output_dir=work / "run", max_minutes=minutes)
    tachyvox("evaluate", data, model=work / "run", subset="validation", output_dir=work / "scores")
    scores = summary(work / "scores")
    print(f"Dice on {scores['cases']} cases that were not trained on: {interval(scores, 'dice')}")
    print(f"Validation Dice of the last epoch, which no choice flatters: {history(work / 'run', 'val_dice')[-1]:.4f}")
    print(f"The training command took {training.seconds:.0f} s, for {history(work / 'run', 'step')[-1]:.0f} steps.")


if __name__ == "__main__":
    fire.Fire(main)
