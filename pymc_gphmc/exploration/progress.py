"""The progress bar shown while exploring."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from pymc_gphmc.exploration.rounds import Round
from pymc_gphmc.search.ledger import Ledger


@dataclass(frozen=True)
class Display:
    progress: Progress
    task: TaskID

    def show_calls(self, ledger: Ledger) -> None:
        self.progress.update(self.task, completed=ledger.n_calls, best=ledger.best)

    def show_round(self, latest: Round) -> None:
        self.progress.update(self.task, description="Exploring", error=f"{latest.error:.2g}")


@contextmanager
def display(max_calls: int | None, *, visible: bool) -> Iterator[Display]:
    figures = (
        "{task.completed} calls, best log density {task.fields[best]:.1f}, "
        "surrogate error {task.fields[error]}"
    )
    columns = "{task.description}", BarColumn(20), TextColumn(figures), TimeElapsedColumn()
    with Progress(*columns, disable=not visible) as progress:
        task = progress.add_task("Searching", total=max_calls, best=-math.inf, error="unknown")
        yield Display(progress, task)
        progress.update(task, description="Explored", total=progress.tasks[task].completed)
