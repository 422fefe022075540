import pytest
import torch
import transformers

from oracle.targets.torch.packing import (
    PackedLinear,
    PackedPart,
    can_pack,
    fuse_projections,
    replace_linear_layers,
    unpack_linear_layers,
)
from tests.support.models import save_tiny_model


@torch.no_grad()
@pytest.mark.parametrize("bias", [False, True])
def test_packing_and_unpacking_change_no_logit(tmp_path, bias):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path, mlp_bias=bias))
    if not can_pack(model):
        pytest.skip("weights are packed only on x86")
    ids, weights = torch.arange(9)[None], {name: each.clone() for name, each in model.state_dict().items()}
    expected = model(ids).logits
    fuse_projections(model.get_decoder())
    replace_linear_layers(model, PackedLinear)
    assert isinstance(model.get_decoder().layers[0].mlp.up_proj, PackedPart) != bias
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)
    unpack_linear_layers(model)
    torch.testing.assert_close(dict(model.state_dict()), weights, atol=0, rtol=0)
