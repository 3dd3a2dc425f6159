// Keeps a page up to date, and true to the key that this browser is logged in with.

import { tell } from "./notice.js";
import { isScrolledIntoList, notePlace, returnTo, savedPlace } from "./place.js";
import { Refused, send, sleep } from "./requests.js";
import { keyOf, resume, sendRevocations, sessionKey } from "./session.js";
import { showTicks, tickedJobs } from "./ticks.js";

const POLL_MS = 1000;
// Countdowns and charts move on even while the market stands still.
const STALE_MS = 15000;
// A page that is slow to make is asked for less often, so that watching takes little from the market.
const REST_PER_MS = 10;
// On a touch screen, whatever was tapped last counts as pointed at.
const POINTED_AT = matchMedia("(hover: hover)").matches ? ":hover, " : "";

const main = document.getElementById("main");
const pause = document.getElementById("pause");
const clock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
let shownAt = performance.now();

function localise(root) {
  for (const time of root.querySelectorAll("time")) time.textContent = clock.format(new Date(time.dateTime));
}

function showStatus(state) {
  pause.dataset.state = state;
  pause.textContent = { live: "Live", held: "Holding", paused: "Paused", offline: "Offline" }[state];
}

const isPaused = () => pause.dataset.state === "paused";

// Nothing moves while the user is choosing, reading down a list, listening, or about to click.
function isHeld() {
  const inUse = `dialog[open], [data-hold] :is(a, button, input, pre):is(${POINTED_AT}:focus-visible, :checked)`;
  const isPlaying = [...document.querySelectorAll("audio, video")].some((media) => !media.paused);
  return isPaused() || isPlaying || isScrolledIntoList() || !!document.querySelector(inUse) || !getSelection().isCollapsed;
}

// Whether the session is the one that the page was made for. If it is not, the page is loaded again as it now is.
export async function checkSession(key) {
  await sendRevocations();
  key ??= await sessionKey();
  try {
    key ||= await resume(main.dataset.market);
  } catch (error) {
    if (!(error instanceof Refused)) throw error;
    sessionStorage.ended = error.message;
  }
  if (key !== main.dataset.key) location.reload();
  return key === main.dataset.key;
}

function show(text) {
  const fresh = new DOMParser().parseFromString(text, "text/html");
  localise(fresh);
  const callbacks = { beforeAttributeUpdated: (name) => name !== "open" };
  for (const region of document.querySelectorAll("[data-live]")) {
    Idiomorph.morph(region, fresh.getElementById(region.id), { callbacks });
  }
  main.dataset.position = fresh.getElementById("main").dataset.position;
  shownAt = performance.now();
  showTicks();
}

async function refresh({ evenIfHeld }) {
  const isFresh = !evenIfHeld && performance.now() - shownAt < STALE_MS;
  const response = await send(location.href, { headers: isFresh ? { "piecework-shown": main.dataset.position } : {} });
  const text = await response.text();
  if (!response.ok && response.status !== 401) throw new Error(`The server answered ${response.status}.`);
  await checkSession(keyOf(response));
  const isOwn = keyOf(response) === main.dataset.key;
  if (response.status === 200 && isOwn && (evenIfHeld || !isHeld())) show(text);
}

const refreshNow = () => refresh({ evenIfHeld: true });

// Updates run one after another, so that an older page never replaces a newer one.
let updating = Promise.resolve();

function update(steps) {
  updating = updating.then(steps).then(
    () => isPaused() || showStatus(isHeld() ? "held" : "live"),
    () => isPaused() || showStatus("offline"),
  );
  return updating;
}

export function refreshInPlace() {
  return update(async () => {
    const place = (isScrolledIntoList() || tickedJobs().length > 0) && notePlace();
    await refreshNow();
    if (place) await returnTo(place, refreshNow);
  });
}

async function poll() {
  for (let tookMs = 0; ; ) {
    await sleep(Math.min(STALE_MS, Math.max(POLL_MS, REST_PER_MS * tookMs)));
    const started = performance.now();
    if (!document.hidden) await update(() => (isHeld() ? checkSession() : refresh({ evenIfHeld: false })));
    tookMs = performance.now() - started;
  }
}

pause.addEventListener("click", () => showStatus(isPaused() ? "live" : "paused"));

addEventListener("pageshow", ({ persisted }) => {
  if (!persisted && performance.getEntriesByType("navigation")[0]?.type === "navigate") return;
  const place = savedPlace();
  update(async () => {
    if (persisted) await refreshNow();
    if (place) await returnTo(place, refreshNow);
  });
});

if (sessionStorage.ended) tell("You have been logged out.", sessionStorage.ended);
sessionStorage.removeItem("ended");
localise(document);
poll();
