"""Attach the runs made so far to an error that ends an exploration, so that none is lost."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pymc_gphmc.execution.call import Simulator
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.runs.run import Run
from pymc_gphmc.runs.store.dataset import dataset_of


@contextmanager
def attaching_runs_to_errors(evaluator: Evaluator) -> Iterator[None]:
    """Any error that ends this block holds the calls that were made within it."""
    with evaluator.recording() as paid:
        try:
            yield
        except BaseException as error:
            attach_runs(error, paid, evaluator.simulator)
            raise


def attach_runs(error: BaseException, runs: Sequence[Run], simulator: Simulator) -> None:
    """Give `error` the `runs` that were paid for before it, in a form that ``runs=`` takes."""
    if runs:
        table = dataset_of(runs, simulator.names, simulator.name, simulator.n_inputs)
        vars(error)["runs"] = table
        error.add_note(
            f"The {len(runs)} calls so far are in this error's attribute `runs`, which explore "
            "takes as runs=. If it was not caught, an interactive session has it as sys.last_value."
        )
