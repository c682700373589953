"""The loop that joins a design to the simulator."""

from collections.abc import Sequence

import numpy as np
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pymc_gphmc.design.design import Design
from pymc_gphmc.design.exploration import Exploration
from pymc_gphmc.design.history import History
from pymc_gphmc.model.factorisation import digest
from pymc_gphmc.posterior.exact import ExactDensity
from pymc_gphmc.simulator.runs import Run

_METHOD = 2  # A release that asks for other calls must inherit the stored ones, not retrace them.


def carry_out(design: Design, exact: ExactDensity, *, progressbar: bool) -> Exploration:
    """Make the calls that `design` asks for, until it is done."""
    history, figures = design.history, TextColumn("{task.completed} calls{task.fields[found]}")
    columns = "{task.description}", BarColumn(20), figures, TimeElapsedColumn()
    with Progress(*columns, disable=not progressbar) as progress:
        total = None if history.max_calls == float("inf") else history.max_calls
        task = progress.add_task("Searching", total=total, found="")
        while not design.done:
            design.tell(exact(design.ask()))
            found = f", best log density {history.best:.1f}"
            if design.rounds:
                found += f", surrogate error {design.rounds[-1].error:.2g}"
            stage = "Exploring" if design.rounds else "Searching"
            progress.update(task, description=stage, completed=history.n_calls, found=found)
        progress.update(task, description="Explored", total=history.n_calls)
    return design.result


def explore_afresh(
    exact: ExactDensity,
    rng: np.random.Generator,
    *,
    max_calls: int | None = None,
    starts: int | None = None,
    progressbar: bool = False,
    known: Sequence[Run] = (),
) -> Exploration:
    """Explore from the prior, reusing the runs that are `known` or stored."""
    factorisation, evaluator = exact
    options = repr((max_calls, starts, evaluator.width))
    key = digest(
        _METHOD, factorisation.fingerprint(), factorisation.initial, rng.integers(2**62), options
    )
    history = History(factorisation, max_calls, evaluator.width)
    design = Design(history, rng, starts=starts, known=[*known, *evaluator.inherit(key)])
    return carry_out(design, exact, progressbar=progressbar)
