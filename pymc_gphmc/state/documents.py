"""Conversion of a loop state to a document of plain data, and back.

Every key is spelt out here, so that the classes can change while the format stays.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from pymc_gphmc.common.arithmetic import sampler_arithmetic
from pymc_gphmc.common.documents import Document, from_entry, to_entry
from pymc_gphmc.emulator.blocks import Block
from pymc_gphmc.emulator.documents import BLOCK, MIXTURE, describe_emulator, rebuild_emulator
from pymc_gphmc.mcmc.annealing import Ladder, Rung
from pymc_gphmc.mcmc.box import Box
from pymc_gphmc.mcmc.convergence import Convergence
from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.resampling import dequantised
from pymc_gphmc.mcmc.target import State
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.bounds import SoftBounds
from pymc_gphmc.posterior.evaluations import Evaluation, Evaluations
from pymc_gphmc.posterior.surrogate_density import SurrogateDensity
from pymc_gphmc.posterior.surrogate_posterior import SurrogatePosterior
from pymc_gphmc.runs.run import Run, Runs
from pymc_gphmc.state.local_search import LocalSearch, Stage
from pymc_gphmc.state.loop_state import LoopState, SearchStatus
from pymc_gphmc.state.validation import Validation

_ACCOUNT = (
    "n_calls",
    "seconds",
    "uses_jacobian",
    "gradient_fault",
    "randomness",
    "n_coarse_calls",
    "may_call",
    "n_batches",
)
_CONVERGENCE = "walkers", "n_sweeps", "autocorrelation", "r_hat"
_VALIDATION = "n_calls", "predicted", "actual", "is_typical", "noise", "sigma"
_LADDER = "beta", "walkers", "thinning"
_BOX = "is_bounded", "factor"
_DYNAMICS = "factor", "step_size", "n_steps", "jitter"
_SEARCH_STATUS = "n_starts", "is_cut_short", "is_contested", "is_unscreened"
_BOUNDS = "centre", "half_width", "categories"
_POWERS = "beta", "fitted_beta"
_LOCAL_SEARCH = (
    "start",
    "factor",
    "goal",
    "gain",
    "radius",
    "path",
    "gradients",
    "heaviest",
    "n_widths",
    "n_calls",
    "n_around",
    "is_neighbour",
)
_SPARSE = "data", "indices", "indptr", "shape"


def describe_state(state: LoopState, factorisation: Factorisation) -> Document:
    """Return the document that describes `state`, without any calls that it awaits."""
    rows = {each.inputs.tobytes(): row for row, each in enumerate(state.evaluations)}
    blocks = state.blocks
    document = {
        "model": factorisation.signature,
        "names": factorisation.simulator.names.document(),
        "emulate": factorisation.emulate if isinstance(factorisation.emulate, str) else None,
        "runs": _describe_runs(state.evaluations),
        "modes": [],
        "rounds": [
            to_entry(each, _VALIDATION) | {"leads": np.array(each.underpredicted)}
            for each in state.validations
        ],
        "search": to_entry(state.search_status, _SEARCH_STATUS),
        "anchors": [_describe_local_search(each, rows) for each in state.searches],
        "probes": [rows[each.inputs.tobytes()] for each in state.probes],
        "blocks": None if blocks is None else [to_entry(block, BLOCK) for block in blocks],
        "is_tested": state.is_tested,
        **to_entry(state, _ACCOUNT),
    }
    if (q := state.q) is None:
        return document
    return document | {
        "emulator": describe_emulator(q.density.emulator),
        "envelope": to_entry(q.density.bounds, _BOUNDS),
        "modes": [_describe_mode(m) | {"share": s} for m, s in zip(q.modes, q.shares, strict=True)],
        "convergence": q.convergence and to_entry(q.convergence, _CONVERGENCE),
        "ladder": q.ladder and _describe_ladder(q.ladder),
        **to_entry(q.density, _POWERS),
    }


def read_runs(document: Document) -> Evaluations:
    """Return the document's runs, with their stored positions and log densities."""
    table = document["runs"]
    shapes = tuple(map(tuple, document["runs"]["shapes"]))
    outputs = iter(table["outputs"])
    jacobians = iter(table["jacobians"])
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


@sampler_arithmetic()
def rebuild_state(document: Document, factorisation: Factorisation) -> LoopState:
    """Return the loop state that `document` describes, attached to this model."""
    evaluations = read_runs(document)
    validations = [
        Validation(**from_entry(each, _VALIDATION), underpredicted=[*each["leads"]])
        for each in document["rounds"]
    ]
    blocks = document["blocks"]
    return LoopState(
        evaluations=evaluations,
        searches=[_rebuild_local_search(entry, evaluations) for entry in document["anchors"]],
        search_status=SearchStatus(**from_entry(document["search"], _SEARCH_STATUS)),
        q=_rebuild_surrogate(document, factorisation, evaluations, validations),
        validations=validations,
        is_tested=document["is_tested"],
        probes=Evaluations(evaluations[row] for row in document["probes"]),
        blocks=blocks and [Block(**from_entry(each, BLOCK)) for each in blocks],
        uses_coarse=len(evaluations.real) < len(evaluations),
        **from_entry(document, _ACCOUNT),
    )


def _rebuild_surrogate(
    document: Document,
    factorisation: Factorisation,
    evaluations: Evaluations,
    validations: list[Validation],
) -> SurrogatePosterior | None:
    """Return the document's q, if any. Its emulator is rebuilt or, if none is stored, fitted."""
    if not (modes := [_rebuild_mode(entry, factorisation) for entry in document["modes"]]):
        return None
    if document["emulator"] is None:
        error = validations[-1].error if validations else 0.0
        density = _fit_density(factorisation, evaluations, modes, error, document["uses_jacobian"])
    else:
        emulator = rebuild_emulator(document["emulator"], evaluations.runs)
        bounds = SoftBounds(**from_entry(document["envelope"], _BOUNDS))
        density = SurrogateDensity(factorisation, emulator, bounds, **from_entry(document, _POWERS))
    density = replace(density, emulator=density.emulator.without_variance())
    shares = np.array([entry["share"] for entry in document["modes"]])
    check = document["convergence"] and Convergence(
        **from_entry(document["convergence"], _CONVERGENCE)
    )
    ladder = document["ladder"] and _rebuild_ladder(document["ladder"], factorisation)
    return SurrogatePosterior(density, modes, shares, check, ladder)


def _fit_density(
    factorisation: Factorisation,
    evaluations: Evaluations,
    modes: list[Population],
    error: float,
    uses_jacobian: bool,
) -> SurrogateDensity:
    """Return a density fitted twice, since scales are best chosen with an already tuned kernel."""
    draws = [mode.draws for mode in modes]
    last = None
    for _ in range(2):
        fit = SurrogateDensity.fit(factorisation, evaluations, draws, last, error, uses_jacobian)
        last = fit.emulator.untuned()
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
        "shapes": good[0].shapes if good else (),
        "jacobians": np.array([run.jacobian for run in runs if run.jacobian is not None]),
        "has_jacobian": [run.jacobian is not None for run in runs],
        "positions": evaluations.positions,
        "logp": evaluations.logp,
    }


def _describe_local_search(search: LocalSearch, rows: dict[bytes, int]) -> Document:
    position, logp, run = search.centre
    centre = {"position": position, "logp": logp, "run": run and rows[run.inputs.tobytes()]}
    return centre | to_entry(search, (*_LOCAL_SEARCH, "stage", "heights"))


def _rebuild_local_search(entry: Document, evaluations: Evaluations) -> LocalSearch:
    run = None if entry["run"] is None else evaluations[entry["run"]].run
    return LocalSearch(
        centre=Evaluation(entry["position"], entry["logp"], run),
        stage=Stage(entry["stage"]),
        logp_history=tuple(entry["heights"]),
        **from_entry(entry, _LOCAL_SEARCH),
    )


def _describe_ladder(ladder: Ladder) -> Document:
    return to_entry(ladder, _LADDER) | {
        "modes": list(map(_describe_mode, ladder.modes)),
        "rungs": [
            {"beta": beta} | to_entry(dynamics, _DYNAMICS) for beta, dynamics in ladder.rungs
        ],
    }


def _rebuild_ladder(entry: Document, factorisation: Factorisation) -> Ladder:
    modes = [_rebuild_mode(each, factorisation) for each in entry["modes"]]
    rungs = [Rung(each["beta"], Dynamics(**from_entry(each, _DYNAMICS))) for each in entry["rungs"]]
    return Ladder(modes=modes, rungs=rungs, **from_entry(entry, _LADDER))


def _describe_mode(mode: Population) -> Document:
    factor = mode.dynamics.factor
    return {
        "draws": mode.draws.position,
        "logp": mode.draws.logp,
        "metric": to_entry(factor, _SPARSE) if isinstance(factor, csr_array) else factor,
        "box": mode.dynamics.box and to_entry(mode.dynamics.box, _BOX),
        "owners": mode.owners,
        "blocked": mode.blocked,
        **to_entry(mode.dynamics, ("step_size", "n_steps", "jitter")),
        "proposal": mode.fitted and to_entry(mode.fitted, MIXTURE),
    }


def _rebuild_mode(entry: Document, factorisation: Factorisation) -> Population:
    draws = State(entry["draws"], entry["logp"], np.zeros_like(entry["draws"]))
    if isinstance(factor := entry["metric"], dict):
        factor = csr_array((factor["data"], factor["indices"], factor["indptr"]), factor["shape"])
    box = entry["box"] and Box(**from_entry(entry["box"], _BOX))
    dynamics = Dynamics(factor, entry["step_size"], entry["n_steps"], entry["jitter"], box)
    proposal = entry["proposal"] and Mixture(**from_entry(entry["proposal"], MIXTURE))
    continuous = factorisation.layout.continuous
    joint = factorisation.joint
    mode = Population(
        draws, continuous, joint, dynamics, proposal, entry["owners"], entry["blocked"]
    )
    if not proposal or proposal.means.shape[1] == joint.sum():
        return mode
    # The proposals of version 1 left out the integers that the simulator reads.
    positions = dequantised(draws.position, joint & ~continuous, np.random.default_rng(0))
    mode = replace(mode, draws=draws._replace(position=positions))
    return replace(
        mode, fitted=Mixture.fit(positions[:, joint], mode.factor, len(proposal.weights))
    )
