"""The report of each kind of outcome, in a real browser, on a laptop and on a phone."""

import contextlib
import re

import pytest

from tests.support import releases
from tests.support.browser import browsing

pytestmark = pytest.mark.slow

SCREENS = [(1280, 800), (390, 844)]
ANSWERS = {
    "failed": ("Gate failed", "Do not release"),
    "passed": ("Gate passed", "You can release"),
    "undecided": ("Gate undecided", "--max-draws"),
    "campaign": ("A violation was found for 11 of 11", "amis export runs/campaign"),
}
# What sticks out of the screen, or out of a box that would cut it. A picture may scroll.
CUT_OFF = """() => [...document.querySelectorAll("td, th, p, pre, code, .row > span")].filter(each => {
    const box = each.getBoundingClientRect(), frame = (each.closest(".wide") || document.body).getBoundingClientRect();
    return each.checkVisibility() && box.width && box.right > frame.right + 1;
}).map(each => each.innerText)"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("releases")):
        return {name: releases.make(name) for name in ANSWERS}


@pytest.mark.parametrize(("width", "height"), SCREENS)
@pytest.mark.parametrize("name", ANSWERS)
def test_the_first_screen_answers_and_nothing_is_cut_off(folders, name, width, height):
    answer, step = ANSWERS[name]
    with browsing(width, height) as visit:
        page = visit.page
        page.goto((folders[name] / "report.html").as_uri())
        assert page.inner_text("h1") == name and answer in page.inner_text(".headline")
        assert step in page.inner_text("#next") and page.locator("#next").bounding_box()["y"] + 40 < height
        assert page.locator("#worst mark").count() == (name in ("failed", "campaign"))
        assert not re.search(
            r"unsat|seeds:|τ|\b[0-9a-f]{12}\b(?!$)", page.inner_text("header").replace(page.inner_text("#next"), "")
        )
        if name != "campaign":
            assert not re.search(r"not safe|timeout|up to about", page.inner_text("body"))
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width and page.evaluate(CUT_OFF) == []
        missing = (
            "[...document.querySelectorAll('a[href^=\"#\"]')].filter(a => !document.getElementById(a.hash.slice(1)))"
        )
        assert page.evaluate(missing) == []
    assert visit.problems == []


@pytest.mark.parametrize(("width", "height"), SCREENS)
def test_the_worst_reply_leads_to_its_case_with_every_violating_draw(folders, width, height):
    with browsing(width, height) as visit:
        page = visit.page
        page.goto((folders["failed"] / "report.html").as_uri())
        assert "word" in page.inner_text("#worst a")
        page.click("#worst a")
        replies = page.locator(".inside:target .violation")
        replies.first.wait_for()
        assert replies.count() > 5 and 0 < replies.first.bounding_box()["y"] < height
        assert all(re.search(r"here the reply ends\.\s+If .* amis review", each) for each in replies.all_inner_texts())
