"""From a trace and its surrogate to their `Report`."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pymc_gphmc.analysis.report_page import Report
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics import advice, verdict
from pymc_gphmc.diagnostics.costs import Cost, chain_costs, learning_costs
from pymc_gphmc.diagnostics.mixing import Mixing
from pymc_gphmc.diagnostics.predictive_check import Misfit, PredictiveCheck
from pymc_gphmc.diagnostics.remedies import Remedies
from pymc_gphmc.runs.run import GIVEN
from pymc_gphmc.sampling.tolerance import CONDITION, CONFIDENCE
from pymc_gphmc.state.exploration import Exploration

_MAX_CAUSES = 3

Fact = tuple[str, str]


def report(trace: Any, surrogate: Surrogate | None = None) -> Report:
    """Sum up a run: what it cost, how good it is, and what to do next. It makes no calls.

    Parameters
    ----------
    trace : InferenceData or DataTree
        From `pymc.sample` with a step method of this package, or from `Surrogate.sample`.
    surrogate : Surrogate
        The one behind `trace`, such as ``step.surrogate``. `HMC` and `MetropolisHastings` have
        none.

    Returns
    -------
    Report
        Print it, or leave it as the last line of a notebook's cell.
    """
    stats = _arrays(getattr(trace, "sample_stats", None))
    is_approximate = _check(trace, stats, surrogate)
    n_workers = surrogate.exact.evaluator.width if surrogate else 1
    costs = learning_costs(surrogate.exploration, n_workers, stats) if surrogate else {}
    costs |= {} if is_approximate else chain_costs(stats, n_workers)
    total = Cost.total(costs)
    exploration = surrogate.exploration if surrogate else None
    mixing = None
    if not is_approximate:
        q = exploration.q if exploration else None
        mixing = Mixing.of(_free_draws(trace, surrogate), stats, q)
    ess_per_call = mixing.ess / max(1, total.calls + total.reused) if mixing else math.nan
    facts = dict(_chain_facts(mixing, ess_per_call) if mixing else _audit_facts(trace))
    facts |= _tolerance_facts(stats)
    misfits: list[Misfit] = []
    if surrogate:
        check = PredictiveCheck.of(surrogate.exploration, trace)
        misfits = check.misfits()
        facts |= [*_fit_facts(check, misfits), *_surrogate_facts(surrogate, mixing)]
        facts |= _failure_facts(surrogate, costs)
    invocations = _invocations(exploration, total.calls) if exploration else total.calls
    if invocations > total.calls:
        facts["Invocations"] = f"{invocations:,} of the function, in {total.calls:,} calls"
    findings = verdict.of_run(exploration, mixing, stats, trace.posterior.attrs)
    problems = [str(finding) for finding in findings if finding.is_problem]
    remedies = Remedies.of(may_call=exploration is None or exploration.may_call)
    steps = [*map(str, misfits), *problems] or [*advice.on_good_draws(mixing, remedies)]
    steps += [str(f) for f in findings if not f.is_problem and f.topic != "surrogate"]
    steps += advice.on_noise(exploration.noise if exploration else 0)
    if exploration and not verdict.has_root_cause(findings):
        steps += advice.on_surrogate(mixing, exploration) if mixing and not misfits else []
        steps += advice.on_modes(exploration)
        steps += advice.on_time(costs, n_workers) if exploration.may_call else []
    facts = {
        label: "\n".join(map(verdict.printable, fact.split("\n"))) for label, fact in facts.items()
    }
    sizes = trace.posterior.sizes
    kind = "APPROXIMATE draws from the surrogate" if is_approximate else "Exact draws"
    if "tolerance" in stats:
        kind = f"Draws within a TOLERANCE of {stats['tolerance'].max():g}"
    title = f"{kind}: {_many(sizes['chain'], 'chain')} of {sizes['draw']:,}"
    return Report(
        title,
        costs,
        total,
        ess_per_call,
        facts,
        steps,
        problems,
        [misfit.name for misfit in misfits],
        invocations,
        exploration.n_coarse_calls if exploration else 0,
    )


def _check(trace: Any, stats: Mapping[str, Array], surrogate: Surrogate | None) -> bool:
    """Refuse what cannot be reported on, and say whether the trace is approximate."""
    if not hasattr(trace, "posterior"):
        raise TypeError(
            f"report needs the trace that pm.sample returns by default, not {type(trace).__name__}."
        )
    is_approximate = bool(trace.posterior.attrs.get("approximate"))
    if not is_approximate and "total_calls" not in stats:
        raise ValueError(
            "This trace holds no call counts. report needs one from Surrogate.sample, or from "
            "pm.sample with GPHMC, HMC or MetropolisHastings."
        )
    is_needed = is_approximate or "surrogate_error" in stats
    if not isinstance(surrogate, Surrogate) and (is_needed or surrogate is not None):
        raise TypeError(
            "report needs the Surrogate behind this trace, as in report(trace, step.surrogate), "
            f"not {type(surrogate).__name__}."
        )
    return is_approximate


def _invocations(exploration: Exploration, n_calls: int) -> int:
    """Subjects with the same arguments share an invocation, as they do at the initial point."""
    runs, count = exploration.evaluations.runs, exploration.factorisation.simulator.invocations
    early = [count(run.inputs) for run in runs if run.is_exact and not run.replayed]
    return sum(early) + (n_calls - len(early)) * count(runs[len(runs) * 9 // 10].inputs)


def _arrays(group: Any) -> dict[str, Array]:
    return {} if group is None else {name: array.values for name, array in group.data_vars.items()}


def _free_draws(trace: Any, surrogate: Surrogate | None) -> dict[str, Array]:
    """The free variables' draws, as a simulator's outputs may be recorded by the thousand."""
    draws = _arrays(trace.posterior)
    free = [rv.name for rv in surrogate.exact.factorisation.model.free_RVs] if surrogate else []
    return {name: draws[name] for name in free if name in draws} or draws


def _chain_facts(mixing: Mixing, ess_per_call: float) -> Iterator[Fact]:
    if not math.isnan(mixing.ess):
        yield "ESS per call", f"{ess_per_call:.2g}"
        yield "Smallest ESS", f"{mixing.ess:,.0f} ({mixing.slowest})"
    if not math.isnan(mixing.r_hat):
        yield "Largest R-hat", f"{mixing.r_hat:.3f}"
    yield "Acceptance", f"{mixing.acceptance_rate:.1%}"
    if mixing.n_divergences:
        yield "Divergences", f"{mixing.n_divergences:,}"


def _tolerance_facts(stats: Mapping[str, Array]) -> Iterator[Fact]:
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


def _audit_facts(trace: Any) -> Iterator[Fact]:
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


def _fit_facts(check: PredictiveCheck, misfits: Sequence[Misfit]) -> Iterator[Fact]:
    if misfits:
        yield "Fit to the data", "POOR in " + ", ".join(misfit.name for misfit in misfits)
    elif check.headroom > 1 and check.suspects:
        yield "Fit to the data", "poor so far, but the search or the surrogate may be to blame"
    elif check.rows:
        yield "Fit to the data", f"consistent, in {len(check.rows)} series"
    else:
        yield "Fit to the data", "not checked"


def _surrogate_facts(surrogate: Surrogate, mixing: Mixing | None) -> Iterator[Fact]:
    exploration, factorisation = surrogate.exploration, surrogate.exact.factorisation
    inputs = _many(factorisation.simulator.n_inputs, "input")
    names = textwrap.shorten(", ".join(factorisation.simulator.names.inputs), 200)
    yield "Emulated", f"{factorisation.subject}, in {inputs} ({names})"
    error = (
        f"{surrogate.error:.2g} nats on the last batch" if exploration.rounds else "not measured"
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
    if not (n_starts := exploration.search.n_starts):
        yield "Modes found", f"{modes}, by tempering from the prior"
        yield "Could have missed", "a narrow mode that stands apart from the rest"
        return
    yield "Modes found", f"{modes}, from {_many(n_starts, 'start')}"
    # That many starts from the prior miss a larger basin less than one time in twenty.
    yield (
        "Could have missed",
        f"a mode whose basin holds under {1 - 0.05 ** (1 / n_starts):.0%} of the prior",
    )


def _failure_facts(surrogate: Surrogate, costs: Mapping[str, Cost]) -> Iterator[Fact]:
    causes = Counter(str(call.failure).partition("\n")[0][:200] for call in surrogate.failures)
    lines = [f"{count} x {cause}" for cause, count in causes.most_common(_MAX_CAUSES)]
    if len(causes) > _MAX_CAUSES:
        lines.append("and others: see surrogate.failures")
    if n_in_chains := costs.get("sampling", Cost(0)).failures:
        lines.append(f"{n_in_chains} in the chains: see sample_stats['failed_inputs']")
    if lines:
        yield "Failures", "\n".join(lines)


def _many(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
