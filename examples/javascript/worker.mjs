// A worker that counts words, one job at a time. Put your own work in HANDLERS.
//
//   node worker.mjs KEY_FILE [URL[,URL…]] [QUEUE] [NAME]
//
// The key must be a member with credit for the stake. Processes that share a key each need a NAME of their own,
// and the key's max_active raised to their number.

import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { hashOf, Key, Market, pack, Refused, unpack } from "./client.mjs";

// A handler that computes for long must do so in a worker thread, or nothing can send heartbeats or give its job
// back in time.
const HANDLERS = {
  async wordcount(payload) {
    if (typeof payload?.text !== "string") throw new Error('the payload needs a "text"');
    return payload.text.split(/\s+/).filter(Boolean).length;
  },
};

const MAX_RESULT_BYTES = 17 + (8 << 20);
const PASSING_REFUSALS = ["at_capacity", "stake_too_low", "paused"];

const [keyFile, urls = "http://127.0.0.1:7420", queue = "default", holder = "javascript"] = process.argv.slice(2);
if (!keyFile) {
  console.error("usage: node worker.mjs KEY_FILE [URL[,URL…]] [QUEUE] [NAME]");
  process.exit(2);
}
const key = new Key(JSON.parse(readFileSync(keyFile, "utf8")));
const market = await Market.connect(urls.split(","), key);
let stopping = false;
let waitingClaim = null;
// The id of the job that is running, and what ends the wait for it.
let running = null;

async function register() {
  const [found] = (await market.read("queues", { name: queue })).queues;
  if (!found) throw new Refused({ code: "not_found", message: `there is no queue ${queue}` });
  try {
    await market.send({ op: "register_worker", queue, stake: String(2n * BigInt(found.terms.min_stake)) });
  } catch (error) {
    if (error.code !== "already_exists") throw error;
  }
  console.error(`${key.address} is working in queue ${queue}`);
}

async function heartbeat() {
  const reported = running;
  const fields = { queue, holders: [holder], kinds: Object.keys(HANDLERS), started: reported ? [reported.id] : [] };
  const reply = await market.heartbeat(fields).catch((error) => console.error(error.message));
  if (reply?.stop.length) reported.lost.abort();
}

async function keepBeating() {
  for (;;) {
    await heartbeat();
    await sleep(2000);
  }
}

async function claim() {
  const instruction = { op: "claim_job", queue, kinds: Object.keys(HANDLERS), holder, heartbeats: true };
  // It expires before its wait is over, so an idle worker leaves nothing in the log.
  waitingClaim = { ...market.sign([instruction], [], 15_000), wait_ms: 20_000 };
  const receipt = await market.deliver(waitingClaim);
  waitingClaim = null;
  const outcome = receipt?.outcomes[0];
  if (outcome?.code) {
    if (!PASSING_REFUSALS.includes(outcome.code)) throw new Refused(outcome);
    console.error(outcome.message);
    await sleep(2000);
  }
  return receipt;
}

async function payloadOf(job, inlined) {
  if (job.payload_hash === null) return null;
  const served = inlined[job.id] ?? (await market.read("jobs", { ids: job.id, include: "payloads" })).payloads[job.id];
  return unpack(Buffer.from(served, "base64"), job.payload_hash);
}

/** Rejects when it is time to give the job back. An outage moves the deadline, so it asks before it gives up. */
async function runOutOfTime(job, signal) {
  const spareMs = () => market.deadline(job) - market.now() - Math.min(5000, job.timeout_ms / 5);
  while (spareMs() > 0) {
    await sleep(Math.min(spareMs(), 60_000), null, { signal });
    await market.read("market");
  }
  throw new Error("the work would not have been done by the deadline");
}

async function work(job, inlined) {
  const answer = { job: job.id, attempt: job.retry_count + 1 };
  const [finished, lost] = [new AbortController(), new AbortController()];
  running = { id: job.id, lost };
  const reporting = setTimeout(heartbeat, 250);
  try {
    const signal = AbortSignal.any([finished.signal, lost.signal]);
    const computing = payloadOf(job, inlined).then(HANDLERS[job.kind]);
    const result = pack(await Promise.race([computing, runOutOfTime(job, signal)]));
    if (result.length > MAX_RESULT_BYTES) throw new Error("the result is over 8 MiB");
    await market.send({ op: "submit_result", ...answer, hash: hashOf(result) }, [result]);
  } catch (error) {
    if (lost.signal.aborted) return console.error(`job ${job.id} was cancelled or taken back`);
    console.error(`giving back job ${job.id}: ${JSON.stringify(String(error))}`);
    const reason = pack(String(error).slice(0, 2000));
    await market
      .send({ op: "fail_job", ...answer, reason_hash: hashOf(reason) }, [reason])
      .catch((refusal) => console.error(refusal.message));
  } finally {
    finished.abort();
    clearTimeout(reporting);
    running = null;
  }
}

async function workThrough({ jobs, payloads }) {
  for (const job of jobs) {
    if (job.state === "claimed" && job.worker === key.address && job.holder === holder) await work(job, payloads);
  }
}

function stop() {
  stopping = true;
  if (!waitingClaim) return;
  // Hanging up could lose a job that was claimed in that instant. Both requests get the one outcome.
  waitingClaim.wait_ms = 0;
  market.deliver(waitingClaim).catch((error) => console.error(error.message));
}

try {
  await register();
  keepBeating();
  process.once("SIGINT", stop).once("SIGTERM", stop);
  await workThrough(await market.read("jobs", { queue, worker: key.address, states: "claimed", include: "payloads" }));
  while (!stopping) {
    const receipt = await claim();
    if (receipt) await workThrough(receipt);
  }
} catch (error) {
  if (!(error instanceof Refused)) throw error;
  console.error(error.message);
  process.exit(1);
}
// A handler that ran out of time may still be running.
process.exit(0);
