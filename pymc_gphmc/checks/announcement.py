"""Say what exploration found, and warn of what bears on the answer."""

import logging
import math
import warnings

from pymc_gphmc._types import GPHMCWarning
from pymc_gphmc.design.exploration import Exploration
from pymc_gphmc.design.rounds import POOR_ERROR

log = logging.getLogger("pymc.gphmc")


def announce(exploration: Exploration) -> None:
    shares = ", ".join(f"{share:.1%}" for share in exploration.q.shares)
    modes = (
        f"{len(exploration.q.modes)} modes ({shares})" if len(exploration.q.modes) > 1 else "1 mode"
    )
    error, failures = exploration.error, exploration.evaluations.runs.failures
    log.info("GPHMC found %s in %d calls; surrogate error %.2g.", modes, exploration.n_calls, error)
    name = exploration.factorisation.simulator.name
    if fault := exploration.gradient_fault:
        _warn(
            f"The gradient of {name} {fault}, so GPHMC went on without it. The draws are still "
            "exact, but a correct gradient would save calls."
        )
    if exploration.randomness:
        _warn(
            f"{name} gave two different answers for {exploration.randomness}. GPHMC is exact for "
            "a deterministic function only: fix the simulator's random seed."
        )
    if near := [call for call in failures if call.phase != "search"]:
        cause = str(near[0].failure).partition("\n")[0]
        _warn(
            f"{len(failures)} calls failed, {len(near)} of them near the posterior, which is cut "
            f"off wherever the simulator fails. The first, at inputs {near[0].inputs}: {cause}. "
            "`Surrogate.failures` lists them all."
        )
    elif failures:
        log.info("%d calls failed during the search; see `failures`.", len(failures))
    if exploration.search.is_cut_short:
        _warn(
            "max_calls cut the search short before a second start had reached the best mode, so "
            "a better one may lie elsewhere. Allow more calls or, if you know that the posterior "
            "has one mode, pass starts=1."
        )
    elif exploration.search.is_contested:
        _warn(
            f"The model has several local optima, and max_calls allowed "
            f"only {exploration.search.n_starts} starts. "
            "All of them may have missed the best mode."
        )
    if error > POOR_ERROR:
        extent = f"by about {error:.2g} nats" if error < math.inf else "by an unknown amount"
        _warn(
            f"The surrogate is poor: its log density is off {extent}. Exact chains will mix "
            "slowly, and its own draws will be wrong. Allow more calls (max_calls=, or refine), "
            "have the simulator return predictions in place of a log-likelihood, or reparametrise "
            "the model."
        )


def _warn(message: str) -> None:
    warnings.warn(message, GPHMCWarning, stacklevel=4)
