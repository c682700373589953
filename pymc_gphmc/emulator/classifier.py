"""The failure classifier, which learns where calls fail or the density drops off a cliff.

Failures and cliffs are kept out of the regression, because a smooth GP cannot learn them, and they
would spoil its fit everywhere else.

A single best boundary would exclude good regions between the runs. No later call would go there to
correct the mistake, and a chain on p that strayed in would stick. So the classifier is a
*committee* of boundaries, drawn from the posterior of a GP classifier. The committee is a
`Predictor` with one output for each member: the log odds that a call is good. Where the members
disagree, q is lowered only a little, so walkers can still enter.
"""

from operator import itemgetter

import numpy as np
from scipy.special import betaln, expit, log_expit, softmax
from sklearn.gaussian_process.kernels import RBF

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.inputs import spread_rows
from pymc_gphmc.emulator.probit import fit_probit
from pymc_gphmc.gp import Predictor

_N_MEMBERS = 32  # boundaries in the committee
_N_CENTRES = 96  # the most basis functions that a boundary is made of
_ODDS_PER_PROBIT = 1.7  # expit(1.7 f) is within 0.01 of Phi(f)

# Each shape is a length scale in typical radii, and a steepness in probits per standard deviation.
# The first three give sharp boundaries that are straight, bent or winding. The last is gradual.
_SHAPES = (8, 30), (3, 30), (1, 30), (3, 1)
_ACCIDENT_LOG_ODDS = 4.0  # the prior log odds that lost calls are unrelated to their inputs


def fit_classifier(
    features: Array, is_good: Array, *, are_lost_jobs: bool = False
) -> Predictor | None:
    """Return the committee with the most evidence, or None if the failures show no pattern.

    If all the failures are lost calls (`are_lost_jobs`), a pattern needs stronger evidence.
    """
    if is_good.all() or not is_good.any():
        return None
    centres = features[spread_rows(features, _N_CENTRES)]
    fits = [_fit(features, is_good, centres, *shape) for shape in _SHAPES]
    evidence, committee = max(fits, key=itemgetter(0))
    n_good = is_good.sum()
    by_chance = betaln(n_good + 1, len(is_good) - n_good + 1)
    return committee if evidence > by_chance + are_lost_jobs * _ACCIDENT_LOG_ODDS else None


def log_chance(classifier: Predictor, features: Array) -> Array:
    """Return the log probability (B,) that calls at `features` (B, k) are good."""
    odds = classifier.mean(features)
    return np.logaddexp.reduce(log_expit(odds), axis=1) - np.log(odds.shape[1])


def log_chance_gradient(classifier: Predictor, features: Array) -> Array:
    """Return the gradient (B, k) of `log_chance` with respect to the features."""
    odds, pullback = classifier(features)
    return pullback(softmax(log_expit(odds), axis=1) * expit(-odds))


def _fit(
    features: Array, is_good: Array, centres: Array, length: float, steepness: float
) -> tuple[float, Predictor]:
    """Return the log evidence and the committee for one shape of boundary.

    Using only a few `centres` keeps the cost linear in the number of runs.
    """
    length_scale = length * np.sqrt(features.shape[1])
    kernel = RBF(length_scale)
    values, vectors = np.linalg.eigh(kernel(centres))
    is_resolved = values > 1e-11 * values[-1]
    basis = steepness * length_scale * vectors[:, is_resolved] / np.sqrt(values[is_resolved])
    fit = fit_probit(kernel(features, centres) @ basis, is_good)
    white = np.random.default_rng(0).standard_normal((len(fit.mean), _N_MEMBERS // 2))
    members = _ODDS_PER_PROBIT * (fit.mean[:, None] + fit.factor @ np.c_[white, -white])
    return fit.log_evidence, Predictor.from_expansion(centres, basis @ members, length_scale)
