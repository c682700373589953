"""The findings that bear on a trace's draws. The warnings, the audit and the report all read them.

Each function `of_<subject>` gives the findings about that subject, with root causes first.
"""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc.common.messages import listed, printable
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics.mixing import Mixing, spread
from pymc_gphmc.diagnostics.predictive_check import PredictiveCheck
from pymc_gphmc.diagnostics.remedies import Remedies
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.run import Run, Runs
from pymc_gphmc.sampling.tolerance import CONDITION
from pymc_gphmc.search.optima import was_hard
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.validation import POOR_ERROR

ENOUGH_ESS, WORST_R_HAT = 400, 1.01  # Vehtari et al. (2021)
_APART = 1.2  # an R-hat at which more draws may not bring the chains together
STUCK = 50  # draws in a row at one point, from which a chain is said to be stuck
_LEAST_DRIFT = 0.05  # nats, between the halves of the chains
MANY_DIVERGENCES = 0.01  # of the draws
_ROOT_CAUSES = "origin", "simulator", "search"  # the topics that more draws cannot mend

_WITH_GRADIENT = "They will follow the true gradient. NUTS or nutpie may then be the better tool."


class Finding(NamedTuple):
    """One thing that was seen, in a `text` that ends with its remedy.

    The `topic` tells findings of one kind from the others. A finding that is not a problem leaves
    the draws right: it concerns their cost, or something that the user may have intended.
    """

    topic: str
    text: str
    is_problem: bool = True

    def __str__(self) -> str:
        return printable(self.text)


def of_trace(
    exploration: Exploration | None,
    mixing: Mixing | None,
    stats: Mapping[str, Array],
    attrs: Mapping[str, Any],
) -> list[Finding]:
    """Return all the findings about one trace, at most one for each topic.

    `mixing` is None if the draws are approximate. `stats` are the trace's sample statistics, and
    `attrs` the attributes of its posterior.
    """
    if exploration and "members_verdict" in attrs:
        text = attrs["members_verdict"]
        own = [Finding("members", text)] if text else []
        others = [each for each in of_members(exploration) if str(each) not in text]
        return [*_of_origin(stats, exploration), *own, *others, *_of_chain_failures(stats)]
    findings = (
        [*_of_origin(stats, exploration), *of_exploration(exploration)] if exploration else []
    )
    if mixing and exploration and "surrogate_error" in stats and stats["surrogate_error"].ndim == 2:
        findings += of_chains(_lp(stats), stats["surrogate_error"], exploration, stats.get("round"))
    if "error_bound" in stats:
        tolerance = float(stats["tolerance"].max())
        findings += of_tolerance(error_bound(stats), tolerance)
        findings += _of_stays(_lp(stats), tolerance)
    findings += _of_chain_failures(stats)
    findings = list({finding.topic: finding for finding in findings[::-1]}.values())[::-1]
    findings.sort(key=lambda finding: finding.topic not in _ROOT_CAUSES)
    if has_root_cause(findings):  # More draws, or exact ones, would be wasted.
        return findings
    return [
        *findings,
        *(of_mixing(mixing) if mixing else _of_audit(attrs, Remedies.of(exploration))),
    ]


def of_members(exploration: Exploration) -> list[Finding]:
    """Return the findings about an exploration that bear on the members' chains.

    Those chains exist because the surrogate is poor, and do not rely on its walkers.
    """
    return [f for f in of_exploration(exploration) if f.topic not in ("surrogate", "walkers")]


def _of_chain_failures(stats: Mapping[str, Array]) -> Iterator[Finding]:
    """Yield the findings about the chains' calls that crashed, and those that failed on purpose."""
    n_failures = int(np.sum(stats.get("n_failures", 0)))
    n_crashes = int(np.sum(stats.get("n_crashes", n_failures)))
    for n, has_crashed in (n_crashes, True), (n_failures - n_crashes, False):
        if n:
            yield failing(f"{n} of the chains' calls", has_crashed)


def has_root_cause(findings: Sequence[Finding]) -> bool:
    """Return whether any finding is one that more draws could not mend."""
    return any(finding.topic in _ROOT_CAUSES for finding in findings)


def _of_origin(stats: Mapping[str, Array], exploration: Exploration) -> Iterator[Finding]:
    """Yield a finding if the draws are another surrogate's, so this one cannot vouch for them."""
    if "surrogate_id" in stats and exploration.surrogate_id not in stats["surrogate_id"]:
        yield Finding(
            "origin",
            "These draws came from another surrogate: one for other data, or this one before it "
            "searched further. Pass the surrogate that made them, or sample again with this one.",
        )


def of_exploration(exploration: Exploration) -> Iterator[Finding]:
    """Yield the findings about the simulator, the search and the surrogate, before any draw."""
    name = exploration.factorisation.simulator.name
    if exploration.randomness:
        yield Finding(
            "simulator",
            f"{name} gave two different answers for {exploration.randomness}. GPHMC is exact only "
            "for a function that always gives the same answer. If it is random on purpose, declare "
            "that with blackbox(..., stochastic=True); otherwise remove its randomness or drift.",
        )
    is_program = bool(getattr(exploration.factorisation.simulator, "programs", ()))
    if is_program and _ignores_inputs(exploration.evaluations.real.runs):
        yield Finding(
            "simulator",
            f"{name} gave the same outputs for all inputs, so these draws owe nothing to it. Check "
            "that it reads the inputs that it is given, and that no old output is being read.",
        )
    yield from _of_disagreeing_starts(exploration)
    yield from _of_search(exploration)
    yield from of_walkers(exploration)
    yield from _of_failures(exploration)
    if fault := exploration.gradient_fault:
        yield Finding(
            "gradient",
            f"The gradient of {name} {fault}, so GPHMC went on without it. The draws are still "
            "exact, but a correct gradient would save calls.",
            is_problem=False,
        )
    if exploration.is_poor:
        error = exploration.error
        extent = f"by about {error:.2g} nats" if error < math.inf else "by an unknown amount"
        if structure := exploration.q.density.emulator.structure:
            extent += f" (it assumes {structure})"
        yield _poor_surrogate(
            extent, _WITH_GRADIENT if exploration.uses_jacobian else _how_to_improve(exploration)
        )


def _ignores_inputs(runs: Runs) -> bool:
    """Return whether runs at different inputs all gave one answer, apart from any crashes."""
    answers = {
        run.failure or np.asarray(run.outputs).tobytes() for run in runs if not run.has_crashed
    }
    return len(answers) == 1 and len({run.inputs.tobytes() for run in runs}) > 1


def _of_disagreeing_starts(exploration: Exploration) -> Iterator[Finding]:
    """Yield a finding if the local searches disagree, unless the best of them fits the data."""
    if not was_hard(exploration.searches):
        return
    check = PredictiveCheck.of(exploration)
    doubt = (
        f"Its {exploration.search_status.n_starts} starts ended in many places, so a far better "
        "optimum may lie elsewhere. Pass initvals= near a fit that you know, narrow the priors, or "
        f"{Remedies.of(exploration).search}."
    )
    if check.blames_search:
        names = [each.name for each in check.suspects]
        yield Finding(
            "search",
            f"The search may have failed: its best point fits {listed(names)} badly. {doubt} "
            "Suspect the model only if none of those fits better.",
        )
    elif not check.rows:
        yield Finding(
            "plateaus",
            f"The search was hard, and its best fit cannot be checked against the data. {doubt} "
            "A simulator that returns predictions is far easier to search than a log-likelihood.",
            is_problem=False,
        )


def _of_search(exploration: Exploration) -> Iterator[Finding]:
    """Yield a finding if the search may have missed a mode."""
    status = exploration.search_status
    remedies = Remedies.of(exploration)
    if status.was_tempered and status.is_cut_short:
        yield Finding(
            "search",
            "The calls ran out on the way from the prior to the posterior, so the surrogate may "
            f"lie in the wrong place. To go on, {remedies.spend}.",
        )
    elif status.is_cut_short:
        yield Finding(
            "search",
            "Too few calls cut the search short: it was too narrow to rule out a better mode "
            f"elsewhere. To widen it, {remedies.spend}."
            + " If you know that there is one mode, explore with starts=1."
            * exploration.may_call,
        )
    elif status.is_unscreened:
        yield Finding(
            "search",
            "The runs leave out much of the prior, so the search was too narrow to rule out a "
            f"better mode there. To widen it, {remedies.spend}. If you know that there is one "
            "mode, explore with starts=1.",
        )
    elif status.is_finding_modes:
        yield Finding(
            "search",
            f"The model has several local optima, and the search ended after {status.n_starts} "
            "starts, too few to rule out more. It may have missed the best mode. "
            f"To go on, {remedies.search}.",
        )


def _how_to_improve(exploration: Exploration) -> str:
    """Return the remedy for a poor surrogate."""
    return (
        f"To improve it, {Remedies.of(exploration).spend}. Or reparametrise the model. If "
        "the simulator returns a log-likelihood, have it return predictions instead."
    )


def _poor_surrogate(extent: str, remedy: str) -> Finding:
    """Return the finding that the surrogate's log density is off by this `extent`."""
    return Finding(
        "surrogate",
        f"The surrogate is poor: its log density is off {extent}, so exact chains will need many "
        f"calls for each effective draw. {remedy}",
        is_problem=False,  # Whether the draws suffer is for their ESS, or an audit, to say.
    )


def of_walkers(exploration: Exploration) -> Iterator[Finding]:
    """Yield a finding if the walkers failed their check of convergence to q."""
    if not (convergence := exploration.q.convergence) or convergence.has_passed:
        return
    yield Finding(
        "walkers",
        "The draws on the surrogate have not converged, so they may be biased and their ESS too "
        f"high. Independent populations of walkers still had a nested R-hat of "
        f"{convergence.r_hat:.2f}, and an autocorrelation of {convergence.autocorrelation:.2f}. "
        "The posterior may be a very thin bent ridge or a funnel, or have modes that walkers do "
        "not cross. Reparametrise the model, so that what the data fix is a parameter of its own, "
        "or remove a symmetry with the priors.",
    )


def _of_failures(exploration: Exploration) -> Iterator[Finding]:
    """Yield the findings about the exploration's failed calls near the posterior."""
    near = exploration.failures_near_posterior()
    names = exploration.factorisation.simulator.names
    if crashes := Runs(run for run in near if run.has_crashed):
        # A run from a table fails as well when its job is lost, which says nothing of its inputs.
        if any(run.is_full_precision for run in crashes) or exploration.has_pattern(crashes):
            yield failing(f"{len(crashes)} calls", True, example(crashes[0], names))
        else:
            yield Finding(
                "lost jobs",
                f"{len(crashes)} of the runs that were made elsewhere failed near the posterior. "
                "They show no pattern, and are taken for lost jobs: check them in "
                "surrogate.failures.",
                is_problem=False,
            )
    if intended := [run for run in near if not run.has_crashed]:
        yield failing(f"{len(intended)} calls", False, example(intended[0], names))


def failing(calls: str, has_crashed: bool, where: str = "") -> Finding:
    """Return the finding that these `calls` failed near the posterior.

    Crashes and intended failures have a topic each, so that neither hides the other.
    """
    intent = "" if has_crashed else " If that is not what you meant, these draws are wrong."
    return Finding(
        "crashes" if has_crashed else "zero density",
        f"{calls} failed near the posterior, which is cut off wherever the simulator fails.{where}"
        f"{intent} Look at the failures, in surrogate.failures and sample_stats['failed_inputs']. "
        "Make the simulator work there, and then give any store= a new path, as the old store "
        "would repeat the failures. Or, if such inputs are impossible, rule them out in the prior.",
        is_problem=has_crashed,
    )


def idle_workers(cause: str) -> Finding:
    """Return the finding that a chain's calls cannot run in parallel, for this `cause`."""
    return Finding(
        "workers",
        f"The chains leave workers idle: {cause}, so a call must wait for the last one. To fill "
        "more of them, run more chains at once with cores=.",
        is_problem=False,
    )


def example(run: Run, names: Names) -> str:
    """Return a sentence that gives the inputs and the cause of one failed run."""
    inputs = [f"{name}={x:.6g}" for name, x in zip(names.input_labels, run.inputs, strict=True)]
    cause = str(run.failure).partition("\n")[0]
    return f" One, at {textwrap.shorten(', '.join(inputs), 300)}: {cause}."


def of_chains(
    lp: Array, errors: Array, exploration: Exploration, rounds: Array | None = None
) -> Iterator[Finding]:
    """Yield the findings of drift, of a poor surrogate and of a stuck chain.

    `lp` is the true log density of the draws, and `errors` is log p - log q at the proposals, both
    of shape (chain, draw). Each of a campaign's `rounds` may have had another surrogate, so drift
    is looked for within each.
    """
    noise = exploration.noise
    rounds = np.zeros(lp.shape) if rounds is None else rounds
    by_round = (errors[:, (rounds == each).all(axis=0)] for each in np.unique(rounds))
    if exploration.q.mixes and any(map(_drifts, by_round)):  # Slow walkers change the error too.
        yield Finding(
            "simulator",
            "The surrogate's error changed during sampling, although the surrogate itself did "
            "not. The simulator's answers may drift: check that it keeps no state.",
        )
    known = errors[np.isfinite(errors)]
    if known.size and not noise and (error := np.median(np.abs(known))) > POOR_ERROR:
        yield _poor_surrogate(
            f"by about {error:.2g} nats at the chains' proposals", _how_to_improve(exploration)
        )
    longest = max(_stay_lengths(lp))
    # A chain also waits at each lucky estimate of a stochastic simulator.
    if longest >= STUCK * math.exp(1.5 * min(noise, 1) ** 2):
        cause = (
            f"the log-likelihood's noise of {noise:.2g} nats is too much. Use more particles."
            if noise > 1
            else "the surrogate is poor there, far below the true density, so that part of the "
            f"posterior is badly sampled. {_how_to_improve(exploration)}"
        )
        yield Finding("stuck", f"A chain has not moved for {longest} draws: {cause}")


def _lp(stats: Mapping[str, Array]) -> Array:
    """Return the log density (chain, draw), as the first step method recorded it."""
    return stats["lp"].reshape(*stats["lp"].shape[:2], -1)[..., 0]


def _stay_lengths(lp: Array) -> list[int]:
    """Return for how many draws in a row the chains stayed at each point."""
    return [len(list(same)) for chain in lp for _, same in groupby(chain)]


def _of_stays(lp: Array, tolerance: float) -> Iterator[Finding]:
    """Yield a finding if some probability has a Monte Carlo error over the `tolerance`.

    The largest such error is that of the places where the chains wait longest. If the surrogate is
    too low in a thin slice of the posterior, no variable's ESS shows it.
    """
    shares = np.sort(_stay_lengths(lp))[::-1] / lp.size
    mass = np.cumsum(shares)
    variance = (1 - mass) ** 2 * np.cumsum(shares**2)
    is_unsettled = (variance > tolerance**2) & (mass * (1 - mass) < ENOUGH_ESS * variance)
    if is_unsettled.any():
        yield Finding(
            "stuck",
            "Draw more: the chains wait wherever the surrogate is too low, and the probability of "
            f"those places has a Monte Carlo error of {np.sqrt(variance[is_unsettled].max()):.2g}, "
            f"which is over the tolerance of {tolerance:g}.",
        )


def error_bound(stats: Mapping[str, Array]) -> float:
    """Return the mean of the chains' final bounds, which holds for their pooled draws."""
    return float(stats["error_bound"][:, -1].mean())


def of_tolerance(bound: float, tolerance: float) -> Iterator[Finding]:
    """Yield a finding if the checks support only a `bound` that is over the `tolerance`."""
    if bound > tolerance:
        yield Finding(
            "tolerance",
            f"The chains' checks found the surrogate wrong in places, and support a bound of only "
            f"{bound:.3g}, not the tolerance of {tolerance:g}, and that {CONDITION}. Refine the "
            "surrogate and sample again, or leave tolerance out for exact draws.",
        )


def of_mixing(mixing: Mixing) -> Iterator[Finding]:
    """Yield the findings about stuck variables, divergences, the ESS and R-hat."""
    if mixing.unmoved:
        yield Finding(
            "unmoved",
            f"{listed(mixing.unmoved)} never moved, so the chains may be stuck. Check "
            "which step method samples it or, if it can have only that value, make it a constant.",
        )
    if mixing.n_divergences > MANY_DIVERGENCES * mixing.n_draws:
        yield Finding(
            "divergences",
            f"Reparametrise: {mixing.n_divergences:,} draws diverged, so the chains may miss some "
            "narrow part of the posterior.",
        )
    if math.isnan(mixing.ess):
        yield Finding("mixing", "Draw more: the chains are too short to judge, or have not moved.")
    elif mixing.ess < ENOUGH_ESS:
        needed = 100 * math.ceil(mixing.n_draws * ENOUGH_ESS / mixing.ess / 100)
        yield Finding(
            "mixing",
            f"Draw more: {mixing.slowest} has an ESS of {mixing.ess:.0f}. At this rate, "
            f"{ENOUGH_ESS} takes about {needed:,} draws in all the chains together."
            + " But the chains disagree, and may be stuck in separate modes."
            * (mixing.r_hat > _APART),
        )
    elif mixing.r_hat > WORST_R_HAT:
        yield Finding("mixing", f"Draw more: the chains still disagree (R-hat {mixing.r_hat:.3f}).")


def _of_audit(attrs: Mapping[str, Any], remedies: Remedies) -> Iterator[Finding]:
    """Yield a finding if approximate draws have no audit, or one that failed."""
    if "audit_verdict" not in attrs:
        yield Finding(
            "audit",
            "Do not rely on these draws yet: they were not audited, so their error is unknown. "
            f"To learn it, {remedies.audit}.",
        )
    elif not attrs["audit_passed"]:
        yield Finding("audit", f"Do not rely on these draws. {attrs['audit_verdict']}")


def _drifts(errors: Array) -> bool:
    """Return whether the chains' halves differ by more than the errors vary within each."""
    halves = [half[np.isfinite(half)] for chain in errors for half in np.array_split(chain, 2)]
    if min(map(len, halves)) < 100:
        return False
    centres = list(map(np.median, halves))
    spreads = list(map(spread, halves))
    change = max(np.ptp(centres), np.ptp(spreads) / 2)
    return bool(change > max(_LEAST_DRIFT, 1.5 * min(spreads)))
