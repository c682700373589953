"""The state that the exploration loop carries from one round to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.blocks import Block
from pymc_gphmc.emulator.subspace import MAX_DENSE, MAX_EFFICIENT
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.state.local_search import LocalSearch
from pymc_gphmc.state.request import Request
from pymc_gphmc.state.validation import Validation


class SearchStatus(NamedTuple):
    """How many starts the search followed to their end, and whether that was enough."""

    n_starts: int  # This is 0 if the search used tempering instead of local searches.
    is_cut_short: bool  # The search is unfinished, or too narrow to rule out another mode.
    is_finding_modes: bool  # The modes found so far call for more starts than were made.
    is_unscreened: bool = False  # Tempering relied on runs that leave out part of the prior.

    @property
    def is_complete(self) -> bool:
        return not (self.is_cut_short or self.is_finding_modes or self.is_unscreened)

    @property
    def was_tempered(self) -> bool:
        return not self.n_starts


NOT_BEGUN = SearchStatus(0, is_cut_short=True, is_finding_modes=False)


@dataclass(frozen=True, kw_only=True)
class LoopState:
    """What an exploration has learnt so far, and what it cost. The defaults are a fresh start.

    Attributes
    ----------
    evaluations : Evaluations
        The runs that have been seen. Emulators refer to their rows, so new ones come last.
    request : Request
        The calls that are awaited.
    searches : sequence of LocalSearch
        Every local search, in the order of their starts.
    search_status : SearchStatus
        Whether the search has been wide enough.
    q : SurrogatePosterior or None
        The surrogate posterior, once there is somewhere to put walkers.
    validations : sequence of Validation
        The record of q's predictions, each made before its call.
    is_tested : bool
        Whether the last validation still holds for q, which has since learnt from that batch.
    probes : Evaluations
        The base run, and then the calls that vary its inputs in order to find blocks.
    blocks : sequence of Block, or None
        The groups of outputs that read only a few inputs. None until it is known whether
        there are any.
    gradient_fault, randomness : str or None
        The evidence, if the simulator's gradient was dropped or a repeated call disagreed.
    may_call : bool
        False if the runs are made elsewhere, as in a campaign.
    n_batches : int
        How many of a campaign's batches `n_calls` covers.
    """

    evaluations: Evaluations = field(default_factory=Evaluations)
    request: Request = field(default_factory=Request.joined)
    searches: Sequence[LocalSearch] = ()
    search_status: SearchStatus = NOT_BEGUN
    q: SurrogatePosterior | None = None
    validations: Sequence[Validation] = ()
    is_tested: bool = False
    probes: Evaluations = field(default_factory=Evaluations)
    blocks: Sequence[Block] | None = None
    uses_jacobian: bool = False
    uses_coarse: bool = False
    gradient_fault: str | None = None
    randomness: str | None = None
    n_calls: int = 0
    n_coarse_calls: int = 0
    seconds: float = 0.0
    may_call: bool = True
    n_batches: int = 0

    @property
    def best(self) -> float:
        """Return the highest log density that a call has found."""
        return float(self.evaluations.real.logp.max(initial=-np.inf))

    @property
    def is_untempered(self) -> bool:
        """Return whether q exists and has reached beta = 1."""
        return self.q is not None and self.q.density.beta == 1

    @property
    def is_field(self) -> bool:
        """Return whether there are too many inputs for one GP, and no blocks are known."""
        good = self.evaluations.good
        return (
            bool(good)
            and not self.blocks
            and min(good[0].inputs.size, good[0].position.size) > MAX_DENSE
        )

    @property
    def is_too_wide(self) -> bool:
        """Return whether q is one GP in so many inputs that a poor fit will not recover."""
        if self.q is None or self.q.density.emulator.structure:
            return False
        return min(self.q.modes[0].size, self.evaluations[0].inputs.size) > MAX_EFFICIENT

    def held_out_errors(self, n_rounds: int | None = None) -> Array:
        """Return log p - log q for each evaluation, as it was predicted before the call.

        The errors of each of the last `n_rounds` validations are taken from their median. An
        evaluation that was no plain draw in one of those gets -inf.
        """
        errors: dict[float, float] = {}
        for each in self.validations[::-1][:n_rounds]:
            if (rows := each.is_typical & np.isfinite(each.residuals)).any():
                residuals = each.residuals[rows] - np.median(each.residuals[rows])
                errors |= zip(each.actual[rows], residuals, strict=True)
        return np.array([errors.get(each.logp, -np.inf) for each in self.evaluations])

    @property
    def n_outputs(self) -> int:
        """Return the number of the simulator's outputs, which is known once a call has worked."""
        return self.evaluations.good[0].outputs.size
