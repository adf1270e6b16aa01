"""Reads a report in headless Chromium: SCENE=NAME report.py FILE [TEXT]...

The page must have each text, and must need nothing but its own file.
"""

import os
import sys
from pathlib import Path

from browser import chromium, shows, visit
from playwright.sync_api import expect

with chromium() as browser:
    page = visit(browser, Path(sys.argv[1]).resolve().as_uri())
    shows(page, sys.argv[2], "page")
    for words in sys.argv[3:]:
        expect(page.locator("main")).to_contain_text(words, use_inner_text=True)
    expect(page.locator(".chart rect").first).to_be_attached()
    folder = os.environ.get("INTERTIE_TEST_SHOTS")
    printed = page.pdf(format="A4", path=folder and f"{folder}/{os.environ['SCENE']}.pdf")
    assert printed.count(b"/Type /Page\n") in [1, 2, 3], "a small site's report fits on three sheets"
