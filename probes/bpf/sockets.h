// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Declares the fields of sockets and packets that the programs read.
#pragma once
#include "common.h"

enum { AF_UNIX = 1, AF_INET = 2, AF_INET6 = 10 };
enum { TCP_ESTABLISHED = 1, TCP_SYN_SENT = 2, TCP_SYN_RECV = 3, TCP_CLOSE = 7, TCP_CLOSE_WAIT = 8, TCP_LISTEN = 10 };

struct ns_common {
	unsigned int inum;
} KERNEL;
struct net {
	struct ns_common ns;
} KERNEL;
typedef struct {
	struct net *net;
} KERNEL possible_net_t;
struct in6_addr {
	u64 words[2];
};
struct sock_common {
	u32 skc_daddr, skc_rcv_saddr;
	u16 skc_dport, skc_num, skc_family;
	u8 skc_state;
	possible_net_t skc_net;
	struct in6_addr skc_v6_daddr;
} KERNEL;
struct sock {
	struct sock_common __sk_common;
	u32 sk_max_ack_backlog;
} KERNEL;
struct tcp_sock {
	u64 bytes_received, bytes_acked;
	u32 rcv_nxt, snd_nxt, srtt_us, total_retrans, rcv_ooopack;
} KERNEL;
struct sk_buff {
	struct sock *sk;
	char cb[48];
	unsigned int len, data_len, end;
	u16 transport_header;
	unsigned char *head, *data;
} KERNEL;

// Tells where a socket listens. `address` is its IPv4 address, and 0 for any address or for IPv6.
struct endpoint {
	u32 network, address, port;
};
