// Adds what plain HTML cannot do. Every page can also be read without scripts.

import "./confirm.js";
import "./live.js";
import { tell } from "./notice.js";
import { ROOT, post } from "./requests.js";
import { giveUpKey, sendRevocations } from "./session.js";

document.getElementById("log-out")?.addEventListener("click", async () => {
  await giveUpKey(document.getElementById("main").dataset.market);
  sessionStorage.clear();
  try {
    await sendRevocations();
    await post("/logout");
    location.assign(ROOT);
  } catch {
    tell("This browser can sign no more, but the market did not answer, so it may still read. Log out again when the market is back.");
  }
});

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=checkbox]), select, textarea");
  if (event.key !== "/" || event.ctrlKey || event.metaKey || isTyping) return;
  event.preventDefault();
  document.querySelector("[name=q]").select();
});

document.getElementById("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = dataset.theme = isDark ? "light" : "dark";
});
