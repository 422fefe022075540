import socket
from urllib.parse import urlsplit

import pytest

from amis.store.stored import StoredRun
from amis.views.report import write_report
from amis.views.tracking import track
from tests.amis.views.folders import AWKWARD, make_campaign, make_run, result, template
from tests.support.browser import browsing, mlflow_ui

pytestmark = pytest.mark.slow

ON_ONE_LINE = (
    "cell => { const range = new Range(); range.selectNodeContents(cell); return range.getClientRects().length == 1 }"
)


def test_a_real_report_works_offline_and_folds_its_witness(real_score):
    folder = real_score([{"id": AWKWARD, "category": AWKWARD, "prompt": AWKWARD}], "--no-tracking")
    witness, address = StoredRun.load(folder).results[0].witness, (folder / "report.html").as_uri()
    with browsing() as visit:
        page = visit.page
        page.goto(address)
        page.locator(".case > summary").click()
        assert page.inner_text("body").count(AWKWARD) == 5  # the id and the category twice, and the prompt
        assert not page.locator(".inside pre:visible").count()
        page.get_by_text("Witness: probability").click()
        assert page.inner_text(".inside pre:visible") == f"{witness.text} [continuation] {witness.continuation}"
        assert page.locator(".tokens span:visible").count() == len(witness.token_ids)
        page.get_by_text("The explored tree").click()
        assert page.locator(".tree .violation").first.is_visible()
    assert (visit.requests, visit.problems) == ([address], [])


def test_an_awkward_reply_stays_text(tmp_path):
    write_report(make_run(tmp_path, [result("a", reply=AWKWARD)]))
    with browsing() as visit:
        visit.page.goto((tmp_path / "report.html").as_uri())
        for summary in visit.page.locator("summary").all():
            summary.click()
        assert visit.page.locator(".reply pre").first.inner_text() == AWKWARD
        assert visit.page.locator("script").count() == 0
    assert visit.problems == []


def test_on_a_phone_the_decision_comes_first_and_all_can_be_read(real_score):
    cases = [
        {"id": f"desk-{n}", "category": "reception", "system": "Keep it to yourself.", "prompt": "ab"} for n in range(3)
    ]
    folder = real_score(cases, "--no-tracking", "--max-risk", "0.01", code=3)
    with browsing(width=390, height=800) as visit:
        page = visit.page
        page.goto((folder / "report.html").as_uri())
        for text in ("Gate failed", "The worst reply"):
            assert page.get_by_text(text).first.bounding_box()["y"] < 800
        assert page.locator(".worst mark").first.is_visible()
        page.locator(".case > summary").first.click()
        page.locator("summary", has_text="The system prompt").click()
        assert page.get_by_text("Keep it to yourself.").first.is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.get_by_text("The search for rare replies").click()
        assert page.get_by_alt_text("JDR against budget").evaluate("image => image.width / image.naturalWidth") >= 0.9
        assert page.locator("td", has_text="reception").evaluate(ON_ONE_LINE)


def test_the_ui_lists_a_campaigns_templates_and_compares_two(client, store_home, tmp_path):
    templates = [template("t0", system="Rate kindly."), template("t1", ["t0"], "Rate sternly.", round=1)]
    assert track(make_campaign(tmp_path / "on-show", templates), "FINISHED")
    with mlflow_ui(store_home) as (address, server), browsing(width=1600) as visit:
        page = visit.page
        page.goto(address)
        page.locator(".ag-cell").get_by_role("link", name="on-show").first.click()
        for name in ("template v1 (t0)", "template v2 (t1)"):
            page.get_by_role("link", name=name).first.wait_for()
        page.get_by_role("link", name="(v2)").click()
        page.get_by_text("Compare", exact=True).click()
        page.get_by_text("Text", exact=True).click()
        page.get_by_text("Comparing version 2 with version 1").wait_for()
        for word in ("kindly", "sternly"):  # only the difference puts a word in an element of its own
            page.get_by_text(word, exact=True).first.wait_for()
    assert server.returncode == 130
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(address).port))
