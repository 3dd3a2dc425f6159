// Requests to the server that made this page.

const PATIENCE_MS = 30000;

export const ROOT = "/dashboard";

// The server said no, so nothing was done. After any other error that is not known.
export class Refused extends Error {
  constructor({ code, message }) {
    super(message[0].toUpperCase() + message.slice(1));
    this.code = code;
  }
}

export const send = (path, options = {}) => fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS), ...options });

export async function ask(path, options) {
  const response = await send(path, options);
  if (response.ok || response.type === "opaqueredirect") return response;
  if (response.status >= 500 || response.status === 429) throw new Error(`The server answered ${response.status}.`);
  throw new Refused(await response.json());
}

export const post = (path, fields = {}) =>
  ask(ROOT + path, { method: "POST", body: new URLSearchParams(fields), redirect: "manual" });

// The market's id and time. The clock of this device plays no part.
export async function readMarket() {
  const { genesis, now_ms } = await (await ask("/v1/market")).json();
  return { id: genesis.id, nowMs: now_ms };
}

export async function submit(envelope, headers = {}) {
  const options = { method: "POST", body: JSON.stringify(envelope), headers: { "content-type": "application/json", ...headers } };
  return (await ask("/v1/transactions", options)).json();
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
