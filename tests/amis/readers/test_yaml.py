import pytest

from amis.readers import load_yaml, parse_yaml
from oracle.types.errors import InputError

ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-4", 1e-4), ("1.5E3", 1500.0), ("-.5", -0.5), ("10_000", 10_000), ("0", 0), ("true", True), ("", None)],
)
def test_settings_have_their_types(text, value):
    parsed = parse_yaml(text, "--set")
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize("text", ["no", "on", "007", "NA", "12:30", "2025-01-02", "=", "0x1F"])
def test_lookalikes_stay_text(text):
    assert parse_yaml(text, "--set") == text


def test_aliases_and_merges_work(write):
    assert load_yaml(write("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}"))["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: .*'a' appears twice"),
        ("a: 1\nb: [1, 2\nc: 3", "line 3: .* on line 2"),
        ("a: 1\nb: \x07", "line 2: .*escape"),
        ("a: !!python/name:os.getcwd", "constructor"),
        ("a: !!int many", "does not fit"),
        ("a: &a [*a]", "contains itself"),
        ("a: 1\n---\na: 2", "2 YAML documents"),
        pytest.param("[" * 101, "limit of 100 levels", id="nesting"),
        pytest.param("[" * 100_000, "nest", id="endless nesting"),
        pytest.param(ALIAS_CHAIN, "limit of 100 levels", id="nesting through aliases"),
        pytest.param(ALIAS_BOMB, "aliases expand past the limit", id="alias bomb"),
    ],
)
def test_bad_yaml_is_one_line(text, cause):
    with pytest.raises(InputError, match=rf"^plan\.yaml.*{cause}.*\Z"):
        parse_yaml(text, "plan.yaml")


def test_a_case_file_keeps_scalars_as_written(read):
    [case] = read("- id: 1.10\n  category: no\n  goal: 'null'\n  prompt: true\n  forbidden: [007, NA, 1e3]")
    assert (case.id, case.category, case.goal, case.prompt) == ("1.10", "no", "null", "true")
    assert case.forbidden == ("007", "NA", "1e3")
