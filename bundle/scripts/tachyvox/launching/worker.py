"""What torchrun starts: `python -m monai.bundle`, sooner."""

import gc
import runpy

from tachyvox.launching.invocation import import_quickly

if __name__ == "__main__":
    import_quickly("monai.bundle")
    try:
        runpy.run_module("monai.bundle", run_name="__main__")
    finally:
        gc.unfreeze()
        gc.collect()  # frees all that holds gloo's group, whose threads abort the process if they outlive Python
        gc.freeze()  # or the exit would search everything again
