"""A campaign's rounds: its present status, and the batch that comes next."""

from functools import cached_property
from typing import Any

import numpy as np

from pymc_gphmc.api.campaign.asked_runs import AskedBatch, AskedRuns
from pymc_gphmc.api.campaign.exact_batches import walkers_for
from pymc_gphmc.api.campaign.status import CampaignStatus
from pymc_gphmc.api.explorer import Coarse, explore_coarse
from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.learning.loop import Loop
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.runs.store.journal import Plan
from pymc_gphmc.runs.store.store import Store
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.request import Role


class Rounds:
    """The rounds of the campaign in a `store`, whoever makes their runs.

    `called` is the factorisation whose simulator makes them. `point` and `trace` are the two forms
    of `initvals`.
    """

    def __init__(
        self,
        store: Store,
        called: Factorisation,
        seed: int,
        starts: int | None,
        point: Any,
        trace: Any,
    ) -> None:
        self.store = store
        self.called = called
        self._seed = seed
        self._starts = starts
        self._point = point
        self._trace = trace
        self._last_status: CampaignStatus | None = None
        self._reported_misfits: set[str] = set()

    def asked(self) -> AskedRuns:
        return AskedRuns(self.store, self.called.simulator.n_inputs)

    def status(self, *, omits_trailing_exact: bool = True) -> CampaignStatus:
        """Return the current status, which is reused for as long as the store is unchanged."""
        n_inputs = self.called.simulator.n_inputs
        asked = AskedRuns(self.store, n_inputs, omits_trailing_exact=omits_trailing_exact)
        status = CampaignStatus(asked, self.called, self._loop, lambda: self._coarse)
        if self._last_status is None or self._last_status.name != status.name:
            self._last_status = status
        return self._last_status

    def ask(
        self,
        n: int,
        *,
        exact: bool = False,
        labels: bool = False,
        status: CampaignStatus | None = None,
    ) -> tuple[Array, Array]:
        """Record a batch of `n` new runs, and return their numbers and their inputs.

        A `status` that is at hand is used although more runs may since have been told.
        """
        while True:
            asked = self.asked()
            if not (status and len(status.asked.batches) == len(asked.batches)):
                status = self.status(omits_trailing_exact=exact)
            self.warn_of_misfits(status)
            rng = np.random.default_rng([self._seed, len(asked.batches)])
            walkers: Plan = {}
            if exact:
                positions, walkers = walkers_for(status.finalised, asked, n, rng)
                roles = np.full(n, Role.TAIL)
                if status.verdict != "done":
                    warn(status.early_exact_warning)
            else:
                positions, roles = status.next_batch(n, rng)
            inputs = self.called.before(positions)[0]
            outcome = {"error": status.error, "verdict": status.verdict}
            results = status.asked.results_name
            if asked.record(
                AskedBatch(inputs, positions, roles, results, outcome, walkers, labels)
            ):
                return len(asked.inputs) + np.arange(len(inputs)), inputs

    def warn_of_misfits(self, status: CampaignStatus) -> None:
        """Warn of each misfit, once for each series of data."""
        for misfit in status.misfits:
            if misfit.name not in self._reported_misfits:
                self._reported_misfits.add(misfit.name)
                warn(misfit)

    @cached_property
    def _loop(self) -> Loop:
        """Return the loop for the model as it is learnt: by its log-likelihood, if stochastic."""
        learnt = self.called
        if learnt.simulator.is_stochastic:
            learnt = Factorisation(learnt.model, initvals=self._point).compile()
        prior = Prior.of(learnt, np.random.default_rng(self._seed), self._trace)
        return Loop(prior, self._seed, starts=self._starts)

    @cached_property
    def _coarse(self) -> Coarse:
        return explore_coarse(self._loop)
