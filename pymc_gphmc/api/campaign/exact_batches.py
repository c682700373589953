"""Exact chains on a batch queue, where all walkers are called at once and each is offered once."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from pymc_gphmc.api.campaign.asked_runs import AskedBatch, AskedRuns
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
from pymc_gphmc.model.trace import trace_of
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.posterior.true_density import call_counts, evaluation_from, nudged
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
    chains, rounds = _chains(called, asked, usable, n_chains, rng)
    _warn_of_outliers(exploration, asked, Evaluations(d.proposal for c in chains for d in c))
    rows = [[run_stats(draw, called.simulator.n_inputs) for draw in chain] for chain in chains]
    stats = {name: np.array([[row[name] for row in r] for r in rows]) for name in rows[0][0]}
    stats["round"] = rounds + 1
    stats["surrogate_id"] = np.full_like(rounds, exploration.surrogate_id)
    stats["total_calls"] = stats["n_calls"].cumsum(axis=1)
    visited = [Evaluations(draw.here for draw in chain) for chain in chains]
    samples = [called.quantities(each.positions, (e.outputs for e in each)) for each in visited]
    called.simulator.remember_later(lambda: (run for each in visited for run in each.runs))
    free = {v.name: np.array([each[v.name] for each in samples]) for v in called.model.free_RVs}
    for finding in verdict.of_trace(exploration, Mixing.of(free, stats, exploration.q), stats, {}):
        warn(finding)
    return trace_of(called, samples, stats, {})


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
) -> tuple[list[list[Draw]], Array]:
    """Return the chains' draws, and the index (chain, draw) of each draw's batch.

    Each chain takes a stretch of every batch. The chains start at runs of the first usable batch,
    which are drawn by their weights p / q.
    """
    proposals: list[Evaluation] = []
    draws: list[list[tuple[Draw, int]]] = [[] for _ in range(n_chains)]
    current_rows: list[int] = []
    for index, batch in enumerate(asked.batches):
        first = len(proposals)
        if batch.walkers:
            proposals += _proposals(called, asked, batch, is_usable=index in usable)
        if index not in usable:
            continue
        walkers = {name: np.array(batch.walkers[name]) for name in Moves._fields[1:]}
        logp = Evaluations(proposals).logp
        errors = logp - np.where(logp > -np.inf, walkers["logp"], 0)
        if not (current_rows or np.isfinite(errors).any()):
            continue
        moves = Moves(batch.positions, **walkers | {"logp": walkers["logp"][first:]})
        current_rows = (
            current_rows
            or (errors + rng.gumbel(size=(n_chains, len(errors)))).argmax(axis=1).tolist()
        )
        turns = np.sort((sum(map(len, draws)) + np.arange(len(batch.inputs))) % n_chains)
        for row, chain in enumerate(turns, first):
            own = current_rows[chain]
            offset = walkers["logp"][own] - walkers["logp"][row]
            move = moves.rows(row - first)
            draw = Draw.tested(proposals[own], proposals[row], move, offset, rng.random())
            current_rows[chain] = row if draw.here is proposals[row] else own
            draws[chain].append((draw, index))
    if not (length := min(map(len, draws))):
        raise ValueError(
            f"There are results of {sum(map(len, draws))} exact runs, which is too few for "
            f"{n_chains} chains. Make more with run(exact=n), or ask(n, exact=True)."
        )
    chains = [[draw for draw, _ in chain[:length]] for chain in draws]
    return chains, np.array([[index for _, index in chain[:length]] for chain in draws])


def _proposals(
    called: Factorisation, asked: AskedRuns, batch: AskedBatch, *, is_usable: bool
) -> list[Evaluation]:
    """Return a batch's evaluations. An unusable batch keeps its rows, with zero density."""
    if not is_usable:
        return [Evaluation(position, -np.inf, None) for position in batch.positions]
    pairs = zip(batch.positions, batch.inputs, strict=True)
    return [evaluation_from(called, position, asked.told[row.tobytes()]) for position, row in pairs]


def run_stats(draw: Draw, n_inputs: int, *, has_run: bool = True) -> dict[str, Any]:
    """Return a draw's `sample_stats`, in which its run counts as a call though made elsewhere."""
    counts = call_counts([draw.proposal]) | {"n_calls": int(has_run), "n_reused": 0}
    counts["model_seconds"] = draw.proposal.run.seconds if has_run and draw.proposal.run else 0.0
    return draw.stats(n_inputs) | counts | {"checked": True, "step_seconds": 0.0}
