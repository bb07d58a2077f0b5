"""Temperature scaling of a classifier's probabilities (Guo et al., 2017), and the calibration error."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit, softmax

from tachyvox.metrics.classification import LEAST_PROBABILITY

BINS = 15
TEMPERATURES = (0.25, 20.0)


def tempered(probabilities: np.ndarray, temperature: float, multi_label: bool) -> np.ndarray:
    """Returns (..., classes) probabilities as if their logits had been divided by the temperature."""
    bounded = probabilities.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    return np.asarray(
        expit(logit(bounded) / temperature) if multi_label else softmax(np.log(bounded) / temperature, -1)
    )


def probability_of(probabilities: np.ndarray, marked: np.ndarray, multi_label: bool) -> np.ndarray:
    """Returns the probability that exactly the marked ones of (..., classes) are true."""
    if multi_label:
        return np.asarray(np.where(marked, probabilities, 1 - probabilities).prod(axis=-1))
    return np.asarray((probabilities * marked).sum(axis=-1))


def fitted_temperature(probabilities: np.ndarray, true: np.ndarray, multi_label: bool) -> float:
    """Returns the temperature of the least cross-entropy on (cases, classes).

    The targets allow for one unseen mistake, as Platt's do, or cases that are all right would call for certainty.
    """
    doubt = 1 / (len(true) + 2)
    targets = true * (1 - doubt) + ~true * doubt / (1 if multi_label else max(1, true.shape[1] - 1))

    def cross_entropy(log_temperature: float) -> float:
        scaled = tempered(probabilities, np.exp(log_temperature), multi_label).clip(1e-300, 1 - 1e-16)
        return float(-(targets * np.log(scaled) + multi_label * (1 - targets) * np.log1p(-scaled)).sum())

    return float(np.exp(minimize_scalar(cross_entropy, bounds=np.log(TEMPERATURES), method="bounded").x))


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Returns the mean gap between confidence and accuracy, over cases in equally wide bins of confidence."""
    bins = (confidence * BINS).astype(int).clip(max=BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(confidence))
