"""What the scenes of dashboard.py and report.py do in headless Chromium.

With INTERTIE_TEST_SHOTS naming a folder, they leave pictures of each page there, at a desktop's and a phone's width.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Locator, Page, ViewportSize, expect, sync_playwright

DESKTOP: ViewportSize = {"width": 1280, "height": 720}
PHONE: ViewportSize = {"width": 390, "height": 720}
mishaps: list[str] = []

# Lists what makes a page hard to read: its own sideways scroll, and labels that are small, cut off or on each other.
FLAWS = """() => {
  const flaws = document.documentElement.scrollWidth > innerWidth ? ["the page scrolls sideways"] : [];
  const labels = [...document.querySelectorAll("svg text")].filter((label) => label.getBoundingClientRect().width);
  for (const [index, label] of labels.entries()) {
    const box = label.getBoundingClientRect();
    const frame = label.closest(".many, .card, section").getBoundingClientRect();
    if (box.height < 12) flaws.push(`${label.textContent} is tiny`);
    if (box.left < frame.left || box.right > frame.right) flaws.push(`${label.textContent} is cut off`);
    for (const other of labels.slice(index + 1)) {
      const its = other.getBoundingClientRect();
      const across = Math.min(box.right, its.right) - Math.max(box.left, its.left);
      const down = Math.min(box.bottom, its.bottom) - Math.max(box.top, its.top);
      if (across > 0 && down > 5) flaws.push(`${label.textContent} lies on ${other.textContent}`);
    }
  }
  return flaws;
}"""


def intertie(*words: str) -> str:
    return subprocess.check_output([os.environ["INTERTIE"], *words], text=True)


@contextmanager
def chromium() -> Iterator[Browser]:
    """Fails at its end if a page has had an error, broken its security policy, or called anybody else."""
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
        assert mishaps == [], mishaps


def visit(browser: Browser, link: str) -> Page:
    page = browser.new_context(ignore_https_errors=True, viewport=DESKTOP).new_page()
    own = link.split("#")[0]
    page.on("pageerror", lambda error: mishaps.append(str(error)))
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else mishaps.append(dialog.message))
    page.on("console", lambda line: mishaps.append(line.text) if "Security Policy" in line.text else None)
    page.on("request", lambda asked: None if asked.url.startswith(own) else mishaps.append(asked.url))
    page.goto(link)
    return page


def shows(page: Page, title: str, picture: str) -> None:
    """Checks that the page has this title, has made no markup of anyone's text, and can be read at both widths."""
    expect(page.get_by_role("heading", level=1)).to_contain_text(title)
    expect(page.locator("main[inert]")).to_have_count(0)
    assert page.locator("body script, body img, body b").count() == 0
    for name, size in [("phone", PHONE), ("desktop", DESKTOP)]:
        page.set_viewport_size(size)
        if folder := os.environ.get("INTERTIE_TEST_SHOTS"):
            page.screenshot(path=f"{folder}/{os.environ['SCENE']}-{picture}-{name}.png", full_page=True)
        flaws = page.evaluate(FLAWS)
        assert flaws == [], (picture, name, flaws)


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


def turn_to(page: Page, place: str) -> None:
    page.goto(f"{page.url.split('#')[0]}#/{place}")


def row(page: Page, words: str) -> Locator:
    return page.get_by_role("row").filter(has_text=words)
