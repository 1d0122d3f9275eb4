// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Builds a latency histogram for each disk, and counts who issued the requests. probes/bpf/maps.py declares the maps,
// and probes/storage/disk_latency.py reads them.
#ifdef BCC
#include <linux/blk-mq.h>
#include <linux/blkdev.h>
#endif
#include "common.h"

#define OP_MASK 0xff
#define OP_WRITE 1 // reads are 0; flushes, discards and the rest are left out
// In each tick, the first EXACT_REQUESTS of one issuer to one disk are all traced. After that they are sampled at
// random and weighted, and the sampling rate halves each time that their number doubles.
#define EXACT_REQUESTS 512
#define PASSED_BITS 14

#ifndef BCC
struct gendisk {
	char disk_name[32];
} KERNEL;
struct request_queue {
	struct gendisk *disk;
} KERNEL;
struct request {
	struct request_queue *q;
	struct gendisk *rq_disk; // until 5.16
	u32 cmd_flags;
	u32 __data_len;
	u64 start_time_ns;
} KERNEL;
#endif

struct flight { // a request in flight
	u64 allocated_ns; // tells this request from an earlier one at its address that was merged away
	u64 queued_ns;
	u64 issued_ns;
	u32 tgid;
	u32 size_bytes;
	u64 weight;
	char comm[16];
};

struct bucket {
	u64 disk;
	u32 op;
	u32 index;
};

struct bucket_count {
	u64 requests;
	char disk_name[32];
};

struct issuer {
	u64 disk;
	u64 tgid;
};

struct issuer_total {
	u64 requests;
	u64 size_bytes;
	u64 latency_ns;
	char comm[16];
};

MAP(flights, MAP_HASH, u64, struct flight, 16384);
MAP(buckets, MAP_HASH, struct bucket, struct bucket_count, 2048);
MAP(issuers, MAP_HASH, struct issuer, struct issuer_total, 2048);
// Marks the requests that were not sampled, so that whoever dispatches one later is not taken for its issuer.
MAP(passed, MAP_ARRAY, u32, u64, 16384);

static u32 (*const random_u32)(void) = (void *)7;

INLINE u32 doublings(u64 number)
{
	u32 found = 0;

	for (u32 step = 32; step; step /= 2)
		if (number >> (found + step))
			found += step;
	return found;
}

// Returns the histogram bucket of a latency. There are eight to each doubling, as in core/util/histogram.py.
INLINE u32 bucket_index(u64 ns)
{
	u32 doubling;

	if (ns < 8)
		ns = 8;
	doubling = doublings(ns);
	return doubling * 8 + ((ns >> (doubling - 3)) & 7);
}

INLINE struct gendisk *disk_of(struct request *request)
{
#ifdef WITH_RQ_DISK
	return READ(request->rq_disk);
#else
#ifndef BCC
	if (HAS(request->rq_disk))
		return READ(request->rq_disk);
#endif
	struct request_queue *queue = READ(request->q);

	return READ(queue->disk);
#endif
}

// Returns how many requests this one stands for, or 0 if it is not sampled.
INLINE u64 weight_of(struct request *request, u64 tgid)
{
	struct issuer issuer = { (u64)disk_of(request), tgid };
	struct issuer_total *total = map_lookup(issuers, &issuer);
	u64 weight;

	if (!total || total->requests < EXACT_REQUESTS)
		return 1;
	weight = 2ULL << doublings(total->requests / EXACT_REQUESTS);
	return random_u32() & (weight - 1) ? 0 : weight;
}

// Starts to trace a request. Its issuer is the process in which it is first seen, since a queued request is often
// dispatched by a kernel worker.
INLINE int begin(struct request *request, int issued)
{
	u64 key = (u64)request, allocated_ns = READ(request->start_time_ns), weight = 1;
	u32 slot = key * 0x9e3779b97f4a7c15ULL >> (64 - PASSED_BITS), size_bytes, tgid;
	u64 *mark = map_lookup(passed, &slot);
	struct flight *flight;

	if (!mark || *mark == (key ^ allocated_ns))
		return 0;
	size_bytes = READ(request->__data_len);
	flight = map_lookup(flights, &key);
	if (flight && size_bytes && flight->allocated_ns == allocated_ns && (issued || flight->issued_ns)) {
		flight->issued_ns = monotonic_ns();
		flight->size_bytes = size_bytes;
		return 0;
	}
	tgid = current_pid_tgid() >> 32;
	// With a disk's statistics off, its requests have no time, and a mark could not tell them apart.
	if (allocated_ns && !(weight = weight_of(request, tgid))) {
		*mark = key ^ allocated_ns;
		return 0;
	}
	if (!size_bytes || (READ(request->cmd_flags) & OP_MASK) > OP_WRITE)
		return 0;

	struct flight fresh = { allocated_ns, monotonic_ns(), 0, tgid, size_bytes, weight };

	fresh.issued_ns = issued ? fresh.queued_ns : 0;
	current_comm(fresh.comm, sizeof(fresh.comm));
	if (map_update(flights, &key, &fresh))
		count_drop();
	return 0;
}

SEC("raw_tp/block_rq_insert")
int on_insert(u64 *args)
{
	return begin((void *)args[0], 0);
}

SEC("raw_tp/block_rq_issue")
int on_issue(u64 *args)
{
	return begin((void *)args[0], 1);
}

// Before commit a54895fa057c (5.11, and 5.10.137) the queue came first. The kernel refuses to attach
// a program that reads more arguments than the tracepoint has, which is how Python picks the right pair.
SEC("raw_tp/block_rq_insert")
int on_insert_old(u64 *args)
{
	return begin((void *)args[1], 0);
}

SEC("raw_tp/block_rq_issue")
int on_issue_old(u64 *args)
{
	return begin((void *)args[1], 1);
}

INLINE void count(struct request *request, struct flight *flight)
{
	u64 now = monotonic_ns();
	struct gendisk *disk = disk_of(request);
	struct bucket bucket = { (u64)disk, READ(request->cmd_flags) & OP_MASK, bucket_index(now - flight->issued_ns) };
	struct bucket_count *counted = map_lookup(buckets, &bucket);

	if (!counted) {
		struct bucket_count first = {};

		read_kernel(first.disk_name, sizeof(first.disk_name), disk->disk_name);
		counted = map_insert(buckets, &bucket, &first);
	}
	if (counted)
		ADD(counted->requests, flight->weight);

	struct issuer issuer = { (u64)disk, flight->tgid };
	struct issuer_total *total = map_lookup(issuers, &issuer);

	if (!total) {
		struct issuer_total first = {};

		__builtin_memcpy(first.comm, flight->comm, sizeof(first.comm));
		total = map_insert(issuers, &issuer, &first);
	}
	if (total) {
		ADD(total->requests, flight->weight);
		ADD(total->size_bytes, flight->weight * flight->size_bytes);
		ADD(total->latency_ns, flight->weight * (now - flight->queued_ns));
	}
}

SEC("raw_tp/block_rq_complete")
int on_complete(u64 *args)
{
	struct request *request = (void *)args[0];
	u64 key = args[0];
	struct flight *flight = map_lookup(flights, &key);

	// A request can complete in parts; only the last one counts.
	if (!flight || (u32)args[2] < READ(request->__data_len))
		return 0;
	if (flight->issued_ns && flight->allocated_ns == READ(request->start_time_ns))
		count(request, flight);
	map_delete(flights, &key);
	return 0;
}
