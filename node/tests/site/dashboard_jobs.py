"""The scene of dashboard.py in which jobs are found and read, and the page says what it is doing."""

from browser import PHONE, go, intertie, press, row, shows, turn_to
from playwright.sync_api import Page, Route, expect

POSITION = "[scrollY, document.querySelector('.rows').scrollLeft]"


def search(page: Page, address: str, names: list[str]) -> None:
    turn_to(page, f"jobs?{address}")
    expect(page.locator("tbody td:nth-child(2)")).to_have_text(names)


def finding(page: Page) -> None:
    go(page, "Jobs")
    # The newest is an array of more tasks than a listing reaches.
    expect(row(page, "sweep")).to_have_count(1)
    expect(row(page, "loud")).to_be_visible()
    loud, sweep = (row(page, name).get_by_role("link").inner_text() for name in ["loud", "sweep"])
    words = page.get_by_role("searchbox")
    words.fill("R&D #1")
    words.press("Enter")
    expect(page.locator("tbody td:nth-child(2)")).to_have_text(["r&d#1"])
    shows(page, "Jobs", "search")
    # A state's link keeps the words.
    press(page, page.get_by_role("link", name="failed"))
    expect(page.locator(".empty")).to_have_text("No such jobs.")
    expect(words).to_have_value("R&D #1")
    search(page, f"words={loud}", ["loud"])
    search(page, f"words={sweep}_19000", ["[19000] sweep"])
    search(page, "words=sleep+600", ["endless"])
    search(page, "words=nobody", ["theirs"])
    search(page, "user=nobody", ["theirs"])
    search(page, "site=south", ["endless", "loud"])
    search(page, "site=south&state=failed", ["loud"])
    search(page, "site=south&user=nobody", [])


def reading(page: Page) -> None:
    output, error = (page.get_by_role("region", name=f"Standard {name}") for name in ["output", "error"])
    search(page, "words=loud", ["loud"])
    press(page, row(page, "loud").get_by_role("link"))
    shows(page, "Job loud", "failed")
    expect(page.locator("dt:text('Exit status') + dd")).to_have_text("3")
    assert output.locator("pre").inner_text().split() == [str(number) for number in range(19901, 20001)]
    expect(output).to_contain_text("only the end")
    expect(error.locator("pre")).to_have_text("<b>broken</b> \\u{1b}[31m")
    expect(error).not_to_contain_text("only the end")

    # This one still runs at the partner, and its one line is longer than the limit.
    search(page, "words=endless", ["endless"])
    press(page, row(page, "endless").get_by_role("link"))
    expect(output.locator("pre")).to_have_text("0" * (16384 - 5) + "7 up")
    expect(error).to_contain_text("printed nothing")
    shows(page, "Job endless", "running")
    expect(page.get_by_role("button", name="Cancel the job")).to_be_visible()
    turn_to(page, "jobs/ffffffffffff")
    shows(page, "This page cannot be shown", "missing")
    expect(page.locator("#page main")).to_contain_text("no job here")
    expect(page.get_by_role("button", name="Cancel the job")).to_have_count(0)
    page.reload()
    shows(page, "This page cannot be shown", "missing")
    go(page, "Jobs")


def keeping_the_place(page: Page) -> None:
    page.set_viewport_size(PHONE)
    page.evaluate("scrollTo(0, 400); document.querySelector('.rows').scrollLeft = 150")
    intertie("submit", "--hold", "--name", "newcomer", "--", "true")
    expect(row(page, "newcomer")).to_have_count(1)
    assert page.evaluate(POSITION) == [400, 150]
    row(page, "loud").get_by_role("link").dispatch_event("click")
    expect(page.get_by_role("heading", level=1)).to_have_text("Job loud")
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect(row(page, "newcomer")).to_have_count(1)
    assert page.evaluate(POSITION) == [400, 150]


def saying_what_it_does(page: Page) -> None:
    activity = page.locator("#activity")
    page.get_by_role("searchbox").fill("half a wo")
    expect(activity).to_have_text("Live updates are paused while you type.")
    intertie("submit", "--hold", "--name", "unseen", "--", "true")
    page.wait_for_timeout(2500)
    expect(row(page, "unseen")).to_have_count(0)
    shows(page, "Jobs", "paused")
    page.get_by_role("button", name="Resume").click()
    expect(row(page, "unseen")).to_have_count(1)
    expect(activity).to_be_empty()
    page.get_by_role("heading", level=1).select_text()
    expect(activity).to_contain_text("while you select text")
    page.evaluate("getSelection().removeAllRanges()")
    expect(activity).to_be_empty()

    held: list[Route] = []
    page.route("**/dashboard/balances", lambda route: held.append(route))
    turn_to(page, "balances")
    expect(activity).to_have_text("Loading…")
    expect(page.locator("main[inert]")).to_have_count(1)
    while not held:
        page.wait_for_timeout(50)
    held[0].continue_()
    page.unroute("**/dashboard/balances")
    shows(page, "Balances", "loaded")
    expect(activity).to_be_empty()

    page.context.set_offline(True)
    turn_to(page, "contracts")
    expect(activity).to_contain_text("cannot be reached")
    shows(page, "This page cannot be shown", "unreachable")
    page.context.set_offline(False)
    shows(page, "Contracts", "reached-again")

    search(page, "words=unseen", ["unseen"])
    press(page, row(page, "unseen").get_by_role("link"))
    press(page, page.get_by_role("button", name="Cancel the job"))
    expect(page.get_by_role("status")).to_contain_text("cancelled")
    shows(page, "Job unseen", "notice")
    press(page, page.get_by_role("button", name="Dismiss"))
    expect(page.get_by_text("is cancelled.")).to_have_count(0)
    expect(page.get_by_role("button", name="Dismiss")).to_have_count(0)

    other = page.context.new_page()
    other.goto(page.url)
    press(other, other.get_by_role("button", name="Sign out"))
    shows(page, "You are signed out", "signed-out")


def play(page: Page) -> None:
    finding(page)
    reading(page)
    keeping_the_place(page)
    saying_what_it_does(page)
