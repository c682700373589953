"""What `explore` returns, and all that a user can do with it."""

import warnings
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pymc as pm

from pymc_gphmc._arguments import count, own_stream
from pymc_gphmc._types import FilePath, GPHMCWarning, Seed
from pymc_gphmc.diagnostics.audit import MIN_AUDIT, Audit, run_audit
from pymc_gphmc.diagnostics.evidence import Evidence, check_proper, log_evidence
from pymc_gphmc.exploration import archive, matching
from pymc_gphmc.exploration.announcement import announce
from pymc_gphmc.exploration.draws import surrogate_draws
from pymc_gphmc.exploration.findings import Findings, find, refine
from pymc_gphmc.io.replay import open_evaluator, reopen_evaluator
from pymc_gphmc.model.factorisation import Emulate, Factorisation
from pymc_gphmc.model.trace import surrogate_trace
from pymc_gphmc.posterior.exact import ExactDensity
from pymc_gphmc.simulator.runs import Run


class Surrogate:
    """What `explore` learnt: pass it to `GPHMC` for exact draws, or `sample` it for free ones.

    Attributes
    ----------
    last_audit : Audit or None
        The latest check of this surrogate against fresh calls.
    """

    def __init__(
        self, findings: Findings, exact: ExactDensity, *, is_verified: bool = True
    ) -> None:
        self._findings, self._exact, self._is_verified = findings, exact, is_verified
        self.last_audit: Audit | None = None

    def __repr__(self) -> str:
        return (
            f"<Surrogate of {self._exact.factorisation.partition.subject}: {self.n_calls} calls, "
            f"error {self.error:.2g}, {self.n_modes} mode{'s' * (self.n_modes > 1)}>"
        )

    @property
    def n_calls(self) -> int:
        """The calls made for this surrogate: search, exploration and audits."""
        return self._findings.n_calls

    @property
    def n_modes(self) -> int:
        """How many separate modes were found and kept."""
        return len(self._findings.modes)

    @property
    def error(self) -> float:
        """The log density's error in nats, on the last batch of calls before it was learnt."""
        return self._findings.error

    @property
    def failures(self) -> list[Run]:
        """The calls that failed, each with its `inputs`, its `phase` and the `failure` itself."""
        return self._findings.failures

    def sample(
        self, draws: int = 1000, *, audit: int = 100, chains: int = 4, random_seed: Seed = None
    ) -> Any:
        """Draw from the surrogate, which is approximate, and check it with `audit` fresh calls.

        Returns a trace like that of `pymc.sample`, with `draws` in each of `chains`. The verdict
        is ``trace.posterior.attrs["audit_passed"]``, and a failed audit also gives a warning.
        Deterministics are computed from the emulated outputs.
        """
        shape = count("chains", chains), count("draws", draws)
        self._check_current()
        rng, (landscape, modes) = np.random.default_rng(random_seed), self._findings.surrogate
        attrs: dict[str, Any] = {"approximate": 1, "audit_passed": 0}
        if audit:
            attrs |= self._audit(audit, rng).attrs()
        if not attrs["audit_passed"]:
            verdict = attrs.get(
                "audit_verdict", "They were not audited, so their error is unknown."
            )
            message = f"These draws are approximate and should not be trusted. {verdict}"
            warnings.warn(message, GPHMCWarning, stacklevel=2)
        positions = surrogate_draws(landscape, modes, shape[0] * shape[1], rng).reshape(*shape, -1)
        lp = np.array([landscape.target.logp(chain) for chain in positions])
        # A trajectory from each draw would start with this energy, as its momentum is fresh.
        kinetic = rng.chisquare(landscape.factorisation.layout.continuous.sum(), shape) / 2
        stats = {"lp": lp, "energy": kinetic - lp}
        return surrogate_trace(landscape.factorisation, positions, landscape.outputs, stats, attrs)

    def log_evidence(self, *, audit: int | None = None, random_seed: Seed = None) -> Evidence:
        """The log marginal likelihood and its standard error.

        The surrogate's integral is corrected by `audit` fresh calls. By default the last audit's
        calls are used, or 100 are made if there was none.
        """
        self._check_current()
        check_proper(self._exact.factorisation.model)
        rng = np.random.default_rng(random_seed)
        result = self.last_audit
        if audit is not None or result is None:
            result = self._audit(100 if audit is None else audit, rng)
        if not result.passed:
            message = f"This evidence and its error should not be trusted. {result.verdict}"
            warnings.warn(message, GPHMCWarning, stacklevel=2)
        return log_evidence(*self._findings.surrogate, result, rng)

    def refine(
        self, max_calls: int | None = None, *, rng: Seed = None, progressbar: bool = True
    ) -> Self:
        """Learn from the audits' calls and up to `max_calls` more, in place; returns `self`."""
        max_calls = count("max_calls", max_calls, least=0)
        self._check_current()
        if max_calls != 0 and not self._is_verified:
            self._verify()
            max_calls = max_calls and max_calls - 1
        generator = np.random.default_rng([self.n_calls, int(own_stream(rng).integers(2**62))])
        self._findings = refine(
            self._findings, self._exact, generator, max_calls=max_calls, progressbar=progressbar
        )
        self.last_audit = None
        announce(self._findings)
        return self

    def save(self, path: FilePath) -> None:
        """Write the surrogate and all its calls to one file, which holds no code."""
        archive.save(self._findings, path)

    @classmethod
    def load(
        cls,
        path: FilePath,
        model: pm.Model | None = None,
        *,
        emulate: Emulate = None,
        store: FilePath | None = None,
        executor: Executor | None = None,
        workers: int | None = None,
    ) -> Self:
        """Read a saved surrogate for `model`, and refuse it if it was made for another.

        The options are those of `explore`; `emulate` is needed only if it was not a string.
        """
        saved = archive.Archive(path)
        factorisation = Factorisation(
            pm.modelcontext(model), saved.emulate if emulate is None else emulate
        )
        matching.check_signature(saved.signature, factorisation)
        evaluator = open_evaluator(
            factorisation.simulator, store=store, executor=executor, workers=workers
        )
        findings, exact = (
            saved.findings(factorisation),
            ExactDensity(factorisation.compile(), evaluator),
        )
        matching.check_density(findings.evaluations, exact)
        return cls(findings, exact, is_verified=False)

    def _for(self, model: pm.Model, **options: Any) -> "Surrogate":
        """A copy that is known to fit `model`, and calls it as the evaluator's `options` say."""
        factorisation, evaluator = self._exact
        if model is not factorisation.model or factorisation.is_stale():
            factorisation = Factorisation(model, factorisation.emulate)
            matching.check_signature(self._exact.factorisation.signature, factorisation)
            factorisation.compile()
        if options or factorisation is not self._exact.factorisation:
            evaluator = reopen_evaluator(evaluator, factorisation.simulator, **options)
        findings = replace(
            self._findings, landscape=replace(self._findings.landscape, factorisation=factorisation)
        )
        copy = Surrogate(findings, ExactDensity(factorisation, evaluator))
        if factorisation is not self._exact.factorisation or not self._is_verified:
            matching.check_density(findings.evaluations, copy._exact)
            copy._verify()
        return copy

    def _relearnt(self) -> "Surrogate":
        """A surrogate for the model's new data, which reuses the calls if they still hold."""
        old, evaluator = self._exact
        factorisation = Factorisation(old.model, old.emulate).compile()
        exact = ExactDensity(factorisation, reopen_evaluator(evaluator, factorisation.simulator))
        evaluations, known = self._findings.evaluations, []
        if factorisation.signature == old.signature and matching.is_same_simulator(
            evaluations, exact
        ):
            known = [evaluation.call for evaluation in evaluations if evaluation.call]
        findings = find(exact, own_stream(None), progressbar=False, known=known)
        announce(findings)
        return Surrogate(findings, exact)

    def _verify(self) -> None:
        matching.check_simulator(self._findings.evaluations, self._exact)
        self._findings, self._is_verified = replace(self._findings, n_calls=self.n_calls + 1), True

    def _check_current(self) -> None:
        if self._exact.factorisation.is_stale():
            raise ValueError(
                "pm.set_data has changed the model since this surrogate was made. Call explore() "
                "again; with store=, the calls made so far are reused."
            )

    def _audit(self, n_calls: int, rng: np.random.Generator) -> Audit:
        n_calls = count("audit", n_calls, least=MIN_AUDIT)
        self.last_audit, evaluations = run_audit(self._findings, self._exact, n_calls, rng)
        made = [evaluation for evaluation in evaluations if evaluation.call]
        self._findings = replace(
            self._findings,
            evaluations=[*self._findings.evaluations, *made],
            n_calls=self.n_calls + len(made),
        )
        return self.last_audit
