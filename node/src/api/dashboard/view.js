// What is on the screen: the page, the reader's place in it, and the notices in front of it.

/** @param {string} id */
export const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
export const page = element("page");

/** @typedef {{ down: number, sideways: number[] }} Position */

/** An empty table's stand-in is counted too, so that each table keeps its number when another gets its first row. */
const scrollers = () => [...page.querySelectorAll(".rows, .empty, .wide")];

/** @returns {Position} */
export const position = () => ({ down: scrollY, sideways: scrollers().map((box) => box.scrollLeft) });

/** @param {Position} to */
export function scrollBack(to) {
  for (const [index, box] of scrollers().entries()) box.scrollLeft = to.sideways[index] ?? 0;
  scrollTo(0, to.down);
}

export function focusHeading() {
  page.querySelector("h1")?.focus({ preventScroll: true });
}

/** Replaces the page, and keeps the scroll position and the keyboard's place in it. @param {string} text */
export function render(text) {
  /** @param {Element} control */
  const name = (control) => control.getAttribute("href") ?? control.getAttribute("aria-label") ?? control.textContent;
  const controls = () => [...page.querySelectorAll("a, button, input, select, main, .rows, .wide, [tabindex]")];
  const focused = controls().find((control) => control === document.activeElement);
  /** @param {Element} control */
  const isAlike = (control) =>
    focused?.tagName === control.tagName && (control.matches("main, h1, div") || name(control) === name(focused));
  const index = focused ? controls().filter(isAlike).indexOf(focused) : -1;
  const before = position();
  page.innerHTML = text;
  scrollBack(before);
  const again = controls().filter(isAlike)[index];
  if (again instanceof HTMLElement || again instanceof SVGElement) again.focus({ preventScroll: true });
  document.title = `${page.querySelector("h1")?.textContent} · Intertie`;
}

/** The text of a page that has only the present header and says what has gone wrong. @param {string} message */
export function failure(message) {
  const warning = Object.assign(document.createElement("p"), { className: "warning", textContent: message });
  page.querySelector("header [aria-current]")?.removeAttribute("aria-current");
  const header = page.querySelector("header")?.outerHTML ?? "";
  return `${header}<main><h1 tabindex="-1">This page cannot be shown</h1>${warning.outerHTML}</main>`;
}

/** @param {string} done @param {string} problem */
export function notify(done, problem) {
  element("done").textContent = done;
  element("problem").textContent = problem;
}

/** Says why the page is not up to date, or nothing if it is. @param {string} words @param {boolean} canResume */
export function tellActivity(words, canResume) {
  if (element("activity").textContent !== words) element("activity").textContent = words;
  element("resume").hidden = !canResume;
}

for (const button of document.querySelectorAll(".dismiss")) {
  button.addEventListener("click", () => notify("", ""));
}
addEventListener("keydown", ({ key }) => {
  if (key === "Escape") notify("", "");
});
