// Asks for the pages that the daemon renders, sends their forms, and asks again when something has changed.

import { element, failure, focusHeading, notify, page, position, render, scrollBack, tellActivity } from "./view.js";

const SESSION = "intertie-session";
const LEAST_GAP_MS = 1000;
const RETRY_MS = 3000;
/** The port on loopback, which alone has no TLS, ends with the daemon. */
const REMEDY = location.protocol === "http:" ? "After a restart, run `intertie dashboard` again." : "Trying again.";
const UNREACHABLE = "The site cannot be reached.";

/** @param {number} ms */
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** The text that the page was made from. */
let shown = "";
/** Counts the requests for a page, so that a slow answer cannot replace a later one. */
let turn = 0;
/** The entry of the browser's history whose page is on the screen. */
let entry = 0;
/** Where the reader was when they left each entry. @type {Map<number, import("./view.js").Position>} */
const positions = new Map();
let isLoading = false;
let isEdited = false;
let isStale = false;
let isCutOff = false;
let following = new AbortController();

const isSignedIn = () => localStorage.getItem(SESSION) !== null;
const isPaused = () => isEdited || getSelection()?.isCollapsed === false;

function showActivity() {
  if (!isSignedIn()) tellActivity("", false);
  else if (isLoading) tellActivity("Loading…", false);
  else if (isCutOff) tellActivity(`${UNREACHABLE} This page may be out of date. ${REMEDY}`, false);
  else if (isPaused()) tellActivity(`Live updates are paused while you ${isEdited ? "type" : "select text"}.`, true);
  else tellActivity("", false);
}

/** @param {unknown} error */
const inWords = (error) => (error instanceof Error && !(error instanceof TypeError) ? error.message : UNREACHABLE);
/** @param {unknown} error */
const complain = (error) => notify("", inWords(error));

function signOut() {
  localStorage.removeItem(SESSION);
  following.abort();
  turn++;
  page.replaceChildren();
  shown = "";
  isLoading = isEdited = isCutOff = false;
  element("signed-out").hidden = false;
  document.title = "Signed out · Intertie";
  showActivity();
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

/**
 * Shows the page that the address names, or why that cannot be done. Returns whether the screen now has the answer.
 * @param {boolean} isAsked Whether the user has asked for it. Otherwise it waits while they type or select.
 */
async function load(isAsked) {
  const own = ++turn;
  isLoading = isAsked;
  isStale = false;
  showActivity();
  const read = async (/** @type {string} */ path) => (await call(path)).text();
  const answer = await read(place()).catch((error) => ({ error }));
  // A first page that fails has no header yet, and the reader needs one to go on from there.
  const first = typeof answer === "string" || shown ? "" : await read("/dashboard/").catch(() => "");
  if (own !== turn) return false;
  isLoading = false;
  isCutOff = typeof answer !== "string" && answer.error instanceof TypeError;
  const isKept = !isAsked && (isCutOff || isPaused());
  if (isKept) {
    isStale = true;
  } else {
    if (first) render(first);
    const text = typeof answer === "string" ? answer : failure(inWords(answer.error));
    if (isAsked || text !== shown) render(text);
    shown = text;
    isEdited = false;
  }
  showActivity();
  return !isKept;
}

/** Any event, and the stream's pulse, makes the page stale. A hidden tab gives up its connection. */
async function follow() {
  following.abort();
  following = new AbortController();
  const { signal } = following;
  while (!signal.aborted && !document.hidden && isSignedIn()) {
    try {
      const reader = (await call("/v1/events", { signal })).body?.getReader();
      while (reader && !(await reader.read()).done) isStale = true;
    } catch (error) {
      if (!signal.aborted && error instanceof TypeError) isCutOff = isStale = true;
      showActivity();
    }
    await pause(RETRY_MS);
  }
}

/** Shows the page of the present entry of the history, at its top or where the reader has left it. */
async function arrive() {
  if (!isLoading) positions.set(entry, position());
  if (!history.state) history.replaceState(Math.random(), "");
  const isFirst = !shown;
  // The buttons of the page that is being left must not be taken for those of the next.
  page.querySelector("main")?.setAttribute("inert", "");
  if (!(await load(true))) return;
  entry = history.state;
  scrollBack(positions.get(entry) ?? { down: 0, sideways: [] });
  if (!isFirst) focusHeading();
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
  if (!isSignedIn()) return signOut();
  element("signed-out").hidden = true;
  await arrive();
}

/** @param {string} hash */
function goTo(hash) {
  if (hash === location.hash) return load(true).then(focusHeading);
  history.pushState(null, "", hash);
  return arrive();
}

/** A form either posts its fields to `data-to`, or adds them to the address in `data-find`. @param {HTMLFormElement} form */
async function send(form) {
  const fields = [...new FormData(form)].map(([name, value]) => [name, String(value)]);
  notify("", "");
  if (form.dataset.find) return goTo(`${form.dataset.find}?${new URLSearchParams(fields.filter(([, value]) => value))}`);
  const body = JSON.stringify(Object.fromEntries(fields));
  const { message, next } = await (await call(form.dataset.to ?? "", { method: "POST", body })).json();
  if (form.id === "sign-out") return signOut();
  await goTo(next);
  notify(message, "");
}

/** @param {HTMLElement} button */
async function download({ dataset }) {
  const href = URL.createObjectURL(await (await call(dataset.from ?? "")).blob());
  Object.assign(document.createElement("a"), { href, download: dataset.file }).click();
  setTimeout(() => URL.revokeObjectURL(href), RETRY_MS);
}

page.addEventListener("input", () => {
  isEdited = true;
  showActivity();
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
element("resume").addEventListener("click", () => {
  getSelection()?.removeAllRanges();
  goTo(location.hash);
});
document.addEventListener("selectionchange", showActivity);
addEventListener("hashchange", () => navigate().catch(complain));
addEventListener("visibilitychange", follow);
// Another tab has signed in or out.
addEventListener("storage", () => navigate().then(follow, complain));

history.scrollRestoration = "manual";
await navigate().catch(complain);
follow();
for (;;) {
  await pause(LEAST_GAP_MS);
  if (isStale && isSignedIn() && !isLoading && (isCutOff || !isPaused())) await load(false);
}
