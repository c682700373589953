"""The record of one call of a simulator, and a table of such records."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.runs.names import Shape

SENTINEL = -1e15
"""A log-likelihood at or below this is a solver's way of saying that it failed."""

GIVEN = "given"
COARSE = "coarse"
"""The phases of a run from a user's table, and of a corrected run of a coarse model."""

RETRACTED = "retracted"
"""The phase of a result that was told to a campaign, and then taken back or replaced."""

EMULATED = "emulated"
"""The phase of a run that holds the emulator's outputs, in place of a call that was not made."""


@dataclass(frozen=True)
class Run:
    """The record of one call: its inputs, and its outputs or its failure.

    Attributes
    ----------
    inputs : ndarray of shape (d,)
    outputs : ndarray of shape (m,) or None
        All outputs, flattened and joined; None if the call failed.
    shapes : tuple of tuple of int
        The shape of each output; empty if the call failed.
    jacobian : ndarray of shape (m, d) or None
        As the simulator returned it, if asked for: it need not be finite.
    failure : str or None
        A short cause on the first line, then the traceback if there is one.
    seconds : float
        Wall time inside the simulator.
    phase : str
        The purpose of the call, such as "search" or "sample".
    replayed : bool
        Whether the answer came from a store, and so was not paid for now.
    """

    inputs: Array
    outputs: Array | None
    shapes: tuple[Shape, ...]
    jacobian: Array | None
    failure: str | None
    seconds: float
    phase: str
    replayed: bool = False

    @property
    def is_real(self) -> bool:
        """Whether the run comes from the simulator itself, and not from a coarse model."""
        return self.phase != COARSE

    @property
    def is_full_precision(self) -> bool:
        """Whether the outputs are the simulator's own to the last digit, unlike a table's."""
        return self.phase not in (GIVEN, COARSE)

    @property
    def has_crashed(self) -> bool:
        """Whether the call failed by accident. A -inf or a sentinel is a deliberate failure."""
        return self.failure is not None and not self.failure.startswith(("-inf", "sentinel"))

    @property
    def has_failed_elsewhere(self) -> bool:
        """Whether the call crashed outside this package, perhaps through a node or a queue."""
        return self.has_crashed and not self.is_full_precision

    @property
    def finite_jacobian(self) -> Array | None:
        """The Jacobian if there is one and all of it is finite, or else None."""
        is_finite = self.jacobian is not None and np.isfinite(self.jacobian).all()
        return self.jacobian if is_finite else None


class Runs(tuple[Run, ...]):
    """A table of runs, from which everything is learnt. Rows are only ever added at its end."""

    @classmethod
    def of(cls, inputs: Array, outputs: Array) -> "Runs":
        """Return runs that hold these `inputs` (n, d) and `outputs` (n, m), and nothing else."""
        return cls(
            Run(*pair, (), None, None, 0.0, GIVEN) for pair in zip(inputs, outputs, strict=True)
        )

    @property
    def inputs(self) -> Array:
        return np.array([run.inputs for run in self])

    @property
    def outputs(self) -> Array:
        """The outputs, of shape (n, m). The table must hold no failed run."""
        return np.array([run.outputs for run in self])

    @property
    def failures(self) -> "Runs":
        return Runs(run for run in self if run.failure)

    def take(self, rows: Iterable[int]) -> "Runs":
        return Runs(self[row] for row in rows)


def flat(arrays: Iterable[Array]) -> Array:
    """Return the arrays flattened and joined into one new float64 vector."""
    return np.concatenate([np.empty(0), *arrays], axis=None, dtype=np.float64)


def failure_cause(outputs: Array) -> str | None:
    """Return a short cause, such as "NaN", if `outputs` may be a failure, or else None.

    Only the model's density can decide, since the model may never read the bad output.
    """
    if math.sqrt(np.vdot(outputs, outputs)) < -SENTINEL / 2:  # The usual case takes one pass.
        return None
    if np.isnan(outputs).any():
        return "NaN"
    if np.isinf(outputs).any():
        return "-inf" if outputs.min() == -np.inf else "inf"
    return f"sentinel {outputs.min():.3g}" if outputs.min() <= SENTINEL else None
