/* What Solana's runtime gives a program: its input and its system calls, for SBPF v3. */
#pragma once

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

/* An address or a SHA-256 hash. */
typedef struct {
  _Alignas(8) u8 bytes[32];
} Key;

typedef struct {
  const void *start;
  u64 size;
} Slice;

typedef struct {
  const Key *key;
  u64 *lamports;
  u64 size;
  void *data;
  const Key *owner;
  u64 rent_epoch;
  bool is_signer, is_writable, is_executable;
} Account;

typedef struct {
  const Key *key;
  bool is_writable, is_signer;
} AccountMeta;

typedef struct {
  const Key *program;
  const AccountMeta *accounts;
  u64 account_count;
  Slice data;
} Instruction;

typedef struct {
  u64 slot, epoch_start, epoch, leader_epoch, unix_time;
} Clock;

typedef struct {
  u64 lamports_per_byte_year;
  u64 exempt_years; /* The bits of a double. */
  u8 burn_percent;
} Rent;

/* A system call's address is the 32-bit MurmurHash3 of its name. */
#define sol_get_clock_sysvar ((u64 (*)(Clock *))0xd56b5fe9)
#define sol_get_rent_sysvar ((u64 (*)(Rent *))0xbf7188f6)
#define sol_invoke_signed_c ((u64 (*)(const Instruction *, const Account *, u64, const Slice *, u64))0xa22b9c85)
#define sol_memcmp_ ((void (*)(const void *, const void *, u64, int *))0x5fdcde31)
#define sol_memcpy_ ((void (*)(void *, const void *, u64))0x717cc4a3)
#define sol_sha256 ((u64 (*)(const Slice *, u64, Key *))0x11f49d86)
#define sol_try_find_program_address ((u64 (*)(const Slice *, u64, const Key *, Key *, u8 *))0x48504a38)

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define MAX_ACCOUNTS 10

/* One call of the program. */
typedef struct {
  Key program;
  Account accounts[MAX_ACCOUNTS];
  u64 account_count;
  Slice data;
} Call;

/* How the loader lays out an account. Its data, room to grow and the rent epoch follow. */
typedef struct {
  u8 duplicate_of;
  bool is_signer, is_writable, is_executable;
  Key key, owner;
  u64 lamports, size;
} InputAccount;

enum { NOT_A_DUPLICATE = 0xff, ROOM_TO_GROW = 10240 };

/* False if there are more accounts than any instruction takes. */
static bool read_input(u8 *input, Call *call) {
  call->account_count = *(u64 *)input;
  input += sizeof(u64);
  if (call->account_count > MAX_ACCOUNTS) return false;

  for (u64 i = 0; i < call->account_count; i++) {
    if (*input != NOT_A_DUPLICATE) {
      call->accounts[i] = call->accounts[*input];
      input += sizeof(u64);
      continue;
    }
    InputAccount *given = (InputAccount *)input;
    input += sizeof(InputAccount) + ((given->size + 7) & ~7ULL) + ROOM_TO_GROW;
    call->accounts[i] = (Account){
        .key = &given->key,
        .lamports = &given->lamports,
        .size = given->size,
        .data = given + 1,
        .owner = &given->owner,
        .rent_epoch = *(u64 *)input,
        .is_signer = given->is_signer,
        .is_writable = given->is_writable,
        .is_executable = given->is_executable,
    };
    input += sizeof(u64);
  }
  call->data = (Slice){input + sizeof(u64), *(u64 *)input};
  sol_memcpy_(&call->program, input + sizeof(u64) + call->data.size, sizeof(Key));
  return true;
}

static int compare(const void *left, const void *right, u64 size) {
  int order;
  sol_memcmp_(left, right, size, &order);
  return order;
}

static bool same(const Key *left, const Key *right) { return compare(left, right, sizeof(Key)) == 0; }

static bool before(const Key *left, const Key *right) { return compare(left, right, sizeof(Key)) < 0; }
