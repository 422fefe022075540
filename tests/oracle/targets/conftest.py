import pytest

from tests.support.models import save_tiny_model


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Its heads are the smallest that vLLM's CPU build takes. Its own decoder must never reach a query."""
    return save_tiny_model(
        tmp_path_factory.mktemp("engines"),
        hidden_size=64,
        intermediate_size=64,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        generation={"do_sample": True, "temperature": 0.3, "top_k": 3, "top_p": 0.5, "repetition_penalty": 1.7},
    )
