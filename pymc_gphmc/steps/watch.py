"""Warnings about a running chain. They travel as a statistic, the only way out of a worker."""

from dataclasses import dataclass, field

from pymc.stats.convergence import SamplerWarning, WarningType

from pymc_gphmc.posterior.chain import Draw

_REMEDY = (
    "The draws are exact in the long run, but check their ESS and R-hat. For a better surrogate, "
    "explore with a larger max_calls or refine it."
)


@dataclass
class Watch:
    """Follows one chain's draws, and speaks up once about each kind of trouble."""

    n_draws: int = 0
    n_failures: int = 0
    n_stuck: int = 0
    accepted: float = 0.0
    _last: bytes = b""
    _said: set[str] = field(default_factory=set)

    def see(self, draw: Draw) -> SamplerWarning | None:
        position = draw.here.position.tobytes()
        self.n_stuck = self.n_stuck + 1 if position == self._last else 0
        self._last = position
        self.n_draws += 1
        self.accepted += draw.acceptance_rate
        self.n_failures += draw.proposal.failure is not None
        if draw.proposal.failure and self.n_failures in (1, 10, 100, 1000):
            cause = draw.proposal.failure.partition("\n")[0]
            return self._once(
                f"{self.n_failures} failures",
                f"{self.n_failures} of a chain's {self.n_draws} calls failed, the latest at inputs "
                f"{draw.proposal.inputs}: {cause}. The posterior is cut off wherever the simulator "
                "fails; sample_stats['failed_inputs'] holds every such place.",
            )
        if self.n_stuck >= 50:
            return self._once(
                "stuck",
                f"A chain has not moved for {self.n_stuck} draws: the surrogate is poor there, "
                f"far below the true density. {_REMEDY}",
            )
        if self.n_draws >= 50 and self.accepted < 0.4 * self.n_draws:
            rate = self.accepted / self.n_draws
            return self._once(
                "rate", f"The surrogate is poor: a chain accepts {rate:.0%}. {_REMEDY}"
            )
        return None

    def _once(self, topic: str, message: str) -> SamplerWarning | None:
        if topic in self._said:
            return None
        self._said.add(topic)
        return SamplerWarning(WarningType.BAD_ACCEPTANCE, message, "warn")
