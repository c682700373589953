"""The state that a step keeps in order to check only some of its proposals."""

from copy import deepcopy
from numbers import Real
from typing import Any

import numpy as np

from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.arguments import independent_rng
from pymc_gphmc.common.messages import printable, warn
from pymc_gphmc.common.types import Array, Seed
from pymc_gphmc.diagnostics.calibration import calibrate, calibration_batch
from pymc_gphmc.posterior.true_density import TrueDensity
from pymc_gphmc.sampling.moves import Draw
from pymc_gphmc.sampling.tolerance import EstimatedDensity, Tally
from pymc_gphmc.state.serialisation import surrogate_digest

_LARGEST_BATCH = 1024  # proposals that are evaluated together


class Tolerance:
    """A step's tolerance, with the density and the error bound that follow from it.

    With a `value` of zero, every proposal is checked.

    Attributes
    ----------
    density : TrueDensity or EstimatedDensity
        The density with which chains evaluate their proposals.
    n_parallel : int
        How many proposals are evaluated together, as one batch.
    name : str
        The key of the surrogate and its checking rule, in a store.
    tally : Tally
        The truncation errors of the calibration's checks and of the current chain's.
    """

    def __init__(self, value: Any, rng: Seed) -> None:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (value is None or (is_number and 0 <= value < 1)):
            raise ValueError(
                f"tolerance must be a probability below 1, such as 0.01 for 1%, not {value!r}."
            )
        self.value = float(value or 0)
        self._seed = int(independent_rng(deepcopy(rng)).integers(2**62))

    @property
    def stats(self) -> dict[str, float]:
        """Return the tolerance and the error bound as statistics, if there is a tolerance."""
        return {"tolerance": self.value, "error_bound": self.tally.bound} if self.value else {}

    def adopt(self, surrogate: Surrogate, free: Array) -> None:
        """Calibrate the checking rule on a batch of calls, which join the surrogate's runs."""
        exploration = surrogate.exploration
        true_density = surrogate.true_density
        self.density: TrueDensity | EstimatedDensity = true_density
        self.n_parallel = true_density.evaluator.n_parallel
        self.name = surrogate_digest(exploration)
        self.tally = self._first_tally = Tally(0, 0, 0)
        rng = np.random.default_rng(self._seed)
        if not (self.value and (batch := calibration_batch(exploration, self.value, rng))):
            return
        self.name += f" tolerance {self.value} {self._seed}"
        checks = true_density.with_plan(self.name, {})(batch)
        surrogate.exploration = exploration.extended(checks)
        if found := calibrate(exploration, checks, self.value, is_alone=bool(free.all())):
            checking, self._first_tally = found
            self.density = EstimatedDensity(true_density, checking, free)
            # Batches are long enough for their few checks to fill the workers.
            self.n_parallel = max(
                1, min(int((self.n_parallel - 1) / checking.least / 2), _LARGEST_BATCH)
            )
            if names := true_density.factorisation.quantities_needing_calls:
                warn(
                    f"The emulator cannot give {printable(', '.join(names))}, so PyMC calls the "
                    "simulator to record it at every draw, and the tolerance saves nothing. Leave "
                    "it out with pm.sample(var_names=...)."
                )

    def start_chain(self) -> None:
        self.tally = self._first_tally

    def see(self, draw: Draw) -> Draw:
        """Tally the draw's proposal, and return the draw with its true `surrogate_error`.

        The chain saw only the estimate of p. The true error is NaN if the proposal was not checked.
        """
        if isinstance(self.density, TrueDensity):
            return draw
        self.tally, logp = self.density.tallied(self.tally, draw.proposal)
        return draw._replace(surrogate_error=logp - float(draw.move.logp))
