"""Exact chains on a batch queue: walkers that are each offered once, and are all called at once."""

from typing import Any

import numpy as np

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc._types import Array
from pymc_gphmc._warning import warn
from pymc_gphmc.checks import verdict
from pymc_gphmc.checks.mixing import Mixing
from pymc_gphmc.design.exploration import Exploration
from pymc_gphmc.design.prior import is_allowed
from pymc_gphmc.io.asked_runs import AskedRuns
from pymc_gphmc.mcmc.kernel import Moves
from pymc_gphmc.mcmc.swap import swap_rate
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.trace import trace_of
from pymc_gphmc.posterior.chain import Draw
from pymc_gphmc.posterior.exact import Evaluation, Evaluations, assumed, call_counts
from pymc_gphmc.posterior.proposer import Proposer
from pymc_gphmc.simulator.evaluator import Plan

_N_WALKERS = 256  # that move at once


@own_algebra()
def walkers_for(
    exploration: Exploration, asked: AskedRuns, n: int, rng: np.random.Generator
) -> tuple[Array, Plan]:
    """Independent positions (n, D) from the surrogate, and what `exact_draws` must know of them.

    A chain may come to this batch from any earlier exact run, so that includes log q at those.
    """
    q = exploration.polished(rng).q
    proposer = Proposer.tuned(q, exploration.error, exploration.acceptance, moves_all=True)
    if not proposer.can_forget:
        warn(
            "Walkers mix badly on the surrogate, so the ESS of these runs may be overstated. "
            "Reparametrise the model."
        )
    parts: list[Moves] = []
    while sum(len(each.logp) for each in parts) < n:
        settled = proposer.kernel.move(proposer.walkers(_N_WALKERS, rng), rng)
        moves = proposer.kernel.move(settled.position, rng)
        parts.append(moves.rows(is_allowed(exploration.factorisation, moves.position)))
    plan = Moves(*map(np.concatenate, zip(*parts, strict=True))).rows(slice(n))._asdict()
    positions = plan.pop("position")
    earlier = [proposer.kernel.target.logp(each.positions) for each in asked.exact_batches]
    plan["logp"] = np.concatenate([*earlier, plan["logp"]])
    around = 3 * moves.position - 2 * moves.position.mean(axis=0)  # to tell if a constraint goes
    return positions, plan | {"excluded": around[~is_allowed(exploration.factorisation, around)]}


def exact_trace(called: Factorisation, exploration: Exploration, chains: list[list[Draw]]) -> Any:
    """The trace of these `chains`, with a warning for each finding."""
    rows = [[_stats(draw, called.simulator.n_inputs) for draw in chain] for chain in chains]
    stats = {name: np.array([[row[name] for row in r] for r in rows]) for name in rows[0][0]}
    stats["total_calls"] = stats["n_calls"].cumsum(axis=1)
    visited = [Evaluations(draw.here for draw in chain) for chain in chains]
    samples = [called.quantities(each.positions, (e.outputs for e in each)) for each in visited]
    called.simulator.remember_later(lambda: (run for each in visited for run in each.runs))
    free = {v.name: np.array([each[v.name] for each in samples]) for v in called.model.free_RVs}
    for finding in verdict.of_run(exploration, Mixing.of(free, stats, exploration.q), stats, {}):
        warn(finding)
    return trace_of(called, samples, stats, {})


def exact_draws(
    called: Factorisation, asked: AskedRuns, n_chains: int, rng: np.random.Generator
) -> list[list[Draw]]:
    """Chains that take the exact runs in turn. They start in the first batch, by its weights."""
    _check(called, asked)
    proposals: list[Evaluation] = []
    draws: list[Draw] = []
    heres: list[int] = []
    for batch in asked.exact_batches:
        first = len(proposals)
        for position, inputs in zip(batch.positions, batch.inputs, strict=True):
            proposals.append(assumed(called, position, asked.told.get(inputs.tobytes())))
        walkers = {name: np.array(batch.walkers[name]) for name in Moves._fields[1:]}
        errors = Evaluations(proposals).logp - walkers["logp"]
        if proposals[-1].run is None or not (heres or np.isfinite(errors).any()):
            continue  # It was given up, or has nowhere to start from.
        moves = Moves(batch.positions, **walkers | {"logp": walkers["logp"][first:]})
        heres = heres or (errors + rng.gumbel(size=(n_chains, len(errors)))).argmax(axis=1).tolist()
        for row, error in enumerate(errors[first:]):
            chain = len(draws) % n_chains
            rate = float(swap_rate(errors[heres[chain]], error))
            if rng.random() < rate:
                heres[chain] = first + row
            here = proposals[heres[chain]]
            draws.append(Draw(here, proposals[first + row], moves.rows(row), error, rate))
    if not (length := len(draws) // n_chains):
        raise ValueError(
            f"There are results of {len(draws)} exact runs, which is too few for {n_chains} "
            "chains. Ask for more with ask(n, exact=True)."
        )
    return [draws[chain::n_chains][:length] for chain in range(n_chains)]


def _check(called: Factorisation, asked: AskedRuns) -> None:
    if missing := [*map(str, asked.missing_exact)]:
        raise ValueError(
            f"{len(missing)} exact runs have not been told, and to leave them out would bias the "
            f"draws: {', '.join(missing[:50])}{', ...' * (len(missing) > 50)}. Run them, after "
            "retry() if they were given up. If the simulator cannot finish one, tell empty outputs."
        )
    for batch in asked.exact_batches:
        excluded = np.array(batch.walkers["excluded"])
        if not batch.is_of(called).all() or (len(excluded) and is_allowed(called, excluded).any()):
            raise ValueError(
                "The exact runs were asked for a model with other parameters or constraints. Open "
                "the campaign with that model."
            )


def _stats(draw: Draw, n_inputs: int) -> dict[str, Any]:
    """Each run is a call, though it was made elsewhere."""
    counts = call_counts([draw.proposal]) | {"n_calls": 1, "n_reused": 0}
    return draw.stats(n_inputs) | counts | {"checked": True, "step_seconds": 0.0}
