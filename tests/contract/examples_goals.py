import numpy as np

from fastabs import LGA, PolynomialFeatures, QuadraticForm
from tests.contract.example import Example
from tests.recommender.simulations import simulate_log, simulate_nonlinear_log

LOG, NONLINEAR_LOG = simulate_log(300, 4, 3).log, simulate_nonlinear_log(600).log
C, A = np.random.default_rng(0).normal(size=(2, 30, 2))


def make_model_probe(log):
    return lambda model: (
        model.predict(log),
        model.choose(log),
        model.lifted_outcomes,
        model.goals(log),
        model.recommend(log.contexts()[0]),
    )


def fit_form():
    return QuadraticForm.fit(C, A, -np.sum((C - A) ** 2, axis=1))


def get_latent_outputs(latent):
    return latent.goals(C), latent.context_term(C), latent.action_term(A), latent.best_action(C)


EXAMPLES = [
    Example(lambda: LGA(2).fit(LOG), make_model_probe(LOG)),
    Example(lambda: LGA().fit(NONLINEAR_LOG), make_model_probe(NONLINEAR_LOG)),
    Example(lambda: LGA(2, method="paper", step="auto").fit(LOG), make_model_probe(LOG)),
    Example(fit_form, lambda form: (form(C, A), get_latent_outputs(form.decompose()))),
    Example(lambda: fit_form().decompose(), get_latent_outputs),
    Example(lambda: PolynomialFeatures(2, 3), lambda psi: psi(C)),
]
