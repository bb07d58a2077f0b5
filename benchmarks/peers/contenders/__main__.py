"""python -m peers.contenders MODULE:FUNCTION ARGUMENTS, with the arguments as JSON. No function: only imports."""

import importlib
import json
import sys

from peers.contenders.channel import report

# Installed for nnU-Net or the plot. MONAI imports them whenever it finds them, and would be charged the seconds.
FOR_OTHERS = ("matplotlib", "pandas", "skimage", "sklearn")

module, function = sys.argv[1].split(":")
if module.startswith(("monai", "reference", "torchio")):
    sys.modules.update(dict.fromkeys(FOR_OTHERS))
imported = importlib.import_module(f"peers.contenders.{module}")
if function:
    report(getattr(imported, function)(**json.loads(sys.argv[2])) or {})
