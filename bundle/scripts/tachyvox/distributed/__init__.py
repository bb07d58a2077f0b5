"""Lets processes work together. Only this package asks how many there are; a single one is a group of one."""

from tachyvox.distributed.group import Group
from tachyvox.distributed.startup import join

__all__ = ["Group", "join"]
