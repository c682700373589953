"""A run's account on one page, for a terminal or a notebook."""

import html
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Column, Table
from rich.text import Text

from pymc_gphmc.diagnostics.costs import Cost

_WIDTH = 80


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
    problems : list of str
        All that is known to speak against the draws, each with its remedy, root causes first.
    misfits : list of str
        The observed variables that the model cannot fit. They are no fault of the draws.
    advice : list of str
        What to do next: about misfits, about problems, and then to save calls or time.
    invocations : int
        How often the calls ran the function: a loop over subjects runs it many times in each.
    coarse_calls : int
        Calls of a coarse model, which `total` leaves out.
    ok : bool
        True only if there are no problems.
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


def _count(number: Any) -> str:
    return f"{number:,}"


def _duration(seconds: Any) -> str:
    for unit, length in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{1000 * seconds:.0f} ms"
