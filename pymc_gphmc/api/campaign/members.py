"""The members before their chains have converged, and how well any members fit the data."""

from typing import Any

import numpy as np

from pymc_gphmc.api.campaign.asked_runs import AskedRuns
from pymc_gphmc.api.campaign.traces import trace_of_runs
from pymc_gphmc.diagnostics.predictive_check import misfit_of_runs
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.state.loop_state import LoopState
from pymc_gphmc.state.request import Role


def members_of(state: LoopState, asked: AskedRuns, rng: np.random.Generator) -> Evaluations:
    """Return the real run at which each member is, while the campaign learns.

    There are as many members as the widest round has runs, and the draws from the prior and from q
    are dealt to them in turn. A member stays where it was if its run fails or is lost. Once q is
    being tested, a member keeps either of its last two runs, in proportion to their weights p / q.
    """
    batches = {i: batch for i, batch in enumerate(asked.batches) if not batch.is_sampling}
    n_members = max((len(batch.inputs) for batch in batches.values()), default=0)
    evaluations = state.evaluations
    rows = {
        each.inputs.tobytes(): row
        for row, each in enumerate(evaluations)
        if each.logp > -np.inf and each.run and each.run.is_real
    }
    errors = state.held_out_errors()
    roles = [Role.SCREEN, Role.TAIL, Role.TYPICAL] if state.is_field else [Role.TYPICAL]
    dealt: dict[int, list[int]] = {}
    for index, batch in batches.items():
        for number, inputs, role in zip(
            asked.numbers_of(index), batch.inputs, batch.roles, strict=True
        ):
            if role in roles and (row := rows.get(inputs.tobytes())) is not None:
                dealt.setdefault(number % n_members, []).insert(0, row)
    return Evaluations(
        evaluations[own[np.argmax(errors[own[:2]] + rng.gumbel(size=len(own[:2])))]]
        for _, own in sorted(dealt.items())
    )


def fit_attrs(called: Factorisation, draws: Evaluations) -> dict[str, Any]:
    """Return how well these real runs fit the data, as attributes of a trace."""
    misfit, n_data = misfit_of_runs(called, draws)
    text = f"median log density {np.median(draws.logp):.1f}"
    if n_data:
        text = f"median sum of squared standardised residuals {misfit:.1f}, for {n_data:,} data"
    return {"members_misfit": misfit, "members_fit": text}


def approximate_trace(
    called: Factorisation, members: Evaluations, n_chains: int, why: str, **attrs: Any
) -> Any:
    """Return the trace of members that have not converged, with the reason and the remedy."""
    if not members:
        raise ValueError("No good run has been told, so there is nothing to sample yet.")
    attrs |= fit_attrs(called, members)
    verdict = (
        f"These draws are approximate: they are the real runs of {len(members)} members, which "
        f"have not converged. Their fit has a {attrs['members_fit']}. {why}"
    )
    attrs |= {"approximate": 1, "n_members": len(members), "members_verdict": verdict}
    return trace_of_runs(called, members, n_chains, {}, attrs)
