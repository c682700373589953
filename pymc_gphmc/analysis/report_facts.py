"""The figures in a report. Each function yields labels, with lines that explain themselves."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.costs import Cost
from pymc_gphmc.diagnostics.mixing import Mixing
from pymc_gphmc.diagnostics.predictive_check import Misfit, PredictiveCheck
from pymc_gphmc.diagnostics.verdict import ENOUGH_ESS, MANY_DIVERGENCES, WORST_R_HAT, error_bound
from pymc_gphmc.runs.run import GIVEN
from pymc_gphmc.sampling.tolerance import CONDITION, CONFIDENCE
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.validation import POOR_ERROR

_MAX_CAUSES = 3
Fact = tuple[str, str]


def chain_facts(mixing: Mixing, ess_per_call: float) -> Iterator[Fact]:
    """Yield how well the chains of `pm.sample`, or of a campaign, have mixed."""
    if not math.isnan(mixing.ess):
        ess = f"{mixing.ess:,.0f} effective draws of {mixing.slowest}"
        yield "Smallest ESS", f"{ess}; should be over {ENOUGH_ESS}"
        yield "ESS per call", f"{ess_per_call:.2g} effective draws for each call"
    if not math.isnan(mixing.r_hat):
        yield "Largest R-hat", f"{mixing.r_hat:.3f}; should be under {WORST_R_HAT}"
    yield "Acceptance", f"{mixing.acceptance_rate:.1%} of the proposed draws"
    if mixing.n_divergences:
        limit = f"should be under {MANY_DIVERGENCES:.0%} of the draws"
        yield "Divergences", f"{mixing.n_divergences:,}; {limit}"


def member_facts(attrs: Mapping[str, Any], stats: Mapping[str, Array]) -> Iterator[Fact]:
    """Yield how well a campaign's members fit the data, and how far their chains have converged."""
    yield "Members' fit", attrs["members_fit"]
    if "nested_r_hat" in attrs:
        limit = f"should be under {attrs['nested_r_hat_limit']:.3f}"
        yield "Nested R-hat", f"{attrs['nested_r_hat']:.3f}; {limit}"
        yield "Typical ESS", f"{attrs['members_ess']:,.0f} effective draws"
        yield "Acceptance", f"{stats['acceptance_rate'].mean():.1%} of the proposed draws"


def tolerance_facts(stats: Mapping[str, Array]) -> Iterator[Fact]:
    """Yield the share of draws that were checked and their error bound, given a tolerance."""
    if "tolerance" in stats:
        yield "Checked", f"{stats['checked'].mean():.1%} of the draws"
        bound = (
            f"{error_bound(stats):.2g} in any probability, beside the Monte Carlo error "
            f"and with {CONFIDENCE:.0%} confidence, {CONDITION}. So it assumes that no mode was "
            "missed."
        )
        yield "Error bound", bound


def audit_facts(attrs: Mapping[str, Any]) -> Iterator[Fact]:
    """Yield the result of the audit, from the attributes of an approximate posterior."""
    yield "ESS per call", "does not apply: these draws cost no calls"
    if "audit_verdict" not in attrs:
        yield "Audit", "none"
        return
    result = (
        f"{'passed' if attrs['audit_passed'] else 'FAILED, as explained above'}. Its "
        f"{attrs['audit_calls']} calls show an error of {attrs['audit_error']:.2g} nats, and means "
        f"that are off by up to {attrs['audit_largest_shift']:.2g} standard deviations."
    )
    yield "Audit", result


def fit_facts(check: PredictiveCheck, misfits: Sequence[Misfit]) -> Iterator[Fact]:
    """Yield whether the model fits its data."""
    if misfits:
        yield "Fit to the data", "POOR in " + ", ".join(misfit.name for misfit in misfits)
    elif check.suspects:
        yield "Fit to the data", "poor so far, but the search or the surrogate may be to blame"
    elif check.rows:
        yield "Fit to the data", f"consistent, in {len(check.rows)} series"
    else:
        yield "Fit to the data", "not checked"


def surrogate_facts(exploration: Exploration, mixing: Mixing | None) -> Iterator[Fact]:
    """Yield what was emulated, how well, and from which runs."""
    factorisation = exploration.factorisation
    inputs = many(factorisation.simulator.n_inputs, "input")
    names = textwrap.shorten(", ".join(factorisation.simulator.names.inputs), 200)
    yield "Emulated", f"{factorisation.subject}, in {inputs} ({names})"
    error = f"{exploration.error:.2g} nats" if exploration.validations else "not measured"
    if mixing and not (math.isnan(mixing.error) or exploration.noise):
        error += f" ({mixing.error:.2g} while sampling)"
    yield "Surrogate error", f"{error}; should be under {POOR_ERROR:g} nat"
    runs = exploration.evaluations.runs
    if n_given := sum(run.phase == GIVEN and not run.seconds for run in runs):
        yield "Earlier runs", f"{n_given:,}, given to GPHMC as tables"
    if exploration.n_coarse_calls:
        is_used = len(exploration.evaluations.real) < len(exploration.evaluations)
        outcome = "" if is_used else "; it did not help, and was dropped"
        yield "Coarse calls", f"{exploration.n_coarse_calls:,}, beside those in the table{outcome}"
    if exploration.noise:
        yield "Noise", f"standard deviation {exploration.noise:.2g} nats in the log-likelihood"
    if structure := exploration.q.density.emulator.structure:
        yield "Structure", structure


def mode_facts(exploration: Exploration) -> Iterator[Fact]:
    """Yield the modes that the search found, and what kind of mode it could have missed."""
    shares = [f"{share:.1%}" for share in exploration.q.shares]
    modes = f"{len(shares)} ({', '.join(shares)})" if len(shares) > 1 else "1"
    if n_starts := exploration.search_status.n_starts:
        # That many random starts miss a larger basin less than one time in twenty.
        basin = 1 - 0.05 ** (1 / n_starts)
        yield "Modes found", f"{modes}, by searching from {many(n_starts, 'start')}"
        yield "Could have missed", f"a mode, if under {basin:.0%} of starting points lead to it"
    else:
        yield "Modes found", f"{modes}, by tempering from the prior"
        yield "Could have missed", "a narrow mode that stands apart from the rest"


def failure_facts(exploration: Exploration, costs: Mapping[str, Cost]) -> Iterator[Fact]:
    """Yield the commonest causes of failed calls, if there were any."""
    causes = Counter(str(run.failure).partition("\n")[0][:200] for run in exploration.failures)
    lines = [f"{count} x {cause}" for cause, count in causes.most_common(_MAX_CAUSES)]
    if len(causes) > _MAX_CAUSES:
        lines.append("and others: see surrogate.failures")
    if n_in_chains := costs.get("sampling", Cost(0)).failures:
        lines.append(f"{n_in_chains} in the chains: see sample_stats['failed_inputs']")
    for program in getattr(exploration.factorisation.simulator, "programs", ()):
        if lines and (n_kept := len(program.failed_runs.folders())):
            lines.append(f"{many(n_kept, 'folder')} kept in {program.failed_runs.path}")
    if lines:
        yield "Failures", "\n".join(lines)


def many(number: int, noun: str) -> str:
    """Return the number with its noun, in the plural unless the number is 1."""
    return f"{number} {noun}{'s' * (number != 1)}"
