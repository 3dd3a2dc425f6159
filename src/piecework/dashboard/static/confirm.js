// The dialog in which a person confirms a decision. What is signed is read from the rows that it shows.

import { decisions, sendDecision, signDecision, tellUnanswered } from "./decisions.js";
import { checkSession } from "./live.js";
import { tell } from "./notice.js";
import { Refused, post } from "./requests.js";
import { tickedJobs } from "./ticks.js";

// So that the second half of a double click cannot land on the button that signs.
const ARMING_MS = 500;
const UNREACHED = "The market did not answer, so nothing was signed. Try again.";
const UNANSWERED = "No answer came, so this may or may not have been carried out. Sending it again is safe: it counts once.";

const dialog = document.getElementById("confirm");
const part = (name) => dialog.querySelector(`[data-part=${name}]`);
const reasonName = () => `reason ${shownRows().map((row) => row.job)}`;
const explain = (error) => (error instanceof Refused ? error.message : UNREACHED);
let step = "ready";
let signed = null;
let isOpening = false;

function shownRows() {
  return [...dialog.querySelectorAll("[data-job]")].map(({ dataset }) => ({ job: Number(dataset.job), running: "running" in dataset }));
}

function showStep(next, message = "") {
  step = next;
  part("sign").textContent = { ready: "Sign and send", sending: "Sending…", unanswered: "Send again" }[step];
  part("close").textContent = step === "ready" ? "Go back" : "Close";
  // A signature that is on its way cannot be taken back, so nothing here may look as if it could.
  part("sign").disabled = part("close").disabled = step === "sending";
  part("status").textContent = message;
  if (part("reason")) part("reason").readOnly = step !== "ready";
}

async function open(action, jobs) {
  if (!(await checkSession())) return;
  dialog.innerHTML = await (await post("/confirm", { action, jobs })).text();
  [step, signed] = ["ready", null];
  if (part("reason")) part("reason").value = sessionStorage[reasonName()] ?? "";
  dialog.showModal();
  const button = part("sign");
  if (button) setTimeout(() => (button.disabled = false), ARMING_MS);
}

async function signAndSend() {
  const form = dialog.firstElementChild;
  showStep("sending");
  try {
    const decision = signed ?? (await signDecision(form.dataset.decision, shownRows(), part("reason")?.value.trim()));
    // The browser can close a dialog unasked. If that came before the signature left, it stands as a no.
    if (!dialog.open || !form.isConnected) return;
    signed = decision;
    if (!(await sendDecision(decision)) && signed === decision) showStep("unanswered", UNANSWERED);
  } catch (error) {
    if (form.isConnected) showStep("ready", explain(error));
  }
}

decisions.addEventListener("settled", ({ detail: { id, problem } }) => {
  if (id !== signed?.id) return;
  signed = null;
  if (problem) return showStep("ready", problem);
  sessionStorage.removeItem(reasonName());
  dialog.close();
});

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("[data-action]");
  if (!button || isOpening) return;
  isOpening = true;
  await open(button.dataset.action, button.dataset.jobs ?? tickedJobs().join(" ")).catch((error) => tell(explain(error)));
  isOpening = false;
});

dialog.addEventListener("click", ({ target }) => {
  if (target === part("sign")) signAndSend();
  if (target === part("close")) dialog.close();
});
dialog.addEventListener("input", ({ target }) => (sessionStorage[reasonName()] = target.value));
dialog.addEventListener("cancel", (event) => step === "sending" && event.preventDefault());
dialog.addEventListener("close", () => signed && tellUnanswered(signed.jobs));
addEventListener("pagehide", () => dialog.close());
