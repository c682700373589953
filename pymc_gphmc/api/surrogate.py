"""The `Surrogate` that `explore` returns, and all that a user can do with it."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import pymc as pm

from pymc_gphmc.api.explorer import explore_further
from pymc_gphmc.blackboxes.emulating import emulating
from pymc_gphmc.common.arguments import MAX_AUDIT, MAX_DRAWS, count, independent_rng
from pymc_gphmc.common.messages import warn
from pymc_gphmc.common.types import Array, FilePath, Seed
from pymc_gphmc.diagnostics.announcement import announce
from pymc_gphmc.diagnostics.audit import MIN_AUDIT, Audit, audit_batch, evaluate_audit
from pymc_gphmc.diagnostics.evidence import Evidence, check_proper, log_evidence
from pymc_gphmc.diagnostics.verdict import of_walkers
from pymc_gphmc.execution.recovery import attaching_runs_to_errors
from pymc_gphmc.execution.spot_check import spot_check
from pymc_gphmc.execution.stored_evaluator import open_evaluator
from pymc_gphmc.model.factorisation import Emulate, Factorisation
from pymc_gphmc.model.predict_arguments import as_results, bound_inputs
from pymc_gphmc.model.trace import trace_of
from pymc_gphmc.posterior import compatibility
from pymc_gphmc.posterior.draws import surrogate_draws
from pymc_gphmc.posterior.emulation import Emulation
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.posterior.prediction import Predictions
from pymc_gphmc.posterior.true_density import Batch, TrueDensity
from pymc_gphmc.runs.names import Names
from pymc_gphmc.runs.run import Run
from pymc_gphmc.state import documents, surrogate_file
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.serialisation import surrogate_digest


class Surrogate:
    """A cheap approximation to a model's posterior, with the runs that it was learnt from.

    `explore` returns one. Pass it to `GPHMC` for exact draws, or `sample` it for approximate draws,
    which need calls only for their audit.

    Attributes
    ----------
    last_audit : Audit or None
        The latest check of this surrogate against fresh calls.
    """

    def __init__(
        self,
        exploration: Exploration,
        true_density: TrueDensity,
        *,
        limits: Mapping[str, Any] | None = None,
        is_verified: bool = True,
    ) -> None:
        self.exploration = exploration
        self.true_density = true_density
        self.is_verified = is_verified
        self.limits = dict(limits or {})  # `max_calls` and `starts`, for exploring again
        is_absent = any(box.is_absent for box in true_density.factorisation.simulator.blackboxes)
        self._may_call = exploration.may_call and not is_absent
        self._cached_predictions: tuple[Any, Any] = None, None
        self.last_audit: Audit | None = None
        self.real_draws: Array | None = None  # the positions of a campaign's converged members
        self._is_audit_fresh = False  # An audit from a file may be of an earlier simulator.

    def __repr__(self) -> str:
        return (
            f"<Surrogate of {self.true_density.factorisation.subject}: {self.n_calls} calls, "
            f"error {self.error:.2g}, {self.n_modes} mode{'s' * (self.n_modes > 1)}>"
        )

    @property
    def n_calls(self) -> int:
        """Return the number of calls made for this surrogate, in its exploration and its audits."""
        return self.exploration.n_calls

    @property
    def n_modes(self) -> int:
        """Return the number of separate modes that were found and kept."""
        return len(self.exploration.q.modes)

    @property
    def error(self) -> float:
        """Return the surrogate error in nats, measured on the last batch before it was learnt."""
        return self.exploration.error

    @property
    def failures(self) -> list[Run]:
        """Return the calls that failed, each with its `inputs`, its `phase` and its `failure`."""
        return list(self.exploration.failures.runs)

    def sample(
        self,
        draws: int = 1000,
        *,
        audit: int | None = None,
        chains: int = 4,
        random_seed: Seed = None,
    ) -> Any:
        """Return approximate draws from the surrogate, checked with `audit` fresh calls.

        By default the audit makes 100 calls. A `Campaign`'s surrogate uses its last batch instead.

        The result is a trace like that of `pymc.sample`, with `draws` in each of `chains`. The
        verdict is ``trace.posterior.attrs["audit_passed"]``, and a failed audit also gives a
        warning. Deterministics are computed from the emulated outputs. The limits are 10 million
        draws in all, and an audit of 100,000 calls.
        """
        shape = count("chains", chains), count("draws", draws)
        if shape[0] * shape[1] > MAX_DRAWS:
            raise ValueError(
                f"draws x chains is {shape[0] * shape[1]:,}, and the limit is {MAX_DRAWS:,}. Ask "
                "for fewer, or call sample() several times."
            )
        self._check_current()
        rng = np.random.default_rng(random_seed)
        q = self.exploration.q
        attrs: dict[str, Any] = {"approximate": 1, "audit_passed": 0}
        if audit := (100 * self._may_call if audit is None else audit):
            attrs |= self._audit(audit, rng).attrs()
        elif self.last_audit and not self._may_call:
            attrs |= self.last_audit.attrs()
        if not attrs["audit_passed"]:
            verdict = attrs.get(
                "audit_verdict", "They were not audited, so their error is unknown."
            )
            warn(f"These draws are approximate and should not be trusted. {verdict}")
        drawn = surrogate_draws(q, shape[0] * shape[1], rng)._asdict()
        drawn["lp"] = drawn.pop("logp")
        drawn["energy"] = drawn.pop("kinetic") - drawn["lp"]
        stats = {name: each.reshape(*shape, *each.shape[1:]) for name, each in drawn.items()}
        stats["surrogate_id"] = np.full(shape, self.exploration.surrogate_id)
        samples = [*map(q.density.quantities, stats.pop("position"))]
        return trace_of(self.true_density.factorisation, samples, stats, attrs)

    def log_evidence(self, *, audit: int | None = None, random_seed: Seed = None) -> Evidence:
        """Return the log marginal likelihood and its standard error.

        The surrogate's integral is corrected by `audit` fresh calls. By default the last audit's
        calls are used, or 100 are made if there was none.
        """
        self._check_current()
        check_proper(self.true_density.factorisation.model)
        rng = np.random.default_rng(random_seed)
        result = self.last_audit
        if audit is not None or result is None:
            result = self._audit(100 if audit is None else audit, rng)
        elif self._may_call and not (self.is_verified or self._is_audit_fresh):
            self.verify()
        if not result.passed:
            warn(f"This evidence and its error should not be trusted. {result.verdict}")
        return log_evidence(self.exploration.q, result, rng)

    def predict(self, /, *inputs: Any, **named: Any) -> tuple[Any, Any]:
        """Return the emulator's mean and standard deviation for the simulator's results.

        This makes no call. Give the simulator's arguments by position or by keyword; leading axes
        broadcast. Arguments that are data may be left out, and are refused if they differ from the
        data of the runs. Named results come in dicts. Inputs far from the posterior are predicted
        from a fit to all runs, with a warning.
        """
        factorisation = self.true_density.factorisation
        rows = bound_inputs(factorisation, inputs, named)
        mean, sd = (
            as_results(factorisation, each.reshape(*rows.shape[:-1], -1))
            for each in self._predictions()(rows.reshape(-1, rows.shape[-1]))
        )
        return mean, sd

    @contextmanager
    def emulated(self) -> Iterator[None]:
        """Make the model's blackboxes answer from the emulator within a ``with`` block.

        Posterior predictions and log-likelihoods then cost no calls. They are approximate, except
        where the simulator has been called. Inputs far from the runs, such as draws from the prior,
        give a warning.
        """
        with emulating(Emulation(self._predictions())):
            yield

    def refine(
        self, max_calls: int | None = None, *, rng: Seed = None, progressbar: bool = True
    ) -> Self:
        """Learn from the audits' calls and up to `max_calls` more, in place, and return `self`."""
        max_calls = count("max_calls", max_calls, least=0)
        self._check_current()
        if max_calls != 0 and not self.is_verified:
            n_calls = self.verify()
            max_calls = max_calls and max(0, max_calls - n_calls)
        with attaching_runs_to_errors(self.true_density.evaluator):
            further = explore_further(
                self.true_density,
                self.exploration,
                independent_rng(rng),
                max_calls=max_calls,
                progressbar=progressbar,
            )
        self.exploration = further
        self.last_audit = None
        announce(self.exploration)
        return self

    def save(self, path: FilePath) -> None:
        """Write the surrogate, all its calls and its audit to one file, which holds no code."""
        audit = {"audit": self.last_audit and asdict(self.last_audit)}
        document = documents.describe_state(self.exploration, self.true_density.factorisation)
        surrogate_file.write(document | audit, path)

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
        """Return the surrogate that was saved at `path`, or refuse one made for another model.

        The options are those of `explore`. Give `emulate` again only if it was not a string.
        """
        saved = surrogate_file.read(path)
        with surrogate_file.reporting_damage(
            path, LookupError, TypeError, StopIteration, ValueError
        ):
            signature = saved["model"]
            runs = documents.read_runs(saved)
            chosen = saved["emulate"]
            names = Names.of(saved["names"])
            audit = saved["audit"] and Audit(**saved["audit"])
        factorisation = Factorisation(
            pm.modelcontext(model), chosen if emulate is None else emulate, like=names
        )
        with surrogate_file.reporting_damage(path, KeyError):
            compatibility.check_signature(signature, factorisation)
        change = factorisation.simulator.names.relabelling(names)
        if change and not saved["may_call"]:  # Otherwise a call will show whether it matters.
            raise ValueError(
                f"The surrogate does not fit this model: it has {change}. Restore the coords."
            )
        compatibility.check_density(runs, factorisation.compile())
        with surrogate_file.reporting_damage(path, LookupError, TypeError, ValueError):
            exploration = Exploration.finished(documents.rebuild_state(saved, factorisation))
        for finding in of_walkers(exploration):  # An older file's walkers are first tested here.
            warn(finding)
        evaluator = open_evaluator(
            factorisation.simulator, store=store, executor=executor, workers=workers
        )
        true_density = TrueDensity(factorisation, evaluator)
        surrogate = cls(exploration, true_density, is_verified=False)
        surrogate.last_audit = audit
        return surrogate

    def call(self, batch: Batch, key: str) -> Evaluations:
        """Return the evaluations of `batch`, and keep their runs without learning from them.

        A store knows the batch by its `key`.
        """
        plan_key = f"{surrogate_digest(self.exploration)} {key}"
        evaluations = self.true_density.with_plan(plan_key, {})(batch)
        self.exploration = self.exploration.extended(evaluations)
        return evaluations

    def verify(self) -> int:
        """Return the calls spent to confirm that the simulator's answers have not changed.

        Raises ValueError if they have changed.
        """
        evaluator = self.true_density.evaluator
        change, n_calls = spot_check(self.exploration.evaluations.runs, evaluator.unstored())
        if change:
            raise ValueError(
                f"The surrogate does not fit this model: {evaluator.simulator.name} no longer "
                f"gives the answers that the surrogate learnt: {change} Explore afresh."
            )
        self.exploration = replace(self.exploration, n_calls=self.n_calls + n_calls)
        self.is_verified = True
        return n_calls

    def _predictions(self) -> Predictions:
        """Return the predictor for the current q, which is cached as it takes seconds to build."""
        q = self.exploration.q
        if self._cached_predictions[0] is not q:
            self._cached_predictions = q, Predictions(q, self.exploration.evaluations.runs)
        return self._cached_predictions[1]

    def _check_current(self) -> None:
        if self.true_density.factorisation.is_stale():
            raise ValueError(
                "pm.set_data has changed the model since this surrogate was made. Call explore() "
                "again; with store=, the calls made so far are reused."
            )

    def _audit(self, n_calls: int, rng: np.random.Generator) -> Audit:
        """Return an audit of `n_calls` fresh calls, and keep it as `last_audit`."""
        n_calls = count("audit", n_calls, least=MIN_AUDIT)
        if n_calls > MAX_AUDIT:
            raise ValueError(
                f"audit is {n_calls:,}, and the limit is {MAX_AUDIT:,}. For that many calls, take "
                "exact draws with pm.sample(step=GPHMC(surrogate=surrogate))."
            )
        key = f"audit {n_calls} {deepcopy(rng).integers(2**62)}"
        before = self.exploration
        plan = audit_batch(before.q, n_calls, rng)
        self.last_audit = evaluate_audit(before, plan, self.call(plan.batch, key))
        self._is_audit_fresh = True
        return self.last_audit
