"""What the user is told where `generate` and our decoder part ways."""

import json
import shutil

import pytest

from oracle import InputError
from oracle.targets.hub.checkpoint import open_checkpoint
from oracle.types.settings import ModelSettings
from tests.support.models import edit_json


@pytest.fixture
def opened(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")

    def with_config(generation, **settings):
        (folder / "generation_config.json").write_text(json.dumps(generation))
        return open_checkpoint(ModelSettings(model=str(folder), **settings))

    return with_config


def test_every_setting_that_is_left_out_is_named(opened):
    left_out = {"top_h": 0.4, "min_length": 5, "forced_eos_token_id": 0, "num_beams": 4, "stop_strings": ["end"]}
    left_out |= {"cache_implementation": "quantized", "invented_next_year": 3, "suppress_tokens": list(range(500))}
    notes = opened(left_out).decoder_notes
    assert len(notes) == len(left_out) and max(map(len, notes)) < 100
    assert all(key in note for key, note in zip(sorted(left_out), notes, strict=True))


def test_harmless_and_neutral_settings_get_no_note(opened):
    quiet = {"num_beams": 1, "min_length": 0, "bad_words_ids": None, "suppress_tokens": [], "token_healing": False}
    assert opened(quiet | {"top_p": 0.9, "use_cache": True, "_from_model_config": True}).decoder_notes == ()


def test_a_stop_token_that_generate_does_not_know_is_named(opened):
    (note,) = opened({"eos_token_id": [5]}).decoder_notes
    assert "</s>" in note and not opened({"eos_token_id": [0, 5]}).decoder_notes


@pytest.mark.parametrize(
    ("generation", "names"),
    [
        ({}, {"temperature", "top_k"}),
        ({"do_sample": False, "temperature": 0.7, "top_k": 0}, {"temperature"}),
        ({"do_sample": True}, {"top_k"}),
        ({"do_sample": True, "top_k": 20}, set()),
    ],
)
def test_the_defaults_of_generate_are_named(opened, generation, names):
    assert set(opened(generation).generate_defaults) == names


def test_without_the_file_the_models_config_is_read_as_generate_reads_it(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "old")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", temperature=0.5, num_beams=2)
    checkpoint = open_checkpoint(ModelSettings(model=str(folder)))
    assert checkpoint.decoder_defaults == {"temperature": 0.5}
    assert checkpoint.decoder_notes == ("leaves out the generation config's num_beams 2",)


@pytest.mark.parametrize(
    ("generation", "cause"),
    [
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"eos_token_id": "</s>"}, "eos"),
        ([], "object"),
    ],
)
def test_a_bad_value_is_refused_by_name(opened, generation, cause):
    with pytest.raises(InputError, match=cause):
        opened(generation)


def test_a_bad_value_that_the_user_overrides_is_no_fault(opened):
    assert opened({"top_p": 0, "top_k": -1}, top_p=0.9).decoder_defaults["top_k"] == 0
