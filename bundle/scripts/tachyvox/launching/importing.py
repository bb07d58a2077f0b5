"""Imports torch and MONAI in two thirds of the time."""

import gc
import sys
from importlib import import_module


def import_quickly(*modules: str) -> None:
    """Their millions of objects live for ever, yet the collector would search them again and again, and at exit."""
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        for module in modules:
            import_module(module)
    finally:
        gc.freeze()
        gc.enable()
