// This browser's key for a market, and the formats of docs/protocol.md that it signs. No script can export the key.

const ALPHABET = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz";
const LIFETIME_MS = 60000;

const utf8 = (text) => new TextEncoder().encode(text);
const hex = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
const base64 = (bytes) => btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
const random = (length) => crypto.getRandomValues(new Uint8Array(length));
const sha256 = async (bytes) => new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
const sign = async (key, bytes) => new Uint8Array(await crypto.subtle.sign("Ed25519", key.privateKey, bytes));

export function base58(bytes) {
  let text = "";
  for (let rest = BigInt(`0x${hex(bytes)}`); rest > 0n; rest /= 58n) text = ALPHABET[rest % 58n] + text;
  return "1".repeat([...bytes, 1].findIndex(Boolean)) + text;
}

export async function makeKey(marketId) {
  const { publicKey, privateKey } = await crypto.subtle.generateKey("Ed25519", false, ["sign", "verify"]);
  return { marketId, privateKey, address: base58(new Uint8Array(await crypto.subtle.exportKey("raw", publicKey))) };
}

// IndexedDB is the one store that can keep a key without its bytes.
function inStore(mode, act) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("piecework");
    opening.onupgradeneeded = () => opening.result.createObjectStore("keys", { keyPath: "marketId" });
    opening.onerror = () => reject(opening.error);
    opening.onsuccess = () => {
      const transaction = opening.result.transaction("keys", mode);
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
      const request = act(transaction.objectStore("keys"));
      opening.result.close();
    };
  });
}

export const loadKey = (marketId) => inStore("readonly", (keys) => keys.get(marketId)).catch(() => undefined);
export const storeKey = (key) => inStore("readwrite", (keys) => keys.put(key));
export const deleteKey = (key) => inStore("readwrite", (keys) => keys.delete(key.marketId));

export async function token(key, purpose, nowMs) {
  const expiresMs = nowMs + LIFETIME_MS;
  const signature = await sign(key, utf8(`piecework ${purpose} 1\n${key.marketId}\n${expiresMs}`));
  return `${key.address}.${expiresMs}.${hex(signature)}`;
}

export async function textAttachment(text) {
  const bytes = Uint8Array.from([...random(16), ...utf8(`t${text}`)]);
  return { encoded: base64(bytes), hash: hex(await sha256(bytes)) };
}

// Without `nowMs`, the transaction never expires.
export async function signTransaction(key, instructions, nowMs, attachments = []) {
  const expiresMs = nowMs ? nowMs + LIFETIME_MS : 0;
  const nonce = (nowMs ? "" : "lasting:") + hex(random(12));
  const message = utf8(JSON.stringify({ market: key.marketId, signer: key.address, nonce, expires_ms: expiresMs, instructions }));
  const id = await sha256(message);
  const signature = await sign(key, Uint8Array.from([...utf8("piecework transaction 1\n"), ...id]));
  const envelope = { message: base64(message), signature: base64(signature), attachments: attachments.map((each) => each.encoded) };
  return { id: hex(id), expiresMs, envelope };
}
