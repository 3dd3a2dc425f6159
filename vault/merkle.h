/* Proofs that an owner has a leaf under a root, or has none. */
#pragma once
#include "state.h"

/* Different prefixes, so that no inner node passes for a leaf. */
static const u8 LEAF_PREFIX = 0, NODE_PREFIX = 1;

static u64 check_proof(const Proof *proof, u64 size, const Root *root) {
  REQUIRE(size >= sizeof(Leaf) && (size - sizeof(Leaf)) % sizeof(Key) == 0, BAD_INSTRUCTION);
  u64 depth = (size - sizeof(Leaf)) / sizeof(Key);

  Key node;
  Slice leaf[] = {{&LEAF_PREFIX, 1}, {&proof->leaf, sizeof(Leaf)}};
  TRY(sol_sha256(leaf, COUNT(leaf), &node));
  for (u64 level = 0; level < depth; level++) {
    Key child = node;
    const Key *sibling = &proof->path[level];
    bool child_first = before(&child, sibling);
    Slice pair[] = {
        {&NODE_PREFIX, 1},
        {child_first ? &child : sibling, sizeof(Key)},
        {child_first ? sibling : &child, sizeof(Key)},
    };
    TRY(sol_sha256(pair, COUNT(pair), &node));
  }
  REQUIRE(same(&node, &root->digest), BAD_PROOF);
  return OK;
}

/* Whether `owner` lies strictly inside the gap that follows this leaf. The last gap wraps round. */
static bool skips(const Leaf *leaf, const Key *owner) {
  bool after_leaf = before(&leaf->owner, owner), before_next = before(owner, &leaf->next_owner);
  return before(&leaf->owner, &leaf->next_owner) ? after_leaf && before_next : after_leaf || before_next;
}
