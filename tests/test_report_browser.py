"""The page as people use it, in Chromium. Each side's audio is a tone of its own, which tells A from B."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from scipy.stats import binomtest
from test_report import SCRIPT, build, make, pitch_of, write_metrics

from plumbing.report.page import TRIALS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    examples, after, before = make(folder, 30, seconds=1)
    examples[1], after[1] = replace(examples[1], text=SCRIPT), replace(after[1], heard=SCRIPT)
    write_metrics(folder / "metrics.jsonl", 6)
    build(folder, examples, after, before, folder / "metrics.jsonl")
    return folder / "report.html"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def tab(browser, report):
    """A new visitor. No test may raise an error in the page, run the rows' text, or fetch anything."""
    tab, faults = browser.new_page(), []
    own = ("data:", "blob:", report.as_uri())
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("request", lambda request: request.url.startswith(own) or faults.append(request))
    tab.goto(report.as_uri())
    yield tab
    assert tab.evaluate("window.ran") is None and not faults
    tab.close()


def play(tab, *players):
    for player in players:
        tab.get_by_role("button", name=f"Play {player}").dispatch_event("click")
        tab.wait_for_selector(f"[data-play={player}][data-played]")


def answer(tab, naturalness, timbre):
    """Prefers these sides, told by their pitch. Returns the letter of the side called after."""
    before, after = sorted("AB", key=lambda letter: pitch_of(tab.get_attribute(f"#play-{letter}", "src")))
    letters = {"before": before, "after": after, "same": "same"}
    tab.click("#trial h3")  # a page may play only after a real click
    play(tab, "prompt", "A", "B")
    tab.check(f"[name=naturalness][value={letters[naturalness]}]")
    tab.check(f"[name=timbre][value={letters[timbre]}]")
    return after


def save(tab):
    with tab.expect_download() as download:
        tab.click("#save")
    return json.loads(download.value.path().read_text())


def shown(tab):
    return [row.get_attribute("data-id") for row in tab.locator("article:visible").all()]


def test_a_whole_listening_test_is_blind_until_its_end_and_is_counted_right(tab):
    after_was = []
    for n in range(TRIALS):
        assert not re.search("before|after", tab.inner_text("#trial")) and not tab.text_content("#timbre")
        after_was.append(answer(tab, "after" if n < 14 else "before" if n < 18 else "same", "before"))
        tab.click("#vote")
    assert "78% of the decided votes (95% interval 55% to 91%)" in tab.inner_text("#naturalness")
    assert "after 0, before 20" in tab.inner_text("#timbre") and not tab.is_visible("#trial")
    saved = save(tab)
    assert (saved["models"], saved["complete"]) == ({"before": "demo", "after": "runs/sde-1"}, True)
    assert set(after_was) == {"A", "B"} and len({vote["id"] for vote in saved["votes"]}) == saved["trials"] == TRIALS
    assert [vote[letter] for vote, letter in zip(saved["votes"], after_was, strict=True)] == ["after"] * TRIALS
    assert [saved["naturalness"][side] for side in ("after", "before", "same")] == [14, 4, 2]
    assert saved["naturalness"]["interval"] == pytest.approx(tuple(binomtest(14, 18).proportion_ci(method="wilson")))
    tab.click("#undo")
    assert tab.is_visible("#trial") and not tab.is_visible("#result")


def test_votes_outlast_a_reload_and_can_be_undone(tab):
    for _ in range(3):
        answer(tab, "after", "same")
        tab.click("#vote")
    saved = save(tab)
    assert not saved["complete"] and len(saved["votes"]) == 3
    tab.reload()
    assert save(tab) == saved and tab.inner_text("#progress") == f"4 of {TRIALS}"
    tab.dblclick("#undo")
    answer(tab, "before", "same")
    tab.click("#vote")
    votes = save(tab)["votes"]
    assert [vote["id"] for vote in votes] == [vote["id"] for vote in saved["votes"]]
    assert [vote["naturalness"] for vote in votes] == ["after", "after", "before"]
    tab.on("dialog", lambda dialog: dialog.accept())
    tab.click("#restart")
    tab.reload()
    assert tab.inner_text("#progress") == f"1 of {TRIALS}"


def test_a_pair_that_was_not_played_takes_no_vote(tab):
    answer(tab, "after", "after")
    tab.dblclick("#vote")
    play(tab, "prompt", "A")
    assert tab.is_disabled("#vote") and tab.inner_text("#progress") == f"2 of {TRIALS}"
    answer(tab, "after", "after")
    tab.focus("#vote")
    for _ in range(20):  # a held key
        tab.keyboard.down("Enter")
    assert len(save(tab)["votes"]) == 2


def test_a_trial_takes_four_presses_of_tab(tab):
    tab.focus("[data-play=prompt]")
    for _ in range(2):
        for player in ("prompt", "A", "B"):
            tab.keyboard.press("Enter")
            tab.wait_for_selector(f"[data-play={player}][data-played]")
            tab.keyboard.press("Tab")
        for key in ("Space", "Tab", "ArrowRight", "Enter"):
            tab.keyboard.press(key)
    votes = save(tab)["votes"]
    assert len(votes) == 2 and all((vote["naturalness"], vote["timbre"]) == (vote["A"], vote["B"]) for vote in votes)
    assert tab.locator("audio:not([aria-label])").count() == 0


def test_only_regressions_are_listed_with_their_change_and_back_keeps_the_menu_true(tab):
    assert shown(tab) == ["r1"] and "error %\xa0+33.33" in tab.inner_text("article:visible .change")
    assert tab.text_content("article:visible .text") == tab.text_content("article:visible .after .heard") == SCRIPT
    rows = {"error": ["r1"], "similarity": [f"r{i}" for i in range(6)]}  # from row 6 on, similarity did not fall
    tab.select_option("#order", "similarity")
    assert shown(tab) == rows["similarity"]
    tab.goto("about:blank")
    tab.go_back()
    assert shown(tab) == rows[tab.input_value("#order")]
    tab.locator("article:visible .after audio").first.click(position={"x": 20, "y": 18})
    tab.wait_for_function("[...document.querySelectorAll('article audio')].some(audio => audio.currentTime > 0)")


def test_a_phone_shows_the_verdicts_and_readable_curves(tab):
    tab.set_viewport_size({"width": 390, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    verdicts = [cell.bounding_box() for cell in tab.locator("[data-column=verdict]").all()]
    assert len(verdicts) == 4 and all(box["x"] + box["width"] <= 390 for box in verdicts)
    curves = [image.bounding_box() for image in tab.locator("#curves img").all()]
    assert len(curves) == 9 and all(box["width"] > 340 for box in curves)
