"""The audit: a test of the surrogate's own draws against a batch of new calls."""

from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax
from scipy.stats import zscore
from sklearn.linear_model import BayesianRidge

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.compat import pareto_k
from pymc_gphmc.common.messages import printable
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.bridge import log_bridge
from pymc_gphmc.diagnostics.output_errors import inaccurate_variables, outlying_runs
from pymc_gphmc.diagnostics.remedies import Remedies
from pymc_gphmc.diagnostics.verdict import of_exploration
from pymc_gphmc.mcmc.population import tail_temperature
from pymc_gphmc.mcmc.swap import surrogate_error
from pymc_gphmc.posterior.draws import surrogate_draws, tempered_draws
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.state.exploration import Exploration

MIN_AUDIT = 10
_TAIL_SHARE = 0.3  # of the calls, which are made at draws from the tempered q
_POOL = 2000  # draws from each density, at least, among which the calls are placed
_N_WEIGHING = 20_000  # importance samples that measure each mode's share
_MAX_DISTANCE = 0.07  # Kolmogorov-Smirnov, in any marginal


@dataclass(frozen=True)
class Audit:
    """A comparison of the surrogate q with the true posterior p, at points that q has not seen.

    Attributes
    ----------
    predicted, actual : ndarray of shape (n,)
        log q and log p at the audit's points.
    is_typical : ndarray of shape (n,)
        True for draws from q, False for those from a tempered q, which lie in its tails.
    error : float
        The surrogate error at the draws from q, in nats.
    ess : float
        How many of the n calls the importance weights p / q leave effective.
    pareto_k : float
        The shape of the weights' tail; above 0.7, a few points decide everything.
    total_variation : float
        The share of the mass that q puts in the wrong place.
    distance : float
        The largest Kolmogorov-Smirnov distance between a marginal of q and that of p.
    shifts : dict of str to ndarray
        Each variable's true mean less its mean under q, in posterior standard deviations.
    log_ratio, log_ratio_error : float
        log(Z_p / Z_q), and its standard error.
    misrecorded : list of str
        The trace's variables whose emulated values are far from the simulator's.
    problems : list of str
        What else speaks against the draws, however well q fits.
    strays : list of int
        The rows of outliers: points whose outputs are far off, although the rest are not.
    may_call : bool
        False if the calls were made elsewhere, as in a campaign.
    """

    predicted: Array
    actual: Array
    is_typical: Array
    error: float
    ess: float
    pareto_k: float
    total_variation: float
    distance: float
    shifts: dict[str, Array]
    log_ratio: float
    log_ratio_error: float
    misrecorded: list[str]
    problems: list[str]
    strays: list[int] = field(default_factory=list)
    may_call: bool = True

    @property
    def largest_shift(self) -> float:
        return max(float(np.abs(shift).max(initial=0)) for shift in self.shifts.values())

    @property
    def is_accurate(self) -> bool:
        """Return whether q matches p wherever q has mass.

        Total variation bounds every marginal's distance, so a small one passes by itself.
        """
        is_close = self.distance < _MAX_DISTANCE and self.pareto_k < 0.7
        return self.total_variation < (0.2 if is_close else 0.06)

    @property
    def passed(self) -> bool:
        """Return the verdict on approximate draws, which trace, report and campaign all give."""
        return self.is_accurate and not (self.problems or self.misrecorded or self.strays)

    @property
    def verdict(self) -> str:
        """Return the result in words, and what to do about it."""
        figures = (
            f"surrogate error {self.error:.2g} nats, weights' ESS {self.ess:.0f} of "
            f"{len(self.actual)}, Pareto k {self.pareto_k:.2f}, largest shift of a mean "
            f"{self.largest_shift:.2g} standard deviations"
        )
        problems = list(self.problems)
        remedies = Remedies.of(self)
        if self.strays:
            problems.append(
                f"The outputs of {len(self.strays)} of its runs disagree with those around them. "
                "Check that no jobs have mixed up their files. If the simulator does jump there, "
                f"{remedies.spend}."
            )
        if self.misrecorded:
            problems.append(
                f"The emulator predicts {printable(', '.join(self.misrecorded))} badly. Leave that "
                "out of the model's Deterministics, or take exact draws."
            )
        if problems:
            fit = "the fit is good" if self.is_accurate else "the fit is poor"
            return f"The audit failed. {' '.join(problems)} Apart from that, {fit}: {figures}."
        if not self.is_accurate:
            return (
                f"The audit failed: {figures}. You can {remedies.spend}; or "
                f"{remedies.draw_exactly}."
            )
        return f"The audit passed: {figures}."

    def of(self, exploration: Exploration) -> "Audit":
        """Return this audit with the problems of an `exploration` that holds its calls too."""
        problems = [str(each) for each in of_exploration(exploration) if each.is_problem]
        return replace(self, problems=problems, may_call=exploration.may_call)

    def attrs(self) -> dict[str, Any]:
        """Return the figures, as attributes that netCDF can hold."""
        names = (
            "error",
            "ess",
            "pareto_k",
            "total_variation",
            "distance",
            "largest_shift",
            "verdict",
        )
        return (
            {"audit_passed": int(self.passed), "audit_calls": len(self.actual)}
            | {f"audit_{name}": getattr(self, name) for name in names}
            | {f"audit_shift_{name}": np.ravel(shift) for name, shift in self.shifts.items()}
        )


class AuditPlan(NamedTuple):
    """The positions at which an audit calls, and how they were drawn."""

    batch: Batch
    is_typical: Array
    temperature: float
    log_boosts: Array  # by which the tempered q is raised in each mode
    pools: list[Array]  # from q, and from the tempered q


def audit_batch(q: SurrogatePosterior, n_calls: int, rng: np.random.Generator) -> AuditPlan:
    """Return a plan of `n_calls`, at draws from q and, for its tails, from a tempered q.

    Half of the tempered draws are shared equally among the modes, since a mode may have little
    mass only by the surrogate's mistake.
    """
    temperature = tail_temperature(q.density.factorisation.layout.size)
    own = q.with_shares(_N_WEIGHING, rng, temperature).shares
    n = max(_POOL, n_calls)
    shares = (own + 1 / len(own)) / 2
    pools = [
        surrogate_draws(q, n, rng).position,
        tempered_draws(q, n, temperature, shares, rng),
    ]
    is_typical = np.arange(n_calls) >= round(_TAIL_SHARE * n_calls)
    picks = [rng.choice(pool, n_calls, replace=False) for pool in pools]
    batch = Batch(np.where(is_typical[:, None], *picks), "audit")
    return AuditPlan(batch, is_typical, temperature, np.log(shares / (own + 1e-300)), pools)


@sampler_arithmetic()
def evaluate_audit(exploration: Exploration, plan: AuditPlan, evaluations: Evaluations) -> Audit:
    """Return the audit of an exploration, given the `evaluations` at the positions of `plan`.

    The points get importance weights, as draws from the mixture of q and the tempered q.
    """
    density = exploration.q.density
    positions = evaluations.positions
    target = density.target
    power = 1 - 1 / plan.temperature
    share = plan.is_typical.mean()
    predicted = target.logp(positions)
    actual = evaluations.logp

    def log_q_over_tempered(points: Array) -> Array:
        return power * target.logp(points) - plan.log_boosts[exploration.q.regions(points)]

    log_ratio, _ = log_bridge(*map(log_q_over_tempered, plan.pools))
    to_q = -np.logaddexp(
        np.log(share), np.log1p(-share) + log_ratio - log_q_over_tempered(positions)
    )
    at_calls, pooled = map(density.quantities, [positions, plan.pools[0]])
    values = {name: (each, pooled[name]) for name, each in at_calls.items()}
    errors = actual - predicted
    figures = _figures(to_q, errors, values)
    if noise := exploration.noise:  # The ratio of the masses is unbiased as it is.
        unbiased = {name: figures[name] for name in ("log_ratio", "log_ratio_error")}
        errors = _denoised(errors, evaluations, noise)
        figures = _figures(to_q, errors, values) | unbiased
    typical = Evaluations(compress(evaluations, plan.is_typical))
    wrong = [] if noise else inaccurate_variables(density, typical, limit=2 * _MAX_DISTANCE)
    outliers = (
        [] if noise else np.flatnonzero(plan.is_typical)[outlying_runs(density, typical)].tolist()
    )
    audit = Audit(
        predicted,
        actual,
        plan.is_typical,
        surrogate_error(errors[plan.is_typical]),
        misrecorded=wrong,
        strays=outliers,
        problems=[],
        **figures,
    )
    return audit.of(exploration.extended(evaluations))


def _denoised(errors: Array, evaluations: Evaluations, noise: float) -> Array:
    """Return the part of the errors that is smooth in the positions, or is too large to be noise.

    An estimate of zero is noise too, and only lowers the mean of the estimates around it.
    """
    white = np.nan_to_num(zscore(evaluations.positions))
    features = np.c_[white, white**2 / 2]
    is_found = np.isfinite(errors)
    is_zero = ~is_found & [each.run is not None and not each.failure for each in evaluations]
    if not is_found.any():
        return errors
    smooth = BayesianRidge().fit(features[is_found], errors[is_found]).predict(features)
    rest = np.where(is_found, errors - smooth, 0)
    explained = noise**2 * (1 + 3 * np.sqrt(2 / len(errors))) / np.mean(rest[is_found] ** 2)
    zeros = BayesianRidge().fit(features, is_zero).predict(features)
    denoised = smooth + np.log1p(-zeros.clip(0, 0.99)) + np.sqrt(max(0, 1 - explained)) * rest
    return np.where(is_found | is_zero, denoised, errors)


def _figures(
    to_q: Array, errors: Array, quantities: dict[str, tuple[Array, Array]]
) -> dict[str, Any]:
    """Return the figures of an `Audit`, from the points weighted to q and weighted to p.

    The difference of the two is free of the Monte Carlo error that they share. `to_q` holds log
    weights. Each of `quantities` is a variable's values at the points, and at many draws from q.
    """
    errors = np.maximum(errors, -1e6)
    q = softmax(to_q)
    p = softmax(to_q + errors)
    change = p - q
    shifts = {}
    distance = 0.0
    for name, (values, pool) in quantities.items():
        spread = pool.std(axis=0)
        shifts[name] = np.tensordot(change, values, 1) / np.where(spread > 1e-300, spread, np.inf)
        order = np.argsort(values.reshape(len(values), -1)[:, np.ravel(spread) > 0], axis=0)
        distance = max(distance, np.abs(np.cumsum(change[order], axis=0)).max(initial=0))
    log_weights = np.maximum(to_q + errors, np.max(to_q + errors) - 100)
    return {
        "ess": float(len(errors) / np.sum(p**2 / np.maximum(q, 1e-300))),
        "pareto_k": pareto_k(log_weights) if len(errors) >= 25 else np.nan,
        "total_variation": float(np.abs(change).sum() / 2),
        "distance": float(distance),
        "shifts": shifts,
        "log_ratio": float(logsumexp(to_q + errors) - logsumexp(to_q)),
        "log_ratio_error": float(np.linalg.norm(change)),
    }
