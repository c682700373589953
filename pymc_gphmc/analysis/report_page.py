"""The `Report`, and how it is laid out on one screen of a terminal or a notebook."""

import html
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rich.console import Console, Group
from rich.table import Column, Table
from rich.text import Text

from pymc_gphmc.diagnostics.costs import Cost

_WIDTH = 80
_VERDICTS = {  # by whether the draws are ok, and whether there is a misfit
    (True, False): "OK: nothing that is known speaks against these draws.",
    (True, True): "The draws are OK, but THE MODEL DOES NOT FIT ITS DATA.",
    (False, False): "NOT OK: do not rely on these draws yet.",
    (False, True): "NOT OK: do not rely on these draws yet. And the model does not fit its data.",
}


@dataclass(frozen=True)
class Report:
    """The verdict on a trace, what to do next, and the figures behind both.

    Print it, or leave it as the last line of a notebook's cell.

    Attributes
    ----------
    ok : bool
        The verdict: True only if there are no `problems`.
    problems : list of str
        Everything that is known to speak against the draws, each with its remedy. A problem that
        may cause others comes before them.
    misfits : list of str
        The names of the observed variables that the model cannot fit. They are a fault of the
        model and not of the draws, and so do not change `ok`.
    advice : list of str
        What to do next: about misfits, about problems, and then to save calls or time.
    title : str
        Whether the draws are exact, and how many there are.
    facts : dict of str to str
        The printed figures, by their labels.
    ess_per_call : float
        The smallest bulk or tail ESS, divided by all calls, among them those that a store
        answered. It is NaN for approximate draws.
    costs : dict of str to Cost
        Each phase's `calls`, `reused`, `failures`, `model_seconds` and `sampler_seconds`. The
        phase of learning has the key "exploration".
    total : Cost
        The sum of `costs` over the phases.
    invocations : int
        How often the calls ran your function: a loop over subjects runs it many times in each.
    coarse_calls : int
        The calls of a coarse model, which `total` leaves out.
    """

    title: str
    costs: dict[str, Cost]
    total: Cost
    ess_per_call: float
    facts: dict[str, str]
    advice: list[str]
    problems: list[str]
    misfits: list[str]
    invocations: int
    coarse_calls: int

    @property
    def ok(self) -> bool:
        return not self.problems

    def __rich__(self) -> Group:
        return Group(
            Text(_VERDICTS[self.ok, bool(self.misfits)], "bold"),
            Text(self.title),
            Text("What to do next:", "bold"),
            _labelled(("-", sentence) for sentence in self.advice),
            "",
            _labelled(self.facts.items()),
            "",
            _cost_table(self.costs | {"total": self.total}),
        )

    def __repr__(self) -> str:
        page = io.StringIO()
        Console(file=page, width=_WIDTH, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return f'<pre style="line-height: 1.3">{html.escape(repr(self))}</pre>'


def _labelled(rows: Iterable[tuple[str, str]]) -> Table:
    """Return a grid of labels, each beside a text that wraps."""
    grid = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for row in rows:
        grid.add_row(*map(Text, row))  # rich would read a plain string such as "x[i]" as markup.
    return grid


def _cost_table(costs: Mapping[str, Cost]) -> Table:
    """Return a table with a row for each phase. The store's column is shown only if it was used."""
    headers = ["Calls", "From store", "Failed", "Simulator's time", "Sampler's time"]
    formats = [_count, _count, _count, _duration, _duration]
    shown = [i for i, name in enumerate(Cost._fields) if name != "reused" or costs["total"].reused]
    columns = (Column(headers[i], justify="right") for i in shown)
    table = Table("Phase", *columns, box=None, pad_edge=False)
    for phase, cost in costs.items():
        cells = ("" if cost[i] is None else formats[i](cost[i]) for i in shown)
        table.add_row(phase.replace("exploration", "learning"), *cells)
    return table


def _count(number: Any) -> str:
    return f"{number:,}"


def _duration(seconds: Any) -> str:
    for unit, length in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{1000 * seconds:.0f} ms"
