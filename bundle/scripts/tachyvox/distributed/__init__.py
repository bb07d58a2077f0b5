"""The only package that asks how many processes there are. A single process is a group of one."""

from tachyvox.distributed.group import Group
from tachyvox.distributed.startup import join

__all__ = ["Group", "join"]
