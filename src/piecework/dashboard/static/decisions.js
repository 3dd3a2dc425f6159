// Signs a decision, sends it, and says what became of it, even if the reply is lost or the page is left meanwhile.

import { loadKey, signTransaction, textAttachment, token } from "./key.js";
import { refreshInPlace } from "./live.js";
import { tell } from "./notice.js";
import { Refused, ask, readMarket, sleep, submit } from "./requests.js";
import { setTicks } from "./ticks.js";

const ASK_EVERY_MS = 1000;
const MOST_LISTED = 5;
const UNANSWERED = "unanswered ";

// All that the dashboard ever signs, other than its key's revocation.
const ACTIONS = {
  approve: { done: "Approved", fields: () => ({ op: "approve_result" }) },
  dispute: { done: "Disputed", fields: (_, reason) => ({ op: "dispute_result", reason_hash: reason?.hash }) },
  cancel: { done: "Cancelled", fields: ({ running }) => ({ op: "cancel_job", running }) },
  for_worker: { done: "Voted for the worker on", fields: () => ({ op: "resolve_dispute", worker_wins: true }) },
  for_creator: { done: "Voted for the creator on", fields: () => ({ op: "resolve_dispute", worker_wins: false }) },
};

const page = document.getElementById("main").dataset;

// Has a "settled" event for each decision, with its `id`, and `problem` if none of it was carried out.
export const decisions = new EventTarget();

// The key is loaded each time, so a page that the browser has kept cannot sign after a logout.
async function credentials() {
  const key = await loadKey(page.market);
  if (key?.address !== page.key) throw new Refused({ message: "this browser no longer has the key that the page was made for. Log in again." });
  const { nowMs } = await readMarket();
  return { key, nowMs, headers: { authorization: `Bearer ${await token(key, "read", nowMs)}` } };
}

// `rows` are the `job` and `running` of what the person was shown.
export async function signDecision(action, rows, reasonText) {
  const { key, nowMs } = await credentials();
  const reason = reasonText ? await textAttachment(reasonText) : undefined;
  const instructions = rows.map((row) => ({ ...ACTIONS[action].fields(row, reason), job: row.job }));
  const signed = await signTransaction(key, instructions, nowMs, reason ? [reason] : []);
  return { ...signed, action, jobs: rows.map((row) => row.job) };
}

// Returns whether an answer came. The same bytes are carried out at most once, however often they are sent.
export async function sendDecision({ envelope, ...decision }) {
  const isRepeat = UNANSWERED + decision.id in sessionStorage;
  sessionStorage[UNANSWERED + decision.id] = JSON.stringify(decision);
  try {
    settle(decision, (await submit(envelope, (await credentials()).headers)).outcomes);
    return true;
  } catch (error) {
    // A refusal of a repeat says nothing of the first attempt.
    if (error instanceof Refused && !isRepeat) {
      settle(decision, null, `Nothing was done. ${error.message}`);
      return true;
    }
    if (!isRepeat) findOut(decision);
    return false;
  }
}

async function findOut(decision) {
  while (UNANSWERED + decision.id in sessionStorage) {
    try {
      const { headers } = await credentials();
      const fate = await (await ask(`/v1/fate?id=${decision.id}&expires_ms=${decision.expiresMs}`, { headers })).json();
      if (fate.status === "committed") settle(decision, fate.outcomes);
      if (fate.status === "never") settle(decision, null, `Your decision on ${named(decision.jobs)} never reached the market, so nothing was done.`);
    } catch (error) {
      if (error instanceof Refused) settle(decision, null, `Look at ${named(decision.jobs)}: what became of your decision is not known. ${error.message}`);
    }
    await sleep(ASK_EVERY_MS);
  }
}

function named(jobs) {
  if (jobs.length > MOST_LISTED) return `${jobs.length.toLocaleString("en")} jobs`;
  return `${jobs.length === 1 ? "job" : "jobs"} ${jobs.map((job) => `#${job}`).join(", ")}`;
}

function settle({ id, action, jobs }, outcomes, problem) {
  if (!(UNANSWERED + id in sessionStorage)) return;
  sessionStorage.removeItem(UNANSWERED + id);
  if (outcomes) {
    const done = jobs.filter((_, index) => !outcomes[index].code);
    const refusals = outcomes.flatMap(({ code, message }, index) => (code ? [`#${jobs[index]}: ${message}`] : []));
    const lines = done.length ? [`${ACTIONS[action].done} ${named(done)}.`] : [];
    if (refusals.length) lines.push(`The market refused ${refusals.length.toLocaleString("en")}:`, ...refusals);
    tell(...lines);
    if (!done.length) problem = lines.join(" ");
    setTicks(done, false);
  } else {
    tell(problem);
  }
  decisions.dispatchEvent(new CustomEvent("settled", { detail: { id, problem } }));
  refreshInPlace();
}

export function tellUnanswered(jobs) {
  tell(`Your decision on ${named(jobs)} was signed and sent, and has no answer yet. It may still be carried out.`);
}

addEventListener("pageshow", () => {
  for (const name of Object.keys(sessionStorage).filter((each) => each.startsWith(UNANSWERED))) {
    const decision = JSON.parse(sessionStorage[name]);
    tellUnanswered(decision.jobs);
    findOut(decision);
  }
});
