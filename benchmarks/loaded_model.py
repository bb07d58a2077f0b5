"""Times a loaded model's call on an array against its network's own time on the same windows.

python benchmarks/loaded_model.py MODEL SCAN.nii.gz [SCAN.nii.gz ...]
"""

import logging
import statistics
import time

import fire
import nibabel
import numpy as np

import tachyvox


def main(model: str, *scans: str, repeats: int = 9) -> None:
    loaded, marks = tachyvox.load(model), []
    logging.getLogger("tachyvox").setLevel(logging.ERROR)
    loaded.network.register_forward_pre_hook(lambda *_: marks.append(-time.perf_counter()))
    loaded.network.register_forward_hook(lambda *_: marks.append(time.perf_counter()))
    for scan in scans:
        image = nibabel.load(scan)
        array, calls = np.asanyarray(image.dataobj), []
        for _ in range(1 + repeats):
            marks.clear()
            started = time.perf_counter()
            loaded(array, affine=image.affine)
            calls.append((time.perf_counter() - started, sum(marks)))
        whole, network = (1e3 * statistics.median(each) for each in zip(*calls[1:], strict=True))
        second = calls[1][0] / calls[1][1]
        print(f"{array.shape}: {whole:.1f} ms, network {network:.1f} ms, {whole / network:.2f}×; second {second:.2f}×")


if __name__ == "__main__":
    fire.Fire(main)
