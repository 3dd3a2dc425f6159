// Keeps a page live, and adds what plain HTML cannot do. Every page can also be read without this script.
"use strict";

const POLL_MS = 1000;
// Countdowns and charts move on even while the market stands still.
const STALE_MS = 15000;
// A page that is slow to make is asked for less often, so that watching takes little from the market.
const REST_PER_MS = 10;

const main = document.getElementById("main");
const pause = document.getElementById("pause");
const clock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
let shownAt = performance.now();

function localise(root) {
  for (const time of root.querySelectorAll("time")) time.textContent = clock.format(new Date(time.dateTime));
}

function showStatus(state) {
  pause.dataset.state = state;
  pause.textContent = { live: "Live", held: "Holding", paused: "Paused", offline: "Offline", ended: "Logged out" }[state];
}

// The page is not updated while the user has something selected, or is about to click a link or a button.
function isHeld() {
  const inUse = document.querySelector("[data-hold] :is(a, button, input, pre):is(:hover, :focus-visible, :checked)");
  return pause.dataset.state === "paused" || inUse !== null || !getSelection().isCollapsed;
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
  countSelected();
}

async function refresh() {
  const headers = performance.now() - shownAt < STALE_MS ? { "piecework-shown": main.dataset.position } : {};
  const response = await fetch(location.href, { headers, signal: AbortSignal.timeout(30000) });
  const text = await response.text();
  if (isHeld()) return;
  if (response.status === 200) show(text);
  showStatus(response.ok ? "live" : response.status === 401 ? "ended" : "offline");
}

async function poll() {
  const started = performance.now();
  if (!document.hidden && !isHeld()) await refresh().catch(() => showStatus("offline"));
  if (isHeld() && pause.dataset.state === "live") showStatus("held");
  setTimeout(poll, Math.min(STALE_MS, Math.max(POLL_MS, REST_PER_MS * (performance.now() - started))));
}

function countSelected() {
  const all = document.getElementById("all");
  if (!all) return;
  const boxes = [...all.form.querySelectorAll("[name=job]")];
  const count = boxes.filter((box) => box.checked).length;
  all.checked = count === boxes.length;
  all.indeterminate = count > 0 && !all.checked;
  document.getElementById("selected").value = count ? `${count} selected` : "";
  for (const button of all.form.querySelectorAll("[name=action]")) button.disabled = count === 0;
}

document.addEventListener("change", ({ target }) => {
  if (target.id === "all") for (const box of target.form.querySelectorAll("[name=job]")) box.checked = target.checked;
  countSelected();
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input:not([type=checkbox]), select")) return;
  event.preventDefault();
  document.querySelector("[name=q]").select();
});

pause.addEventListener("click", () => {
  if (pause.dataset.state === "ended") location.reload();
  else showStatus(pause.dataset.state === "paused" ? "live" : "paused");
});

document.getElementById("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = dataset.theme = isDark ? "light" : "dark";
});

addEventListener("pageshow", countSelected);
localise(document);
setTimeout(poll, POLL_MS);
