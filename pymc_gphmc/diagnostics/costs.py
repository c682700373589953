"""Count what each phase of the inference cost, in calls and in seconds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.run import Run
from pymc_gphmc.state.exploration import Exploration

_LATER_PHASES = "audit", "sensitivity"  # phases that add runs after the exploration


class Cost(NamedTuple):
    """The calls and seconds that one phase took. A figure that was not recorded is None.

    Attributes
    ----------
    calls : int
        Calls of the expensive function that were paid for.
    reused : int
        Calls that a store answered.
    failures : int or None
    model_seconds : float or None
        Time inside the expensive function, summed over the calls that were paid for.
    sampler_seconds : float or None
        The rest of the phase's time, summed over chains.
    """

    calls: int
    reused: int = 0
    failures: int | None = None
    model_seconds: float | None = None
    sampler_seconds: float | None = None

    @classmethod
    def of(cls, calls: Sequence[Run]) -> "Cost":
        paid = [call for call in calls if not call.replayed]
        failures = sum(call.failure is not None for call in calls)
        return cls(len(paid), len(calls) - len(paid), failures, sum(c.seconds for c in paid))

    @classmethod
    def total(cls, costs: Mapping[str, "Cost"]) -> "Cost":
        """Return the sum of each figure over the phases that recorded it."""
        columns = ([x for x in xs if x is not None] for xs in zip(*costs.values(), strict=True))
        return cls._make(sum(column) if column else None for column in columns)


def learning_costs(
    exploration: Exploration, n_workers: int, stats: Mapping[str, Array]
) -> dict[str, Cost]:
    """Return the cost of each phase whose runs the surrogate holds, by name.

    The search and the learning are timed together, so their time outside the simulator all goes
    under "exploration". Runs of a campaign's exact batches that the emulator has since learnt from
    are not counted here, as they belong to the chains whose `stats` are given.
    """
    phases: dict[str, list[Run]] = {name: [] for name in ("search", "exploration", *_LATER_PHASES)}
    names = {"check": "search"} | {name: name for name in phases}
    for run in exploration.evaluations.runs:
        if run.is_full_precision:
            phases[names.get(run.phase, "exploration")].append(run)
    search, learning, *_ = map(Cost.of, phases.values())
    # A few checks, such as that of a loaded surrogate's simulator, are counted but not kept.
    checks = max(0, exploration.n_calls - sum(map(len, phases.values())))
    if not any(phases.values()):  # A campaign's calls were all made elsewhere.
        is_learnt = stats.get("round", np.inf) <= exploration.n_batches
        n_calls = exploration.n_calls - int(np.sum(is_learnt))
        n_failures = len(exploration.evaluations.runs.failures)
        n_failures -= int(np.sum(is_learnt * stats.get("n_failures", 0)))
        seconds = sum(run.seconds for run in exploration.evaluations.runs)
        seconds -= float(np.sum(is_learnt * stats.get("model_seconds", 0)))
        return {"exploration": Cost(n_calls, 0, n_failures, seconds or None)}
    in_model = (search.model_seconds or 0) + (learning.model_seconds or 0)
    costs = {
        "search": search._replace(calls=search.calls + checks),
        "exploration": learning._replace(
            sampler_seconds=_overhead_seconds(exploration.seconds, in_model, n_workers)
        ),
    }
    return costs | {name: Cost.of(phases[name]) for name in _LATER_PHASES if phases[name]}


def chain_costs(stats: Mapping[str, Array], n_workers: int) -> dict[str, Cost]:
    """Return the costs of tuning and of sampling, from a trace's sample statistics.

    A statistic has the shape (chain, draw), or (chain, draw, step) if several steps record it.
    """
    n_calls, reused, failures = (int(stats[n].sum()) for n in ("n_calls", "n_reused", "n_failures"))
    in_model = float(stats["model_seconds"].sum())
    sampling = Cost(n_calls, reused, failures, in_model)
    if "step_seconds" in stats and stats["step_seconds"].shape == stats["n_calls"].shape:
        wall = float(stats["step_seconds"].sum())
        sampling = sampling._replace(sampler_seconds=_overhead_seconds(wall, in_model, n_workers))
    tuning = Cost(int(stats["total_calls"][:, -1].sum()) - n_calls)
    return {"tuning": tuning, "sampling": sampling}


def member_costs(stats: Mapping[str, Array], n_calls: int) -> dict[str, Cost]:
    """Return the costs of the members' chains, which made `n_calls` in all."""
    kept, failures = (int(np.sum(stats.get(name, 0))) for name in ("n_calls", "n_failures"))
    sampling = Cost(kept, 0, failures, float(np.sum(stats.get("model_seconds", 0))) or None)
    return {"tuning": Cost(n_calls - kept), "sampling": sampling}


def _overhead_seconds(wall: float, in_model: float, n_workers: int) -> float:
    """Return the wall time outside the simulator, if the workers shared its calls evenly."""
    return max(0.0, wall - in_model / n_workers)
