// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Copies bytes out of a packet into a cursor's piece. TCP keeps its data in pages, which have no address in the packet.
// From Linux 6.12 the kernel copies them. Before that, on x86-64, two of its variables give a page's address.
#pragma once
#include "cursor.h"
#include "sockets.h"

#define MOST_FRAGMENTS 48
#define PAGE_BYTES 4096

struct bpf_dynptr {
	u64 opaque[2];
} __attribute__((aligned(8)));
struct __sk_buff {
	u32 len;
};
struct fragment {
	u64 page;
	u32 bytes, offset;
};
struct skb_shared_info {
	u8 nr_frags;
	struct skb_frag {
		u64 opaque[2];
	} frags[1];
} KERNEL;
// Until 6.9 a fragment had another type, of the same layout.
struct skb_shared_info___old {
	struct bio_vec {
		u64 opaque[2];
	} frags[1];
} KERNEL;
struct page {
	unsigned long flags;
} KERNEL;

extern int bpf_dynptr_from_skb(struct __sk_buff *packet, u64 flags, struct bpf_dynptr *view)
	__attribute__((section(".ksyms"), weak));
static long (*const read_view)(void *to, u64 size, const struct bpf_dynptr *view, u64 offset, u64 flags) = (void *)201;

// Holds the addresses of `vmemmap_base` and `page_offset_base`.
struct page_symbols {
	u64 pages, memory;
};

MAP(page_symbols, MAP_ARRAY, u32, struct page_symbols, 1);

// Copies up to `bytes` from the cursor's place, but not past the end of a fragment. Returns how many it copied.
APART int copy_from_pages(u32 slot, u32 bytes)
{
	u32 zero = 0, page_size = __builtin_preserve_type_info(*(struct page *)0, 1);
	struct page_symbols *symbols = map_lookup(page_symbols, &zero);
	struct cursor *cursor = map_lookup(cursors, &slot);
	struct skb_shared_info *shared;
	struct fragment fragment = {}, *fragments;
	struct sk_buff *packet;
	u64 at, size, from, count;

	if (!cursor || !symbols)
		return 0;
	packet = (struct sk_buff *)cursor->packet;
	at = cursor->at;
	size = READ(packet->len) - READ(packet->data_len);
	from = (u64)READ(packet->data);
	if (at >= size) {
		shared = (void *)READ(packet->head) + READ(packet->end);
		fragments = HAS(shared->frags) ? (void *)&shared->frags
					       : (void *)&((struct skb_shared_info___old *)shared)->frags;
		count = READ(shared->nr_frags);
		for (u64 i = 0; at >= size; i++) {
			if (i >= MOST_FRAGMENTS)
				return 0;
			asm volatile("" : "+r"(i)); // the compiler would join the two limits into one that the verifier cannot follow
			if (i >= count)
				return 0;
			at -= size;
			read_kernel(&fragment, sizeof(fragment), fragments + i);
			size = fragment.bytes;
		}
		from = READ(*(u64 *)symbols->memory) + fragment.offset +
		       (fragment.page - READ(*(u64 *)symbols->pages)) / page_size * PAGE_BYTES;
	}
	size = size - at < bytes ? size - at : bytes;
	asm volatile("" : "+r"(size));
	if (size > PIECE_BYTES || read_kernel(cursor->piece, size, (void *)(from + at)))
		return 0;
	return size;
}

// Copies up to `bytes` from the cursor's place, and returns how many it copied. With no `view` it reads the pages.
INLINE u32 copy_piece(struct cursor *cursor, u32 slot, struct bpf_dynptr *view, u64 bytes)
{
	if (!view)
		return copy_from_pages(slot, bytes);
	asm volatile("" : "+r"(bytes));
	return bytes > PIECE_BYTES || read_view(cursor->piece, bytes, view, cursor->at, 0) ? 0 : bytes;
}
