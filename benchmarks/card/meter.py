"""Measures a stretch of work on the device: its time, the share of it in which a kernel ran, and its peak memory."""

import statistics
import subprocess
import time

import torch


class Meter:
    """Starts when it is made. On a CPU it has only the time."""

    def __init__(self, on_gpu: bool) -> None:
        self._sampler = None
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            card = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
            query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
            self._sampler = subprocess.Popen(["nvidia-smi", card, *query], stdout=subprocess.PIPE, text=True)
        self._started = time.perf_counter()

    def stop(self) -> dict[str, float]:
        if self._sampler is None:
            return {"seconds": time.perf_counter() - self._started}
        torch.cuda.synchronize()
        seconds = time.perf_counter() - self._started
        self._sampler.terminate()
        shares = [int(word) / 100 for word in self._sampler.communicate()[0].split() if word.isdigit()]
        return {
            "seconds": seconds,
            **({"busy": statistics.mean(shares)} if shares else {}),
            "peak_gb": torch.cuda.max_memory_allocated() / 2**30,
            "reserved_gb": torch.cuda.max_memory_reserved() / 2**30,
        }
