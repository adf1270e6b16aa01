// Shows the pages that the daemon renders, sends their forms, and asks again when something has changed.

const SESSION = "intertie-session";
const LEAST_GAP_MS = 1000;
const RETRY_MS = 3000;
/** The port on loopback, which alone has no TLS, ends with the daemon. */
const REMEDY = location.protocol === "http:" ? "After a restart, run `intertie dashboard` again." : "Trying again.";
const UNREACHABLE = `The site cannot be reached, so this page may be out of date. ${REMEDY}`;

/** @param {string} id */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {number} ms */
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

const page = element("page");
/** The text that the page was made from. */
let shown = "";
/** Counts the requests for a page, so that a slow answer cannot replace a later one. */
let turn = 0;
let isEdited = false;
let isStale = false;
let following = new AbortController();

/** @param {string} done @param {string} problem */
function notify(done, problem) {
  element("done").textContent = done;
  element("problem").textContent = problem;
}

/** @param {unknown} error */
function complain(error) {
  notify("", error instanceof Error && !(error instanceof TypeError) ? error.message : UNREACHABLE);
}

function signOut() {
  localStorage.removeItem(SESSION);
  following.abort();
  page.replaceChildren();
  shown = "";
  element("signed-out").hidden = false;
  if (element("problem").textContent === UNREACHABLE) notify("", "");
}

/** @param {string} path @param {RequestInit} options @param {string | null} token */
async function call(path, options = {}, token = localStorage.getItem(SESSION)) {
  const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401 && token === localStorage.getItem(SESSION)) signOut();
  throw new Error((await response.json()).error.message);
}

/** Anyone can write a link to this page, so only the dashboard's own pages are taken for HTML. */
function place() {
  const url = new URL(`/dashboard/${location.hash.replace(/^#\/?/, "")}`, location.origin);
  return url.pathname.startsWith("/dashboard/") ? url.pathname + url.search : "/dashboard/";
}

/** Replaces the page, and keeps the keyboard's place in it. @param {string} text */
function render(text) {
  /** @param {Element} control */
  const name = (control) => control.getAttribute("href") ?? control.getAttribute("aria-label") ?? control.textContent;
  const controls = () => [...page.querySelectorAll("a, button, input, select, main, [tabindex]")];
  const focused = controls().find((control) => control === document.activeElement);
  /** @param {Element} control */
  const isAlike = (control) =>
    focused?.tagName === control.tagName && (control.matches("main, h1") || name(control) === name(focused));
  const index = focused ? controls().filter(isAlike).indexOf(focused) : -1;
  page.innerHTML = shown = text;
  const again = controls().filter(isAlike)[index];
  if (again instanceof HTMLElement || again instanceof SVGElement) again.focus({ preventScroll: true });
  document.title = `${page.querySelector("h1")?.textContent} · Intertie`;
}

/** @param {boolean} isAsked Whether the user has asked for it. Otherwise it waits while they type or select. */
async function load(isAsked) {
  const isBusy = () => !isAsked && (isEdited || !getSelection()?.isCollapsed);
  if (isBusy()) return;
  const own = ++turn;
  const text = await (await call(place())).text();
  if (own !== turn || isBusy()) return;
  if (isAsked || text !== shown) render(text);
  isEdited = false;
  if (element("problem").textContent === UNREACHABLE) notify("", "");
}

/** Any event, and the stream's pulse, makes the page stale. A hidden tab gives up its connection. */
async function follow() {
  following.abort();
  following = new AbortController();
  const { signal } = following;
  while (!signal.aborted && !document.hidden && localStorage.getItem(SESSION)) {
    try {
      const reader = (await call("/v1/events", { signal })).body?.getReader();
      while (reader && !(await reader.read()).done) isStale = true;
    } catch (error) {
      if (!signal.aborted && error instanceof TypeError) complain(error);
    }
    await pause(RETRY_MS);
  }
}

async function navigate() {
  notify("", "");
  const code = location.hash.match(/^#sign-in=(\w+)/)?.[1];
  if (code) {
    history.replaceState(null, "", "#/");
    const answer = await call("/dashboard/sign-in", { method: "POST" }, code).catch(complain);
    if (answer) localStorage.setItem(SESSION, (await answer.json()).token);
    follow();
  }
  if (!localStorage.getItem(SESSION)) return signOut();
  element("signed-out").hidden = true;
  const isFirst = !shown;
  await load(true).catch(async (error) => {
    complain(error);
    if (isFirst && localStorage.getItem(SESSION)) render(await (await call("/dashboard/")).text());
  });
  scrollTo(0, 0);
  if (!isFirst) page.querySelector("h1")?.focus();
}

/** @param {HTMLFormElement} form */
async function send(form) {
  const body = JSON.stringify(Object.fromEntries(new FormData(form)));
  const { message, next } = await (await call(form.dataset.to ?? "", { method: "POST", body })).json();
  if (form.id === "sign-out") return signOut();
  if (next) history.pushState(null, "", next);
  await load(true);
  notify(message, "");
  page.querySelector("h1")?.focus();
}

/** @param {HTMLElement} button */
async function download({ dataset }) {
  const href = URL.createObjectURL(await (await call(dataset.from ?? "")).blob());
  Object.assign(document.createElement("a"), { href, download: dataset.file }).click();
  setTimeout(() => URL.revokeObjectURL(href), RETRY_MS);
}

page.addEventListener("input", () => {
  isEdited = true;
});
page.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.target);
  if (form.ariaBusy === "true" || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  await send(form).catch(complain);
  form.ariaBusy = "false";
});
page.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLElement)) return;
  if (target.id === "skip") page.querySelector("h1")?.focus();
  if (target.dataset.from) download(target).catch(complain);
});
addEventListener("hashchange", () => navigate().catch(complain));
addEventListener("visibilitychange", follow);

await navigate().catch(complain);
follow();
for (;;) {
  await pause(LEAST_GAP_MS);
  const isDue = isStale && localStorage.getItem(SESSION);
  isStale = false;
  if (isDue) await load(false).catch(complain);
}
