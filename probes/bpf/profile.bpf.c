// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Counts kernel stacks by thread on each perf event. probes/samplers.py reads the maps.
#include "common.h"

#define DEPTH 64
#define USER_STACK (1 << 8)
#define PAGE_BITS (~0xfffULL)
// Some kernels start a stack with perf's marker of its context.
#define FIRST_MARKER (-4095ULL)

struct stack {
	u64 address[DEPTH];
};

struct place {
	u64 stack_hash; // 0 in user code
	u64 user_page; // enough to tell the library
	u64 pid_tgid;
};

struct tally {
	u64 count;
	char comm[16];
};

MAP(scratch, MAP_PERCPU_ARRAY, u32, struct stack, 1);
// Keyed by our own hash: the kernel's stack map loses stacks that share a bucket, and must be emptied by hand.
MAP(stacks, MAP_LRU_HASH, u64, struct stack, 4096);
MAP(counts, MAP_HASH, struct place, struct tally, 2048);

SEC("perf_event")
int on_sample(void *ctx)
{
	u32 zero = 0;
	u64 user[2] = {};
	struct stack *stack = map_lookup(scratch, &zero);
	struct place place = { .pid_tgid = current_pid_tgid() };
	struct tally *tally, first = {};

	if (!stack)
		return 0;
	if (get_stack(ctx, stack, sizeof(*stack), 0) > 0) {
		u64 hash = 0;

		for (int i = 0; i < DEPTH && stack->address[i]; i++) {
			hash = (hash ^ stack->address[i]) * 0x9e3779b97f4a7c15ULL;
			hash ^= hash >> 29;
		}
		place.stack_hash = hash;
		if (!map_lookup(stacks, &place.stack_hash))
			map_add(stacks, &place.stack_hash, stack);
	}
	if (get_stack(ctx, user, sizeof(user), USER_STACK) > 0)
		place.user_page = (user[0] < FIRST_MARKER ? user[0] : user[1]) & PAGE_BITS;

	tally = map_lookup(counts, &place);
	if (!tally) {
		current_comm(first.comm, sizeof(first.comm));
		tally = map_insert(counts, &place, &first);
	}
	if (tally)
		ADD(tally->count, 1);
	return 0;
}
