"""A batch of calls that the loop asks for, each with its reason."""

from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.evaluations import Evaluations


class Role(IntEnum):
    """Why a call was asked for.

    The members are negative, because a role of 0 or more is the index of the local search that
    asked for the call.
    """

    SCREEN = -1  # a draw from the prior, a hint or an initial point
    BLOCKS = -2  # a probe of which outputs read which inputs
    GRADIENT = -3  # a test of the simulator's gradient
    REPEAT = -4  # a repeated call, to test that the simulator is deterministic
    TYPICAL = -5  # a draw from q
    TAIL = -6  # a point from the acquisition rule, or a draw from a tempered q


class Request(NamedTuple):
    """A batch of positions (B, D) at which to call, and the `Role` (B,) of each."""

    positions: Array
    roles: Array

    @classmethod
    def of(cls, positions: Array, role: int) -> Self:
        """Return a request for `positions` that all have the same role."""
        return cls(positions, np.full(len(positions), role))

    @classmethod
    def joined(cls, *parts: "Request") -> Self:
        """Return the concatenation of `parts`, which is an empty request if there are none."""
        rows = [row for part in parts for row in zip(*part, strict=True)]
        return cls(np.array([row[0] for row in rows]), np.array([row[1] for row in rows], int))

    @property
    def size(self) -> int:
        return len(self.roles)

    @property
    def phases(self) -> list[str]:
        """Return the name of the phase under which each run is recorded."""
        names = {Role.REPEAT: "check", Role.TYPICAL: "explore", Role.TAIL: "explore"}
        return [names.get(role, "search") for role in self.roles]

    def rows(self, index: Array | slice) -> "Request":
        return Request(self.positions[index], self.roles[index])

    def answers(self, evaluations: Evaluations, *roles: int) -> Evaluations:
        """Return the `evaluations` requested in one of these `roles`, in the order requested."""
        known = {each.position.tobytes(): each for each in evaluations}
        keys = (row.tobytes() for row in self.positions[np.isin(self.roles, roles)])
        return Evaluations(known[key] for key in keys if key in known)

    def tests(self, evaluations: Evaluations) -> tuple[Evaluations, Array]:
        """Return the evaluations at the points that q chose, and a mask of its plain draws.

        A lost call says nothing about q, and is left out.
        """
        typical, tail = (
            [
                e
                for e in self.answers(evaluations, role)
                if not (e.run and e.run.has_failed_elsewhere)
            ]
            for role in (Role.TYPICAL, Role.TAIL)
        )
        answers = Evaluations([*typical, *tail])
        return answers, np.arange(len(answers)) < len(typical)
