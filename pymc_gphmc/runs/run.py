"""The record of what a simulator did."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pymc_gphmc.common.types import Array

SENTINEL = -1e15
"""A log-likelihood at or below this is a solver's way of saying that it failed."""

GIVEN, COARSE = "given", "coarse"
"""The phases of a run from a user's table, and of a corrected run of a coarse model."""

RETRACTED = "retracted"
"""The phase of a result that was told to a campaign, and then taken back or replaced."""

EMULATED = "emulated"
"""The phase of a run that stands for a call which was not made."""


@dataclass(frozen=True)
class Run:
    """What the simulator answered at one input.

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
        The part of the run that asked for this call.
    replayed : bool
        Whether the answer came from a store, and so was not paid for now.
    """

    inputs: Array
    outputs: Array | None
    shapes: tuple[tuple[int, ...], ...]
    jacobian: Array | None
    failure: str | None
    seconds: float
    phase: str
    replayed: bool = False

    @property
    def is_real(self) -> bool:
        return self.phase != COARSE

    @property
    def is_full_precision(self) -> bool:
        """Whether its outputs are the simulator's own, to the last digit."""
        return self.phase not in (GIVEN, COARSE)

    @property
    def has_crashed(self) -> bool:
        """Whether it failed by accident. A -inf or a sentinel says "impossible" on purpose."""
        return self.failure is not None and not self.failure.startswith(("-inf", "sentinel"))

    @property
    def is_lost(self) -> bool:
        """Whether it crashed elsewhere, where a node or the queue may have been to blame."""
        return self.has_crashed and not self.is_full_precision

    @property
    def finite_jacobian(self) -> Array | None:
        is_finite = self.jacobian is not None and np.isfinite(self.jacobian).all()
        return self.jacobian if is_finite else None


class Runs(tuple[Run, ...]):
    """A table of runs, from which everything is learnt. Rows are only ever added at its end."""

    @property
    def inputs(self) -> Array:
        return np.array([run.inputs for run in self])

    @property
    def outputs(self) -> Array:
        """Of runs that did not fail."""
        return np.array([run.outputs for run in self])

    @property
    def failures(self) -> "Runs":
        return Runs(run for run in self if run.failure)

    def take(self, rows: Iterable[int]) -> "Runs":
        return Runs(self[row] for row in rows)


def failure_cause(outputs: Array) -> str | None:
    """Name what may make `outputs` a failure. Only the model's density can say whether it does."""
    if math.sqrt(np.vdot(outputs, outputs)) < -SENTINEL / 2:  # The usual case, in one pass.
        return None
    if np.isnan(outputs).any():
        return "NaN"
    if np.isinf(outputs).any():
        return "-inf" if outputs.min() == -np.inf else "inf"
    return f"sentinel {outputs.min():.3g}" if outputs.min() <= SENTINEL else None
