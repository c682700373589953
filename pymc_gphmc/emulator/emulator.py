"""The usual emulator: local experts, and a gate that sends each input to one of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag
from scipy.special import softmax

from pymc_gphmc.common.types import Array
from pymc_gphmc.emulator.expert import Expert, Experts, Hyperparameters, Prediction
from pymc_gphmc.emulator.inputs import STRAIGHT, InputMap
from pymc_gphmc.emulator.subspace import needs_subspace, train_in_subspace
from pymc_gphmc.emulator.training import ModeDraws, PosteriorSummary, train_expert
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.runs.run import Runs

_OVERLAP = 0.1  # An expert also learns from other experts' runs if it has this responsibility.


@dataclass(frozen=True)
class Gate:
    """A rule that assigns each input to the expert whose mixture component is highest there.

    Each expert has one component of `mixture`, over the features that `input_map` gives.
    """

    input_map: InputMap
    mixture: Mixture

    @classmethod
    def fit(cls, draws_by_mode: Sequence[Array]) -> "Gate":
        """Return a gate with one component for each mode's draws (n, d) of the inputs."""
        pooled = np.concatenate(draws_by_mode)
        input_map = InputMap.fit(STRAIGHT, pooled, pooled)
        parts = [Mixture.of_draws(input_map(mode_draws)) for mode_draws in draws_by_mode]
        return cls(input_map, Mixture.of(parts, np.ones(len(parts))))

    def __call__(self, inputs: Array) -> Array:
        """Return the c experts' log responsibilities (c, B), up to a constant for each input."""
        return self.mixture.joint_logpdf(self.input_map(inputs))


@dataclass(frozen=True)
class Emulator(Experts):
    """A mixture of experts with a hard gate, so that one expert predicts at each input.

    A method that `Expert` also has means the same here.
    """

    gate: Gate | None  # A single expert needs no gate.

    @classmethod
    def fit(
        cls,
        runs: Runs,
        posterior: PosteriorSummary,
        draws_by_mode: Sequence[ModeDraws],
        last: "Emulator | None",
    ) -> "Emulator":
        """Return an emulator with an expert for each mode that has a good run.

        The fit starts from the hyperparameters of `last`. With very many inputs there is a single
        expert, which is nonlinear only in a subspace.
        """
        n_features = min(runs.inputs.shape[1], posterior.n_parameters)
        n_outputs = runs.take([int(posterior.logp.argmax())]).outputs.size
        if needs_subspace(n_features, n_outputs, posterior.trusts_jacobians):
            return cls([train_in_subspace(runs, posterior, draws_by_mode[0])], None)
        gate = Gate.fit([mode_draws.inputs for mode_draws in draws_by_mode])
        shares = softmax(gate(runs.inputs), axis=0)
        owners = shares.argmax(axis=0)
        good = np.setdiff1d(np.flatnonzero(posterior.logp > -np.inf), posterior.foreign)
        served = np.unique(owners[good])
        if len(served) < len(draws_by_mode):
            return cls.fit(runs, posterior, [draws_by_mode[i] for i in served], last)
        experts = []
        for index, mode_draws in enumerate(draws_by_mode):
            before = last.hyper_around(mode_draws) if last else None
            rows = np.flatnonzero(shares[index] >= np.minimum(_OVERLAP, shares.max(axis=0)))
            rows = np.setdiff1d(rows, posterior.foreign)
            experts.append(train_expert(runs, posterior, rows, owners == index, mode_draws, before))
        return cls(experts, gate)

    @property
    def n_learnt(self) -> int:
        """Return the number of runs near the posterior that any expert learns from."""
        if self.has_network:
            return self.experts[0].hyper.n_selected
        return len(set().union(*(expert.hyper.rows for expert in self.experts)))

    @property
    def row_size(self) -> int:
        """Return roughly how many numbers a prediction holds for each row of inputs."""
        return len(self.experts[0].hyper.output_map.centre)

    @property
    def structure(self) -> str | None:
        """Return a description of the subspace for the user, or None if there is no subspace."""
        hyper = self.experts[0].hyper
        if not hyper.input_map.is_subspace:
            return None
        return f"a subspace of {hyper.input_map.axes.shape[1]} nonlinear directions"

    def untuned(self) -> "Emulator":
        """Return a copy that makes a fit which starts from it choose scales and kernels again."""
        return replace(self, experts=[expert.with_hyper(n_selected=0) for expert in self.experts])

    def with_wider_sphere(self, factor: float) -> "Emulator":
        """Return a copy with the radius of each sphere multiplied by `factor`."""
        wider = [each.with_hyper(radius=factor * each.hyper.radius) for each in self.experts]
        return replace(self, experts=wider)

    def owners(self, inputs: Array) -> Array:
        """Return the index (B,) of the expert that predicts at each row of `inputs`."""
        return self.gate(inputs).argmax(axis=0) if self.gate else np.zeros(len(inputs), int)

    def predict(self, inputs: Array) -> Prediction:
        if len(self.experts) == 1:
            return self.experts[0].predict(inputs)
        groups, order = self._group_by_expert(inputs)
        parts = [(rows, expert.predict(inputs[rows])) for rows, expert in groups]

        def pullback(by_outputs: Array) -> Array:
            slopes = [part.pullback(by_outputs[rows]) for rows, part in parts]
            return np.concatenate(slopes)[order]

        columns = zip(*(part[:3] for _, part in parts), strict=True)
        outputs, ceiling, log_penalty = (np.concatenate(column)[order] for column in columns)
        return Prediction(outputs, ceiling, log_penalty, pullback)

    def uncertainty(self, inputs: Array) -> Array:
        groups, order = self._group_by_expert(inputs)
        return np.concatenate([expert.uncertainty(inputs[rows]) for rows, expert in groups])[order]

    def output_std(self, inputs: Array, runs: Runs) -> Array:
        groups, order = self._group_by_expert(inputs)
        parts = [expert.output_std(inputs[rows], runs) for rows, expert in groups]
        return np.concatenate(parts)[order]

    def hyper_around(self, mode_draws: ModeDraws) -> Hyperparameters:
        """Return the hyperparameters of the expert that owns the most of these draws."""
        return self.experts[int(np.bincount(self.owners(mode_draws.inputs)).argmax())].hyper

    def covariance(self, inputs: Array) -> Array:
        groups, order = self._group_by_expert(inputs)
        blocks = [expert.covariance(inputs[rows]) for rows, expert in groups]
        return block_diag(*blocks)[np.ix_(order, order)]

    def _group_by_expert(self, inputs: Array) -> tuple[list[tuple[Array, Expert]], Array]:
        """Return each expert with its rows, and the order that puts their results back in place."""
        owners = self.owners(inputs)
        groups = [(np.flatnonzero(owners == i), self.experts[i]) for i in np.unique(owners)]
        return groups, np.argsort(np.concatenate([rows for rows, _ in groups]))
