import math

import jax
import jax.extend
import pytest

from spmd_asr.models import attention
from spmd_asr.models.whisper.features import log_mel
from tests.samples.small_whisper import family_of
from tests.samples.steps import random_rows


def product_flops(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        inner = sum(map(product_flops, jax.extend.core.jaxprs_in_params(equation.params)))
        total += inner * (equation.params["length"] if equation.primitive.name == "scan" else 1)
    return total


@pytest.mark.parametrize(
    "freeze", [(), ("encoder",), ("decoder",), ("convolutions", "token_embedding")], ids=lambda parts: "+".join(parts)
)
def test_the_formula_counts_the_products_that_differentiation_makes(small_model, monkeypatch, freeze):
    """With plain attention, as the kernels recompute their scores."""
    monkeypatch.setattr(attention, "attend", lambda q, k, v, **_: jax.nn.softmax(q @ k.swapaxes(2, 3)) @ v)
    sizes = {"vocab_size": 512, "decoder_layers": 3}  # a vocabulary without padding
    family = family_of(small_model, freeze=freeze, config_overrides=sizes)
    rows, specs = random_rows(family, 1), family.parameters
    trained, frozen = (
        {name: jax.ShapeDtypeStruct(spec.shape, "float32") for name, spec in specs.items() if spec.trainable == wanted}
        for wanted in (True, False)
    )
    gradient = jax.grad(lambda trained, frozen: family.loss_sum(trained | frozen, rows, None))
    jaxpr = jax.make_jaxpr(gradient)(trained, frozen).jaxpr
    features = jax.make_jaxpr(lambda: log_mel(rows["audio"], 80))().jaxpr
    counted = product_flops(jaxpr) - product_flops(features)
    assert family.training_flops(rows["tokens"].shape[1]) == counted
