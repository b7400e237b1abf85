"""The losses and the closed form as parts of an Equinox training loop."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import make_circles

from jaxml import evaluate, losses, rvml, virtual_points
from tests.helpers import KEY

X, Y = make_circles(200, noise=0.05, factor=0.4, random_state=0)
X = X.astype(np.float32)


def through_closed_form(z):
    v = virtual_points.classes(Y) - 0.5
    return losses.squared(z[100:] @ rvml.solve(z[:100], v[:100], 1e-2), v[100:]).mean()


@pytest.mark.parametrize("loss", [lambda z: losses.all_pairs_loss(z, Y), through_closed_form])
@pytest.mark.slow
def test_training_an_encoder_and_using_it_as_features(loss):
    model, optimizer = eqx.nn.MLP(2, 4, 32, 1, key=KEY), optax.adam(0.03)
    state = optimizer.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        updates, state = optimizer.update(eqx.filter_grad(lambda model: loss(jax.vmap(model)(X)))(model), state)
        return eqx.apply_updates(model, updates), state

    def area(model):
        return evaluate.pair_auc(rvml.fit(X, Y, lam=1e-3, features=eqx.filter_vmap(model)).metric(X), Y)

    before = area(model)
    for _ in range(200):
        model, state = step(model, state)
    assert before < 0.9 < 0.99 < area(model)


def test_an_encoder_in_training_mode_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="depends on the other rows of its batch"):
        rvml.fit(X, Y, lam=1e-3, features=lambda rows: rows - rows.mean(axis=0))


def test_an_encoder_wrapped_by_equinox_is_named_in_the_fit():
    network = eqx.filter_vmap(eqx.nn.Linear(2, 4, key=KEY))
    assert type(network).__name__ in repr(rvml.fit(*make_circles(40, random_state=0), features=network))
