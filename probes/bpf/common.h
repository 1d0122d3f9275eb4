// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Defines the few types, helpers and macros that the programs need, so that building them takes no kernel headers.
// With BCC defined, bcc compiles the same programs against the headers of a kernel that has no BTF.
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#ifdef BCC

#undef SEC
#undef READ
#define SEC(name) INLINE
#define MAP_HASH "hash"
#define MAP_ARRAY "array"
#define MAP_PERCPU_ARRAY "percpu_array"
#define MAP_LRU_HASH "lru_hash"

// bcc_loader.py writes these four functions, and the map's size.
#define MAP(name, kind, key_type, value_type, entries)               \
	BPF_TABLE(kind, key_type, value_type, name, name##_ENTRIES); \
	INLINE void *name##_lookup(void *key);                       \
	INLINE long name##_update(void *key, void *value);           \
	INLINE long name##_add(void *key, void *value);              \
	INLINE long name##_delete(void *key)
#define map_lookup(map, key) map##_lookup(key)
#define map_update(map, key, value) map##_update(key, value)
#define map_add(map, key, value) map##_add(key, value)
#define map_delete(map, key) map##_delete(key)

#else

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SEC(name) __attribute__((section(name), used))
// Marks a function that the verifier checks only once, however many paths lead to it. It may take and return only
// numbers. A static one may take pointers, is checked at each call, and only keeps rare code out of its caller's way.
#define APART __attribute__((noinline))
// Marks a kernel type. It lists only the fields that we read; libbpf finds their real offsets in BTF.
#define KERNEL __attribute__((preserve_access_index))

// The kernel keeps the tracing helpers for GPL-compatible programs.
char LICENSE[] SEC("license") = "Dual MIT/GPL";

enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PERCPU_ARRAY = 6, MAP_LRU_HASH = 9, MAP_STACK = 23 };
enum { MMAPABLE = 1 << 10 };
enum { UPDATE_ANY = 0, UPDATE_NEW = 1 };

#define MAP(name, kind, key_type, value_type, entries) \
	struct {                                       \
		int (*type)[kind];                     \
		int (*max_entries)[entries];           \
		key_type *key;                         \
		value_type *value;                     \
	} name SEC(".maps")

// Declares an array that Python can map into its memory. Its first value starts a page, and so a cache line.
#define SHARED_ARRAY(name, value_type, entries) \
	struct {                                \
		int (*type)[MAP_ARRAY];         \
		int (*map_flags)[MMAPABLE];     \
		int (*max_entries)[entries];    \
		u32 *key;                       \
		value_type *value;              \
	} name SEC(".maps")

#define STACK_OF(name, value_type, entries)  \
	struct {                             \
		int (*type)[MAP_STACK];      \
		int (*max_entries)[entries]; \
		value_type *value;           \
	} name SEC(".maps")

static void *(*const lookup_element)(void *map, const void *key) = (void *)1;
static long (*const update_element)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const delete_element)(void *map, const void *key) = (void *)3;
static long (*const push_element)(void *map, const void *value, u64 flags) = (void *)87;
static long (*const pop_element)(void *map, void *value) = (void *)88;
#define map_lookup(map, key) lookup_element(&map, key)
#define map_update(map, key, value) update_element(&map, key, value, UPDATE_ANY)
#define map_add(map, key, value) update_element(&map, key, value, UPDATE_NEW)
#define map_delete(map, key) delete_element(&map, key)

enum { FIELD_OFFSET, FIELD_SIZE, FIELD_EXISTS, FIELD_SIGNED, FIELD_LSHIFT, FIELD_RSHIFT };
#define FIELD_INFO(field, what) __builtin_preserve_field_info(field, what)
#define HAS(field) FIELD_INFO(field, FIELD_EXISTS)
#define MIN(one, other) ((one) < (other) ? (one) : (other))
#define MAX(one, other) ((one) > (other) ? (one) : (other))
#define BARRIER() asm volatile("" ::: "memory")

#endif

static u64 (*const monotonic_ns)(void) = (void *)5;
static u32 (*const this_cpu)(void) = (void *)8;
static u64 (*const current_pid_tgid)(void) = (void *)14;
static long (*const current_comm)(void *name, u32 size) = (void *)16;
static long (*const get_stack)(void *ctx, void *addresses, u32 size, u64 flags) = (void *)67;
static long (*const read_user)(void *to, u32 size, u64 from) = (void *)112;
static long (*const read_kernel)(void *to, u32 size, const void *from) = (void *)113;

// Reads a field through a pointer whose type the verifier does not know.
#define READ(field)                                             \
	({                                                      \
		__typeof__(field) value_ = 0;                   \
		read_kernel(&value_, sizeof(value_), &(field)); \
		value_;                                         \
	})

// Reads a value from the current process's memory, or gives 0.
#define USER(type, address)                                  \
	({                                                   \
		type value_;                                 \
		read_user(&value_, sizeof(value_), address); \
		value_;                                      \
	})

// Reads a field directly. This is far cheaper than READ, but the verifier must know the pointer's type.
#define DIRECT(field) (field)

#define ADD(counter, amount) ((void)__sync_fetch_and_add(&(counter), amount))

// Counts the events that were lost to a full map. `stallwatch status` shows the count.
MAP(dropped, MAP_ARRAY, u32, u64, 1);

INLINE void count_drop(void)
{
	u32 zero = 0;
	u64 *drops = map_lookup(dropped, &zero);

	if (drops)
		ADD(*drops, 1);
}

// Adds `initial` under a key that was not found, and returns the stored value. Another CPU may add it first.
#define map_insert(map, key, initial)          \
	({                                     \
		void *found_;                  \
		map_add(map, key, initial);    \
		found_ = map_lookup(map, key); \
		if (!found_)                   \
			count_drop();          \
		found_;                        \
	})
