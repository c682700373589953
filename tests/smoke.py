"""A short run that touches every dependency. CI runs it on their oldest allowed versions."""

import tempfile
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

from pymc_gphmc import GPHMC, blackbox, read_store, report

if __name__ == "__main__":
    pytensor.config.on_shape_error = pytensor.config.on_opt_error = "raise"
    double = blackbox(lambda x: np.array([x, x]), shape=2, timeout=60)
    x = pt.dscalar()
    assert pytensor.function([x], double(x).shape, mode=Mode("py", "fast_run"))(1.0) == [2]
    with tempfile.TemporaryDirectory() as folder, pm.Model():
        pm.Normal("y", double(pm.Normal("x")), observed=[1.0, 2.0])
        step = GPHMC(store=Path(folder, "run.db"))
        trace = pm.sample(100, tune=10, step=step, chains=2, cores=1, random_seed=1)
        assert read_store(Path(folder, "run.db")).sizes["call"] > 200
        print(report(trace, step.surrogate))
        step.surrogate.sample(100)
    # The posterior is N(1, 1/3), so this allows four standard errors at 100 effective draws.
    assert abs(trace.posterior["x"].mean() - 1) < 4 * np.sqrt(1 / 3 / 100)
