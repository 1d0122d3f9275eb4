// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Takes kernel stacks, and the innermost user address. probes/bpf/stack_maps.py reads the map.
#pragma once
#include "common.h"

#define DEPTH 64
#define USER_STACK (1 << 8)
// Some kernels start a stack with perf's marker of its context.
#define FIRST_MARKER (-4095ULL)

struct stack {
	u64 address[DEPTH];
};

MAP(scratch, MAP_PERCPU_ARRAY, u32, struct stack, 1);
// Holds stacks by our own hash. The kernel's stack map loses stacks that share a bucket, and must be emptied by hand.
MAP(stacks, MAP_LRU_HASH, u64, struct stack, 4096);

INLINE u64 mix(u64 hash, u64 value)
{
	hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
	return hash ^ hash >> 29;
}

// Stores a stack, and returns its key.
INLINE u64 keep_stack(struct stack *stack)
{
	u64 hash = 0;

	for (int i = 0; i < DEPTH && stack->address[i]; i++)
		hash = mix(hash, stack->address[i]);
	if (!map_lookup(stacks, &hash))
		map_add(stacks, &hash, stack);
	return hash;
}

// Returns the key of the current kernel stack, or 0 in user code.
INLINE u64 kernel_stack(void *ctx)
{
	u32 zero = 0;
	struct stack *stack = map_lookup(scratch, &zero);

	return stack && get_stack(ctx, stack, sizeof(*stack), 0) > 0 ? keep_stack(stack) : 0;
}

// Returns the innermost user address. Its callers are not taken: most libraries and Pythons have no frame pointers.
INLINE u64 user_address(void *ctx)
{
	u64 user[2] = {};

	if (get_stack(ctx, user, sizeof(user), USER_STACK) <= 0)
		return 0;
	return user[0] < FIRST_MARKER ? user[0] : user[1];
}
