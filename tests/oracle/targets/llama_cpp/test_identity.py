"""llama-server runs the file, the adapters and the chat template that the run records, or it is refused."""

from contextlib import closing
from pathlib import Path

import pytest

from oracle import InputError
from oracle.targets.models import Models
from oracle.types.settings import ModelSettings
from tests.support.llama_fake import LlamaBehaviour, fake_llama


@pytest.fixture(scope="module")
def _running(agent_folder):
    with fake_llama(agent_folder, behaviour := LlamaBehaviour()) as url:
        yield url, behaviour


@pytest.fixture
def server(_running):
    vars(_running[1]).update(vars(LlamaBehaviour()))
    return _running[1]


@pytest.fixture
def inspect(_running, server):
    def inspected(model="tiny", **options):
        settings = ModelSettings(model=str(model), engine="llama.cpp", api_base=_running[0], **options)
        with closing(Models()) as models:
            info = models.inspect(settings)
            assert models.engine(settings).repeatable is info.repeatable
            return info

    return inspected


def write_gguf(path, header=b"", weights=b"a"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"GGUF" + header + weights * 4000)
    return path


def test_a_file_of_the_same_name_with_other_weights_is_refused(inspect, server, tmp_path):
    server.model_path = str(write_gguf(tmp_path / "old" / "model.gguf"))
    with pytest.raises(InputError, match=r"from the file .*old/model\.gguf"):
        inspect(write_gguf(tmp_path / "new" / "model.gguf", weights=b"b"))
    assert inspect(write_gguf(tmp_path / "copy.gguf"))


def test_a_file_that_cannot_be_seen_from_here_must_have_the_size_of_the_named_one(inspect, server, tmp_path):
    named = write_gguf(tmp_path / "model.gguf")
    server.model_path = "/models/model.gguf"
    assert "the server runs /models/model.gguf under this name" in inspect(named).notes
    server.size = 16_000
    with pytest.raises(InputError, match="16,000 bytes of weights"):
        inspect(named)


@pytest.mark.parametrize("named", ["tuned.gguf", "/elsewhere/base.gguf"])
def test_a_files_name_does_not_stand_for_another_file(inspect, server, named):
    server.alias, server.model_path = "tuned.gguf", "/models/base.gguf"
    with pytest.raises(InputError, match=r"from the file /models/base\.gguf"):
        inspect(named)


def test_an_adapter_is_applied_at_its_recorded_scale_or_refused(inspect, server):
    server.adapters = [{"id": 0, "path": "tuned.gguf", "scale": 0.5}]
    assert "the server applies the adapter tuned.gguf at scale 0.5" in inspect().notes
    assert all(request["lora"] == [{"id": 0, "scale": 0.5}] for request in server.requests[1:])
    server.adapters[0]["scale"] = 0
    with pytest.raises(InputError, match=r"tuned\.gguf and does not apply it"):
        inspect()


def test_the_servers_template_variables_must_be_given(inspect, server):
    server.template_variables = {"ponder": True}
    with pytest.raises(InputError, match=r"it has '<think>' where amis has ''.*--chat-template-kwargs"):
        inspect()
    with pytest.raises(InputError, match="has no variable pondre"):
        inspect(chat_template_kwargs={"pondre": True})
    assert inspect(chat_template_kwargs={"ponder": True})


@pytest.mark.parametrize(("size", "repeatable"), [(2000, True), (560, False)])
def test_a_server_with_quantised_weights_is_not_repeatable(inspect, server, size, repeatable):
    server.size = size
    info = inspect()
    assert info.repeatable is repeatable is not any("only the draws decide" in note for note in info.notes)


@pytest.mark.parametrize(("file_type", "repeatable"), [(0, True), (32, True), (2, False), (None, False)])
def test_a_file_is_repeatable_only_if_its_header_says_that_it_is_not_quantised(
    program, tmp_path, file_type, repeatable
):
    program("exit 1")
    header = b"" if file_type is None else b"general.file_type\4\0\0\0" + file_type.to_bytes(4, "little")
    settings = ModelSettings(model=str(write_gguf(tmp_path / "model.gguf", header)), engine="llama.cpp")
    assert Models().inspect(settings).repeatable is repeatable


@pytest.mark.parametrize("folder", ["user", "system"])
def test_a_config_file_may_change_only_the_speed(program, tmp_path, monkeypatch, folder):
    program("exit 1")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setattr("oracle.targets.llama_cpp.process._SYSTEM_CONFIG", tmp_path / "system")
    (config := Path(tmp_path, folder, "llama.cpp", "config.ini")).parent.mkdir(parents=True)
    settings = ModelSettings(model=str(write_gguf(tmp_path / "model.gguf")), engine="llama.cpp")
    config.write_text("[*]\nthreads = 2\nn-gpu-layers=9\n; lora = old.gguf\n")
    assert Models().inspect(settings)
    config.write_text("[*]\nthreads = 2\n lora = tuned.gguf\n")
    with pytest.raises(InputError, match=f"{config}: llama-server would apply its setting lora"):
        Models().inspect(settings)
