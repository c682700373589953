"""Tell the user what the exploration found."""

from pymc_gphmc.common.messages import log, warn
from pymc_gphmc.diagnostics import verdict
from pymc_gphmc.diagnostics.predictive_check import PredictiveCheck
from pymc_gphmc.state.exploration import Exploration


def announce(exploration: Exploration) -> None:
    """Log a summary of the exploration, and warn of each finding against it.

    If a finding asks for more calls, any misfit is warned of first, as calls cannot cure one.
    """
    shares = [f"{share:.1%}" for share in exploration.q.shares]
    modes = f"{len(shares)} modes ({', '.join(shares)})" if len(shares) > 1 else "1 mode"
    n_calls = exploration.n_calls
    error = exploration.error
    log.info("GPHMC found %s in %d calls; surrogate error %.2g.", modes, n_calls, error)
    if structure := exploration.q.density.emulator.structure:
        log.info("GPHMC found %s.", structure)
    if failures := exploration.evaluations.runs.failures:
        log.info("%d calls failed; see `Surrogate.failures`.", len(failures))
    findings = list(verdict.of_exploration(exploration))
    asks_for_calls = any(finding.topic in ("search", "surrogate") for finding in findings)
    misfits = PredictiveCheck.of(exploration).misfits() if asks_for_calls else []
    for finding in *misfits, *findings:
        warn(finding)
