"""Exact chains on a batch queue, where all walkers are called at once and each is offered once."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, repeat
from typing import Any

import numpy as np

from pymc_gphmc.api.campaign.asked_runs import AskedBatch, AskedRuns
from pymc_gphmc.api.campaign.traces import run_stats, trace_of_runs
from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.messages import listed, warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.diagnostics import verdict
from pymc_gphmc.diagnostics.mixing import Mixing
from pymc_gphmc.diagnostics.output_errors import outlying_runs
from pymc_gphmc.diagnostics.stale_batches import representative_batches
from pymc_gphmc.mcmc.kernel import Moves
from pymc_gphmc.mcmc.records import joined
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.posterior.true_density import evaluation_from, nudged
from pymc_gphmc.runs.store.journal import Plan
from pymc_gphmc.sampling.moves import Draw
from pymc_gphmc.sampling.proposer import Proposer
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.prior import is_allowed

_N_WALKERS = 256  # that move at once
_FEW_OUTLIERS = 0.01  # the share of the runs that may be strays with no warning


@sampler_arithmetic()
def walkers_for(
    exploration: Exploration, asked: AskedRuns, n: int, rng: np.random.Generator
) -> tuple[Array, Plan]:
    """Return independent positions (n, D) from the surrogate, and the record of their moves.

    A chain may come to this batch from any earlier exact run, so the record also holds the walkers'
    log density at all those runs.
    """
    q = exploration.q
    proposer = Proposer.tuned(q, exploration.error, exploration.acceptance, moves_all=True)
    kernel = proposer.kernel if q.mixes else replace(proposer.kernel, n_sweeps=1)
    starts = kernel.move(q.walkers(_N_WALKERS, rng), rng).position
    parts: list[Moves] = []
    while (n_left := n - sum(len(each.logp) for each in parts)) > 0:
        moves = kernel.run(starts, max(n_left, _N_WALKERS), rng)
        parts.append(moves.rows(is_allowed(exploration.factorisation, moves.position)))
    plan = joined(parts).rows(slice(n))._asdict()
    positions = nudged(plan.pop("position"), rng)  # Even a walker that has not moved needs a run.
    earlier = [
        kernel.target.logp(old) if old.shape[1] == starts.shape[1] else np.zeros(len(old))
        for old in (batch.positions for batch in asked.exact_batches)
    ]
    plan["logp"] = np.concatenate([*earlier, plan["logp"]])
    # Nearby points that the model excludes are recorded, to show later if a constraint is removed.
    around = 3 * starts - 2 * starts.mean(axis=0)
    return positions, plan | {"excluded": around[~is_allowed(exploration.factorisation, around)]}


def check_told(asked: AskedRuns) -> None:
    """Refuse to sample while exact runs are untold, since leaving them out would bias the draws."""
    if missing := [*map(str, asked.missing_exact)]:
        raise ValueError(
            f"{len(missing)} exact runs have not been told, and to leave them out would bias the "
            f"draws: {', '.join(missing[:50])}{', ...' * (len(missing) > 50)}. Make them, as run() "
            "does, after retry() if they were given up. If the simulator cannot finish one, tell "
            "empty outputs."
        )


def exact_trace(
    called: Factorisation,
    exploration: Exploration,
    asked: AskedRuns,
    n_chains: int,
    rng: np.random.Generator,
) -> Any:
    """Return the trace of chains through the exact runs, and warn of each finding."""
    usable = usable_batches(called, exploration, asked)
    _warn_of_unusable(asked, usable)
    draws, rounds = zip(*_chains(called, asked, usable, n_chains, rng), strict=True)
    _warn_of_outliers(exploration, asked, Evaluations(draw.proposal for draw in draws))
    stats = run_stats(zip(draws, repeat(True)), called.simulator.n_inputs, exploration.surrogate_id)
    stats["round"] = np.add(rounds, 1)
    stats["total_calls"] = stats["n_calls"].reshape(n_chains, -1).cumsum(axis=1).ravel()
    trace = trace_of_runs(called, Evaluations(draw.here for draw in draws), n_chains, stats, {})
    free = {v.name: trace.posterior[v.name].values for v in called.model.free_RVs}
    stats = {name: trace.sample_stats[name].values for name in stats}
    for finding in verdict.of_trace(exploration, Mixing.of(free, stats, exploration.q), stats, {}):
        warn(finding)
    return trace


def usable_batches(called: Factorisation, exploration: Exploration, asked: AskedRuns) -> list[int]:
    """Return the indices of the exact batches that were told, and that suit the current model."""
    usable = [i for i in _told_batches(asked) if _has_support(called, asked.batches[i])]
    if exploration.q.has_converged:  # Otherwise q's draws are no standard, and a warning says so.
        batches = [asked.batches[i] for i in usable]
        drawn = [(b.positions, np.array(b.walkers["logp"][-len(b.positions) :])) for b in batches]
        usable = [usable[number] for number in representative_batches(exploration.q, drawn)]
    return usable


def _told_batches(asked: AskedRuns) -> list[int]:
    return np.unique(asked.rounds[asked.is_told & asked.is_exact]).tolist()


def _warn_of_unusable(asked: AskedRuns, usable: Sequence[int]) -> None:
    """Warn of the exact batches that are not `usable`, or raise if that is all of them."""
    if stale := [str(i + 1) for i in _told_batches(asked) if i not in usable]:
        message = (
            f"The exact runs of round {', '.join(stale)} do not reach all of the posterior, and "
            "are left out. They were asked for too soon, or for a model with other priors or data, "
            "or with other parameters or constraints. Once the campaign is done, "
            "run(exact=n) or ask(n, exact=True) for more."
        )
        if not usable:
            raise ValueError(message)
        warn(message)


@sampler_arithmetic()
def _warn_of_outliers(exploration: Exploration, asked: AskedRuns, proposals: Evaluations) -> None:
    """Warn of runs whose outputs disagree with the surrogate, and so may have been told wrongly.

    Wrong outputs are rejected like any others, and would cut off part of the posterior unnoticed.
    """
    density = exploration.q.density
    if exploration.noise or not (proposals := proposals.good):
        return
    logq = density.value(proposals.positions)
    typical = Evaluations(compress(proposals, logq > np.quantile(logq, 0.1)))
    if len(rows := outlying_runs(density, typical)) > _FEW_OUTLIERS * len(typical):
        inputs = {typical[row].inputs.tobytes() for row in rows}
        numbers = [str(i) for i, row in enumerate(asked.inputs) if row.tobytes() in inputs]
        warn(
            f"The outputs of {len(numbers)} exact runs disagree with the surrogate, which predicts "
            f"the rest well: {listed(numbers)}. The draws are exact for the outputs as "
            "they were told. If those are wrong, retry() the runs."
        )


def _has_support(called: Factorisation, batch: AskedBatch) -> bool:
    """Return whether the model has the parameters and constraints for which `batch` was drawn."""
    excluded = np.array(batch.walkers["excluded"])
    if not batch.is_of(called).all():
        return False
    return not (len(excluded) and is_allowed(called, excluded).any())


def _chains(
    called: Factorisation,
    asked: AskedRuns,
    usable: Sequence[int],
    n_chains: int,
    rng: np.random.Generator,
) -> list[tuple[Draw, int]]:
    """Return the draws of equally long chains, chain by chain, each with its batch's index.

    Each chain takes a stretch of every batch. The chains start at runs of the first usable batch,
    which are drawn by their weights p / q. A *row* is a run's place among all the exact runs.
    """
    proposals: dict[int, Evaluation] = {}
    draws: list[list[tuple[Draw, int]]] = [[] for _ in range(n_chains)]
    current_rows: list[int] = []
    for index in usable:
        batch = asked.batches[index]
        walkers = {name: np.array(batch.walkers[name]) for name in Moves._fields[1:]}
        logq = walkers["logp"]  # at every row up to this batch's last
        first = len(logq) - len(batch.inputs)
        runs = [asked.told[row.tobytes()] for row in batch.inputs]
        told = Evaluations(map(evaluation_from, repeat(called), batch.positions, runs))
        proposals.update(enumerate(told, first))
        if not current_rows:
            errors = np.full(len(logq), -np.inf)
            errors[first:] = told.logp - np.where(told.logp > -np.inf, logq[first:], 0)
            if not np.isfinite(errors).any():
                continue
            current_rows = (errors + rng.gumbel(size=(n_chains, len(logq)))).argmax(axis=1).tolist()
        moves = Moves(batch.positions, **walkers | {"logp": logq[first:]})
        turns = np.sort((sum(map(len, draws)) + np.arange(len(told))) % n_chains)
        for row, chain in enumerate(turns, first):
            own = current_rows[chain]
            offset = logq[own] - logq[row]
            move = moves.rows(row - first)
            draw = Draw.tested(proposals[own], proposals[row], move, offset, rng.random())
            current_rows[chain] = row if draw.here is proposals[row] else own
            draws[chain].append((draw, index))
    if not (length := min(map(len, draws))):
        raise ValueError(
            f"There are results of {sum(map(len, draws))} exact runs, which is too few for "
            f"{n_chains} chains. Make more with run(exact=n), or ask(n, exact=True)."
        )
    return [each for chain in draws for each in chain[:length]]
