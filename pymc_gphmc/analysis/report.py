"""`report`, which gathers the verdict, the advice, the figures and the costs of a trace."""

import math
from collections.abc import Mapping
from typing import Any

from pymc_gphmc.analysis.report_facts import (
    audit_facts,
    chain_facts,
    failure_facts,
    fit_facts,
    many,
    member_facts,
    mode_facts,
    surrogate_facts,
    tolerance_facts,
)
from pymc_gphmc.analysis.report_page import Report
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.messages import printable
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics import advice, verdict
from pymc_gphmc.diagnostics.costs import Cost, chain_costs, learning_costs, member_costs
from pymc_gphmc.diagnostics.mixing import Mixing
from pymc_gphmc.diagnostics.predictive_check import Misfit, PredictiveCheck
from pymc_gphmc.state.exploration import Exploration


def report(trace: Any, surrogate: Surrogate | None = None) -> Report:
    """Return the verdict on a trace, what to do next, and what the draws cost.

    It makes no calls.

    Parameters
    ----------
    trace : InferenceData or DataTree
        The result of `pymc.sample` with a step method of this package, of `Surrogate.sample` or
        of `Campaign.sample`.
    surrogate : Surrogate
        The surrogate that made `trace`, such as ``step.surrogate``. Leave it out for `HMC` and
        `MetropolisHastings`, which have none.

    Returns
    -------
    Report
        Print it, or leave it as the last line of a notebook's cell.
    """
    stats = _arrays(getattr(trace, "sample_stats", None))
    is_approximate = _is_approximate(trace, stats, surrogate)
    attrs = trace.posterior.attrs
    exploration = surrogate.exploration if surrogate else None

    n_workers = surrogate.true_density.evaluator.n_parallel if surrogate else 1
    costs = learning_costs(exploration, n_workers, stats) if exploration else {}
    mixing = None
    has_members = "n_members" in attrs
    if "members_calls" in attrs:
        costs |= member_costs(stats, attrs["members_calls"])
    elif not is_approximate:
        costs |= chain_costs(stats, n_workers)
        q = exploration.q if exploration else None
        mixing = Mixing.of(_free_draws(trace, exploration), stats, q)
    total = Cost.total(costs)
    ess = mixing.ess if mixing else attrs.get("members_ess", math.nan)
    ess_per_call = ess / max(1, total.calls + total.reused)

    facts = [*member_facts(attrs, stats)] if has_members else []
    facts = facts or [*(chain_facts(mixing, ess_per_call) if mixing else audit_facts(attrs))]
    facts += tolerance_facts(stats)
    misfits: list[Misfit] = []
    invocations = total.calls
    if exploration:
        check = PredictiveCheck.of(exploration, trace)
        misfits = check.misfits()
        invocations = _invocations(exploration, total.calls)
        # Members that are still on their way say how well they fit, and cast no doubt on the model.
        is_early = has_members and is_approximate and not misfits
        facts += [("Fit to the data", "not yet judged")] if is_early else fit_facts(check, misfits)
        facts += surrogate_facts(exploration, mixing)
        facts += *mode_facts(exploration), *failure_facts(exploration, costs)
    else:
        facts.append(("Fit to the data", "not checked"))
    if invocations > total.calls:
        facts.append(("Invocations", f"{invocations:,} of the function, in {total.calls:,} calls"))

    findings = verdict.of_trace(exploration, mixing, stats, attrs)
    problems = [str(finding) for finding in findings if finding.is_problem]
    steps = [*map(str, misfits), *problems]
    steps += [str(each) for each in findings if not each.is_problem and each.topic != "surrogate"]
    steps = steps or [
        advice.CONVERGED if has_members else advice.on_good_draws(mixing, exploration)
    ]
    steps += advice.on_noise(exploration.noise if exploration else 0)
    if exploration and not verdict.has_root_cause(findings):
        steps += advice.on_surrogate(mixing, exploration) if mixing and not misfits else []
        steps += advice.on_modes(exploration)
        steps += advice.on_time(costs, n_workers) if exploration.may_call else []

    sizes = trace.posterior.sizes
    kind = "APPROXIMATE draws from the surrogate" if is_approximate else "Exact draws"
    if has_members:
        kind = (
            f"{'APPROXIMATE' if is_approximate else 'Exact'} draws of {attrs['n_members']} members"
        )
    if "tolerance" in stats:
        kind = f"Draws within a TOLERANCE of {stats['tolerance'].max():g}"
    return Report(
        f"{kind}: {many(sizes['chain'], 'chain')} of {sizes['draw']:,}",
        costs,
        total,
        ess_per_call,
        {label: "\n".join(map(printable, fact.split("\n"))) for label, fact in facts},
        steps,
        problems,
        [misfit.name for misfit in misfits],
        invocations,
        exploration.n_coarse_calls if exploration else 0,
    )


def _is_approximate(trace: Any, stats: Mapping[str, Array], surrogate: Surrogate | None) -> bool:
    """Return whether the draws are the surrogate's own, or raise if there can be no report."""
    if not hasattr(trace, "posterior"):
        raise TypeError(
            f"report needs the trace that pm.sample returns by default, not {type(trace).__name__}."
        )
    is_approximate = bool(trace.posterior.attrs.get("approximate"))
    if not (is_approximate or "total_calls" in stats or "member" in stats):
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
    """Return how often the user's function ran in all `n_calls` calls.

    Subjects with the same arguments share an invocation, as they do at the initial point. So the
    exploration's calls are counted one by one, and a late one stands for the chains' calls.
    """
    runs = exploration.evaluations.runs
    count = exploration.factorisation.simulator.invocations
    early = [count(run.inputs) for run in runs if run.is_full_precision and not run.replayed]
    return sum(early) + (n_calls - len(early)) * count(runs[len(runs) * 9 // 10].inputs)


def _arrays(group: Any) -> dict[str, Array]:
    return {} if group is None else {name: array.values for name, array in group.data_vars.items()}


def _free_draws(trace: Any, exploration: Exploration | None) -> dict[str, Array]:
    """Return the draws of the free variables alone, as a trace may record thousands of outputs."""
    draws = _arrays(trace.posterior)
    free = [rv.name for rv in exploration.factorisation.model.free_RVs] if exploration else []
    return {name: draws[name] for name in free if name in draws} or draws
