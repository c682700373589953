"""Judge draws against a reference, and one sampler's speed against another's."""

import math
from typing import NamedTuple

import arviz as az
import numpy as np
from scipy import stats

MAX_RHAT, MAX_ERROR = 1.05, 5.0
GOOD_DISTANCE, BAD_DISTANCE = 0.04, 0.1
LEVELS = (0.05, 0.5, 0.95)

RIGHT = f"""ESS is the smallest bulk or tail ESS of any parameter. A run is right if R-hat is under
{MAX_RHAT} and the mass below each of the reference's 5%, 50% and 95% quantiles is within
{MAX_ERROR:g} Monte Carlo standard errors."""


class Score(NamedTuple):
    """A run of an exact sampler. `overhead` is those of its `seconds` spent outside the model.

    `is_ok` is false if the sampler's own verdict on the run was a warning.
    """

    ess: float
    is_right: bool
    calls: float
    overhead: float
    seconds: float
    is_ok: bool = True

    @property
    def ess_per_call(self):
        return self.ess / self.calls

    def ess_per_second(self, cost):
        """Had every call taken `cost` seconds."""
        return self.ess / (self.overhead + cost * self.calls)


def score(draws, reference, usage, is_ok=True):
    """Judge `draws` (chain, draw, quantity) against `reference` (draw, quantity)."""
    marginals = map(_judge_marginal, np.moveaxis(draws, -1, 0), reference.T)
    ess, rhat, error = np.transpose(list(marginals))
    is_right = bool(rhat.max() < MAX_RHAT and error.max() < MAX_ERROR)
    return Score(ess.min(), is_right, usage.calls, usage.overhead, usage.seconds, is_ok)


def _judge_marginal(draws, reference):
    """ESS, R-hat, and the largest error of a quantile's mass, in standard errors."""
    ess = min(az.ess(draws, method="bulk"), az.ess(draws, method="tail", prob=(0.05, 0.95)))
    errors = []
    for level, quantile in zip(LEVELS, np.quantile(reference, LEVELS), strict=True):
        below = (draws <= quantile).astype(float)
        n_effective = az.ess(below, method="mean") if below.std() else ess
        # Some references come from MCMC too, so each counts for half of its draws.
        variance = level * (1 - level) * (1 / n_effective + 2 / len(reference))
        errors.append(abs(below.mean() - level) / np.sqrt(variance))
    return float(ess), float(az.rhat(draws)), float(max(errors))


VERDICTS = "Right and ok", "Right, warned", "Wrong, warned", "Silently wrong", "Raised an error"


def verdicts(runs):
    """The counts under `VERDICTS`, of results that begin with (is right, is ok)."""
    seen = [(bool(each[0]), bool(each[1])) for each in runs]
    kinds = (True, True), (True, False), (False, False), (False, True)
    return *map(seen.count, kinds), len(runs.failures)


def break_even(ours, theirs):
    """The seconds per call beyond which `ours` gives more ESS per second; infinite if never."""
    calls_saved = theirs.calls / theirs.ess - ours.calls / ours.ess
    seconds_lost = ours.overhead / ours.ess - theirs.overhead / theirs.ess
    return max(0.0, seconds_lost / calls_saved) if calls_saved > 0 else math.inf


def distance(draws, reference):
    """The largest Kolmogorov-Smirnov distance between marginals. Both are (draw, quantity)."""
    pairs = zip(draws.T, reference.T, strict=True)
    return float(np.max([stats.ks_2samp(*pair, method="asymp").statistic for pair in pairs]))
