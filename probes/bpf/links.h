// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Tells which TCP connection a thread waited for. probes/jobs/accounting/bpf_waits.py reads the map.
#pragma once
#include "sockets.h"
#include "threads.h"

struct total {
	u64 ns, count;
};

struct link {
	u32 tid;
	u16 port, family;
	struct in6_addr address;
};

struct traffic {
	struct total waits;
	u64 received, sent; // bytes in the connection's whole life
	u32 round_trip_us, retransmits, out_of_order, accepted;
};

MAP(links, MAP_HASH, struct link, struct traffic, 1024);

// Attributes the last wait to the connection that the thread reads first after it. Neither poll nor epoll says which
// connection a thread waited for.
INLINE void note_link(struct thread *thread, struct sock *sock)
{
	struct tcp_sock *tcp = (struct tcp_sock *)sock;
	struct link link = { thread->tid, READ(sock->__sk_common.skc_dport), READ(sock->__sk_common.skc_family) };
	struct traffic *traffic, none = {};

	if (link.family == AF_INET)
		link.address.words[0] = READ(sock->__sk_common.skc_daddr);
	else if (HAS(sock->__sk_common.skc_v6_daddr))
		read_kernel(&link.address, sizeof(link.address), &sock->__sk_common.skc_v6_daddr);
	traffic = map_lookup(links, &link) ?: map_insert(links, &link, &none);
	if (traffic) {
		traffic->waits.ns += thread->last.unread_us * 1000ULL;
		traffic->waits.count++;
		traffic->received = READ(tcp->bytes_received);
		traffic->sent = READ(tcp->bytes_acked);
		traffic->round_trip_us = READ(tcp->srtt_us) >> 3;
		traffic->retransmits = READ(tcp->total_retrans);
		traffic->out_of_order = READ(tcp->rcv_ooopack);
		// An accepted connection inherits this from its listener.
		traffic->accepted = READ(sock->sk_max_ack_backlog);
	}
	thread->awaits_read = 0;
}
