"""Warnings about a running chain.

A warning travels as a sampler statistic, since that is the only way out of a worker process.
"""

import shutil
import tempfile
from multiprocessing.util import Finalize
from pathlib import Path

import numpy as np
from pymc.stats.convergence import SamplerWarning, WarningType

from pymc_gphmc.common.hashes import digest
from pymc_gphmc.diagnostics import verdict
from pymc_gphmc.diagnostics.verdict import Finding
from pymc_gphmc.sampling.moves import Draw
from pymc_gphmc.state.exploration import Exploration


class ChainMonitor:
    """A monitor of one chain at a time, which reports each finding once for each `pm.sample`.

    Chains in other processes share nothing but files, so a chain claims a finding by making a file.
    """

    def __init__(self, exploration: Exploration) -> None:
        self._exploration = exploration
        self._names = exploration.factorisation.simulator.names
        self._reported = {finding.topic for finding in verdict.of_exploration(exploration)}
        self._folder = Path(tempfile.mkdtemp(prefix="pymc_gphmc-"))
        Finalize(self, shutil.rmtree, (self._folder, True), exitpriority=0)

    def start_chain(self, rng: np.random.Generator) -> None:
        self._entropy = getattr(
            rng.bit_generator.seed_seq, "entropy", None
        )  # the same in all chains
        self._lp: list[float] = []
        self._errors: list[float] = []

    def see(self, draw: Draw, findings: list[Finding], *, is_tuning: bool) -> SamplerWarning | None:
        """Record a draw, and return a warning of the first finding that is new, or None.

        Draws during tuning are not recorded. Tuning tries one move and then another, which would
        look like a chain that sticks and then drifts.
        """
        if not is_tuning:
            self._lp.append(draw.here.logp)
            self._errors.append(draw.surrogate_error)
        n = len(self._lp)
        if (run := draw.proposal.run) and run.failure:
            where = verdict.example(run, self._names)
            findings.append(verdict.failing("A chain's calls", run.has_crashed, where))
        if n and n % max(verdict.STUCK, 10 ** (len(str(n)) - 2)) == 0:
            findings += verdict.of_chains(
                np.array([self._lp]), np.array([self._errors]), self._exploration
            )
        new = next(filter(self._claim, findings), None)
        return new and SamplerWarning(WarningType.BAD_ACCEPTANCE, str(new), "warn")

    def _claim(self, finding: Finding) -> bool:
        """Return whether this chain is the first to report `finding`, and claim it if so."""
        if finding.topic in self._reported:
            return False
        try:
            (self._folder / digest(str(self._entropy), finding.topic)).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True
