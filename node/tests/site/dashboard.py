"""Uses the dashboard in headless Chromium: SCENE=NAME dashboard.py LINK... [WORD]..."""

import os
import sys

import dashboard_guests
import dashboard_jobs
from browser import chromium, go, intertie, press, row, shows, visit
from playwright.sync_api import Browser, Page, expect

SECTIONS = ["Federation", "Calendar", "Jobs", "Guests", "Agreements", "Quotas", "Balances", "Contracts", "Audit"]
LINKS = sys.argv[1:]


def empty(browser: Browser) -> None:
    page = visit(browser, LINKS[0])
    for section in SECTIONS:
        go(page, section)
        if section != "Audit":
            expect(page.locator(".empty").first).to_be_visible()
    assert "sign-in" not in page.url and page.context.cookies() == []

    go(page, "Jobs")
    job = intertie("submit", "--name", "fresh", "--", "echo", "<b>loud</b>").strip()
    expect(page.get_by_role("row").filter(has_text="fresh")).to_contain_text("done")
    # A link cannot make the page show a job's output as HTML.
    page.goto(f"{page.url.split('#')[0]}#/../v1/jobs/{job}/files/stdout")
    shows(page, "Federation", "crafted-link")

    second = visit(browser, LINKS[0])
    expect(second.get_by_role("alert")).to_contain_text("has been used")
    shows(second, "You are signed out", "signed-out")
    session = page.evaluate("localStorage.getItem('intertie-session')")
    press(page, page.get_by_role("button", name="Sign out"))
    shows(page, "You are signed out", "signed-out")
    asked = page.request.get(f"{page.url.split('#')[0]}v1/status", headers={"authorization": f"Bearer {session}"})
    assert asked.status == 401


def admin(page: Page) -> None:
    expect(page.locator("svg.map")).to_contain_text("16 CPUs")
    for section in SECTIONS:
        go(page, section)
    go(page, "Calendar")
    for kind in ["home", "guests", "reserved"]:
        expect(page.locator(f"svg path.{kind}")).to_be_visible()

    go(page, "Jobs")
    press(page, page.get_by_role("row").filter(has_text="onerror").get_by_role("link"))
    shows(page, "Job <img/src/onerror=alert(1)>", "job-waiting")
    expect(page.get_by_role("table")).to_contain_text("quota")
    press(page, page.get_by_role("button", name="Cancel the job"))
    expect(page.get_by_role("status")).to_contain_text("cancelled")
    go(page, "Jobs")
    press(page, page.get_by_role("row").filter(has_text="<script>").get_by_role("link"))
    shows(page, "Job <script>", "job-done")
    press(page, page.locator("dl").get_by_role("link"))
    shows(page, "Contract", "contract")
    expect(page.get_by_role("row").filter(has_text="valid")).to_have_count(8)
    with page.expect_download() as download:
        press(page, page.get_by_role("button", name="Download"))
    intertie("verify", str(download.value.path()))

    go(page, "Federation")
    press(page, page.get_by_role("link", name="An offer from east"))
    shows(page, "Offer from east", "offer")
    expect(page.locator("dl")).to_contain_text("<b>spring</b>")
    # Another site's page could send this form, but not the session with it.
    action = page.locator("form[data-to$=accept]").get_attribute("data-to")
    assert page.evaluate("to => fetch(to, {method: 'POST'}).then(answer => answer.status)", action) == 401
    press(page, page.get_by_role("button", name="Accept and sign"))
    expect(page.get_by_role("status")).to_contain_text("signed")
    shows(page, "Agreement with east", "agreement")

    go(page, "Federation")
    press(page, page.get_by_role("link", name="An offer from west"))
    page.get_by_label("This site lends").fill("cpus=5")
    press(page, page.get_by_role("button", name="Counter"))
    shows(page, "Offer to west", "counter")
    expect(row(page, "countered")).to_contain_text("west")
    press(page, row(page, "countered").get_by_role("link"))
    shows(page, "Offer from west", "countered")
    expect(page.locator("dl .state")).to_have_text("countered")
    page.go_back()
    press(page, page.get_by_role("button", name="Withdraw"))
    expect(page.get_by_role("status")).to_contain_text("closed")


def manager(page: Page) -> None:
    own = page.url.split("#")[0]
    press(page, page.get_by_role("link", name="Quotas"))
    shows(page, "Quotas", "managers-quotas")
    expect(page.get_by_role("link", name="Audit")).to_have_count(0)
    expect(page.get_by_role("link", name="Edit /cms")).to_have_count(0)
    press(page, page.get_by_role("link", name="Edit /atlas/production"))
    shows(page, "Quota of /atlas/production", "quota")
    quota = page.get_by_label("Quota", exact=True)
    present = quota.input_value()
    quota.fill("cpus=seven")
    quota.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("whole numbers")
    # What is typed outlasts a live update.
    quota.fill(present.replace("cpus=8", "CPUs = 7"))
    intertie("quota", "set", "atlas/production", "cpus=9")
    page.wait_for_timeout(2500)
    expect(quota).to_have_value(present.replace("cpus=8", "CPUs = 7"))
    # It does not undo a change that was made in the meantime.
    quota.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("changed meanwhile")
    press(page, page.get_by_role("link", name="Back"))
    press(page, page.get_by_role("link", name="Edit /atlas/production"))
    expect(quota).to_have_value(present.replace("cpus=8", "cpus=9"))
    quota.fill(present.replace("cpus=8", "CPUs = 7"))
    quota.press("Enter")
    expect(page.get_by_role("row").filter(has_text="/atlas/production")).to_contain_text("of 7 CPUs")

    intertie("quota", "set", "atlas/brief", "cpus=1")
    page.goto(f"{own}#/quotas/edit?group=/atlas/brief")
    quota.fill("cpus=2")
    intertie("vo", "group", "remove", "atlas/brief")
    quota.press("Enter")
    expect(page.get_by_role("alert")).to_be_visible()
    assert "brief" not in intertie("quota", "show")

    page.goto(f"{own}#/quotas/edit?group=/cms")
    shows(page, "Quota of /cms", "quota")
    quota.fill("cpus=1")
    quota.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("only a manager of /cms")
    shows(page, "Quota of /cms", "quota-refused")
    page.goto(f"{own}#/audit")
    expect(page.locator("#page main")).to_contain_text("only the site's admins")
    page.goto(f"{own}#/jobs")
    expect(page.locator(".empty")).to_be_visible()


with chromium() as browser:
    match os.environ["SCENE"]:
        case "empty":
            empty(browser)
        case "busy":
            admin(visit(browser, LINKS[0]))
            manager(visit(browser, LINKS[1]))
        case "jobs":
            dashboard_jobs.play(visit(browser, LINKS[0]))
        case "guests":
            dashboard_guests.three_sites(visit(browser, LINKS[0]), visit(browser, LINKS[1]), LINKS[2])
        case "batch":
            dashboard_guests.batch_system(visit(browser, LINKS[0]), LINKS[1], LINKS[2])
        case other:
            sys.exit(f"there is no scene {other}")
