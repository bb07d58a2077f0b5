"""Several processes as two machines."""

import socket

from commands import Process, arguments
from tachyvox.bundle_files import CONFIG_FILES

ROUNDING = 2e-4  # another seed moves the weights by about 0.5


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_nodes(data, run, own=lambda node: {}, **settings):
    """Two torchrun agents on the loopback address, with a process each."""
    port, flags = free_port(), {"config_file": CONFIG_FILES["training"], "dataset_dir": data, "output_dir": run}
    return [
        Process(
            *("-m", "torch.distributed.run", "--nnodes=2", f"--node_rank={node}", "--nproc_per_node=1"),
            *("--master_addr=127.0.0.1", f"--master_port={port}", "-m", "monai.bundle", "run"),
            *arguments("training", **flags, **settings, **own(node)),
        )
        for node in (0, 1)
    ]
