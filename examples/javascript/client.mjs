// A client of docs/protocol.md, with Node 20's built-ins only.

import { createHash, createPrivateKey, createPublicKey, randomBytes, sign } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz";
const PKCS8_PREFIX = Buffer.from("302e020100300506032b657004220420", "hex");
const SILENCE_MS = 5000;
const SLOWEST_BYTES_PER_MS = 100;
const LARGEST_REPLY_BYTES = 17 << 20;

export const sha256 = (bytes) => createHash("sha256").update(bytes).digest();

export function base58(bytes) {
  let text = "";
  for (let rest = BigInt(`0x${bytes.toString("hex")}`); rest > 0n; rest /= 58n) text = BASE58[rest % 58n] + text;
  return "1".repeat(bytes.findIndex((byte) => byte !== 0)) + text;
}

export class Key {
  #secret;

  /** `pair` is the array in a key file. */
  constructor(pair) {
    const key = Buffer.concat([PKCS8_PREFIX, Buffer.from(pair.slice(0, 32))]);
    this.#secret = createPrivateKey({ key, format: "der", type: "pkcs8" });
    this.address = base58(createPublicKey(this.#secret).export({ format: "der", type: "spki" }).subarray(-32));
  }

  token(market, expiresMs) {
    const signature = sign(null, Buffer.from(`piecework read 1\n${market}\n${expiresMs}`), this.#secret);
    return `${this.address}.${expiresMs}.${signature.toString("hex")}`;
  }

  envelope(message, attachments) {
    const signed = Buffer.concat([Buffer.from("piecework transaction 1\n"), sha256(message)]);
    return {
      message: message.toString("base64"),
      signature: sign(null, signed, this.#secret).toString("base64"),
      attachments: attachments.map((attachment) => attachment.toString("base64")),
    };
  }
}

export function pack(value, salt = randomBytes(16)) {
  if (value instanceof Uint8Array) return Buffer.concat([salt, Buffer.from("b"), value]);
  return Buffer.concat([salt, Buffer.from(typeof value === "string" ? `t${value}` : `j${JSON.stringify(value ?? null)}`)]);
}

export const hashOf = (attachment) => sha256(attachment).toString("hex");

export function unpack(attachment, hash) {
  if (hashOf(attachment) !== hash) throw new Error("the attachment does not match its hash");
  const [type, content] = [String.fromCharCode(attachment[16]), attachment.subarray(17)];
  if (type === "b") return content;
  const text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(content);
  if (type !== "j" && type !== "t") throw new Error(`this client cannot read an attachment of type ${type}`);
  return type === "j" ? JSON.parse(text) : text;
}

/** The market said no, and nothing changed. */
export class Refused extends Error {
  constructor({ code, message }) {
    super(`${code}: ${message}`);
    this.code = code;
  }
}

export class Market {
  #urls;
  #url;
  #position = 0;
  #heard;

  static async connect(urls, key) {
    const market = new Market();
    [market.#urls, market.#url, market.key] = [urls, urls[0], key];
    market.id = (await market.read("market")).genesis.id;
    return market;
  }

  /** The market's time. This machine's wall clock plays no part. */
  now() {
    return this.#heard.now_ms + Math.floor(performance.now() - this.#heard.at);
  }

  deadline(job) {
    return job.due_ms + this.#heard.outage_ms;
  }

  read(what, parameters = {}) {
    return this.#request(`${what}?${new URLSearchParams(parameters)}`);
  }

  /** Says that this process is alive. The reply's `stop` has the jobs that it no longer holds. */
  heartbeat(fields) {
    return this.#request("heartbeat", fields);
  }

  sign(instructions, attachments = [], lifetimeMs = 60_000) {
    const nonce = randomBytes(12).toString("hex");
    const message = { market: this.id, signer: this.key.address, nonce, expires_ms: this.now() + lifetimeMs, instructions };
    return this.key.envelope(Buffer.from(JSON.stringify(message)), attachments);
  }

  /** The receipt, or null if the transaction has expired uncommitted. */
  async deliver(envelope) {
    try {
      return await this.#request("transactions", envelope);
    } catch (error) {
      if (error.code !== "expired") throw error;
      await this.read("market");
      return null;
    }
  }

  /** One instruction's outcome. It is signed again only once it can never commit. */
  async send(instruction, attachments = []) {
    let receipt = null;
    while (!receipt) receipt = await this.deliver(this.sign([instruction], attachments));
    if (receipt.outcomes[0].code) throw new Refused(receipt.outcomes[0]);
    return receipt.outcomes[0];
  }

  /** Repeats the same request until a writer answers it. */
  async #request(path, envelope) {
    for (let failures = 0, renewed = false; ; failures++) {
      const url = this.#url;
      const { status, reply, retryAfter } = await this.#exchange(url, path, envelope).catch((error) => {
        if (failures % 20 === 0) console.error(`no answer from ${url}: ${error.cause?.message ?? error.message}`);
        return { status: 503 };
      });
      if (status === 200) {
        if (reply.position >= this.#position) {
          this.#position = reply.position;
          this.#heard = { now_ms: reply.now_ms, outage_ms: reply.outage_ms, at: performance.now() };
        }
        return reply;
      }
      if (reply?.code === "unauthenticated" && !renewed) {
        renewed = true;
        await this.read("market");
      } else if (status === 429 || status >= 500) {
        if (status !== 429) this.#leave(url, reply?.writer);
        await sleep(retryAfter ? 1000 * retryAfter : Math.min(500, 20 * 2 ** failures));
      } else {
        throw new Refused(reply?.code ? reply : { code: status, message: `${url} is not a market` });
      }
    }
  }

  #leave(url, writer) {
    const keepsTls = writer?.startsWith("https:") || url.startsWith("http:");
    this.#url = writer && keepsTls ? writer : this.#urls[(this.#urls.indexOf(url) + 1) % this.#urls.length];
  }

  async #exchange(url, path, envelope) {
    const headers = { "content-type": "application/json", "piecework-seen": String(this.#position) };
    if (!path.startsWith("market")) headers.authorization = `Bearer ${this.key.token(this.id, this.now() + 60_000)}`;
    const body = envelope && JSON.stringify(envelope);
    const limit = new AbortController();
    const allow = (ms, bytes) => setTimeout(() => limit.abort(), ms + bytes / SLOWEST_BYTES_PER_MS);
    let timer = allow(SILENCE_MS + (envelope?.wait_ms ?? 0), body?.length ?? 0);
    try {
      const method = body ? "POST" : "GET";
      const response = await fetch(`${url}/v1/${path}`, { method, headers, body, signal: limit.signal });
      clearTimeout(timer);
      timer = allow(SILENCE_MS, Number(response.headers.get("content-length") ?? LARGEST_REPLY_BYTES));
      const text = await response.text();
      const reply = response.headers.get("content-type") === "application/json" ? JSON.parse(text) : null;
      return { status: response.status, reply, retryAfter: Number(response.headers.get("retry-after")) };
    } finally {
      clearTimeout(timer);
    }
  }
}
