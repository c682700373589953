"""Attach the runs made so far to an error that ends an exploration, so that none is lost."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pymc_gphmc.execution.call import Simulator
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.runs.run import Run
from pymc_gphmc.runs.store.dataset import dataset_of


@contextmanager
def attaching_runs_to_errors(evaluator: Evaluator) -> Iterator[None]:
    """Attach the runs that are made within this block to any error that ends the block."""
    runs: list[Run] = []
    with evaluator.watching(runs.append):
        try:
            yield
        except BaseException as error:
            attach_runs(error, runs, evaluator.simulator)
            raise


def attach_runs(error: BaseException, runs: Sequence[Run], simulator: Simulator) -> None:
    """Set the attribute `runs` of `error` to a dataset of `runs`, which ``runs=`` accepts."""
    if runs:
        table = dataset_of(runs, simulator.names, simulator.name, simulator.n_inputs)
        vars(error)["runs"] = table
        error.add_note(
            f"The {len(runs)} calls so far are in this error's attribute `runs`, which explore "
            "takes as runs=. If it was not caught, an interactive session has it as sys.last_value."
        )
