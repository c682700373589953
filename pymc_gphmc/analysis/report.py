"""From a trace and its surrogate to their `Report`."""

import math
from collections.abc import Mapping
from typing import Any

from pymc_gphmc.analysis.report_facts import (
    audit_facts,
    chain_facts,
    failure_facts,
    fit_facts,
    many,
    surrogate_facts,
    tolerance_facts,
)
from pymc_gphmc.analysis.report_page import Report
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.messages import printable
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics import advice, verdict
from pymc_gphmc.diagnostics.costs import Cost, chain_costs, learning_costs
from pymc_gphmc.diagnostics.mixing import Mixing
from pymc_gphmc.diagnostics.predictive_check import Misfit, PredictiveCheck
from pymc_gphmc.diagnostics.remedies import Remedies
from pymc_gphmc.state.exploration import Exploration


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
    n_workers = surrogate.true_density.evaluator.n_parallel if surrogate else 1
    costs = learning_costs(surrogate.exploration, n_workers, stats) if surrogate else {}
    costs |= {} if is_approximate else chain_costs(stats, n_workers)
    total = Cost.total(costs)
    exploration = surrogate.exploration if surrogate else None
    mixing = None
    if not is_approximate:
        q = exploration.q if exploration else None
        mixing = Mixing.of(_free_draws(trace, surrogate), stats, q)
    ess_per_call = mixing.ess / max(1, total.calls + total.reused) if mixing else math.nan
    facts = dict(chain_facts(mixing, ess_per_call) if mixing else audit_facts(trace))
    facts |= tolerance_facts(stats)
    misfits: list[Misfit] = []
    if surrogate:
        check = PredictiveCheck.of(surrogate.exploration, trace)
        misfits = check.misfits()
        facts |= [*fit_facts(check, misfits), *surrogate_facts(surrogate, mixing)]
        facts |= failure_facts(surrogate, costs)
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
    facts = {label: "\n".join(map(printable, fact.split("\n"))) for label, fact in facts.items()}
    sizes = trace.posterior.sizes
    kind = "APPROXIMATE draws from the surrogate" if is_approximate else "Exact draws"
    if "tolerance" in stats:
        kind = f"Draws within a TOLERANCE of {stats['tolerance'].max():g}"
    title = f"{kind}: {many(sizes['chain'], 'chain')} of {sizes['draw']:,}"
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
    early = [count(run.inputs) for run in runs if run.is_full_precision and not run.replayed]
    return sum(early) + (n_calls - len(early)) * count(runs[len(runs) * 9 // 10].inputs)


def _arrays(group: Any) -> dict[str, Array]:
    return {} if group is None else {name: array.values for name, array in group.data_vars.items()}


def _free_draws(trace: Any, surrogate: Surrogate | None) -> dict[str, Array]:
    """The free variables' draws, as a simulator's outputs may be recorded by the thousand."""
    draws = _arrays(trace.posterior)
    free = (
        [rv.name for rv in surrogate.true_density.factorisation.model.free_RVs] if surrogate else []
    )
    return {name: draws[name] for name in free if name in draws} or draws
