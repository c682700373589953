"""Five linear regressions of posteriordb. All but the first are from Gelman and Hill (2007)."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.benchmarks.problems.posteriordb import Published


def with_intercept(*predictors):
    return np.column_stack([np.ones(len(predictors[0])), *predictors])


class Regression(Published):
    """Normal errors around `design` times the coefficients. The priors are flat unless replaced."""

    n_noise = 1

    def coefficients(self):
        return pm.Flat("beta", shape=self.dimension - 1)

    def sigma(self):
        return pm.HalfFlat("sigma")

    def prior(self):
        x = pt.concatenate([self.coefficients(), [self.sigma()]])
        return x, x

    def simulate(self, x):
        return self.design @ x

    def scatter(self, predicted, noise, xp):
        return predicted, noise[0]


class Correlated(Regression):
    """Simulated, correlated predictors. The posterior is 10,000 times narrower than the prior."""

    dataset, variant, dimension = "sblrc", "blr", 6

    def prepare(self, X, y, **_):
        self.observed, self.design = y, X

    def coefficients(self):
        return pm.Normal("beta", sigma=10, shape=self.dimension - 1)

    def sigma(self):
        return pm.HalfNormal("sigma", 10)


class KidScore(Regression):
    """Children's test scores, on their mothers' schooling and IQ and the product of the two."""

    dataset, variant, dimension = "kidiq", "kidscore_interaction", 5

    def prepare(self, kid_score, mom_hs, mom_iq, **_):
        self.observed, self.design = kid_score, with_intercept(mom_hs, mom_iq, mom_hs * mom_iq)

    def sigma(self):
        return pm.HalfCauchy("sigma", beta=2.5)


class Earnings(Regression):
    """Log earnings, on height, sex and their product."""

    dataset, variant, dimension = "earnings", "logearn_interaction", 5

    def prepare(self, earn, height, male, **_):
        self.observed, self.design = np.log(earn), with_intercept(height, male, height * male)


class Mesquite(Regression):
    """The log weight of mesquite bushes' leaves, on the logs of five measurements and a group."""

    dataset, variant, dimension = "mesquite", "logmesquite", 8

    def prepare(self, weight, diam1, diam2, canopy_height, total_height, density, group, **_):
        measurements = np.log([diam1, diam2, canopy_height, total_height, density])
        self.observed, self.design = np.log(weight), with_intercept(*measurements, group)


class Election(Regression):
    """Party identification in the National Election Study of 2000. Age is in four bands."""

    dataset, variant, dimension = "nes2000", "nes", 10

    def prepare(self, partyid7, real_ideo, race_adj, age_discrete, educ1, gender, income, **_):
        ages = [age_discrete == band for band in (2, 3, 4)]
        self.observed = partyid7
        self.design = with_intercept(real_ideo, race_adj, *ages, educ1, gender, income)
