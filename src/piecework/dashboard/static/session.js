// Opening a session with this browser's key, and giving the key up.

import { deleteKey, loadKey, signTransaction, token } from "./key.js";
import { ROOT, Refused, ask, post, readMarket, submit } from "./requests.js";

const REVOCATION = "revocation ";

// The key that a reply was made for, or "" for a guest.
export const keyOf = (response) => response.headers.get("piecework-key") ?? "";
export const sessionKey = async () => keyOf(await ask(`${ROOT}/session`));

export async function logInWith(key, fields = {}) {
  const proven = await token(key, "dashboard", (await readMarket()).nowMs);
  return post("/login", { token: proven, https: location.protocol === "https:", ...fields });
}

// Sessions end after some hours, and when the server restarts. While its grant lasts, the key opens another.
// Returns the new session's key, or "". Throws `Refused`, once, when the grant has ended.
export async function resume(marketId) {
  const key = await loadKey(marketId);
  if (!key) return "";
  try {
    await logInWith(key);
  } catch (error) {
    if (error.code === "not_allowed") await deleteKey(key);
    throw error;
  }
  return sessionKey();
}

// The key signs its own revocation and is deleted at once, so that it can sign no more even if the market is away.
export async function giveUpKey(marketId) {
  const key = await loadKey(marketId);
  if (!key) return;
  const { envelope } = await signTransaction(key, [{ op: "revoke", key: key.address }]);
  localStorage[REVOCATION + key.address] = JSON.stringify(envelope);
  await deleteKey(key);
}

export async function sendRevocations() {
  for (const name of Object.keys(localStorage).filter((each) => each.startsWith(REVOCATION))) {
    try {
      await submit(JSON.parse(localStorage[name]));
    } catch (error) {
      if (!(error instanceof Refused)) throw error;
    }
    localStorage.removeItem(name);
  }
}
