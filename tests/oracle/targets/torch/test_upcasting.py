"""Half-precision linear layers that multiply in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from oracle.targets.engine.base import Query
from oracle.targets.torch import loading, upcasting
from oracle.targets.torch.tuned import TreeEngine
from oracle.types.decoder import Decoding
from oracle.types.settings import ModelSettings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", [(1,), (9,), (2, 7)])
def test_the_product_is_the_exact_one_rounded_once(monkeypatch, dtype, has_bias, shape):
    monkeypatch.setattr(upcasting, "_WEIGHTS_AT_ONCE", 32 * 8)
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(32, 21, bias=has_bias, dtype=dtype), torch.randn(*shape, 32, dtype=dtype)
    with torch.inference_mode():
        exact = rows.double() @ layer.weight.double().T + (layer.bias.double() if has_bias else 0)
        found = upcasting.UpcastLinear(layer)(rows)
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-3)


@pytest.mark.parametrize("has_instructions", [False, True])
def test_only_a_cpu_without_the_instructions_upcasts_and_it_copies_no_weights(monkeypatch, tiny, has_instructions):
    monkeypatch.setattr(upcasting, "is_on_x86", lambda model: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: has_instructions, raising=False)
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16)
    weights = [each.data_ptr() for each in model.parameters()]
    engine = loading.engine_for(model, ModelSettings(model=str(tiny), kv_cache_mb=1), model.config)
    assert isinstance(model.lm_head, upcasting.UpcastLinear) != has_instructions
    assert isinstance(engine, TreeEngine) and weights == [each.data_ptr() for each in model.parameters()]
    assert engine.run([Query((1, 2, 3) * 4, (), Decoding(max_new_tokens=2))])[0].tokens
