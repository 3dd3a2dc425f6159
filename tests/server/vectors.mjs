// Checks the example client against the published vectors.

import assert from "node:assert/strict";
import { createPublicKey, verify } from "node:crypto";
import { readFileSync } from "node:fs";
import { hashOf, Key, pack, unpack } from "../../examples/javascript/client.mjs";

const vectors = JSON.parse(readFileSync(new URL("../../docs/test-vectors.json", import.meta.url), "utf8"));
const hex = (text) => Buffer.from(text, "hex");

const keys = vectors.keys.map((key) => new Key([...hex(key.seed_hex + key.public_hex)]));
assert.deepEqual(
  keys.map((key) => key.address),
  vectors.keys.map((key) => key.address),
);
assert.equal(keys[0].token(vectors.market, vectors.token.expires_ms), vectors.token.token);

const attachments = vectors.attachments.map((vector) => {
  const value = vector.json ?? vector.text ?? hex(vector.bytes_hex);
  const attachment = pack(value, hex(vector.salt_hex));
  assert.equal(attachment.toString("base64"), vector.attachment);
  assert.equal(hashOf(attachment), vector.hash);
  assert.deepEqual(unpack(attachment, vector.hash), value);
  return attachment;
});

const { message, envelope } = vectors.transaction;
assert.deepEqual(keys[0].envelope(Buffer.from(message), attachments.slice(0, 1)), envelope);

const x = hex(vectors.keys[0].public_hex).toString("base64url");
const node = createPublicKey({ key: { kty: "OKP", crv: "Ed25519", x }, format: "jwk" });
const { position, hash, signature } = vectors.head;
const statement = `piecework head 1\n${vectors.market}\n${position}\n${hash}`;
assert.ok(verify(null, Buffer.from(statement), node, Buffer.from(signature, "base64")));
console.log("the vectors match");
