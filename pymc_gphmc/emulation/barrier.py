"""A classifier for what a smooth regression cannot learn: failures and cliffs."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.svm import SVC

from pymc_gphmc._types import Array
from pymc_gphmc.gp import Predictor


def fit_barrier(features: Array, is_good: Array) -> Predictor | None:
    """The log odds that a call at some features is good, or None if all were."""
    n_rarer = min(is_good.sum(), (~is_good).sum())
    if not n_rarer:
        return None
    length_scale = 2 * np.sqrt(features.shape[1])
    machine = SVC(C=1e4, gamma=0.5 / length_scale**2, max_iter=50_000)
    slope, intercept = 5.0, 0.0
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        machine.fit(features, is_good)
        if n_rarer >= 8:
            # Platt's scaling, on held-out points: failures with no pattern get a flat barrier.
            margins = cross_val_predict(machine, features, is_good, method="decision_function")
            platt = LogisticRegression().fit(margins[:, None], is_good, sample_weight=10)
            slope, intercept = max(platt.coef_[0, 0], 0.0), platt.intercept_[0]
    weights, constant = slope * machine.dual_coef_[0], slope * machine.intercept_[0] + intercept
    return Predictor.from_expansion(machine.support_vectors_, weights, length_scale, constant)
