"""Groups that let one GPU run the code that is meant for several. A test puts one in as the node `group`."""

import torch
import torch.distributed as dist

from tachyvox.distributed import Group, startup


class NeverAlone(Group):
    is_alone = False


class WithoutNccl(Group):
    @property
    def channel(self):
        return dist.group.WORLD


def of_one(device):
    """NCCL, DDP, FSDP2 and the synchronized norm, with nobody to exchange with. Needs torchrun."""
    return NeverAlone(**vars(startup.connect(lambda: _taken(device), 0, 1, 1)))


def sharing_a_card(device):
    """NCCL refuses two processes on one GPU, so gloo carries their tensors."""
    return WithoutNccl(**vars(startup.connect(lambda: _taken(device), startup.own_rank(), 2, 2)))


def _taken(device):
    if device == "cuda":
        torch.cuda.set_device(0)
    return torch.device(device, 0) if device == "cuda" else torch.device(device)
