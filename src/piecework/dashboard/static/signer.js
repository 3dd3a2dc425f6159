// The signer's pages. Its secret lives in this origin's storage, because a cookie would also go to every other port
// of this host, and the market's server may be on one.
"use strict";

// So that the second half of a double click on the page before cannot land on the button.
const ARMING_MS = 600;
const READING_MS = 800;

const step = document.getElementById("step");

async function ask(path, body) {
  const headers = { authorization: `Bearer ${localStorage.secret}` };
  try {
    const response = await fetch(path, { method: "POST", headers, body });
    if (response.headers.get("content-type").startsWith("application/json")) return await response.json();
    step.innerHTML = await response.text();
  } catch {
    step.textContent = "The signer has stopped. Run `piecework dashboard` again, and look at what became of the jobs.";
  }
  const next = step.querySelector("[data-next]");
  next?.focus();
  if (next?.dataset.next === "go") setTimeout(() => location.replace(next.href), READING_MS);
}

async function open() {
  const code = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  const opened = await ask("/open", new URLSearchParams({ code }));
  if (!opened) return;
  localStorage.secret = opened.secret;
  location.replace(opened.link);
}

async function confirm() {
  await ask("/propose", new URLSearchParams(location.search));
  const form = document.getElementById("proposal");
  if (!form) return;
  const button = form.querySelector("button");
  let timer;
  function arm() {
    clearTimeout(timer);
    button.disabled = true;
    if (document.hasFocus()) timer = setTimeout(() => (button.disabled = false), ARMING_MS);
  }
  addEventListener("focus", arm);
  addEventListener("blur", arm);
  arm();
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    button.disabled = true;
    ask("/sign", new URLSearchParams(new FormData(form)));
  });
}

if (location.pathname === "/open") open();
else confirm();
