/* Checking and creating accounts, and calling the System and Token programs. */
#pragma once
#include "state.h"

#define SYSTEM_PROGRAM ZEROS

/* TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA. Token-2022 is refused: its fees, hooks and delegates break the sums. */
static const Key TOKEN_PROGRAM = {{0x06, 0xdd, 0xf6, 0xe1, 0xd7, 0x65, 0xa1, 0x93, 0xd9, 0xcb, 0xe1,
                                   0x46, 0xce, 0xeb, 0x79, 0xac, 0x1c, 0xb4, 0x85, 0xed, 0x5f, 0x5b,
                                   0x37, 0x91, 0x3a, 0x8c, 0xf5, 0x85, 0x7e, 0xff, 0x00, 0xa9}};

enum { SYSTEM_ASSIGN = 1, SYSTEM_TRANSFER = 2, SYSTEM_ALLOCATE = 8 };
enum { TOKEN_TRANSFER = 3, TOKEN_INITIALIZE_ACCOUNT_3 = 18 };
enum { MINT_SIZE = 82, TOKEN_ACCOUNT_SIZE = 165, ACCOUNT_OVERHEAD = 128 };

#define DOUBLE_ONE 0x3ff0000000000000
#define SEED(text) ((Slice){text, sizeof(text) - 1})

/* How a token account begins. */
typedef struct {
  Key mint, owner;
} TokenAccount;

/* An account at a program-derived address, with the seeds that sign for it. */
typedef struct {
  const Account *account;
  Slice seeds[4];
  u64 seed_count;
  u8 bump;
} Derived;

/* Only the canonical bump is accepted, so the same seeds never give two accounts. */
static u64 check_address(const Call *call, Derived *derived) {
  Key expected;
  TRY(sol_try_find_program_address(derived->seeds, derived->seed_count, &call->program, &expected, &derived->bump));
  REQUIRE(same(derived->account->key, &expected) && derived->account->is_writable, WRONG_ACCOUNT);
  derived->seeds[derived->seed_count++] = (Slice){&derived->bump, 1};
  return OK;
}

/* The reserve is its own token authority, so what signs for it follows from the vault's address and no stored field. */
static u64 check_reserve(const Call *call, const Account *vault, const Account *account, Derived *reserve) {
  *reserve = (Derived){account, {SEED("reserve"), {vault->key, sizeof(Key)}}, .seed_count = 2};
  return check_address(call, reserve);
}

static u64 check_programs(const Account *token_program, const Account *system_program) {
  REQUIRE(same(token_program->key, &TOKEN_PROGRAM) && same(system_program->key, &SYSTEM_PROGRAM), WRONG_ACCOUNT);
  return OK;
}

static u64 check_token_account(const Account *account, const Key *mint, const Key *owner) {
  REQUIRE(same(account->owner, &TOKEN_PROGRAM) && account->size == TOKEN_ACCOUNT_SIZE, WRONG_ACCOUNT);
  REQUIRE(account->is_writable, WRONG_ACCOUNT);
  const TokenAccount *tokens = account->data;
  REQUIRE(same(&tokens->mint, mint), WRONG_MINT);
  REQUIRE(same(&tokens->owner, owner), WRONG_OWNER);
  return OK;
}

/* `signer` is null when the caller's own signatures are enough. */
static u64 invoke(const Call *call, const Instruction *instruction, const Derived *signer) {
  Slice seeds = signer ? (Slice){signer->seeds, signer->seed_count} : (Slice){};
  return sol_invoke_signed_c(instruction, call->accounts, call->account_count, &seeds, signer ? 1 : 0);
}

static u64 pay_rent(const Call *call, const Account *payer, const Account *account, u64 size) {
  Rent rent;
  TRY(sol_get_rent_sysvar(&rent));
  /* There is no floating point here. Clusters use 2.0 years, or 1.0 where SIMD-0194 has doubled the rate instead. */
  u64 needed = (ACCOUNT_OVERHEAD + size) * rent.lamports_per_byte_year * (rent.exempt_years == DOUBLE_ONE ? 1 : 2);
  if (*account->lamports >= needed) return OK;

  struct [[gnu::packed]] { u32 tag; u64 lamports; } transfer = {SYSTEM_TRANSFER, needed - *account->lamports};
  AccountMeta metas[] = {{payer->key, .is_writable = true, .is_signer = true}, {account->key, .is_writable = true}};
  return invoke(call, &(Instruction){&SYSTEM_PROGRAM, metas, COUNT(metas), {&transfer, sizeof transfer}}, nullptr);
}

/* In three steps, because CreateAccount fails once anybody has sent the address a lamport. */
static u64 create(const Call *call, const Account *payer, const Derived *derived, u64 size, const Key *owner) {
  TRY(pay_rent(call, payer, derived->account, size));
  AccountMeta meta = {derived->account->key, .is_writable = true, .is_signer = true};
  struct [[gnu::packed]] { u32 tag; u64 size; } allocate = {SYSTEM_ALLOCATE, size};
  TRY(invoke(call, &(Instruction){&SYSTEM_PROGRAM, &meta, 1, {&allocate, sizeof allocate}}, derived));
  struct [[gnu::packed]] { u32 tag; Key owner; } assign = {SYSTEM_ASSIGN, *owner};
  return invoke(call, &(Instruction){&SYSTEM_PROGRAM, &meta, 1, {&assign, sizeof assign}}, derived);
}

static u64 create_reserve(const Call *call, const Account *payer, const Derived *reserve, const Key *mint) {
  TRY(create(call, payer, reserve, TOKEN_ACCOUNT_SIZE, &TOKEN_PROGRAM));
  struct [[gnu::packed]] { u8 tag; Key owner; } start = {TOKEN_INITIALIZE_ACCOUNT_3, *reserve->account->key};
  AccountMeta metas[] = {{reserve->account->key, .is_writable = true}, {.key = mint}};
  return invoke(call, &(Instruction){&TOKEN_PROGRAM, metas, COUNT(metas), {&start, sizeof start}}, nullptr);
}

/* The account must have been checked, because its owner is named as the authority. */
static u64 move_tokens(const Call *call, const Account *from, const Account *to, u64 amount, const Derived *signer) {
  struct [[gnu::packed]] { u8 tag; u64 amount; } transfer = {TOKEN_TRANSFER, amount};
  Key authority = ((const TokenAccount *)from->data)->owner;
  AccountMeta metas[] = {
      {from->key, .is_writable = true},
      {to->key, .is_writable = true},
      {&authority, .is_signer = true},
  };
  return invoke(call, &(Instruction){&TOKEN_PROGRAM, metas, COUNT(metas), {&transfer, sizeof transfer}}, signer);
}
