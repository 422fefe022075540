import platform
import subprocess
import sys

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
from tests.support.files import ROOT
from tests.support.models import SMOL, save_tiny_model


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


_LOADING = """
import ctypes, sys, transformers
from benchmarks.processes import megabytes
from oracle.targets.torch.loading import load_engine
from oracle.types.settings import ModelSettings

settings = ModelSettings(model=sys.argv[1], device="cpu")
engine = load_engine(settings, transformers.AutoConfig.from_pretrained(sys.argv[1]))
held = megabytes("VmRSS")
ctypes.CDLL(None).malloc_trim(0)
print(held - megabytes("VmRSS"))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to give memory back")
def test_the_weights_that_packing_replaced_take_no_memory():
    command = [sys.executable, "-c", _LOADING, SMOL]
    unused_megabytes = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert float(unused_megabytes) < 40  # glibc would keep 100 to 400
