"""tachyvox from Python: the commands' settings as keywords, results as objects, and exceptions instead of statuses."""

from tachyvox.api.commands import Batch, compare, crossval, evaluate, predict, preview, train
from tachyvox.api.model import Model, load
from tachyvox.api.results import Comparison, CrossValidation, Predictions, Run, Scores
from tachyvox.errors import UserError

__all__ = [
    "Batch", "Comparison", "CrossValidation", "Model", "Predictions", "Run", "Scores", "UserError",
    "compare", "crossval", "evaluate", "load", "predict", "preview", "train",
]  # fmt: skip
