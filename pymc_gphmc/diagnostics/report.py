"""A run's account on one page, for a terminal or a notebook."""

import html
import io
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Column, Table
from rich.text import Text

from pymc_gphmc._types import Array
from pymc_gphmc.diagnostics import advice
from pymc_gphmc.diagnostics.costs import Cost, chain_costs, learning_costs
from pymc_gphmc.diagnostics.mixing import Mixing
from pymc_gphmc.exploration.surrogate import Surrogate

_WIDTH = 80
_MAX_CAUSES = 3

Fact = tuple[str, str]


@dataclass(frozen=True)
class Report:
    """What `report` found. Print it, or leave it as the last line of a notebook's cell.

    Attributes
    ----------
    title : str
    costs : dict of str to Cost
        Each phase's `calls`, `reused`, `failures`, `model_seconds` and `sampler_seconds`.
    total : Cost
    ess_per_call : float
        The smallest bulk or tail ESS over all calls, reused ones too. NaN for approximate draws.
    facts : dict of str to str
        The lines below the table of costs.
    advice : list of str
    """

    title: str
    costs: dict[str, Cost]
    total: Cost
    ess_per_call: float
    facts: dict[str, str]
    advice: list[str]

    def __rich__(self) -> Group:
        # Everything goes in as Text: rich would read a plain string such as "x[i]" as markup.
        facts = Table.grid(Column(style="bold", no_wrap=True), _folding(), padding=(0, 2))
        for label, fact in self.facts.items():
            facts.add_row(Text(label), Text(fact))
        steps = Table.grid(Column(), _folding(), padding=(0, 1))
        for sentence in self.advice:
            steps.add_row("-", Text(sentence))
        title, heading = Text(self.title, "bold"), Text("\nWhat to do next", "bold")
        return Group(title, _cost_table(self.costs | {"total": self.total}), facts, heading, steps)

    def __repr__(self) -> str:
        page = io.StringIO()
        Console(file=page, width=_WIDTH, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return f'<pre style="line-height: 1.3">{html.escape(repr(self))}</pre>'


def report(trace: Any, surrogate: Surrogate | None = None) -> Report:
    """Sum up a run: what it cost, how good it is, and what to do next. It makes no calls.

    Parameters
    ----------
    trace : InferenceData or DataTree
        From `pymc.sample` with a step method of this package, or from `Surrogate.sample`.
    surrogate : Surrogate
        The one behind `trace`, such as ``step.surrogate``. `HMC` and `MetropolisHastings` have
        none.

    Returns
    -------
    Report
        Print it, or leave it as the last line of a notebook's cell.
    """
    stats = _arrays(getattr(trace, "sample_stats", None))
    is_approximate = _check(trace, stats, surrogate)
    n_workers = surrogate._exact.evaluator.width if surrogate else 1
    costs = learning_costs(surrogate._findings, n_workers) if surrogate else {}
    costs |= {} if is_approximate else chain_costs(stats, n_workers)
    total, mixing, ess_per_call = Cost.total(costs), None, math.nan
    if is_approximate:
        facts, steps = dict(_audit_facts(trace)), [*advice.on_audit(trace.posterior.attrs)]
    else:
        mixing = Mixing.of(_free_draws(trace, surrogate), stats)
        ess_per_call = mixing.ess / max(1, total.calls + total.reused)
        facts, steps = dict(_chain_facts(mixing, ess_per_call)), [*advice.on_mixing(mixing)]
    steps += advice.on_failures(costs)
    if surrogate:
        facts |= [*_surrogate_facts(surrogate, mixing), *_failure_facts(surrogate, total)]
        steps += advice.on_surrogate(mixing, surrogate._findings) if mixing else []
        steps += [*advice.on_modes(surrogate._findings), *advice.on_time(costs, n_workers)]
    sizes = trace.posterior.sizes
    kind = "APPROXIMATE draws from the surrogate" if is_approximate else "Exact draws"
    title = f"{kind}: {_many(sizes['chain'], 'chain')} of {sizes['draw']:,}"
    return Report(title, costs, total, ess_per_call, facts, steps)


def _check(trace: Any, stats: Mapping[str, Array], surrogate: Surrogate | None) -> bool:
    """Refuse what cannot be reported on, and say whether the trace is approximate."""
    if not hasattr(trace, "posterior"):
        raise TypeError(
            f"report needs the trace that pm.sample returns by default, not {type(trace).__name__}."
        )
    is_approximate = bool(trace.posterior.attrs.get("approximate"))
    if not is_approximate and "total_calls" not in stats:
        raise ValueError(
            "This trace holds no call counts. report needs one from Surrogate.sample, or from "
            "pm.sample with GPHMC, HMC or MetropolisHastings."
        )
    is_needed = is_approximate or "surrogate_error" in stats
    if not isinstance(surrogate, Surrogate) and (is_needed or surrogate is not None):
        raise TypeError(
            "report needs the Surrogate behind this trace, as in report(trace, step.surrogate), "
            f"not {type(surrogate).__name__}."
        )
    return is_approximate


def _arrays(group: Any) -> dict[str, Array]:
    return {} if group is None else {name: array.values for name, array in group.data_vars.items()}


def _free_draws(trace: Any, surrogate: Surrogate | None) -> dict[str, Array]:
    """The free variables' draws, as a simulator's outputs may be recorded by the thousand."""
    draws = _arrays(trace.posterior)
    free = [rv.name for rv in surrogate._exact.factorisation.model.free_RVs] if surrogate else []
    return {name: draws[name] for name in free if name in draws} or draws


def _chain_facts(mixing: Mixing, ess_per_call: float) -> Iterator[Fact]:
    if not math.isnan(mixing.ess):
        yield "ESS per call", f"{ess_per_call:.2g}"
        yield "Smallest ESS", f"{mixing.ess:,.0f} ({mixing.slowest})"
    if not math.isnan(mixing.r_hat):
        yield "Largest R-hat", f"{mixing.r_hat:.3f}"
    yield "Acceptance", f"{mixing.acceptance_rate:.1%}"
    if mixing.n_divergences:
        yield "Divergences", f"{mixing.n_divergences:,}"


def _audit_facts(trace: Any) -> Iterator[Fact]:
    attrs = trace.posterior.attrs
    yield "ESS per call", "does not apply: these draws cost no calls"
    if "audit_verdict" not in attrs:
        yield "Audit", "none"
        return
    figures = (
        "error {audit_error:.2g} nats, weights' ESS {audit_ess:.0f} of {audit_calls}, Pareto k "
        "{audit_pareto_k:.2f}, largest shift of a mean {audit_largest_shift:.2g} sd"
    )
    yield "Audit", ("passed: " if attrs["audit_passed"] else "FAILED: ") + figures.format(**attrs)


def _surrogate_facts(surrogate: Surrogate, mixing: Mixing | None) -> Iterator[Fact]:
    findings, factorisation = surrogate._findings, surrogate._exact.factorisation
    yield (
        "Emulated",
        f"{factorisation.partition.subject}, in {_many(cut.simulator.n_inputs, 'input')}",
    )
    error = f"{surrogate.error:.2g} nats on the last batch" if findings.rounds else "not measured"
    if mixing and not math.isnan(mixing.error):
        error += f", {mixing.error:.2g} at the proposals"
    yield "Surrogate error", error
    shares = ", ".join(f"{mode.share:.1%}" for mode in findings.modes)
    modes = f"{surrogate.n_modes} ({shares})" if surrogate.n_modes > 1 else "1"
    yield "Modes found", f"{modes}, from {_many(findings.n_climbs, 'start')}"


def _failure_facts(surrogate: Surrogate, total: Cost) -> Iterator[Fact]:
    causes = Counter(_first_line(str(call.failure)) for call in surrogate.failures)
    lines = [f"{count} x {cause}" for cause, count in causes.most_common(_MAX_CAUSES)]
    if len(causes) > _MAX_CAUSES:
        lines.append("and others: see surrogate.failures")
    if n_in_chains := (total.failures or 0) - causes.total():
        lines.append(f"{n_in_chains} in the chains: see sample_stats['failed_inputs']")
    if lines:
        yield "Failures", "\n".join(lines)


def _cost_table(costs: Mapping[str, Cost]) -> Table:
    headers = ["Calls", "From store", "Failed", "In the model", "In the sampler"]
    formats = [_count, _count, _count, _duration, _duration]
    shown = [i for i, name in enumerate(Cost._fields) if name != "reused" or costs["total"].reused]
    columns = (Column(headers[i], justify="right") for i in shown)
    table = Table("Phase", *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for phase, cost in costs.items():
        cells = ("" if cost[i] is None else formats[i](cost[i]) for i in shown)
        table.add_row(phase, *cells, style="bold" if phase == "total" else None)
    return table


def _folding() -> Column:
    return Column(overflow="fold")


def _first_line(failure: str) -> str:
    """The cause, without control characters: a solver's output may hold terminal codes."""
    cause = failure.partition("\n")[0][:200]
    return "".join(letter if letter.isprintable() else "?" for letter in cause)


def _many(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _count(number: Any) -> str:
    return f"{number:,}"


def _duration(seconds: Any) -> str:
    for unit, length in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{1000 * seconds:.0f} ms"
