"""`explore`, and the `Surrogate` that it returns."""

import logging
import warnings
from concurrent.futures import Executor
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import numpy as np
import pymc as pm

from pymc_gphmc._arguments import count
from pymc_gphmc._types import GPHMCWarning, Seed
from pymc_gphmc.diagnostics.audit import MIN_AUDIT, Audit, run_audit
from pymc_gphmc.diagnostics.evidence import Evidence, check_proper, log_evidence
from pymc_gphmc.evaluation import Call, Evaluator
from pymc_gphmc.exploration import archive, matching
from pymc_gphmc.exploration.draws import surrogate_draws
from pymc_gphmc.exploration.explorer import Findings, find, refine
from pymc_gphmc.model.cut import Cut, Emulate
from pymc_gphmc.model.exact import ExactDensity
from pymc_gphmc.model.starts import Initvals
from pymc_gphmc.model.trace import surrogate_trace

log = logging.getLogger("pymc.gphmc")

MAX_INPUTS = 64
MAX_PARAMETERS = 1000
POOR_ERROR = 1.0

Path = str | PathLike[str]


def explore(
    model: pm.Model | None = None,
    *,
    max_calls: int | None = None,
    initvals: Initvals | None = None,
    rng: Seed = None,
    progressbar: bool = True,
    emulate: Emulate = None,
    starts: int | None = None,
    store: Path | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
) -> "Surrogate":
    """Find a model's posterior, and learn a surrogate for its expensive part there.

    Parameters
    ----------
    model : pymc.Model, optional
        By default the model of the enclosing ``with`` block.
    max_calls : int, optional
        A hard cap on calls, which is spent unless the error becomes negligible first. By default
        exploration stops when more calls would not pay for themselves within 4,000 exact draws.
    initvals : dict, optional
        Where the first search starts, in the form that `pymc.sample` takes for one chain.
    rng : int or numpy.random.Generator, optional
        The default is a fixed seed, so that a script gives the same surrogate each time.
    progressbar : bool
    emulate : "loglik", tensor, name of a Deterministic, or list of tensors, optional
        What to emulate. By default the outputs of the model's opaque Ops or, if it has none,
        the log-likelihood.
    starts : int, optional
        How many searches for modes to make. By default 3 to 40, as their cost allows.
    store : path, optional
        A SQLite file that keeps every call, so that a killed or changed run can reuse them.
    executor : concurrent.futures.Executor, optional
        Runs the calls, many at once.
    workers : int, optional
        How many calls run at once: in local processes, unless `executor` is given.
    """
    max_calls, starts = count("max_calls", max_calls), count("starts", starts)
    cut = Cut(pm.modelcontext(model), emulate, initvals)
    _check_size(cut, max_calls)
    log.info("GPHMC emulates %s (%d inputs).", cut.incision.subject, cut.simulator.n_inputs)
    evaluator = Evaluator(cut.simulator, store=store, executor=executor, workers=workers)
    exact = ExactDensity(cut.compile(), evaluator)
    findings = find(
        exact, _generator(rng), max_calls=max_calls, starts=starts, progressbar=progressbar
    )
    surrogate = Surrogate(findings, exact)
    surrogate._announce()
    return surrogate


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
            f"<Surrogate of {self._exact.cut.incision.subject}: {self.n_calls} calls, "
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
        """The error of the log density on the last batch of calls, before it was learnt; in nats."""
        return self._findings.rounds[-1].error if self._findings.rounds else np.inf

    @property
    def failures(self) -> list[Call]:
        """The calls that failed, each with its `inputs`, its `phase` and the `failure` itself."""
        return [e.call for e in self._findings.evaluations if e.call and e.call.failure]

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
        positions = surrogate_draws(landscape, modes, shape[0] * shape[1], rng)
        return surrogate_trace(
            landscape.cut, positions.reshape(*shape, -1), landscape.outputs, attrs
        )

    def log_evidence(self, *, audit: int | None = None, random_seed: Seed = None) -> Evidence:
        """The log marginal likelihood and its standard error.

        The surrogate's integral is corrected by `audit` fresh calls. By default the last audit's
        calls are used, or 100 are made if there was none.
        """
        self._check_current()
        check_proper(self._exact.cut.model)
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
        generator = np.random.default_rng([self.n_calls, _generator(rng).integers(2**62)])
        self._findings = refine(
            self._findings, self._exact, generator, max_calls=max_calls, progressbar=progressbar
        )
        self.last_audit = None
        self._announce()
        return self

    def save(self, path: Path) -> None:
        """Write the surrogate and all its calls to one file, which holds no code."""
        archive.save(self._findings, path)

    @classmethod
    def load(
        cls,
        path: Path,
        model: pm.Model | None = None,
        *,
        emulate: Emulate = None,
        store: Path | None = None,
        executor: Executor | None = None,
        workers: int | None = None,
    ) -> Self:
        """Read a saved surrogate for `model`, and refuse it if it was made for another.

        The options are those of `explore`; `emulate` is needed only if it was not a string.
        """
        saved = archive.Archive(path)
        cut = Cut(pm.modelcontext(model), saved.emulate if emulate is None else emulate)
        matching.check_signature(saved.signature, cut)
        evaluator = Evaluator(cut.simulator, store=store, executor=executor, workers=workers)
        findings, exact = saved.findings(cut), ExactDensity(cut.compile(), evaluator)
        matching.check_density(findings.evaluations, exact)
        return cls(findings, exact, is_verified=False)

    def _for(self, model: pm.Model, **options: Any) -> "Surrogate":
        """A copy that is known to fit `model`, and calls it as the evaluator's `options` say."""
        cut, evaluator = self._exact
        if model is not cut.model or cut.is_stale():
            cut = Cut(model, cut.emulate)
            matching.check_signature(self._exact.cut.signature, cut)
            cut.compile()
        if options or cut is not self._exact.cut:
            evaluator = evaluator.with_simulator(cut.simulator, **options)
        findings = replace(self._findings, landscape=replace(self._findings.landscape, cut=cut))
        copy = Surrogate(findings, ExactDensity(cut, evaluator))
        if cut is not self._exact.cut or not self._is_verified:
            matching.check_density(findings.evaluations, copy._exact)
            copy._verify()
        return copy

    def _relearnt(self) -> "Surrogate":
        """A surrogate for the model's new data, which reuses the calls if they still hold."""
        old, evaluator = self._exact
        cut = Cut(old.model, old.emulate).compile()
        exact = ExactDensity(cut, evaluator.with_simulator(cut.simulator))
        evaluations, known = self._findings.evaluations, []
        if cut.signature == old.signature and matching.is_same_simulator(evaluations, exact):
            known = [evaluation.call for evaluation in evaluations if evaluation.call]
        findings = find(exact, _generator(None), progressbar=False, known=known)
        surrogate = Surrogate(findings, exact)
        surrogate._announce()
        return surrogate

    def _verify(self) -> None:
        matching.check_simulator(self._findings.evaluations, self._exact)
        self._findings, self._is_verified = replace(self._findings, n_calls=self.n_calls + 1), True

    def _check_current(self) -> None:
        if self._exact.cut.is_stale():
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

    def _announce(self) -> None:
        """Say what was found, and warn of what bears on the answer."""
        shares = ", ".join(f"{mode.share:.1%}" for mode in self._findings.modes)
        modes = f"{self.n_modes} modes ({shares})" if self.n_modes > 1 else "1 mode"
        log.info(
            "GPHMC found %s in %d calls; surrogate error %.2g.", modes, self.n_calls, self.error
        )
        if near := [call for call in self.failures if call.phase != "search"]:
            warnings.warn(describe_failures(near, self.failures), GPHMCWarning, stacklevel=3)
        elif self.failures:
            log.info("%d calls failed during the search; see `failures`.", len(self.failures))
        if self.error > POOR_ERROR:
            warnings.warn(
                f"The surrogate is poor: its log density is off by about {self.error:.2g} nats. "
                "Exact chains will mix slowly, and its own draws will be wrong. Allow more calls "
                "(max_calls=, or refine), have the simulator return predictions in place of a "
                "log-likelihood, or reparametrise the model.",
                GPHMCWarning,
                stacklevel=3,
            )


def describe_failures(near: list[Call], failures: list[Call]) -> str:
    cause = str(near[0].failure).partition("\n")[0]
    return (
        f"{len(failures)} calls failed, {len(near)} of them near the posterior, which is cut off "
        f"wherever the simulator fails. The first, at inputs {near[0].inputs}: {cause}. "
        "`Surrogate.failures` lists them all."
    )


def _generator(rng: Seed) -> np.random.Generator:
    """A stream of its own, so that the same seed may also be given to `pymc.sample`."""
    return np.random.default_rng(np.random.default_rng(0 if rng is None else rng).integers(2**62))


def _check_size(cut: Cut, max_calls: int | None) -> None:
    n_inputs, n_parameters = min(cut.simulator.n_inputs, cut.layout.size), cut.layout.size
    if not cut.layout.continuous.any():
        raise ValueError("The model has no continuous variable. Use PyMC's discrete step methods.")
    if n_inputs > MAX_INPUTS:
        raise ValueError(
            f"GPHMC would have to emulate {cut.incision.subject} in {n_inputs} inputs, and the "
            f"limit is {MAX_INPUTS}. Reduce the simulator's inputs, or use NUTS with a gradient."
        )
    if n_parameters > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {n_parameters} parameters, and the limit is {MAX_PARAMETERS}, as "
            "the metric is dense. Marginalise some of them, or use NUTS with a gradient."
        )
    if max_calls is not None and max_calls < 2 * n_inputs + 6:
        raise ValueError(
            f"max_calls={max_calls} is too small to fit a surrogate in {n_inputs} inputs. Allow "
            f"at least {2 * n_inputs + 6}; about {50 * (n_inputs + 2)} is a good budget."
        )
