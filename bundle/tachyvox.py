"""Lets the configs name `tachyvox` without its being installed: MONAI puts this folder on sys.path."""

import importlib.util
import sys
from pathlib import Path

here = Path(__file__).resolve().parent
package = here / "scripts" / "tachyvox" if (here / "scripts").is_dir() else here.parent  # the latter in a wheel
spec = importlib.util.spec_from_file_location("tachyvox", package / "__init__.py")
sys.modules["tachyvox"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["tachyvox"])
