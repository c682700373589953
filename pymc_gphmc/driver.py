"""The loop that joins a design to the simulator, and that resumes it from a store."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from io import BytesIO
from time import perf_counter

import numpy as np
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pymc_gphmc.checks import matching
from pymc_gphmc.design.design import Design
from pymc_gphmc.design.exploration import Exploration
from pymc_gphmc.design.history import History
from pymc_gphmc.io import documents, surrogate_file
from pymc_gphmc.io.replay import StoredEvaluator
from pymc_gphmc.io.retracing import Retracing
from pymc_gphmc.io.store_format import UNTOUCHED
from pymc_gphmc.model.digests import digest
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluations, ExactDensity
from pymc_gphmc.simulator.errors import StoreError
from pymc_gphmc.simulator.runs import GIVEN, Run

_METHOD = 3  # A release that asks for other calls must inherit the stored ones, not retrace them.

NewDesign = Callable[[str, int], Design]
"""Makes a design, given its key in the store and how many calls run at once."""


def explore_afresh(
    exact: ExactDensity,
    rng: np.random.Generator,
    *,
    max_calls: int | None = None,
    starts: int | None = None,
    progressbar: bool = False,
    known: Sequence[Run] = (),
    n_spent: int = 0,
) -> Exploration:
    """Explore from the prior, reusing the runs that are `known` or stored.

    `n_spent` calls have gone into checking them.
    """
    factorisation, evaluator = exact.factorisation, exact.evaluator

    def new_design(key: str, width: int) -> Design:
        history, runs = History(factorisation, max_calls, width), [*known, *evaluator.inherit(key)]
        history.n_calls = n_spent
        return Design(history, deepcopy(rng), starts=starts, known=runs)

    # Rounded, since the last digits depend on the processor.
    initial = repr([f"{x:.6g}" for x in factorisation.initial.round(12) + 0.0])
    options = repr((max_calls, starts, len(known)))
    given = [run.outputs for run in known if run.phase == GIVEN and not run.failure]
    key = digest(factorisation.key, initial, rng.integers(2**62), options, *given)
    return carry_out(new_design, exact, key, progressbar=progressbar)


def carry_out(
    new_design: NewDesign, exact: ExactDensity, key: str, *, progressbar: bool
) -> Exploration:
    """Follow a design to its end, from wherever a store says that the one called `key` had got.

    A design that will not take the stored answers is abandoned for another, under the next key,
    which inherits every call.
    """
    evaluator = exact.evaluator
    journal = evaluator.store.journal if isinstance(evaluator, StoredEvaluator) else None
    while True:
        key = digest(_METHOD, key)
        if journal and (file := journal.surrogate(key)):
            if finished := thawed(file, exact.factorisation, f"A surrogate in {journal.path}"):
                return finished
        elif not evaluator.plan(f"{key} abandoned"):
            if finished := _follow(new_design, exact, key, progressbar):
                if journal:
                    journal.keep_surrogate(key, frozen(finished))
                return finished
            assert journal is not None
            journal.note(f"{key} abandoned", {"abandoned": True}, np.zeros(0))


def identity(exploration: Exploration) -> str:
    """A hash of a surrogate, which is the same on any machine that reads it from a file."""
    draws = [mode.draws for mode in exploration.q.modes]
    return digest(*(each.position for each in draws), *(each.logp for each in draws))


def _follow(
    new_design: NewDesign, exact: ExactDensity, key: str, progressbar: bool
) -> Exploration | None:
    """Answer a design until it is done, or until it parts from the stored plans."""
    plans = Retracing(exact, key)
    design = new_design(key, plans.width)
    history, figures = design.history, TextColumn("{task.completed} calls{task.fields[found]}")
    columns = "{task.description}", BarColumn(20), figures, TimeElapsedColumn()
    with Progress(*columns, disable=not progressbar) as progress:
        total = None if history.max_calls == float("inf") else history.max_calls
        task = progress.add_task("Searching", total=total, found="")
        while not design.done:
            if (answers := plans.answer(design.ask(), history)) is None:
                return None
            history.width = plans.width
            design.tell(answers)
            stage = "Exploring" if design.rounds else "Searching"
            progress.update(task, description=stage, completed=history.n_calls, found=_news(design))
        progress.update(task, description="Explored", total=history.n_calls)
    return design.result


def _news(design: Design) -> str:
    error = f", surrogate error {design.rounds[-1].error:.2g}" if design.rounds else ""
    return f", best log density {design.history.best:.1f}{error}"


def frozen(exploration: Exploration) -> bytes:
    surrogate_file.dump(documents.describe(exploration), file := BytesIO())
    return file.getvalue()


def thawed(file: bytes, factorisation: Factorisation, name: str) -> Exploration | None:
    """A stored surrogate, unless it is that of a model whose key happens to be the same."""
    began = perf_counter()
    try:
        document = surrogate_file.parse(BytesIO(file), name)
    except ValueError as error:
        raise StoreError(f"{error} {UNTOUCHED}") from error
    if matching.density_change(documents.read_runs(document), factorisation):
        return None
    exploration = documents.rebuild(document, factorisation)
    reused = Evaluations(
        each._replace(run=each.run and replace(each.run, replayed=True))
        for each in exploration.evaluations
    )
    return replace(exploration, evaluations=reused, seconds=perf_counter() - began)
