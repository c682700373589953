"""The trace of draws that are a campaign's real runs, from exact batches or from members."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.model.trace import trace_of
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.true_density import call_counts
from pymc_gphmc.sampling.moves import Draw


def trace_of_runs(
    called: Factorisation,
    draws: Evaluations,
    n_chains: int,
    stats: Mapping[str, Array],
    attrs: Mapping[str, Any],
) -> Any:
    """Return a trace of these real runs, cut into `n_chains` equal parts in the order given.

    `stats` have a row for each draw.
    """
    if not (length := len(draws) // n_chains):
        raise ValueError(f"There are {len(draws)} members, too few for {n_chains} chains.")
    parts = [Evaluations(draws[i * length : (i + 1) * length]) for i in range(n_chains)]
    samples = [called.quantities(part.positions, (e.outputs for e in part)) for part in parts]
    called.simulator.remember_later(lambda: iter(draws.runs))
    stats = {
        name: values[: n_chains * length].reshape(n_chains, length, *values.shape[1:])
        for name, values in {"lp": draws.logp, **stats}.items()
    }
    return trace_of(called, samples, stats, attrs)


def run_stats(
    draws: Iterable[tuple[Draw, bool]], n_inputs: int, surrogate_id: int
) -> dict[str, Array]:
    """Return the `sample_stats` of `draws`, each of which comes with whether it took a run.

    A run counts as a call, although it was made elsewhere.
    """
    rows = [
        draw.stats(n_inputs)
        | call_counts([draw.proposal])
        | {
            "n_calls": int(has_run),
            "n_reused": 0,
            "model_seconds": draw.proposal.run.seconds if has_run and draw.proposal.run else 0.0,
            "checked": True,
            "step_seconds": 0.0,
            "surrogate_id": surrogate_id,
        }
        for draw, has_run in draws
    ]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}
