"""All that is known to speak against a run's draws. Warnings, the audit and the report read it.

Each function yields its findings with the root causes first.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.checks.mixing import Mixing, spread
from pymc_gphmc.design.exploration import Exploration, Search
from pymc_gphmc.simulator.runs import Run

_ENOUGH_ESS, _WORST_R_HAT = 400, 1.01  # Vehtari et al. (2021)
STUCK = 50  # draws in a row
_USELESS_ERROR = 2.0  # nats
_LEAST_DRIFT = 0.05  # nats
_ROOT_CAUSES = "simulator", "search"

_IMPROVE = (
    "Allow more calls (max_calls=, or refine), have the simulator return predictions in place of "
    "a log-likelihood, or reparametrise the model."
)


class Finding(NamedTuple):
    """What was seen, and its remedy. One that is no problem bears on cost or intent alone."""

    topic: str
    text: str
    is_problem: bool = True

    def __str__(self) -> str:
        return printable(self.text)


def printable(text: str) -> str:
    """Names and a solver's messages may hold terminal codes."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def of_run(
    exploration: Exploration | None,
    mixing: Mixing | None,
    stats: Mapping[str, Array],
    attrs: Mapping[str, Any],
) -> list[Finding]:
    """Everything about one trace, which is approximate if it has no `mixing`; one to a topic."""
    findings = list(of_exploration(exploration)) if exploration else []
    if mixing and "surrogate_error" in stats and stats["surrogate_error"].ndim == 2:
        lp = stats["lp"].reshape(*stats["lp"].shape[:2], -1)[..., 0]
        findings += of_chains(lp, stats["surrogate_error"], exploration.noise if exploration else 0)
    if "error_bound" in stats:
        findings += of_tolerance(error_bound(stats), float(stats["tolerance"].max()))
    if mixing and (n_failures := int(stats["n_failures"].sum())):
        findings.append(failing(f"{n_failures} of the chains' calls failed near the posterior", []))
    findings = list({finding.topic: finding for finding in findings[::-1]}.values())[::-1]
    findings.sort(key=lambda finding: finding.topic not in _ROOT_CAUSES)
    if has_root_cause(findings):  # More draws, or exact ones, would be wasted.
        return findings
    return [*findings, *(of_mixing(mixing) if mixing else _of_audit(attrs))]


def has_root_cause(findings: Sequence[Finding]) -> bool:
    return any(finding.topic in _ROOT_CAUSES for finding in findings)


def of_exploration(exploration: Exploration) -> Iterator[Finding]:
    name, search = exploration.factorisation.simulator.name, exploration.search
    if exploration.randomness:
        yield Finding(
            "simulator",
            f"{name} gave two different answers for {exploration.randomness}. GPHMC is exact only "
            "for a function that always gives the same answer. If it is random on purpose, declare "
            "that with blackbox(..., stochastic=True); otherwise remove its randomness or drift.",
        )
    if search.was_tempered:
        yield from _of_tempering(search)
    elif search.is_cut_short:
        yield Finding(
            "search",
            "max_calls cut the search short before a second start had reached the best mode, so a "
            "better one may lie elsewhere. Explore with a larger max_calls or, if you know that "
            "the posterior has one mode, with starts=1.",
        )
    elif search.is_contested:
        yield Finding(
            "search",
            f"The model has several local optima, and the search ended after {search.n_starts} "
            "starts while it was still finding new ones. It may have missed the best mode. "
            "Explore with a larger max_calls or more starts.",
        )
    if near := exploration.failures_near_posterior():
        yield failing(f"{len(near)} calls failed near the posterior", near)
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
        yield _poor(extent)


def _poor(extent: str) -> Finding:
    return Finding(
        "surrogate",
        f"The surrogate is poor: its log density is off {extent}, so exact chains will need many "
        f"calls for each effective draw. {_IMPROVE}",
        is_problem=False,  # Whether the draws suffer is for their ESS, or an audit, to say.
    )


def _of_tempering(search: Search) -> Iterator[Finding]:
    if search.is_cut_short:
        yield Finding(
            "search",
            "The calls ran out on the way from the prior to the posterior, so the surrogate may "
            "lie in the wrong place. Allow more, with a larger max_calls or with refine.",
        )
    elif search.is_contested:
        yield Finding(
            "search",
            "Walkers on the surrogate disagree: the posterior has separate modes or a funnel, "
            "which chains in so many dimensions do not cross. Remove the symmetry with the priors, "
            "or reparametrise the model.",
        )


def failing(what: str, runs: Sequence[Run]) -> Finding:
    """A log-likelihood of -inf, or a sentinel, is how a simulator says "impossible" on purpose."""
    accidents = [run for run in runs if not str(run.failure).startswith(("-inf", "sentinel"))]
    example = next(iter(accidents or runs), None)
    cause = str(example and example.failure).partition("\n")[0]
    where = f" One, at inputs {example.inputs}: {cause}." if example else ""
    return Finding(
        "failures",
        f"{what}, which is cut off wherever the simulator fails.{where} Look at the failures, in "
        "surrogate.failures and sample_stats['failed_inputs']. Make the simulator work there or, "
        "if such inputs are impossible, rule them out in the prior.",
        is_problem=bool(accidents or not runs),
    )


def of_chains(lp: Array, errors: Array, noise: float) -> Iterator[Finding]:
    """From the true log density of the draws, and the surrogate's error; both (chain, draw)."""
    if _drifts(errors):
        yield Finding(
            "simulator",
            "The surrogate's error changed in the course of the run, although the surrogate is "
            "frozen. The simulator's answers may drift: check that it keeps no state.",
        )
    known = errors[np.isfinite(errors)]
    if known.size and not noise and (error := np.median(np.abs(known))) > _USELESS_ERROR:
        yield _poor(f"by about {error:.2g} nats at the chains' proposals")
    longest = max(len(list(same)) for chain in lp for _, same in groupby(chain))
    # A chain also waits at each lucky estimate of a stochastic simulator.
    if longest >= STUCK * math.exp(1.5 * min(noise, 1) ** 2):
        cause = (
            f"the log-likelihood's noise of {noise:.2g} nats is too much. Use more particles."
            if noise > 1
            else "the surrogate is poor there, far below the true density, so that part of the "
            f"posterior is badly sampled. {_IMPROVE}"
        )
        yield Finding("stuck", f"A chain has not moved for {longest} draws: {cause}")


def error_bound(stats: Mapping[str, Array]) -> float:
    """Each chain keeps its own, and their draws are pooled."""
    return float(stats["error_bound"][:, -1].mean())


def of_tolerance(bound: float, tolerance: float) -> Iterator[Finding]:
    if bound > tolerance:
        yield Finding(
            "tolerance",
            f"The chains' checks found the surrogate wrong in places, and support a bound of only "
            f"{bound:.2g}, not the tolerance of {tolerance:g}. Refine the surrogate and sample "
            "again, or leave tolerance out for exact draws.",
        )


def of_mixing(mixing: Mixing) -> Iterator[Finding]:
    if math.isnan(mixing.ess):
        yield Finding("mixing", "Draw more: the chains are too short to judge, or have not moved.")
    elif mixing.ess < _ENOUGH_ESS:
        needed = 100 * math.ceil(mixing.n_draws * _ENOUGH_ESS / mixing.ess / 100)
        yield Finding(
            "mixing",
            f"Draw more: {mixing.slowest} has an ESS of {mixing.ess:.0f}. At this rate, "
            f"{_ENOUGH_ESS} takes about {needed:,} draws in all.",
        )
    elif mixing.r_hat > _WORST_R_HAT:
        yield Finding("mixing", f"Draw more: the chains still disagree (R-hat {mixing.r_hat:.3f}).")


def _of_audit(attrs: Mapping[str, Any]) -> Iterator[Finding]:
    if "audit_verdict" not in attrs:
        yield Finding(
            "audit",
            "Do not rely on these draws yet: they were not audited, so their error is unknown. "
            "Use surrogate.sample(audit=100).",
        )
    elif not attrs["audit_passed"]:
        yield Finding("audit", f"Do not rely on these draws. {attrs['audit_verdict']}")


def _drifts(errors: Array) -> bool:
    """Whether the halves of the chains differ by more than the errors vary within each."""
    halves = [half[np.isfinite(half)] for chain in errors for half in np.array_split(chain, 2)]
    if min(map(len, halves)) < 100:
        return False
    centres, spreads = list(map(np.median, halves)), list(map(spread, halves))
    change = max(np.ptp(centres), np.ptp(spreads) / 2)
    return bool(change > max(_LEAST_DRIFT, 1.5 * min(spreads)))
