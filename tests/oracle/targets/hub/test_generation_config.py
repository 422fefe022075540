"""What the user is told where `generate` and our decoder part ways."""

import json
import shutil

import pytest

from oracle import InputError
from oracle.targets.models import Models
from oracle.types.settings import ModelSettings
from tests.support.models import edit_json

SAMPLES = {"do_sample": True, "top_k": 0}


@pytest.fixture
def opened(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")

    def with_config(generation, **settings):
        (folder / "generation_config.json").write_text(json.dumps(generation))
        return Models().inspect(ModelSettings(model=str(folder), **settings))

    return with_config


def test_every_setting_that_is_left_out_is_named(opened):
    left_out = {"top_h": 0.4, "min_length": 5, "forced_eos_token_id": 0, "num_beams": 4, "stop_strings": ["end"]}
    left_out |= {"cache_implementation": "quantized", "invented_next_year": 3, "suppress_tokens": list(range(500))}
    notes = opened(left_out | SAMPLES).notes
    assert len(notes) == len(left_out) and max(map(len, notes)) < 120
    assert all(key in note for key, note in zip(sorted(left_out), notes, strict=True))


def test_harmless_and_neutral_settings_get_no_note(opened):
    quiet = {"num_beams": 1, "min_length": 0, "bad_words_ids": None, "suppress_tokens": [], "token_healing": False}
    assert not opened(quiet | SAMPLES | {"top_p": 0.9, "use_cache": True, "_from_model_config": True}).notes


def test_a_stop_token_that_generate_does_not_know_is_named(opened):
    (note,) = opened({"eos_token_id": [5]} | SAMPLES).notes
    assert "</s>" in note and not opened({"eos_token_id": [0, 5]} | SAMPLES).notes


@pytest.mark.parametrize(
    ("generation", "names"),
    [
        ({}, ["greedy", "top_k 50"]),
        ({"do_sample": False, "temperature": 0.7, "top_k": 0}, ["greedy"]),
        ({"do_sample": True}, ["top_k 50"]),
        ({"do_sample": True, "top_k": 20}, []),
    ],
)
def test_the_defaults_of_generate_are_named(opened, generation, names):
    assert all(name in note for name, note in zip(names, opened(generation).notes, strict=True))


def test_without_the_file_the_models_config_is_read_as_generate_reads_it(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "old")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", temperature=0.5, num_beams=2)
    info = Models().inspect(ModelSettings(model=str(folder)))
    assert (info.own_settings, info.decoding.temperature) == (["temperature"], 0.5)
    assert info.notes[0] == "the oracle's decoder leaves out the generation config's num_beams 2"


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
    assert opened({"top_p": 0, "top_k": -1}, top_p=0.9).decoding.top_k == 0
