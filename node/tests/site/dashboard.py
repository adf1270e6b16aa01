"""Uses the dashboard in headless Chromium: dashboard.py SCENE LINK...

With INTERTIE_TEST_SHOTS naming a folder, it leaves a picture of each page there.
"""

import os
import shutil
import subprocess
import sys

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

SECTIONS = ["Federation", "Calendar", "Jobs", "Agreements", "Quotas", "Balances", "Contracts", "Audit"]
SCENE, *LINKS = sys.argv[1:]
mishaps: list[str] = []


def intertie(*words: str) -> str:
    return subprocess.check_output([os.environ["INTERTIE"], *words], text=True)


def visit(browser: Browser, link: str) -> Page:
    page = browser.new_context(ignore_https_errors=True, viewport={"width": 1280, "height": 720}).new_page()
    own = link.split("#")[0]
    page.on("pageerror", lambda error: mishaps.append(str(error)))
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else mishaps.append(dialog.message))
    page.on("console", lambda line: mishaps.append(line.text) if "Security Policy" in line.text else None)
    page.on("request", lambda asked: None if asked.url.startswith(own) else mishaps.append(asked.url))
    page.goto(link)
    return page


def shows(page: Page, title: str, picture: str) -> None:
    expect(page.get_by_role("heading", level=1)).to_contain_text(title)
    assert page.locator("#page script, #page img, #page b").count() == 0
    if folder := os.environ.get("INTERTIE_TEST_SHOTS"):
        page.screenshot(path=f"{folder}/{SCENE}-{picture}.png", full_page=True)


def press(page: Page, control: Locator) -> None:
    """Reaches it with Tab alone, and presses Enter."""
    expect(control).to_be_visible()
    for _ in range(80):
        page.keyboard.press("Tab")
        if control.evaluate("control => control === document.activeElement"):
            return page.keyboard.press("Enter")
    raise AssertionError(f"the keyboard does not reach {control}")


def go(page: Page, section: str) -> None:
    press(page, page.get_by_role("navigation", name="Sections").get_by_role("link", name=section))
    shows(page, section, section.lower())


def empty(browser: Browser) -> None:
    page = visit(browser, LINKS[0])
    for section in SECTIONS:
        go(page, section)
        if section != "Audit":
            expect(page.locator(".empty")).to_be_visible()
    assert "sign-in" not in page.url and page.context.cookies() == []

    go(page, "Jobs")
    job = intertie("submit", "--name", "fresh", "--", "echo", "<b>loud</b>").strip()
    expect(page.get_by_role("row").filter(has_text="fresh")).to_contain_text("done")
    # A link cannot make the page show a job's output as HTML.
    page.goto(f"{page.url.split('#')[0]}#/../v1/jobs/{job}/files/stdout")
    shows(page, "Federation", "crafted-link")

    second = visit(browser, LINKS[0])
    expect(second.get_by_role("alert")).to_contain_text("has been used")
    shows(second, "Sign in", "signed-out")
    session = page.evaluate("localStorage.getItem('intertie-session')")
    press(page, page.get_by_role("button", name="Sign out"))
    shows(page, "Sign in", "signed-out")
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
    expect(page.get_by_role("alert")).to_contain_text("only the site's admins")
    page.goto(f"{own}#/jobs")
    expect(page.locator(".empty")).to_be_visible()


with sync_playwright() as playwright:
    expect.set_options(timeout=60_000)
    chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    if SCENE == "empty":
        empty(chromium)
    else:
        admin(visit(chromium, LINKS[0]))
        manager(visit(chromium, LINKS[1]))
    assert mishaps == [], mishaps
