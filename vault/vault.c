/* Piecework's vault: it holds a market's tokens, and pays them out against Merkle roots that witnesses post.
 *
 * A failed instruction is undone whole by the runtime, so nothing here cleans up after an error.
 */
#include "accounts.h"
#include "merkle.h"

enum { INITIALIZE, DEPOSIT, PROPOSE, VETO, WITHDRAW, ESCAPE };

/* The accounts of deposit, withdraw and escape. */
enum { SIGNER, VAULT, RECEIPT, RESERVE, TOKENS, TOKEN_PROGRAM_ACCOUNT, SYSTEM_PROGRAM_ACCOUNT, TRANSFER_ACCOUNTS };

typedef struct {
  Vault *vault;
  Receipt *receipt;
  Derived reserve;
} Transfer;

static Moment after(const Moment *start, u64 seconds) {
  return (Moment){start->s + seconds, start->slot + seconds * SLOTS_PER_S};
}

static bool has_reached(const Moment *now, const Moment *deadline) {
  return now->s >= deadline->s && now->slot >= deadline->slot;
}

/* Time acts without anybody calling, so every instruction first applies what has happened since the last one. */
static void catch_up(Vault *vault, const Moment *now) {
  Moment freeze = after(&vault->root_since, vault->terms.escape_after_s);
  if (vault->pending_until.s && !has_reached(&vault->pending_until, &freeze)) {
    /* The freeze waits for this root. Otherwise its fate would depend on when somebody happened to call. */
    if (!has_reached(now, &vault->pending_until)) return;
    vault->root = vault->pending;
    vault->root_since = vault->pending_until;
    vault->pending_until = (Moment){};
    freeze = after(&vault->root_since, vault->terms.escape_after_s);
  }
  if (has_reached(now, &freeze)) {
    vault->is_frozen = true;
    vault->pending_until = (Moment){};
  }
}

static u64 open_vault(const Call *call, const Account *account, const Moment *now, Vault **vault) {
  REQUIRE(same(account->owner, &call->program) && account->size == sizeof(Vault), WRONG_ACCOUNT);
  *vault = account->data;
  REQUIRE((*vault)->kind == KIND_VAULT && account->is_writable, WRONG_ACCOUNT);
  catch_up(*vault, now);
  return OK;
}

/* The first use creates it: somebody who only ever earned has never deposited. */
static u64 open_receipt(const Call *call, const Key *owner, Receipt **receipt) {
  const Account *account = &call->accounts[RECEIPT];
  const Key *vault = call->accounts[VAULT].key;
  Derived derived = {account, {SEED("receipt"), {vault, sizeof(Key)}, {owner, sizeof(Key)}}, .seed_count = 3};
  TRY(check_address(call, &derived));

  *receipt = account->data;
  if (!same(account->owner, &call->program)) {
    TRY(create(call, &call->accounts[SIGNER], &derived, sizeof(Receipt), &call->program));
    **receipt = (Receipt){.kind = KIND_RECEIPT, .vault = *vault, .owner = *owner};
    return OK;
  }
  /* Clients list receipts by these fields, so one that they would not see must not count. */
  REQUIRE(account->size == sizeof(Receipt) && (*receipt)->kind == KIND_RECEIPT, WRONG_ACCOUNT);
  REQUIRE(same(&(*receipt)->vault, vault) && same(&(*receipt)->owner, owner), WRONG_ACCOUNT);
  return OK;
}

/* Checks every account of a transfer between the vault and the signer. */
static u64 open_transfer(const Call *call, const Moment *now, Transfer *transfer) {
  const Account *accounts = call->accounts;
  REQUIRE(call->account_count == TRANSFER_ACCOUNTS, BAD_INSTRUCTION);
  REQUIRE(accounts[SIGNER].is_signer, MISSING_SIGNATURE);
  const Key *owner = accounts[SIGNER].key;

  TRY(check_programs(&accounts[TOKEN_PROGRAM_ACCOUNT], &accounts[SYSTEM_PROGRAM_ACCOUNT]));
  TRY(open_vault(call, &accounts[VAULT], now, &transfer->vault));
  const Key *mint = &transfer->vault->terms.mint;
  TRY(check_reserve(call, &accounts[VAULT], &accounts[RESERVE], &transfer->reserve));
  TRY(check_token_account(&accounts[RESERVE], mint, accounts[RESERVE].key));
  /* The Token program lets an account pay itself, and moves nothing. */
  REQUIRE(!same(accounts[TOKENS].key, accounts[RESERVE].key), WRONG_ACCOUNT);
  TRY(check_token_account(&accounts[TOKENS], mint, owner));
  return open_receipt(call, owner, &transfer->receipt);
}

static u64 add(u64 *total, u64 amount) {
  REQUIRE(amount <= ~*total, OVERFLOW);
  *total += amount;
  return OK;
}

/* Leaves and receipts hold running totals, so a proof that is used again finds nothing left to pay. */
static u64 pay_up_to(const Call *call, const Transfer *transfer, u64 total) {
  REQUIRE(total > transfer->receipt->paid, NOTHING_OWED);
  u64 amount = total - transfer->receipt->paid;
  transfer->receipt->paid = total;
  TRY(add(&transfer->vault->paid, amount));
  return move_tokens(call, &call->accounts[RESERVE], &call->accounts[TOKENS], amount, &transfer->reserve);
}

/* Walks the witnesses and not the accounts, so a witness that is passed twice counts once. */
static u64 count_signing_witnesses(const Call *call, const Terms *terms) {
  u64 count = 0;
  for (u64 witness = 0; witness < terms->witness_count; witness++) {
    bool has_signed = false;
    for (u64 i = 0; i < call->account_count; i++) {
      has_signed |= call->accounts[i].is_signer && same(call->accounts[i].key, &terms->witnesses[witness]);
    }
    count += has_signed;
  }
  return count;
}

static u64 check_terms(const Terms *terms) {
  REQUIRE(terms->witness_count <= MAX_WITNESSES, BAD_TERMS);
  REQUIRE(terms->threshold >= 1 && terms->threshold <= terms->witness_count, BAD_TERMS);
  REQUIRE(terms->escape_after_s <= MAX_ESCAPE_S, BAD_TERMS);
  REQUIRE(terms->veto_delay_s >= 1 && terms->veto_delay_s <= terms->escape_after_s / MIN_DELAYS_PER_ESCAPE, BAD_TERMS);
  /* Strictly ascending rules out a repeated witness, and gives one set of terms one address. */
  const Key *previous = &ZEROS;
  for (u64 i = 0; i < MAX_WITNESSES; i++) {
    const Key *witness = &terms->witnesses[i];
    REQUIRE(i < terms->witness_count ? before(previous, witness) : same(witness, &ZEROS), BAD_TERMS);
    previous = witness;
  }
  return OK;
}

static u64 initialize(const Call *call, const Terms *terms, u64 size, const Moment *now) {
  REQUIRE(size == sizeof(Terms) && call->account_count == 6, BAD_INSTRUCTION);
  const Account *payer = &call->accounts[0], *account = &call->accounts[1], *mint = &call->accounts[3];
  REQUIRE(payer->is_signer, MISSING_SIGNATURE);
  TRY(check_programs(&call->accounts[4], &call->accounts[5]));
  TRY(check_terms(terms));
  REQUIRE(same(mint->key, &terms->mint) && same(mint->owner, &TOKEN_PROGRAM) && mint->size == MINT_SIZE, WRONG_MINT);

  Key terms_hash;
  TRY(sol_sha256(&(Slice){terms, sizeof(Terms)}, 1, &terms_hash));
  Derived derived = {account, {SEED("vault"), {&terms_hash, sizeof(Key)}}, .seed_count = 2}, reserve;
  TRY(check_address(call, &derived));
  TRY(check_reserve(call, account, &call->accounts[2], &reserve));
  REQUIRE(same(account->owner, &SYSTEM_PROGRAM), ALREADY_INITIALIZED);

  TRY(create(call, payer, &derived, sizeof(Vault), &call->program));
  TRY(create_reserve(call, payer, &reserve, mint->key));
  Vault *vault = account->data;
  vault->kind = KIND_VAULT;
  sol_memcpy_(&vault->terms, terms, sizeof(Terms));
  vault->root_since = *now;
  return OK;
}

static u64 deposit(const Call *call, const Deposit *order, u64 size, const Moment *now) {
  REQUIRE(size == sizeof(Deposit) && order->amount >= 1, BAD_INSTRUCTION);
  Transfer transfer;
  TRY(open_transfer(call, now, &transfer));
  REQUIRE(!transfer.vault->is_frozen, FROZEN);
  /* Lets a holder who never heard back sign the same deposit again without paying twice. */
  REQUIRE(order->deposited_before == transfer.receipt->deposited, STALE_DEPOSIT);

  /* No honest claim exceeds the vault's total, so bounding that keeps every sum of an escape in range. */
  TRY(add(&transfer.vault->deposited, order->amount));
  TRY(add(&transfer.receipt->deposited, order->amount));
  return move_tokens(call, &call->accounts[TOKENS], &call->accounts[RESERVE], order->amount, nullptr);
}

static u64 propose(const Call *call, const Root *root, u64 size, const Moment *now) {
  REQUIRE(size == sizeof(Root) && call->account_count >= 1, BAD_INSTRUCTION);
  Vault *vault;
  TRY(open_vault(call, &call->accounts[0], now, &vault));
  REQUIRE(count_signing_witnesses(call, &vault->terms) >= vault->terms.threshold, TOO_FEW_WITNESSES);
  REQUIRE(!vault->is_frozen, FROZEN);
  REQUIRE(!vault->pending_until.s, ROOT_PENDING);
  REQUIRE(root->position >= vault->root.position, STALE_ROOT);

  vault->pending = *root;
  vault->pending_until = after(now, vault->terms.veto_delay_s);
  return OK;
}

/* It names its root, so a veto that arrives late cannot drop the good root that followed. */
static u64 veto(const Call *call, const Root *root, u64 size, const Moment *now) {
  REQUIRE(size == sizeof(Root) && call->account_count == 2, BAD_INSTRUCTION);
  Vault *vault;
  TRY(open_vault(call, &call->accounts[0], now, &vault));
  REQUIRE(count_signing_witnesses(call, &vault->terms) >= 1, TOO_FEW_WITNESSES);
  REQUIRE(vault->pending_until.s && compare(root, &vault->pending, sizeof(Root)) == 0, NOT_PENDING);

  vault->pending_until = (Moment){};
  return OK;
}

static u64 withdraw(const Call *call, const Proof *proof, u64 size, const Moment *now) {
  REQUIRE(size >= sizeof(Leaf), BAD_INSTRUCTION);
  Transfer transfer;
  TRY(open_transfer(call, now, &transfer));
  TRY(check_proof(proof, size, &transfer.vault->root));
  /* Anybody can open a token account in a holder's name, so only the holder may say which one is paid. */
  REQUIRE(same(&proof->leaf.owner, call->accounts[SIGNER].key), BAD_PROOF);
  return pay_up_to(call, &transfer, proof->leaf.withdrawn);
}

static u64 escape(const Call *call, const Proof *proof, u64 size, const Moment *now) {
  Transfer transfer;
  TRY(open_transfer(call, now, &transfer));
  REQUIRE(transfer.vault->is_frozen, NOT_FROZEN);
  const Key *owner = call->accounts[SIGNER].key;
  u64 deposited = transfer.receipt->deposited;

  if (size == 0) {
    REQUIRE(same(&transfer.vault->root.digest, &ZEROS), BAD_PROOF);
    return pay_up_to(call, &transfer, deposited);
  }
  TRY(check_proof(proof, size, &transfer.vault->root));
  const Leaf *leaf = &proof->leaf;
  if (!same(&leaf->owner, owner)) {
    REQUIRE(skips(leaf, owner), BAD_PROOF);
    return pay_up_to(call, &transfer, deposited);
  }
  u64 total = leaf->withdrawn;
  TRY(add(&total, leaf->exit_value));
  if (deposited > leaf->credited) TRY(add(&total, deposited - leaf->credited));
  return pay_up_to(call, &transfer, total);
}

u64 entrypoint(u8 *input) {
  Call call;
  /* The arguments follow a one-byte tag, so they are copied to where they are aligned. */
  union { Terms terms; Deposit deposit; Root root; Proof proof; } arguments;
  REQUIRE(read_input(input, &call) && call.data.size >= 1 && call.data.size <= 1 + sizeof arguments, BAD_INSTRUCTION);
  const u8 *data = call.data.start;
  u64 size = call.data.size - 1;
  sol_memcpy_(&arguments, data + 1, size);

  Clock clock;
  TRY(sol_get_clock_sysvar(&clock));
  Moment now = {clock.unix_time, clock.slot};
  switch (data[0]) {
    case INITIALIZE: return initialize(&call, &arguments.terms, size, &now);
    case DEPOSIT: return deposit(&call, &arguments.deposit, size, &now);
    case PROPOSE: return propose(&call, &arguments.root, size, &now);
    case VETO: return veto(&call, &arguments.root, size, &now);
    case WITHDRAW: return withdraw(&call, &arguments.proof, size, &now);
    case ESCAPE: return escape(&call, &arguments.proof, size, &now);
    default: return BAD_INSTRUCTION;
  }
}
