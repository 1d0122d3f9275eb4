// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Notes the last collective that each rank has called in each process group, from entry uprobes in PyTorch and NCCL.
// probes/hangs/collectives.py attaches it and reads the map.
#include "task.h"

enum library { GLOO, TORCH_NCCL, NCCL };
// These are values of PyTorch's `OpType`.
enum { BROADCAST = 0, ALLREDUCE = 1, ALLGATHER = 4, REDUCE_SCATTER = 9, SEND = 12, RECV_ANY_SOURCE = 14 };
#define NAME_WORDS 6

struct group {
	u32 tgid, library;
	u64 id; // an address in the process, or for PyTorch's NCCL group a hash of its name
};

struct calls {
	u64 at_ns, count;
	u64 number; // the sequence number of the last collective; sends and receives have none
	u64 kinds_before; // a bit for each kind of the earlier calls
	u64 kind;
};

MAP(groups, MAP_LRU_HASH, struct group, struct calls, 4096);
MAP(tensor_made_at, MAP_LRU_HASH, u32, u64, 256);

static long (*const read_user_text)(void *to, u32 size, u64 from) = (void *)114;

// Gives an argument, by its position among x86-64's saved registers and among the function's arguments.
#define ARGUMENT(registers, on_x86, position)                                                   \
	({                                                                                      \
		volatile u64 x86_ = ((u64 *)registers)[on_x86], arm_ = ((u64 *)registers)[position]; \
		is_x86() ? x86_ : arm_;                                                         \
	})
#define SECOND(registers) ARGUMENT(registers, 13, 1)
#define FOURTH(registers) ARGUMENT(registers, 11, 3)
#define FIFTH(registers) ARGUMENT(registers, 9, 4)
#define SIXTH(registers) ARGUMENT(registers, 8, 5)

INLINE u64 seventh(struct pt_regs *regs)
{
	u64 value = ARGUMENT(regs, 19, 6);

	return is_x86() ? USER(u64, value + 8) : value; // x86-64 has it on the stack, above the return address
}

INLINE int note(enum library library, u64 id, u8 kind, u64 number)
{
	struct group group = { current_pid_tgid() >> 32, library, id };
	struct calls none = {}, *calls = map_lookup(groups, &group) ?: map_insert(groups, &group, &none);

	if (!calls)
		return 0;
	if (calls->count++)
		calls->kinds_before |= 1ULL << (calls->kind & 63);
	if (kind < SEND || kind > RECV_ANY_SOURCE)
		calls->number = library == NCCL ? calls->count : number;
	calls->at_ns = monotonic_ns();
	calls->kind = kind;
	return 0;
}

// AsyncWork(this, context, outputs, kind, number, ...)
SEC("uprobe")
int on_gloo_work(void *ctx)
{
	return note(GLOO, USER(u64, SECOND(ctx)), FOURTH(ctx), FIFTH(ctx));
}

// WorkNCCL(this, group's name, description, device, rank, kind, number, ...)
SEC("uprobe")
int on_nccl_work(void *ctx)
{
	u64 name[NAME_WORDS] = {}, hash = 0;

	read_user_text(name, sizeof(name), USER(u64, SECOND(ctx)));
	for (int i = 0; i < NAME_WORDS; i++)
		hash = hash * 0x9e3779b97f4a7c15ULL + name[NAME_WORDS - 1 - i];
	return note(TORCH_NCCL, hash, SIXTH(ctx), seventh(ctx));
}

// Runs where PyTorch makes a tensor. It is attached only to a rank that seems to do nothing but poll.
SEC("uprobe")
int on_tensor(void *ctx)
{
	u32 tgid = current_pid_tgid() >> 32;
	u64 now = monotonic_ns();

	map_update(tensor_made_at, &tgid, &now);
	return 0;
}

#define ON_NCCL(function, kind, COMMUNICATOR) \
	SEC("uprobe") int function(void *ctx) { return note(NCCL, COMMUNICATOR(ctx), kind, 0); }

ON_NCCL(on_all_reduce, ALLREDUCE, SIXTH)
ON_NCCL(on_all_gather, ALLGATHER, FIFTH)
ON_NCCL(on_reduce_scatter, REDUCE_SCATTER, SIXTH)
ON_NCCL(on_broadcast, BROADCAST, SIXTH)
