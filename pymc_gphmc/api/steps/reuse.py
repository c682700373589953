"""Reuse an earlier surrogate for the model that is being sampled now."""

from typing import Any

import pymc as pm

from pymc_gphmc.api.explore import explore_density
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.execution.spot_check import spot_check
from pymc_gphmc.execution.stored_evaluator import reopen_evaluator
from pymc_gphmc.posterior import compatibility
from pymc_gphmc.posterior.true_density import TrueDensity


def reuse_surrogate(surrogate: Surrogate, model: pm.Model, options: dict[str, Any]) -> Surrogate:
    """Return a copy of `surrogate` that is known to fit `model`, with the evaluator's `options`.

    Options that apply only to exploring are refused.
    """
    if not isinstance(surrogate, Surrogate):
        raise TypeError(
            f"surrogate must come from explore() or Surrogate.load(path), not be {surrogate!r}."
        )
    options = {k: v for k, v in options.items() if v is not None and k != "progressbar"}
    if unused := sorted(options.keys() - {"store", "executor", "workers"}):
        raise TypeError(
            f"{', '.join(unused)} cannot be combined with surrogate=, which skips exploration. "
            "Pass such options to explore(), or call surrogate.refine()."
        )
    factorisation, evaluator = old = surrogate.true_density
    if is_new := model is not factorisation.model or factorisation.is_stale():
        factorisation = factorisation.again(model)
        compatibility.check_signature(old.factorisation.signature, factorisation)
        compatibility.check_density(surrogate.exploration.evaluations, factorisation.compile())
    if options or is_new:
        evaluator = reopen_evaluator(evaluator, factorisation.simulator, **options)
    copy = Surrogate(
        surrogate.exploration.of(factorisation),
        TrueDensity(factorisation, evaluator),
        limits=surrogate.limits,
    )
    copy.last_audit = surrogate.last_audit
    if is_new or not surrogate.is_verified:
        copy.verify()
    return copy


def explore_again(surrogate: Surrogate) -> Surrogate:
    """Return a surrogate for the model's new data, which reuses the runs if they still hold."""
    (old, evaluator) = surrogate.true_density
    evaluations = surrogate.exploration.evaluations.real
    new = old.again().compile()
    true_density = TrueDensity(new, reopen_evaluator(evaluator, new.simulator))
    limits = dict(surrogate.limits)
    known = evaluations.runs[:0]
    if new.signature == old.signature and new.simulator.data_key == old.simulator.data_key:
        change, n_calls = spot_check(evaluations.runs, true_density.evaluator.unstored())
        known = known if change else evaluations.runs
        if limits.get("max_calls"):
            limits["max_calls"] -= n_calls
    fresh = explore_density(true_density, known=known, **limits)
    fresh.limits = surrogate.limits
    return fresh
