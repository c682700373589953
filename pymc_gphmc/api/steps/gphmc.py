"""Gaussian-process HMC as a PyMC step method."""

import math
import uuid
from time import perf_counter
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning

from pymc_gphmc.api.explore import explore
from pymc_gphmc.api.steps.base import (
    COMMON_STATS,
    FLOAT,
    INTEGER,
    TRAJECTORY_STATS,
    CountingStep,
    Stats,
    Vars,
)
from pymc_gphmc.api.steps.monitor import ChainMonitor
from pymc_gphmc.api.steps.reuse import explore_again, reuse_surrogate
from pymc_gphmc.api.steps.seeds import resumable_rng
from pymc_gphmc.api.steps.tolerance import Tolerance
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.common.messages import printable, warn
from pymc_gphmc.common.types import Array, Seed
from pymc_gphmc.diagnostics import verdict
from pymc_gphmc.execution.recovery import attach_runs
from pymc_gphmc.execution.stored_evaluator import StoredEvaluator
from pymc_gphmc.model.graph import is_float
from pymc_gphmc.posterior.evaluations import Evaluation
from pymc_gphmc.posterior.true_density import Batch
from pymc_gphmc.runs.run import EMULATED
from pymc_gphmc.sampling.chain import Chain
from pymc_gphmc.sampling.moves import Draw
from pymc_gphmc.sampling.proposer import Proposer
from pymc_gphmc.sampling.tuning import LONGEST_TUNING
from pymc_gphmc.state.validation import POOR_ERROR


class GPHMC(CountingStep):
    """A step method that gives exact draws for one simulator call each (Rasmussen 2003).

    Trajectories run on a Gaussian-process surrogate, and the true density decides whether their end
    is accepted. The constructor learns the surrogate, and all chains share it.

    Parameters
    ----------
    vars : list of variables, optional
        By default all the model's continuous variables, and the discrete ones that the simulator
        reads. Other discrete ones are left to PyMC's own step methods, even if they are listed.
    surrogate : Surrogate, optional
        The result of `explore` or `Surrogate.load`, to use in place of exploring.
    tolerance : float, optional
        By how much any posterior probability may be off, such as 0.01, provided that the places
        which no check reaches hold at most twice the mass that the surrogate gives them. The step
        then checks only as many proposals as that needs, and its draws are no longer exact.
    model : pymc.Model, optional
    rng : int or numpy.random.Generator, optional
        Seeds the exploration. The chains take their seeds from `pymc.sample`.
    **options
        Passed to `explore`: `max_calls`, `initvals`, `progressbar`, `emulate`, `starts`, `runs`,
        `store`, `executor` and `workers`. The last three also apply to the chains, and may be
        given together with `surrogate`.

    Attributes
    ----------
    surrogate : Surrogate
    """

    name = "gphmc"
    moves_integers: ClassVar = True
    stats_dtypes_shapes: ClassVar = {
        **COMMON_STATS,
        **TRAJECTORY_STATS,
        "surrogate_error": FLOAT,
        "failed_inputs": (object, []),
        "step_seconds": FLOAT,
        "surrogate_id": INTEGER,
        "checked": (bool, []),
        "warning": (SamplerWarning, None),
    }
    progress_columns: ClassVar = {
        **CountingStep.progress_columns,
        "surrogate_error": ("Error", "+.2f"),
    }

    def __init__(
        self,
        vars: Vars = None,
        *,
        surrogate: Surrogate | None = None,
        tolerance: float | None = None,
        model: pm.Model | None = None,
        rng: Seed = None,
        **options: Any,
    ) -> None:
        super().__init__(vars, model)
        self._tolerance = Tolerance(tolerance, rng)
        if surrogate is None:
            surrogate = explore(self.model, rng=rng, **options)
            if surrogate.exploration.has_failed:
                error = ValueError(
                    "No surrogate could be learnt, so GPHMC would save no calls on this model. "
                    "Use NUTS or nutpie with a gradient, or else reduce the simulator's inputs. "
                    "To sample regardless, pass GPHMC(surrogate=explore())."
                )
                runs = surrogate.exploration.evaluations.real.runs
                attach_runs(error, runs, surrogate.true_density.factorisation.simulator)
                raise error
            surrogate.limits = {name: options.get(name) for name in ("max_calls", "starts")}
        else:
            surrogate = reuse_surrogate(surrogate, self.model, options)
        self._token = uuid.uuid4().hex  # shared by this step's copies in other processes
        self._take_discrete_inputs(surrogate, is_allowed=vars is None)
        self._adopt(surrogate)
        if self._costly:  # Only PyMC 6 reads `default_tune_steps`.
            self.default_tune_steps = 4 if surrogate.error < POOR_ERROR else LONGEST_TUNING
        self.start_chain(np.random.default_rng(rng))

    def start_chain(self, rng: np.random.Generator) -> None:
        if self._true_density.factorisation.is_stale():
            warn(
                "pm.set_data or a new variable has changed the model, so GPHMC explores again, and "
                "with cores > 1 does so in every chain. Build a new GPHMC() to explore once."
            )
            self._adopt(explore_again(self.surrogate))
        elif self.surrogate.exploration.q is not self._proposer.q:  # It has been refined.
            self._adopt(self.surrogate)
            if self._tolerance.value:
                warn(
                    "The surrogate has been refined, so the tolerance's first checks are made "
                    "again, and with cores > 1 in every chain. To make them once, build a new "
                    "GPHMC(surrogate=step.surrogate, tolerance=...)."
                )
        super().start_chain(rng)
        self._chain: Chain | None = None
        self._tolerance.start_chain()
        self._monitor.start_chain(rng)

    def _take_discrete_inputs(self, surrogate: Surrogate, *, is_allowed: bool) -> None:
        """Keep in `vars` only the discrete variables that the simulator reads.

        The surrogate's proposals cover no others. Any that `vars` lacks are added if `is_allowed`,
        and give a warning if not.
        """
        names = surrogate.true_density.factorisation.discrete_inputs
        self.vars = [v for v in self.vars if is_float(v) or v.name in names]
        left = [v for v in self.model.value_vars if v.name in names and v not in self.vars]
        if is_allowed:
            self.vars += left
        elif left:
            warn(
                f"The simulator reads {printable(', '.join(v.name for v in left))}, which "
                "vars leaves to another step method. That one pays for its own calls, and sticks "
                "wherever a continuous variable would have to move too. Leave vars out."
            )

    def _adopt(self, surrogate: Surrogate) -> None:
        """Prepare to sample with the surrogate as it is now."""
        self.surrogate = surrogate
        self._true_density = surrogate.true_density
        factorisation, evaluator = surrogate.true_density
        exploration = surrogate.exploration
        self._proposer = Proposer.tuned(exploration.q, exploration.error, exploration.acceptance)
        self._monitor = ChainMonitor(exploration)
        self._tolerance.adopt(surrogate, self._free)
        self._n_parallel = self._useful_n_parallel()
        self._no_failure = np.full(max(1, factorisation.simulator.n_inputs), np.nan)
        self._declare_stats()
        # A chain in another process starts workers of its own.
        evaluator.close()
        for evaluation in surrogate.exploration.evaluations:
            # PyMC computes the Deterministics at the initial point, to learn their shapes.
            if np.array_equal(evaluation.position, factorisation.initial):
                self._cache_outputs(evaluation)

    def _useful_n_parallel(self) -> int:
        """Return how many proposals to evaluate at once.

        The answer is 1 if another step method moves the simulator's inputs, since calls are then
        not known in advance.
        """
        own = {variable.name for variable in self.vars}
        others = [n for n in self._true_density.factorisation.read_variables if n not in own]
        if not others:
            return self._tolerance.n_parallel
        if self._true_density.evaluator.n_parallel > 1:
            cause = f"the simulator reads {', '.join(others)}, which vars leaves to another step"
            warn(verdict.idle_workers(cause))
        return 1

    def _declare_stats(self) -> None:
        """Declare the statistics whose presence or shape depends on this step, in both forms.

        PyMC's usual trace reads `stats_dtypes`, and holds a vector only as an object. ZarrTrace
        reads `stats_dtypes_shapes`, and holds no objects.
        """
        added = dict.fromkeys(self._tolerance.stats, np.float64)
        shapes: dict[str, Any] = dict.fromkeys(added, FLOAT)
        vector = {"failed_inputs": (np.float64, [self._no_failure.size])}
        self.__dict__["stats_dtypes"] = [self.stats_dtypes[0] | added]
        self.__dict__["stats_dtypes_shapes"] = self.stats_dtypes_shapes | shapes | vector

    def _transition(self, position: Array, is_moved: bool) -> tuple[Array, Stats]:
        began = perf_counter()
        if self._chain is None:
            self._chain = self._new_chain()
        chain = self._chain
        if is_moved:
            self._here = self._here and self._tolerance.density.recall(position, self._here.run)
        if self.tune and self._is_idle(chain):
            return position, self._idle_stats()
        draw = chain.advance(self._here or self._start(position, chain), self._phase)
        self._evaluations += chain.evaluations
        chain.evaluations.clear()
        if self._here is None or draw.here.run is not self._here.run:
            self._cache_outputs(draw.here)
        self._here = draw.here
        return draw.here.position, self._stats(draw, perf_counter() - began)

    def _new_chain(self) -> Chain:
        """Return a new chain, which can resume from a store if this step moves every variable.

        Other step methods cannot resume, so beside them a store answers only identical calls.
        """
        evaluator = self._true_density.evaluator
        density = self._tolerance.density
        rng = self.rng
        name = None
        if self._free.all() and isinstance(evaluator, StoredEvaluator):
            name = self._tolerance.name
            rng = resumable_rng(rng, evaluator.store.journal, name, self._token)
        uses_true_gradient = (
            self.surrogate.exploration.uses_jacobian and density is self._true_density
        )
        return Chain(
            self._proposer,
            density,
            self._free,
            rng,
            n_parallel=self._n_parallel,
            uses_true_gradient=uses_true_gradient,
            name=name,
        )

    def _is_idle(self, chain: Chain) -> bool:
        """Return whether to skip this iteration of tuning, because nothing is left to adapt.

        A skipped iteration costs no call. Beside other step methods, which do need to burn in, the
        chain still moves at every iteration that is a power of two.
        """
        return chain.tuning.is_over and bool(self._free.all() or self._iteration.bit_count() > 1)

    def _start(self, position: Array, chain: Chain) -> Evaluation:
        """Return the evaluation to move from. Only the first may lie away from `position`."""
        if self._iteration == 1:
            known = self.surrogate.exploration.evaluations
            best = known[int(known.logp.argmax())].position
            return chain.start(position, best, self._phase, is_fresh=self.tune)
        self._evaluations += self._tolerance.density(Batch(position[None], self._phase))
        return self._evaluations[-1]

    def _cache_outputs(self, evaluation: Evaluation) -> None:
        """Cache a run's outputs, even if it failed or ran elsewhere, to spare the trace a call."""
        call = evaluation.run
        factorisation, evaluator = self._true_density
        if call and call.is_full_precision and (shapes := factorisation.output_shapes):
            unknown = np.full(sum(map(math.prod, shapes)), np.nan)
            outputs = unknown if call.outputs is None else call.outputs
            factorisation.simulator.remember(call.inputs, outputs, shapes)
            if call.phase == EMULATED and isinstance(evaluator, StoredEvaluator):
                evaluator.store.add_emulated(call)

    def _stats(self, draw: Draw, seconds: float) -> Stats:
        draw = self._tolerance.see(draw)
        findings = [*verdict.of_tolerance(self._tolerance.tally.bound, self._tolerance.value)]
        has_workers = self._true_density.evaluator.n_parallel > 1
        if has_workers and self._chain and self._chain.waits_for_each_call:
            cause = "they follow the true gradient, or take turns with another step method"
            findings.append(verdict.idle_workers(cause))
        warning = self._monitor.see(draw, findings, is_tuning=self.tune)
        own = {"step_seconds": seconds, "warning": warning}
        return self._common_stats() | draw.stats(self._no_failure.size) | own

    def _common_stats(self) -> Stats:
        run = self._here and self._here.run
        return self._tolerance.stats | {
            "checked": run is not None and run.phase != EMULATED,
            "surrogate_id": self.surrogate.exploration.surrogate_id,
        }

    def _idle_stats(self) -> Stats:
        return self._common_stats() | {
            "lp": self._here.logp if self._here else np.nan,
            **dict.fromkeys(("acceptance_rate", "step_size", "energy", "surrogate_error"), np.nan),
            "n_steps": 0,
            "diverging": False,
            "failed_inputs": self._no_failure,
            "step_seconds": 0.0,
            "warning": None,
        }
