import sys
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

from jaxcount import JaxcountError
from jaxcount.config import plugins
from jaxcount.config.model import ModelConfig
from jaxcount.models.functional_model import get_functional_model


class Linear(nnx.Module):
    def __init__(self, levels, outputs, rngs, use_bias=True):
        self.out = nnx.Linear(levels[-1].channels, outputs, use_bias=use_bias, rngs=rngs)

    def __call__(self, features):
        return self.out(features[-1])


def create_model(decoder):
    return get_functional_model(ModelConfig(backbone="tiny", decoder=plugins.register_plugin(decoder)))


def test_any_callable_gets_a_stable_name_that_loads_it():
    candidates = [Linear, lambda: 1, lambda: 2, partial(Linear, use_bias=False), [].append]
    names = list(map(plugins.register_plugin, candidates))
    assert names[0] == f"{__name__}:Linear"
    assert names == list(map(plugins.register_plugin, candidates))
    assert all(map(plugins.is_plugin_name, names))
    assert list(map(plugins.load_plugin, names)) == candidates
    with pytest.raises(JaxcountError, match="a class or a function, not 3"):
        plugins.register_plugin(3)


def test_a_redefined_class_does_not_reuse_the_cached_model():
    def define_decoder(use_bias):
        class Decoder(Linear):
            def __init__(self, *arguments):
                super().__init__(*arguments, use_bias=use_bias)

        return Decoder

    models = [create_model(define_decoder(use_bias)) for use_bias in (True, False)]
    assert ["decoder.out.bias" in model.shapes for model in models] == [True, False]


def test_a_new_process_loads_a_revision_only_if_it_defines_the_class(monkeypatch):
    monkeypatch.setattr(plugins, "_plugins", {})
    with pytest.raises(JaxcountError, match=r"__main__ does not define Notebook\b.*register_plugin"):
        plugins.load_plugin("__main__:Notebook__2")
    monkeypatch.setattr(sys.modules["__main__"], "Notebook", Linear, raising=False)
    assert plugins.load_plugin("__main__:Notebook__2") is Linear


def test_an_error_in_a_plugin_names_its_file_and_line():
    class Broken(Linear):
        def __call__(self, features):
            return self.out(features[0])

    line_number = Broken.__call__.__code__.co_firstlineno + 1
    with pytest.raises(JaxcountError, match=rf"Broken: fails with TypeError.*test_plugins.py, line {line_number}\)"):
        create_model(Broken)


@pytest.mark.parametrize("pass_rngs", [True, False])
def test_dropout_follows_the_key_in_training_and_is_off_in_evaluation(pass_rngs):
    class WithDropout(Linear):
        def __init__(self, levels, outputs, rngs):
            super().__init__(levels, outputs, rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs if pass_rngs else None)

        def __call__(self, features):
            return self.out(self.dropout(features[-1]))

    model, rng = create_model(WithDropout), np.random.default_rng(0)
    assert model.shapes == create_model(Linear).shapes
    weights = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in model.shapes.items()}
    features = [np.ones((2, 4, 4, 48), np.float32)]

    @jax.jit
    def decode(seed):
        network = model.build_network(weights)
        network.set_training(jax.random.key(seed), None, "batch")
        return network.decoder(features), model.build_network(weights).decoder(features)

    (first, evaluated), (repeated, _), (second, _) = map(decode, (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, second)
    assert not np.allclose(*first)
    expected = weights["decoder.out.kernel"].sum() + weights["decoder.out.bias"][0]
    np.testing.assert_allclose(evaluated, expected, atol=1e-5)
