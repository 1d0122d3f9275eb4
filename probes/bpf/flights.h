// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Keeps the sums and the histograms of each watched port, as its requests begin and end.
#pragma once
#include "common.h"

// A bucket is a time in microseconds, cut to this many leading bits. So it is at most 1.6% wide.
#define BUCKET_BITS 7
// An entry of `times` holds this many buckets, so that most requests find theirs in the map already.
#define ROW_BUCKETS 32

// Why a connection's requests cannot be timed.
enum obstacle { TLS, HTTP2, UPGRADED, PIPELINED, UNSEEN, OBSTACLES };
enum histogram { WHOLE, FIRST_BYTE };

struct port {
	u64 started, abandoned, total_ns, request_bytes, reply_bytes;
	u64 client_ns; // the part of `total_ns` in which requests waited for their clients
	u64 streamed; // the segments of replies that had begun before
	u64 busy_ns, flight_ns, changed_ns; // the first two count up to the third
	u64 in_flight;
	u64 owed; // the requests in flight that wait for the server, and not for their client
	u64 silent_since_ns;
	u64 caller; // the process that last connected by loopback
	u64 untimed[OBSTACLES];
};

// Sums the requests of one process among several that listen on an endpoint.
struct worker {
	u64 started, finished, abandoned, streamed, owed;
};

struct time_key {
	u32 port, histogram;
	u64 from_us;
};

struct time_row {
	u32 counts[ROW_BUCKETS];
};

// Its key is a number that the daemon gives to each endpoint, and never gives again.
MAP(ports, MAP_HASH, u32, struct port, 1024);
// Its keys are the processes that the daemon has put in.
MAP(workers, MAP_HASH, u32, struct worker, 1024);
MAP(times, MAP_HASH, struct time_key, struct time_row, 4096);

APART int count_time(u32 port, u32 histogram, u64 ns)
{
	u64 us = ns / 1000, width = us >> BUCKET_BITS;
	struct time_key key = { port, histogram };
	struct time_row *row;

#pragma unroll
	for (int shift = 1; shift < 64; shift *= 2)
		width |= width >> shift;
	width++;
	key.from_us = us & -(width * ROW_BUCKETS);
	if (!(row = map_lookup(times, &key))) {
		struct time_row empty = {};

		if (!(row = map_insert(times, &key, &empty)))
			return 0;
	}
	ADD(row->counts[us / width % ROW_BUCKETS], 1);
	return 0;
}

// Changes the number of requests in flight. One that began `late_ns` ago gets that time too.
INLINE void add_flights(struct port *port, long change, u64 now, u64 late_ns)
{
	u64 since = port->changed_ns, flights = port->in_flight, passed = now > since ? now - since : 0;

	port->changed_ns = now;
	ADD(port->in_flight, change);
	ADD(port->flight_ns, passed * flights + late_ns);
	ADD(port->busy_ns, flights || passed < late_ns ? passed : late_ns);
}
