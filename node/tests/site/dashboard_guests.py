"""The scenes of dashboard.py in which a site has guests."""

from browser import go, intertie, press, row, shows, turn_to
from playwright.sync_api import Page, expect

# The least distance, in pixels, from the middle of one agreement's line to that of another or to a site.
CLEARANCE = """() => {
  const middles = [...document.querySelectorAll(".map :is(.agreed, .foreign, circle)")].map((shape) => {
    const box = shape.getBoundingClientRect();
    return [box.x + box.width / 2, box.y + box.height / 2];
  });
  const distance = (one, other) => Math.hypot(one[0] - other[0], one[1] - other[1]);
  return Math.min(...middles.flatMap((one, index) => middles.slice(index + 1).map((other) => distance(one, other))));
}"""


def cancel(page: Page, words: str, title: str, reason: str) -> None:
    go(page, "Guests")
    press(page, row(page, words).get_by_role("link", name="Cancel"))
    shows(page, title, "guest")
    page.get_by_label("Reason").fill(reason)
    press(page, page.get_by_role("button", name="Cancel the guest"))
    expect(page.get_by_role("status")).to_contain_text("is being cancelled, and south is told")
    expect(page.get_by_role("heading", level=1)).to_have_text("Guests")
    expect(row(page, words)).to_have_count(0)


def three_sites(admin: Page, user: Page, guests_user: str) -> None:
    expect(admin.locator(".map .agreed")).to_have_count(2)
    expect(admin.locator(".map .foreign")).to_have_count(1)
    shows(admin, "Federation", "map")
    assert admin.evaluate(CLEARANCE) > 50

    go(admin, "Calendar")
    names = [f"Reservation of {guests_user} at south, VO south, 3 CPUs", f"Reservation <b>course of {guests_user}"]
    expect(admin.locator(".lane")).to_contain_text([*names, f"Guest job of {guests_user} at south, VO south, 2 CPUs"])
    expect(row(admin, "Guest job")).to_contain_text("running")
    # What lies beyond the plot is still in the table.
    turn_to(admin, "calendar?ahead=1h")
    expect(admin.locator(".lane")).to_have_count(1)
    expect(row(admin, "Reservation").filter(has_text="south")).to_contain_text("booked")
    for reach in ["1d", "7d", "30d"]:
        turn_to(admin, f"calendar?ahead={reach}")
        shows(admin, "Calendar", f"calendar-{reach}")

    turn_to(user, "calendar")
    shows(user, "Calendar", "users-calendar")
    names = ["Reservation of south, VO south, 3 CPUs", "Reservation of north, VO north, 1 CPU"]
    expect(user.locator(".lane")).to_have_text([*names, "Guest job of south, VO south, 2 CPUs"])
    assert guests_user not in user.locator("#page main").inner_text() and "course" not in user.content()
    expect(user.get_by_role("link", name="Guests")).to_have_count(0)
    turn_to(user, "guests")
    expect(user.locator("#page main")).to_contain_text("only the site's admins")

    go(admin, "Contracts")
    expect(row(admin, "reservation").locator(".state")).to_have_text(["booked", "booked"])
    expect(row(admin, "reservation").locator("td:nth-child(9)")).to_contain_text(["UTC, planned", "UTC, planned"])
    # One runs here, and one at a partner.
    expect(row(admin, "job").locator(".state")).to_have_text(["running", "running"])
    expect(row(admin, "job").locator("td:nth-child(9) > time")).to_have_count(2)
    press(admin, row(admin, "east").get_by_role("link"))
    shows(admin, "Contract ", "contract")
    expect(admin.locator("dl .state")).to_have_text("running")

    cancel(admin, "running", "Guest job from south", "the <b>roof</b> leaks")
    cancel(admin, "reservation", "Guest reservation from south", "")
    admin.go_back()
    expect(admin.locator("#page main")).to_contain_text("no such guest")


def batch_system(page: Page, batch_job: str, node: str) -> None:
    intertie("drain", "--from", "+20h", "--until", "+22h")
    go(page, "Federation")
    expect(page.locator(".warning.waits")).to_contain_text("Planned maintenance: the whole site, from")
    go(page, "Calendar")
    expect(page.get_by_role("heading", level=2)).to_contain_text(["Pool main", "Pool gpu"])
    for kind in ["guests", "other"]:
        expect(page.locator(f"svg path.{kind}")).to_be_visible()
    expect(page.locator(".lane")).to_contain_text("at south, VO south, 2 CPUs")
    go(page, "Jobs")
    press(page, row(page, "greeting").get_by_role("link"))
    shows(page, "Job greeting", "job")
    expect(page.locator("dt:text('Exit status') + dd")).to_have_text("4")
    expect(page.get_by_role("region", name="Standard output")).to_contain_text("hello from gpu")
    go(page, "Guests")
    expect(page.get_by_role("cell", name=node, exact=True)).to_be_visible()
    press(page, row(page, "running").get_by_role("link", name="Cancel"))
    expect(page.locator("dt:text('Batch job') + dd")).to_have_text(batch_job)
    cancel(page, "running", "Guest job from south", "maintenance")
