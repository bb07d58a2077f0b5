"""The runs that releases stored, and the settings that made them."""

SETTINGS = {
    "segmentation": {"cache": "none", "network_def#features": [4, 8]},
    "classification": {"cache": "none", "network_def#width": 4},
    "reconstruction": {"cache": "none", "network_def#cascades": 1, "network_def#filters": 2},
}
