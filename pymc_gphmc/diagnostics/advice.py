"""What would save calls or time, in plain words. Each function yields the sentences that apply."""

import math
from collections.abc import Iterator, Mapping

from pymc_gphmc.diagnostics.costs import Cost
from pymc_gphmc.diagnostics.mixing import Mixing
from pymc_gphmc.diagnostics.remedies import Remedies
from pymc_gphmc.state.exploration import Exploration

_LOW_ACCEPTANCE = 0.6
_BEST_NOISE = 0.92  # nats, for independent proposals (Pitt et al. 2012)
_LONG_RUN = 600  # seconds


def on_good_draws(mixing: Mixing | None, remedies: Remedies) -> Iterator[str]:
    if mixing is None:
        yield (
            "The audit passed, so these draws are a close approximation. For a call each, you can "
            f"{remedies.draw_exactly}."
        )
    elif math.isnan(mixing.r_hat):
        yield "The ESS is enough, but one chain gives no R-hat. Run several to compare them."
    else:
        yield "The chains mixed well: use these draws."


def on_noise(noise: float) -> Iterator[str]:
    """The variance falls as 1 / particles, and the time is least near `_BEST_NOISE`."""
    if noise and not _BEST_NOISE / 2 < noise < 1.35 * _BEST_NOISE:
        yield (
            f"{'More' if noise > _BEST_NOISE else 'Fewer'} particles would save time: about "
            f"{(noise / _BEST_NOISE) ** 2:.2g} times as many, for a noise of {_BEST_NOISE} nats."
        )


def on_surrogate(mixing: Mixing, exploration: Exploration) -> Iterator[str]:
    is_low = mixing.acceptance_rate < _LOW_ACCEPTANCE and not exploration.noise
    if is_low and not mixing.error < 0.3:
        remedies = Remedies.of(may_call=exploration.may_call)
        yield (
            f"Improve the surrogate: only {mixing.acceptance_rate:.0%} of the proposals were "
            f"accepted. Before you sample again, {remedies.spend}."
        )
        if exploration.factorisation.output_shapes == ((),):
            yield (
                "A single number is emulated. If it is a log-likelihood, have the simulator return "
                "its predictions and write the noise model in PyMC: they take fewer calls to learn."
            )


def on_modes(exploration: Exploration) -> Iterator[str]:
    if exploration.search_status.was_tempered:
        return
    wider = f"explore with starts={max(20, 3 * exploration.search_status.n_starts)}"
    remedy = wider if exploration.may_call else "tell() the campaign some runs there"
    yield (
        "R-hat cannot reveal a mode that the search missed, as all chains share one surrogate. "
        f"If you suspect one, {remedy}."
    )


def on_time(costs: Mapping[str, Cost], n_workers: int) -> Iterator[str]:
    total, chains = Cost.total(costs), costs.get("sampling", Cost(0))
    if n_workers == 1 and (total.model_seconds or 0) > max(_LONG_RUN, total.sampler_seconds or 0):
        yield "The model takes most of the time: workers= or executor= runs many calls at once."
    elif not chains.reused and (chains.sampler_seconds or 0) > 10 * (chains.model_seconds or 0):
        yield (
            "The model is cheap next to the sampler. NUTS (with a gradient) or DEMetropolisZ "
            "would make many more calls, but may finish sooner."
        )
