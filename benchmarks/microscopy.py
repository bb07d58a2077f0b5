"""Default training on AxonDeepSeg's electron micrographs of eight rats (BIDS), with two rats held out.

python benchmarks/microscopy.py DATA [--rats sub-rat4,sub-rat6] [--minutes 10] [--folder FOLDER]
"""

import fire

from harness import interval, summary, tachyvox, workspace


def main(data: str, rats: str = "sub-rat4,sub-rat6", minutes: float = 10, folder: str | None = None) -> None:
    work = workspace(folder)
    classes = {"label_suffix": "_seg-axon-manual,_seg-myelin-manual"}
    tachyvox(
        "train", data, output_dir=work / "run", hold_out=f"subject={rats}", fold="all", max_minutes=minutes, **classes
    )
    tachyvox("evaluate", data, model=work / "run", subset="test", group_by="subject", output_dir=work / "scores")
    scores = summary(work / "scores")
    by_class = ", ".join(f"{name} {part['metrics']['dice']['mean']:.4f}" for name, part in scores["labels"].items())
    print(f"Dice on {rats}: {interval(scores, 'dice')}; {by_class}")


if __name__ == "__main__":
    fire.Fire(main)
