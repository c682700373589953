"""The labelled lines of a report."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics import verdict
from pymc_gphmc.diagnostics.costs import Cost
from pymc_gphmc.diagnostics.mixing import Mixing
from pymc_gphmc.diagnostics.predictive_check import Misfit, PredictiveCheck
from pymc_gphmc.runs.run import GIVEN
from pymc_gphmc.sampling.tolerance import CONDITION, CONFIDENCE

_MAX_CAUSES = 3
Fact = tuple[str, str]


def chain_facts(mixing: Mixing, ess_per_call: float) -> Iterator[Fact]:
    if not math.isnan(mixing.ess):
        yield "ESS per call", f"{ess_per_call:.2g}"
        yield "Smallest ESS", f"{mixing.ess:,.0f} ({mixing.slowest})"
    if not math.isnan(mixing.r_hat):
        yield "Largest R-hat", f"{mixing.r_hat:.3f}"
    yield "Acceptance", f"{mixing.acceptance_rate:.1%}"
    if mixing.n_divergences:
        yield "Divergences", f"{mixing.n_divergences:,}"


def tolerance_facts(stats: Mapping[str, Array]) -> Iterator[Fact]:
    if "tolerance" in stats:
        yield "Checked", f"{stats['checked'].mean():.1%} of the draws"
        yield (
            "Error bound",
            (
                f"{verdict.error_bound(stats):.2g} in any probability, beside the Monte Carlo "
                f"error and with {CONFIDENCE:.0%} confidence, {CONDITION}. So it assumes that no "
                "mode was missed."
            ),
        )


def audit_facts(trace: Any) -> Iterator[Fact]:
    attrs = trace.posterior.attrs
    yield "ESS per call", "does not apply: these draws cost no calls"
    if "audit_verdict" not in attrs:
        yield "Audit", "none"
        return
    figures = (
        "error {audit_error:.2g} nats, weights' ESS {audit_ess:.0f} of {audit_calls}, Pareto k "
        "{audit_pareto_k:.2f}, largest shift of a mean {audit_largest_shift:.2g} sd"
    )
    yield "Audit", ("passed: " if attrs["audit_passed"] else "FAILED: ") + figures.format(**attrs)


def fit_facts(check: PredictiveCheck, misfits: Sequence[Misfit]) -> Iterator[Fact]:
    if misfits:
        yield "Fit to the data", "POOR in " + ", ".join(misfit.name for misfit in misfits)
    elif check.optimality_gap > 1 and check.suspects:
        yield "Fit to the data", "poor so far, but the search or the surrogate may be to blame"
    elif check.rows:
        yield "Fit to the data", f"consistent, in {len(check.rows)} series"
    else:
        yield "Fit to the data", "not checked"


def surrogate_facts(surrogate: Surrogate, mixing: Mixing | None) -> Iterator[Fact]:
    exploration, factorisation = surrogate.exploration, surrogate.true_density.factorisation
    inputs = many(factorisation.simulator.n_inputs, "input")
    names = textwrap.shorten(", ".join(factorisation.simulator.names.inputs), 200)
    yield "Emulated", f"{factorisation.subject}, in {inputs} ({names})"
    error = (
        f"{surrogate.error:.2g} nats on the last batch"
        if exploration.validations
        else "not measured"
    )
    if mixing and not (math.isnan(mixing.error) or exploration.noise):
        error += f", {mixing.error:.2g} at the proposals"
    yield "Surrogate error", error
    if n_given := sum(run.phase == GIVEN for run in exploration.evaluations.runs):
        yield "Earlier runs", f"{n_given:,}, made elsewhere"
    if exploration.n_coarse_calls:
        is_used = len(exploration.evaluations.real) < len(exploration.evaluations)
        outcome = "" if is_used else "; it did not help, and was dropped"
        yield "Coarse calls", f"{exploration.n_coarse_calls:,}, beside those above{outcome}"
    if exploration.noise:
        yield "Noise", f"standard deviation {exploration.noise:.2g} nats in the log-likelihood"
    shares = ", ".join(f"{share:.1%}" for share in exploration.q.shares)
    modes = f"{surrogate.n_modes} ({shares})" if surrogate.n_modes > 1 else "1"
    if structure := exploration.q.density.emulator.structure:
        yield "Structure", structure
    if not (n_starts := exploration.search_status.n_starts):
        yield "Modes found", f"{modes}, by tempering from the prior"
        yield "Could have missed", "a narrow mode that stands apart from the rest"
        return
    yield "Modes found", f"{modes}, from {many(n_starts, 'start')}"
    # That many starts from the prior miss a larger basin less than one time in twenty.
    yield (
        "Could have missed",
        f"a mode whose basin holds under {1 - 0.05 ** (1 / n_starts):.0%} of the prior",
    )


def failure_facts(surrogate: Surrogate, costs: Mapping[str, Cost]) -> Iterator[Fact]:
    causes = Counter(str(call.failure).partition("\n")[0][:200] for call in surrogate.failures)
    lines = [f"{count} x {cause}" for cause, count in causes.most_common(_MAX_CAUSES)]
    if len(causes) > _MAX_CAUSES:
        lines.append("and others: see surrogate.failures")
    if n_in_chains := costs.get("sampling", Cost(0)).failures:
        lines.append(f"{n_in_chains} in the chains: see sample_stats['failed_inputs']")
    if lines:
        yield "Failures", "\n".join(lines)


def many(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
