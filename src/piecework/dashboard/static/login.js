// The page that opens a link, and that stands in for any other while there is no session.

import { makeKey, storeKey } from "./key.js";
import { ROOT, Refused, post, readMarket, sleep } from "./requests.js";
import { giveUpKey, logInWith, resume, sendRevocations, sessionKey } from "./session.js";

const ASK_EVERY_MS = 250;
const NO_COOKIE = "This browser did not keep the session's cookie. Allow cookies for this site.";
const NO_KEY = isSecureContext
  ? "This browser cannot make and keep an Ed25519 key, so it cannot sign. Update it, or open a link that only reads."
  : "This page came over plain HTTP, where a browser cannot make a key. Use the market's https:// address, or a link that only reads.";

const isLoginPage = location.pathname === `${ROOT}/login`;
const element = (id) => document.getElementById(id);

function show(step) {
  for (const id of ["working", "waiting", "logged-out"]) element(id).hidden = id !== step;
}

async function offerKey(key, code, proof) {
  element("new-key").textContent = key.address;
  while ((await logInWith(key, { code, proof })).status === 202) {
    show("waiting");
    await sleep(ASK_EVERY_MS);
  }
}

async function openLink(marketId, code, proof = "") {
  const key = await makeKey(marketId).catch(() => undefined);
  try {
    await (key ? offerKey(key, code, proof) : post("/login", { code }));
  } catch (error) {
    if (key || error.code !== "invalid") throw error;
    element("read-only").hidden = false;
    throw new Refused({ message: NO_KEY });
  }
  const opened = await sessionKey();
  // A browser has one session in a market, so the key of the last would be left with no way to log it out.
  await giveUpKey(marketId);
  if (opened === key?.address) await storeKey(key);
  await sendRevocations();
  if (!opened) throw new Refused({ message: NO_COOKIE });
  return opened;
}

async function start() {
  const link = isLoginPage ? location.hash.slice(1) : "";
  if (link) history.replaceState(null, "", location.pathname);
  try {
    const { id } = await readMarket();
    await sendRevocations();
    if (link ? await openLink(id, ...link.split(".", 2)) : (await sessionKey()) || (await resume(id))) {
      return isLoginPage ? location.replace(ROOT) : location.reload();
    }
  } catch (error) {
    element("why").textContent = error instanceof Refused ? error.message : `That did not work: ${error.message}`;
  }
  show("logged-out");
  element("go-on").hidden = !(await sessionKey().catch(() => ""));
}

// A new link in this tab differs only after the #, for which a browser loads nothing by itself.
addEventListener("hashchange", () => location.reload());
addEventListener("pageshow", (event) => event.persisted && location.reload());
element("origin").textContent = ` --url ${location.origin}`;
if (sessionStorage.ended) element("why").textContent = sessionStorage.ended;
sessionStorage.removeItem("ended");
start();
