"""The advice in a report that follows from no problem: what would save calls or time."""

import math
from collections.abc import Iterator, Mapping

from pymc_gphmc.diagnostics.costs import Cost
from pymc_gphmc.diagnostics.mixing import Mixing
from pymc_gphmc.diagnostics.remedies import Remedies
from pymc_gphmc.state.exploration import Exploration

_LOW_ACCEPTANCE = 0.6  # a rate below which a better surrogate would pay
_BEST_NOISE = 0.92  # nats, for independent proposals (Pitt et al. 2012)
_LONG_WAIT = 600  # seconds in the simulator, from which workers are worth suggesting
CONVERGED = (
    "The members' chains have converged: use these draws. They are many short chains, so go by the "
    "nested R-hat, and not by ArviZ's. For a larger ESS, make more rounds."
)


def on_good_draws(mixing: Mixing | None, exploration: Exploration | None) -> str:
    """Return the next step for draws that have no problem. Approximate ones have no `mixing`."""
    if mixing is None:
        return (
            "The audit passed, so these draws are a close approximation. For a call each, you can "
            f"{Remedies.of(exploration).draw_exactly}."
        )
    if math.isnan(mixing.r_hat):
        return "The ESS is enough, but one chain gives no R-hat. Run several to compare them."
    return "The chains mixed well: use these draws."


def on_noise(noise: float) -> Iterator[str]:
    """Yield by what factor to change a stochastic simulator's particles, if that would save time.

    The noise's variance falls as 1 / particles, and the time is least near `_BEST_NOISE`.
    """
    if noise and not _BEST_NOISE / 2 < noise < 1.35 * _BEST_NOISE:
        yield (
            f"{'More' if noise > _BEST_NOISE else 'Fewer'} particles would save time: about "
            f"{(noise / _BEST_NOISE) ** 2:.2g} times as many, for a noise of {_BEST_NOISE} nats."
        )


def on_surrogate(mixing: Mixing, exploration: Exploration) -> Iterator[str]:
    """Yield how to improve the surrogate, if its error made the chains reject many proposals."""
    is_low = mixing.acceptance_rate < _LOW_ACCEPTANCE and not exploration.noise
    if is_low and not mixing.error < 0.3:
        yield (
            f"Improve the surrogate: only {mixing.acceptance_rate:.0%} of the proposals were "
            f"accepted. Before you sample again, {Remedies.of(exploration).spend}."
        )
        if exploration.factorisation.output_shapes == ((),):
            yield (
                "A single number is emulated. If it is a log-likelihood, have the simulator return "
                "its predictions and write the noise model in PyMC: they take fewer calls to learn."
            )


def on_modes(exploration: Exploration) -> Iterator[str]:
    """Yield how to look for a mode that the local searches may have missed."""
    if n_starts := exploration.search_status.n_starts:
        wider = f"try GPHMC(starts={max(20, 3 * n_starts)})"
        remedy = wider if exploration.may_call else "tell() the campaign some runs there"
        yield f"R-hat cannot see a missed mode. If you suspect one, {remedy}."


def on_time(costs: Mapping[str, Cost], n_workers: int) -> Iterator[str]:
    """Yield how to finish sooner, if either the simulator or the sampler takes most of the time."""
    total = Cost.total(costs)
    chains = costs.get("sampling", Cost(0))
    if n_workers == 1 and (total.model_seconds or 0) > max(_LONG_WAIT, total.sampler_seconds or 0):
        yield "The simulator takes most of the time: workers= makes many calls at once."
    elif not chains.reused and (chains.sampler_seconds or 0) > 10 * (chains.model_seconds or 0):
        yield "The simulator is so cheap that NUTS or DEMetropolisZ may finish sooner."
