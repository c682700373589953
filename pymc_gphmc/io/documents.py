"""An exploration as plain facts, and back.

Every key is spelt out here, so that the classes can change while the format stays.
"""

from dataclasses import replace

import numpy as np
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

from pymc_gphmc._algebra import own_algebra
from pymc_gphmc.design.exploration import Exploration, Search
from pymc_gphmc.design.rounds import Round
from pymc_gphmc.emulator.ceiling import Ceiling
from pymc_gphmc.emulator.emulator import Emulator, Gate
from pymc_gphmc.emulator.expert import Expert, Hyperparameters
from pymc_gphmc.emulator.inputs import InputMap, Warp
from pymc_gphmc.emulator.outputs import Link, OutputMap
from pymc_gphmc.gp import PolynomialTrend
from pymc_gphmc.io.surrogate_file import Document
from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.resampling import dequantised
from pymc_gphmc.mcmc.target import State
from pymc_gphmc.model.discrete import joint_mask
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.approximation import Approximation
from pymc_gphmc.posterior.density import Envelope, SurrogateDensity
from pymc_gphmc.posterior.exact import Evaluation, Evaluations
from pymc_gphmc.simulator.runs import Run, Runs

_ACCOUNT = "n_calls", "seconds", "uses_jacobian", "gradient_fault", "randomness"
_ROUND = "n_calls", "predicted", "actual", "is_typical"
_SEARCH = "n_starts", "is_cut_short", "is_contested"
_MIXTURE = "weights", "means", "factors"
_CEILING = "anchors", "height", "reach", "fall"
_EXPERT = "rows", "slack", "size", "radius", "good", "bad", "n_selected"
_ENVELOPE = "centre", "half_width"
_BOUNDS = 1e-12, 1e12


def describe(exploration: Exploration) -> Document:
    q, factorisation = exploration.q, exploration.factorisation
    gate, experts = q.density.emulator.gate, q.density.emulator.experts
    return {
        "model": factorisation.signature,
        "emulate": factorisation.emulate if isinstance(factorisation.emulate, str) else None,
        "runs": _describe_runs(exploration.evaluations),
        "emulator": {
            "gate": _describe_inputs(gate.input_map) | _fields(gate.mixture, _MIXTURE),
            "experts": [_describe_expert(expert.hyper) for expert in experts],
        },
        "envelope": _fields(q.density.envelope, _ENVELOPE),
        "modes": list(map(_describe_mode, q.modes, q.shares)),
        "rounds": [_fields(each, _ROUND) for each in exploration.rounds],
        "search": _fields(exploration.search, _SEARCH),
        **_fields(exploration, _ACCOUNT),
    }


def read_runs(document: Document) -> Evaluations:
    table, shapes = document["runs"], tuple(map(tuple, document["runs"]["shapes"]))
    outputs, jacobians = iter(table["outputs"]), iter(table["jacobians"])
    runs = [
        Run(
            inputs=table["inputs"][row],
            outputs=None if failure else next(outputs),
            shapes=() if failure else shapes,
            jacobian=next(jacobians) if table["has_jacobian"][row] else None,
            **{key: table[key][row] for key in ("failure", "seconds", "phase", "replayed")},
        )
        for row, failure in enumerate(table["failure"])
    ]
    return Evaluations(map(Evaluation, table["positions"], table["logp"].tolist(), runs))


@own_algebra()
def rebuild(document: Document, factorisation: Factorisation) -> Exploration:
    """Condition the emulator on the runs again or, if the document has none, fit one."""
    evaluations, entries = read_runs(document), document["modes"]
    modes = [_mode(entry, factorisation) for entry in entries]
    rounds = [Round(**_keys(each, _ROUND)) for each in document["rounds"]]
    if document["emulator"] is None:
        error = rounds[-1].error if rounds else 0.0
        density = _fitted(factorisation, evaluations, modes, error, document["uses_jacobian"])
    else:
        emulator = _emulator(document["emulator"], evaluations.runs)
        envelope = Envelope(**_keys(document["envelope"], _ENVELOPE))
        density = SurrogateDensity(factorisation, emulator, envelope)
    density = replace(density, emulator=density.emulator.frozen())
    q = Approximation(density, modes, np.array([entry["share"] for entry in entries]))
    search = Search(**_keys(document["search"], _SEARCH))
    return Exploration(q, evaluations, rounds, search, **_keys(document, _ACCOUNT))


def _fitted(
    factorisation: Factorisation,
    evaluations: Evaluations,
    modes: list[Population],
    error: float,
    uses_jacobian: bool,
) -> SurrogateDensity:
    """Twice, as scales are best chosen with a kernel that is already tuned."""
    draws, last = [mode.draws for mode in modes], None
    for _ in range(2):
        fit = SurrogateDensity.fit(factorisation, evaluations, draws, last, error, uses_jacobian)
        stale = [replace(e, hyper=replace(e.hyper, n_selected=0)) for e in fit.emulator.experts]
        last = replace(fit.emulator, experts=stale)
    return fit


def _describe_runs(evaluations: Evaluations) -> Document:
    runs = evaluations.runs
    good = Runs(run for run in runs if not run.failure)
    return {
        **{
            k: [getattr(run, k) for run in runs]
            for k in ("failure", "phase", "seconds", "replayed")
        },
        "inputs": runs.inputs,
        "outputs": good.outputs,
        "shapes": good[0].shapes,
        "jacobians": np.array([run.jacobian for run in runs if run.jacobian is not None]),
        "has_jacobian": [run.jacobian is not None for run in runs],
        "positions": evaluations.positions,
        "logp": evaluations.logp,
    }


def _describe_mode(mode: Population, share: float) -> Document:
    return {
        "share": share,
        "draws": mode.draws.position,
        "logp": mode.draws.logp,
        "metric": mode.dynamics.factor,
        **_fields(mode.dynamics, ("step_size", "n_steps", "jitter")),
        "proposal": _fields(mode.mixture, _MIXTURE),
    }


def _mode(entry: Document, factorisation: Factorisation) -> Population:
    draws = State(entry["draws"], entry["logp"], np.zeros_like(entry["draws"]))
    dynamics = Dynamics(entry["metric"], entry["step_size"], entry["n_steps"], entry["jitter"])
    proposal = Mixture(**_keys(entry["proposal"], _MIXTURE))
    continuous, joint = factorisation.layout.continuous, joint_mask(factorisation)
    mode = Population(draws, continuous, joint, dynamics, proposal)
    if proposal.means.shape[1] == joint.sum():
        return mode
    # The proposals of version 1 left out the integers that the simulator reads.
    positions = dequantised(draws.position, joint & ~continuous, np.random.default_rng(0))
    mode = replace(mode, draws=draws._replace(position=positions))
    return replace(
        mode, mixture=Mixture.fit(positions[:, joint], mode.factor, len(proposal.weights))
    )


def _describe_expert(hyper: Hyperparameters) -> Document:
    signal, noise, trend = hyper.kernel.k1.k1, hyper.kernel.k1.k2, hyper.kernel.k2
    outputs = hyper.output_map
    return {
        "inputs": _describe_inputs(hyper.input_map),
        "outputs": _fields(outputs.link, ("logs", "odds", "clipped"))
        | _fields(outputs, ("centre", "reduce", "expand")),
        "kernel": {
            "variance": signal.k1.constant_value,
            "length_scale": signal.k2.length_scale,
            "noise": noise.noise_level,
            "trend": trend.amplitudes,
        },
        "ceiling": _fields(hyper.ceiling, _CEILING),
        **_fields(hyper, _EXPERT),
    }


def _emulator(entry: Document, runs: Runs) -> Emulator:
    gate = Gate(_input_map(entry["gate"]), Mixture(**_keys(entry["gate"], _MIXTURE)))
    return Emulator(gate, [Expert.conditioned(_hyper(each), runs) for each in entry["experts"]])


def _hyper(entry: Document) -> Hyperparameters:
    outputs, kernel = entry["outputs"], entry["kernel"]
    link = Link(outputs["logs"], outputs["odds"], outputs["clipped"])
    signal = ConstantKernel(kernel["variance"], _BOUNDS) * RBF(kernel["length_scale"], (1e-2, 1e3))
    return Hyperparameters(
        input_map=_input_map(entry["inputs"]),
        output_map=OutputMap(link, outputs["centre"], outputs["reduce"], outputs["expand"]),
        kernel=signal + WhiteKernel(kernel["noise"], _BOUNDS) + PolynomialTrend(kernel["trend"]),
        ceiling=Ceiling(**_keys(entry["ceiling"], _CEILING)),
        **_keys(entry, _EXPERT),
    )


def _describe_inputs(inputs: InputMap) -> Document:
    return _fields(inputs, ("kinds", "centre", "whiten")) | _fields(
        inputs.warp, ("offset", "width")
    )


def _input_map(entry: Document) -> InputMap:
    warp = Warp(entry["offset"], entry["width"])
    return InputMap(entry["kinds"], warp, entry["centre"], entry["whiten"])


def _fields(record: object, names: tuple[str, ...]) -> Document:
    return {name: getattr(record, name) for name in names}


def _keys(entry: Document, names: tuple[str, ...]) -> Document:
    return {name: entry[name] for name in names}
