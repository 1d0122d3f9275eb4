// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Defines caches in arrays. A lookup touches one or two cache lines, where one in a hash map touches five or more, and
// most of them are cold when a thread sleeps or wakes.
#pragma once
#include "common.h"

// Every entry starts with this. A key is a hash, and may be in either of two neighbouring places.
struct cached {
	u64 key, until_ns;
};

#define CACHE(name, type, entries)         \
	enum { name##_ENTRIES = entries }; \
	SHARED_ARRAY(name, type, entries)

// Returns the entry that has a key, or else the one that should make way for it. Its caller compares the key.
#define cache_place(name, key) place_in(&name, name##_ENTRIES, key)

INLINE void *place_in(void *cache, u32 entries, u64 key)
{
	u32 index = key % entries, other_index = index ^ 1;
	struct cached *first = lookup_element(cache, &index), *second;

	if (!first || LIKELY(first->key == key) || !(second = lookup_element(cache, &other_index)))
		return first;
	return second->key == key || second->until_ns < first->until_ns ? second : first;
}

// Overwrites an entry, so that another CPU never finds a key with half of its value.
#define cache_store(place, entry)              \
	({                                     \
		u64 key_ = (entry).cached.key; \
		(entry).cached.key = 0;        \
		(place)->cached.key = 0;       \
		BARRIER();                     \
		*(place) = (entry);            \
		BARRIER();                     \
		(place)->cached.key = key_;    \
	})
