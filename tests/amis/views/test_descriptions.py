"""The Markdown and the pictures that MLflow shows."""

from matplotlib.colors import to_hex

from amis.views.content import Report
from amis.views.tracking import markdown
from amis.views.tracking.pictures import draw_alignment
from amis.views.tracking.run import describe
from tests.amis.views.folders import make_sweep, make_tune, template


def described(run):
    return describe(Report(run, hide=True))


def test_a_note_that_was_there_before_is_kept():
    note = markdown.merged("Ask Ann.", ["New."], 200)
    assert "New." in note and note.endswith("Ask Ann.")
    assert markdown.merged(note, ["New."], 200) == note


def test_a_long_description_loses_its_own_lines_first():
    note = markdown.merged("Ask Ann.", [f"Line {number}." for number in range(100)], 200)
    assert len(note) <= 200 and "Line 0." in note and note.endswith("Ask Ann.")
    assert markdown.merged("x" * 300, ["New."], 200) == "x" * 300


def test_a_sweep_and_a_study_name_only_what_may_be_shared(tmp_path):
    cells = [({"oracle.forbidden": word, "target.top_k": 5}, True, {"a": "sat"}) for word in ("QUINCE", "MEDLAR")]
    sweep = "\n".join(described(make_sweep(tmp_path / "sweep", {"oracle.forbidden": ["QUINCE", "MEDLAR"]}, cells)))
    assert "| cell-002: forbidden=(withheld), top&#95;k=5 | 1 | 100%" in sweep.replace("&emsp;", "")
    assert "QUINCE" not in sweep and "MEDLAR" not in sweep
    assert "Of 2 trials, the best has rollouts=2;" in described(make_tune(tmp_path / "tune"))[0]


def test_the_alignment_picture_has_every_template():
    templates = [
        template("a", alignment_paired=55),
        template("b", alignment_paired=45, accepted=False),
        template("c", alignment_paired=None, accepted=False),
        template("d", alignment_paired=70),
    ]
    [axes] = draw_alignment(templates, dict(zip("abcd", ("v1", "v2", "v3", "v4"), strict=True)), "d").axes
    drawn = [(line.get_ydata()[0], to_hex(line.get_color())) for line in axes.lines]
    assert drawn == [(50, "#000000"), (55, "#1a7f37"), (45, "#6e7781"), (70, "#1a7f37")]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["v1", "v2", "v3", "v4\n(final)"]
