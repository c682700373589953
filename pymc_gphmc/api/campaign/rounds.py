"""A campaign's rounds: its present status, and the batch that comes next."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pymc_gphmc.api.campaign.asked_runs import AskedBatch, AskedRuns
from pymc_gphmc.api.campaign.chain_status import ChainStatus
from pymc_gphmc.api.campaign.chains import Chains
from pymc_gphmc.api.campaign.exact_batches import walkers_for
from pymc_gphmc.api.campaign.status import CampaignStatus
from pymc_gphmc.api.campaign.stepping import first_settings, next_steps
from pymc_gphmc.api.explorer import Coarse, explore_coarse
from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.learning.loop import Loop
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.runs.store.journal import Plan
from pymc_gphmc.runs.store.store import Store
from pymc_gphmc.sampling.moves import RasmussenMove
from pymc_gphmc.sampling.proposer import Proposer
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.prior import Prior
from pymc_gphmc.state.request import Role
from pymc_gphmc.state.serialisation import deserialise

Status = CampaignStatus | ChainStatus


@dataclass
class Rounds:
    """The rounds of the campaign in a `store`, whoever makes their runs.

    `called` is the factorisation whose simulator makes them. `point` and `trace` are the two forms
    of `initvals`.
    """

    store: Store
    called: Factorisation
    seed: int
    starts: int | None
    point: Any
    trace: Any

    def __post_init__(self) -> None:
        self._batches: list[AskedBatch] = []
        self._last: tuple[Any, Status] | None = None
        self._fixed: dict[str, tuple[Exploration, RasmussenMove] | None] = {}
        self._reported_misfits: set[str] = set()

    def asked(self) -> AskedRuns:
        asked = AskedRuns.read(self.store, self._batches)
        self._batches = asked.batches
        return asked

    def status(self, asked: AskedRuns | None = None, *, learns_all: bool = False) -> Status:
        """Return the status after the runs that were `asked` for, by default as they are now.

        It is reused for as long as the store is unchanged. Exact batches that came last are
        learnt from only with `learns_all`. Nothing is learnt while the members' chains go on.
        """
        asked = asked or self.asked()
        settings = asked.batches[-1].chains if asked.batches else {}
        status: Status
        if chains := settings and self._chains(asked, settings):
            status = ChainStatus(chains)
        else:
            asked = asked if learns_all else asked.without_trailing_exact()
            status = CampaignStatus(asked, self.called, self._loop, lambda: self._coarse)
        name = asked.results_name, len(asked.batches), asked.pending.tolist()
        if self._last is None or self._last[0] != name:
            self._last = name, status
        return self._last[1]

    def ask(
        self, n: int, *, exact: bool = False, labels: bool = False, status: Status | None = None
    ) -> tuple[Array, Array]:
        """Record a batch of `n` new runs, and return their numbers and their inputs.

        A `status` that is at hand is used although more runs may since have been told.
        """
        while True:
            asked = self.asked()
            if not (status and len(status.asked.batches) == len(asked.batches)):
                status = self.status(asked, learns_all=not exact)
            self.warn_of_misfits(status)
            rng = np.random.default_rng([self.seed, len(asked.batches)])
            roles = np.full(n, Role.TAIL)
            walkers: Plan = {}
            steps: Plan = {}
            if isinstance(status, ChainStatus):
                positions, steps = next_steps(status.chains, n, rng)
                if exact and n > 2 * status.n_members:
                    warn(
                        f"The campaign has {status.n_members} members, so most of these {n:,} runs "
                        "will go unused. Give up on them, and ask for rounds of the usual size."
                    )
            elif exact:
                positions, walkers = walkers_for(status.finalised, asked, n, rng)
                if status.verdict != "done":
                    warn(status.early_exact_warning)
            elif status.verdict == "sampling":
                width = max(n, len(asked.batches[-1].inputs) * (not asked.batches[-1].walkers))
                settings = first_settings(status.exploration, status.key, width, rng)
                chains = self._chains(asked, settings)
                assert chains is not None
                positions, steps = next_steps(chains, n, rng)
            else:
                positions, roles = status.next_batch(n, rng)
            inputs = self.called.before(positions)[0]
            results = status.asked.results_name
            if asked.record(
                AskedBatch(
                    inputs, positions, roles, results, status.outcome, walkers, labels, steps
                )
            ):
                return len(asked.inputs) + np.arange(len(inputs)), inputs

    def warn_of_misfits(self, status: Status) -> None:
        """Warn of each misfit, once for each series of data."""
        for misfit in status.misfits:
            if misfit.name not in self._reported_misfits:
                self._reported_misfits.add(misfit.name)
                warn(misfit)

    def _chains(self, asked: AskedRuns, settings: Plan) -> Chains | None:
        """Return the chains that have these `settings`, or None if they are of another model."""
        if (key := settings["key"]) not in self._fixed:
            self._fixed[key] = self._fixed_surrogate(key)
        return (fixed := self._fixed[key]) and Chains(asked, *fixed, settings)

    def _fixed_surrogate(self, key: str) -> tuple[Exploration, RasmussenMove] | None:
        """Return the exploration that the store has under `key`, and the chains' move on it."""
        file = self.called.key in key and self.store.journal.surrogate(key)
        state = file and deserialise(file, self.called, f"A surrogate in {self.store.path}")
        if not state:
            return None
        fixed = Exploration(**vars(state))
        proposer = Proposer.tuned(fixed.q, fixed.error, fixed.acceptance, moves_all=True)
        return fixed, RasmussenMove(proposer, np.ones(self.called.layout.size, bool))

    @cached_property
    def _loop(self) -> Loop:
        """Return the loop for the model as it is learnt: by its log-likelihood, if stochastic."""
        learnt = self.called
        if learnt.simulator.is_stochastic:
            learnt = Factorisation(learnt.model, initvals=self.point).compile()
        prior = Prior.of(learnt, np.random.default_rng(self.seed), self.trace)
        return Loop(prior, self.seed, starts=self.starts)

    @cached_property
    def _coarse(self) -> Coarse:
        return explore_coarse(self._loop)
