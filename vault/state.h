/* The vault's accounts, arguments and errors. src/piecework/solana/ reads and writes the same layouts. */
#pragma once
#include "runtime.h"

enum {
  MAX_WITNESSES = 9, /* All of them and a fee payer fit one transaction. */
  MAX_DEPTH = 24,    /* So does a proof this deep. */
  MIN_DELAYS_PER_ESCAPE = 10,
  MAX_ESCAPE_S = 365 * 24 * 60 * 60,
  SLOTS_PER_S = 2, /* A running cluster makes more, so slots hold a deadline back only after a halt. */
};

/* Numbered clear of the System and Token programs' errors, which reach the caller the same way. */
enum {
  OK = 0,
  BAD_INSTRUCTION = 6000,
  BAD_TERMS,
  MISSING_SIGNATURE,
  WRONG_ACCOUNT,
  WRONG_MINT,
  WRONG_OWNER,
  ALREADY_INITIALIZED,
  FROZEN,
  NOT_FROZEN,
  TOO_FEW_WITNESSES,
  ROOT_PENDING,
  STALE_ROOT,
  NOT_PENDING,
  BAD_PROOF,
  NOTHING_OWED,
  STALE_DEPOSIT,
  OVERFLOW,
};

#define REQUIRE(condition, error)    \
  do {                               \
    if (!(condition)) return error;  \
  } while (0)

#define TRY(step)                    \
  do {                               \
    u64 failure = (step);            \
    if (failure) return failure;     \
  } while (0)

/* An account that somebody else hands to the program is all zeros, so no kind is 0. */
enum { KIND_VAULT = 1, KIND_RECEIPT = 2 };

typedef struct {
  Key market, mint;
  u64 veto_delay_s, escape_after_s;
  u32 threshold, witness_count;
  Key witnesses[MAX_WITNESSES]; /* Ascending, then zeros. */
} Terms;

typedef struct {
  Key digest; /* Zeros for a tree with no leaves. */
  Key head;
  u64 position;
} Root;

/* After a halt the clock leaps, and slots do not. So a deadline has passed only once both have reached it. */
typedef struct {
  u64 s, slot;
} Moment;

typedef struct {
  u64 kind;
  Terms terms;
  Root root;
  Moment root_since;
  Root pending;
  Moment pending_until; /* Zeros when no root is pending. */
  u64 deposited, paid;
  u64 is_frozen;
} Vault;

typedef struct {
  u64 kind;
  Key vault, owner;
  u64 deposited, paid;
} Receipt;

typedef struct {
  u64 amount;
  u64 deposited_before;
} Deposit;

typedef struct {
  Key owner;
  Key next_owner; /* The last leaf names the first. */
  u64 credited, withdrawn, exit_value;
} Leaf;

typedef struct {
  Leaf leaf;
  Key path[MAX_DEPTH]; /* Only as many as the tree needs are sent. */
} Proof;

static const Key ZEROS = {};
