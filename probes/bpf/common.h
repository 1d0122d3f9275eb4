// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The few types, helpers and macros that the programs need, so that building them takes no kernel headers.
#pragma once

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
// Marks a kernel type. It lists only the fields that we read; libbpf finds their real offsets in BTF.
#define KERNEL __attribute__((preserve_access_index))

// The kernel keeps the tracing helpers for GPL-compatible programs.
char LICENSE[] SEC("license") = "Dual MIT/GPL";

enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PERCPU_ARRAY = 6, MAP_LRU_HASH = 9 };
enum { UPDATE_ANY = 0, UPDATE_NEW = 1 };

#define MAP(name, kind, key_type, value_type, entries) \
	struct {                                       \
		int (*type)[kind];                     \
		int (*max_entries)[entries];           \
		key_type *key;                         \
		value_type *value;                     \
	} name SEC(".maps")

static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const map_delete)(void *map, const void *key) = (void *)3;
static u64 (*const monotonic_ns)(void) = (void *)5;
static u32 (*const this_cpu)(void) = (void *)8;
static u64 (*const current_pid_tgid)(void) = (void *)14;
static long (*const current_comm)(void *name, u32 size) = (void *)16;
static long (*const get_stack)(void *ctx, void *addresses, u32 size, u64 flags) = (void *)67;
static long (*const read_kernel)(void *to, u32 size, const void *from) = (void *)113;

enum { FIELD_OFFSET, FIELD_SIZE, FIELD_EXISTS, FIELD_SIGNED, FIELD_LSHIFT, FIELD_RSHIFT };
#define FIELD_INFO(field, what) __builtin_preserve_field_info(field, what)
#define HAS(field) FIELD_INFO(field, FIELD_EXISTS)

// Reads a field through a pointer whose type the verifier does not know.
#define READ(field)                                             \
	({                                                      \
		__typeof__(field) value_ = 0;                   \
		read_kernel(&value_, sizeof(value_), &(field)); \
		value_;                                         \
	})

#define ADD(counter, amount) ((void)__sync_fetch_and_add(&(counter), amount))

// Events that were lost to a full map. `stallwatch status` shows the count.
MAP(dropped, MAP_ARRAY, u32, u64, 1);

INLINE void count_drop(void)
{
	u32 zero = 0;
	u64 *drops = map_lookup(&dropped, &zero);

	if (drops)
		ADD(*drops, 1);
}

// Adds `initial` under a key that was not found. Another CPU may get there first.
INLINE void *map_insert(void *map, const void *key, const void *initial)
{
	void *value;

	map_update(map, key, initial, UPDATE_NEW);
	value = map_lookup(map, key);
	if (!value)
		count_drop();
	return value;
}
