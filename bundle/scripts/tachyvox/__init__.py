"""Fast training, inference and scoring of medical-imaging models."""

from importlib import import_module

__version__ = "0.1.0"
__all__ = [
    *("Batch", "Comparison", "CrossValidation", "Model", "Predictions", "Run", "Scores", "UserError"),
    *("compare", "crossval", "evaluate", "load", "predict", "preview", "train"),
]


def __getattr__(name: str) -> object:
    """Imports the API on first use, so that the command starts at once. `__init__.pyi` gives its types."""
    if name not in __all__:
        raise AttributeError(f"module 'tachyvox' has no attribute '{name}'")
    import_module("tachyvox.launching.invocation").import_quickly("tachyvox.api")
    return getattr(import_module("tachyvox.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
