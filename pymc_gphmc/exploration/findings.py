"""One exploration from beginning to end: search, initialise, learn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from time import perf_counter

import numpy as np

from pymc_gphmc._types import Array
from pymc_gphmc.emulation.landscape import Landscape
from pymc_gphmc.exploration.inheritance import locate
from pymc_gphmc.exploration.learning import initialise, learn
from pymc_gphmc.exploration.modes import Mode
from pymc_gphmc.exploration.progress import display
from pymc_gphmc.exploration.rounds import Round
from pymc_gphmc.model.factorisation import digest
from pymc_gphmc.model.starts import prior_draws, simulated_variables
from pymc_gphmc.posterior.exact import Evaluation, ExactDensity
from pymc_gphmc.search.ledger import Ledger
from pymc_gphmc.search.multistart import Search
from pymc_gphmc.simulator.runs import Run


@dataclass(frozen=True)
class Findings:
    """Everything that exploration learnt, and what it cost."""

    landscape: Landscape
    modes: Sequence[Mode]
    evaluations: Sequence[Evaluation]
    rounds: Sequence[Round]
    uses_jacobian: bool
    n_calls: int
    n_climbs: int
    is_search_cut_short: bool
    seconds: float
    is_search_contested: bool = False

    @property
    def surrogate(self) -> tuple[Landscape, Sequence[Mode]]:
        """All that it takes to draw from the surrogate."""
        return self.landscape, self.modes

    @property
    def error(self) -> float:
        return self.rounds[-1].error if self.rounds else np.inf

    @property
    def failures(self) -> list[Run]:
        return [e.call for e in self.evaluations if e.call and e.call.failure]


def find(
    exact: ExactDensity,
    rng: np.random.Generator,
    *,
    max_calls: int | None = None,
    starts: int | None = None,
    progressbar: bool = True,
    known: Sequence[Run] = (),
) -> Findings:
    """Explore from the prior, reusing the calls that are `known` or stored."""
    factorisation, began = exact.factorisation, perf_counter()
    run_key = digest(
        factorisation.fingerprint(),
        factorisation.initial,
        rng.integers(2**62),
        repr((max_calls, starts, exact.evaluator.width)),
    )
    known = [*known, *exact.evaluator.inherit(run_key)]
    with display(max_calls, visible=progressbar) as shown:
        ledger = Ledger(exact, max_calls, shown.show_calls)
        ledger.n_calls += bool(
            simulated_variables(factorisation.model)
        )  # PyMC's initial point made one
        search = _searched(ledger, known, starts, rng)
        summits = search.heavy_summits()
        located = locate(factorisation, known, summits[0].evaluation.position)
        seen = {evaluation.inputs.tobytes() for evaluation in ledger.evaluations}
        ledger.add(
            [exact.assume(x, call) for x, call in located if call.inputs.tobytes() not in seen]
        )
        modes = initialise(ledger, summits, len(located), rng)
        modes, landscape, rounds = learn(ledger, modes, rng, shown.show_round)
    return Findings(
        landscape,
        modes,
        ledger.evaluations,
        rounds,
        ledger.uses_jacobian,
        ledger.n_calls,
        search.n_climbs,
        search.is_cut_short(),
        perf_counter() - began,
        search.is_contested(),
    )


def refine(
    findings: Findings,
    exact: ExactDensity,
    rng: np.random.Generator,
    *,
    max_calls: int | None,
    progressbar: bool,
) -> Findings:
    """Go on learning, with at most `max_calls` more calls."""
    began = perf_counter()
    with display(max_calls, visible=progressbar) as shown:
        ledger = Ledger(exact, max_calls, shown.show_calls)
        ledger.uses_jacobian = findings.uses_jacobian
        ledger.add(findings.evaluations)
        modes, landscape, rounds = learn(ledger, findings.modes, rng, shown.show_round)
    rounds = [replace(each, n_calls=findings.n_calls + each.n_calls) for each in rounds]
    return replace(
        findings,
        landscape=landscape,
        modes=modes,
        evaluations=ledger.evaluations,
        rounds=[*findings.rounds, *rounds],
        n_calls=findings.n_calls + ledger.n_calls,
        seconds=findings.seconds + perf_counter() - began,
    )


def _searched(
    ledger: Ledger, known: Sequence[Run], n_starts: int | None, rng: np.random.Generator
) -> Search:
    """Search from the summits of earlier runs, the initial point, and then draws from the prior."""
    factorisation = ledger.factorisation
    draws = prior_draws(
        factorisation.model,
        factorisation.layout,
        factorisation.initial,
        max(64, 3 * (n_starts or 0)),
        rng,
    )
    low, high = np.quantile(draws, [0.16, 0.84], axis=0)
    basis = np.diag(np.where(high > low, (high - low) / 2, 1.0))[:, factorisation.layout.continuous]
    summits = {call.inputs.tobytes(): call for call in known if call.phase == "check"}
    former = [x for x, _ in locate(factorisation, list(summits.values()), np.median(draws, axis=0))]
    search = Search(ledger, basis, rng, n_starts or (len(former) + 2 if former else None))
    search.run(chain(former, [factorisation.initial], _fresh_starts(search, draws)))
    return search


def _fresh_starts(search: Search, draws: Array) -> Iterator[Array]:
    """The prior's draws. A simulator may fail over most of a wide prior, so each start that
    fails is followed by one nearer to what worked, or to the initial point."""
    for draw in draws:
        n_climbs = search.n_climbs
        yield draw
        if search.n_climbs == n_climbs:
            anchor = search.summits[0].evaluation.position if search.summits else None
            anchor = search.ledger.factorisation.initial if anchor is None else anchor
            yield anchor + (draw - anchor) * 10 ** search.rng.uniform(-2, -0.3)
