"""What torchrun starts: `python -m monai.bundle`, sooner."""

import runpy

from tachyvox.launching.importing import import_quickly

if __name__ == "__main__":
    import_quickly("monai.bundle")
    runpy.run_module("monai.bundle", run_name="__main__")
