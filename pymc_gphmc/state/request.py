"""The calls that the loop asks for, each with its reason."""

from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from pymc_gphmc.common.types import Array
from pymc_gphmc.posterior.evaluations import Evaluations


class Role(IntEnum):
    """Why a call was asked for. A number from 0 up, in its place, is that of an anchor."""

    SCREEN = -1  # a draw from the prior
    BLOCKS = -2  # a probe for them
    GRADIENT = -3  # a test of it
    REPEAT = -4
    TYPICAL = -5  # a draw from q
    TAIL = -6  # a point sought out in q's tails, or on the way to it


class Request(NamedTuple):
    """Positions (B, D) to call at, and the `Role` (B,) of each."""

    positions: Array
    roles: Array

    @classmethod
    def of(cls, positions: Array, role: int) -> Self:
        return cls(positions, np.full(len(positions), role))

    @classmethod
    def joined(cls, *parts: "Request") -> Self:
        rows = [row for part in parts for row in zip(*part, strict=True)]
        return cls(np.array([row[0] for row in rows]), np.array([row[1] for row in rows], int))

    @property
    def size(self) -> int:
        return len(self.roles)

    @property
    def phases(self) -> list[str]:
        """Under which each run is recorded."""
        names = {Role.REPEAT: "check", Role.TYPICAL: "explore", Role.TAIL: "explore"}
        return [names.get(role, "search") for role in self.roles]

    def rows(self, index: Array | slice) -> "Request":
        return Request(self.positions[index], self.roles[index])

    def answers(self, evaluations: Evaluations, *roles: int) -> Evaluations:
        """Those of `evaluations` that were asked for in one of these `roles`, in order."""
        known = {each.position.tobytes(): each for each in evaluations}
        keys = (row.tobytes() for row in self.positions[np.isin(self.roles, roles)])
        return Evaluations(known[key] for key in keys if key in known)

    def tests(self, evaluations: Evaluations) -> tuple[Evaluations, Array]:
        """The answers to the calls that q chose, and a mask of those that were its plain draws.

        A job that was lost says nothing of q, and is left out.
        """
        typical, tail = (
            [e for e in self.answers(evaluations, role) if not (e.run and e.run.is_lost)]
            for role in (Role.TYPICAL, Role.TAIL)
        )
        answers = Evaluations([*typical, *tail])
        return answers, np.arange(len(answers)) < len(typical)
