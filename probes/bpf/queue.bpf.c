// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Records how a process feeds its GPU during a short burst: its launches, the pauses between them, and the time that
// it blocks. Entry uprobes see each call begin, and timer samples tell whether it still lasts. probes/queues/ uses it.
#include "task.h"

#define PAUSE_NS 2000000
#define EVENT_EVERY_NS 20000000
// A launch takes about 10 µs by itself. One that has lasted this long waits for room in the queue.
#define BLOCKED_NS 50000
#define ON_DEVICE 3 // the kind of a copy, in CUDA and in HIP

enum call_kind { NO_CALL, LAUNCH, SLOW_LAUNCH, SYNC, COPY };
enum event_kind { FED, DRAINED, RESUMED };

// Holds the sums since the burst began, at a moment when the queue was fed, was left to run empty, or was fed again.
struct queue_event {
	u64 at_ns;
	u64 blocked_ns;
	u64 copied_bytes;
	u64 pause_ns; // the time just before it with no call
	u32 launches;
	u32 kind;
};

struct queue_event_key {
	u32 tgid, number;
};

struct feeder {
	u64 sample_every_ns;
	struct queue_event sums;
	u64 active_ns; // the last moment at which it was seen in a call
	u32 events, is_drained;
};

struct call_in_progress {
	u64 began_ns, sampled_ns, unproven_ns;
	// The call lasts while the stack is this deep, and the slot holds this return address.
	u64 stack_pointer, slot, return_address;
	u64 kind;
};

// The daemon adds the processes of a burst, and their threads that it samples.
MAP(feeders, MAP_HASH, u32, struct feeder, 64);
MAP(gpu_calls, MAP_HASH, u32, struct call_in_progress, 256);
MAP(queue_events, MAP_HASH, struct queue_event_key, struct queue_event, 8192);

#define STACK_POINTER(registers) REGISTER(registers, 19, 31)

INLINE u64 user_word(u64 address)
{
	u64 word = 0;

	read_user(&word, sizeof(word), address);
	return word;
}

INLINE void record(struct feeder *feeder, u32 kind, u64 at_ns, u64 pause_ns)
{
	struct queue_event_key key = { current_pid_tgid() >> 32, feeder->events++ };

	feeder->sums.at_ns = at_ns;
	feeder->sums.kind = kind;
	feeder->sums.pause_ns = pause_ns;
	if (map_update(queue_events, &key, &feeder->sums))
		count_drop();
}

INLINE void drain(struct feeder *feeder, u64 at_ns)
{
	if (!feeder->is_drained)
		record(feeder, DRAINED, at_ns, 0);
	feeder->is_drained = 1;
}

INLINE int enter(void *registers, enum call_kind kind)
{
	u64 now = monotonic_ns(), ids = current_pid_tgid(), pause_ns;
	u32 tgid = ids >> 32, tid = ids;
	struct feeder *feeder = map_lookup(feeders, &tgid);
	struct call_in_progress *call = map_lookup(gpu_calls, &tid);
	int launches = kind == LAUNCH || kind == SLOW_LAUNCH;

	// The copies and waits of other threads, such as a data loader's, are on streams of their own.
	if (!feeder || !(call || launches))
		return 0;
	pause_ns = feeder->active_ns && now > feeder->active_ns + PAUSE_NS ? now - feeder->active_ns : 0;
	feeder->active_ns = now;
	if (!feeder->is_drained && (pause_ns || now > feeder->sums.at_ns + EVENT_EVERY_NS))
		record(feeder, FED, now, pause_ns);
	if (launches) {
		if (feeder->is_drained)
			record(feeder, RESUMED, now, 0);
		feeder->is_drained = 0;
		ADD(feeder->sums.launches, 1);
	} else if (kind == SYNC) {
		drain(feeder, now);
	} else if ((u32)REGISTER(registers, 11, 3) != ON_DEVICE) {
		feeder->sums.copied_bytes += REGISTER(registers, 12, 2);
	} else {
		kind = LAUNCH;
	}
	if (call) {
		call->began_ns = call->sampled_ns = now;
		call->unproven_ns = 0;
		call->stack_pointer = STACK_POINTER(registers);
		// On arm64 the return address is still in a register, so the caller's own is used, from its frame record.
		call->slot = REGISTER(registers, 19, 29) + (is_x86() ? 0 : 8);
		call->return_address = user_word(call->slot);
		call->kind = kind == SLOW_LAUNCH ? NO_CALL : kind; // it takes long even with no wait
	}
	return 0;
}

SEC("perf_event")
int on_timer(void *registers)
{
	u64 now = monotonic_ns(), ids = current_pid_tgid(), stack_pointer = STACK_POINTER(registers), gap_ns;
	u32 tgid = ids >> 32, tid = ids;
	struct feeder *feeder = map_lookup(feeders, &tgid);
	struct call_in_progress *call = map_lookup(gpu_calls, &tid);
	int in_kernel = stack_pointer >> 63;

	if (!feeder || !call || call->kind == NO_CALL || now < call->began_ns + BLOCKED_NS)
		return 0;
	if ((!in_kernel && stack_pointer > call->stack_pointer) || user_word(call->slot) != call->return_address) {
		call->kind = NO_CALL;
		return 0;
	}
	gap_ns = now - call->sampled_ns;
	call->sampled_ns = now;
	// It was off its CPU, and may have only the call's end left to run. If the next sample finds it here too, it waited.
	if (2 * gap_ns > 3 * feeder->sample_every_ns) {
		call->unproven_ns += gap_ns;
		return 0;
	}
	if (call->kind == COPY) // of pageable memory, which waits for all that is queued
		drain(feeder, call->began_ns);
	ADD(feeder->sums.blocked_ns, call->unproven_ns + feeder->sample_every_ns);
	call->unproven_ns = 0;
	feeder->active_ns = now;
	return 0;
}

// Each probed symbol needs a function of its own.
#define ENTRY(name, kind) \
	SEC("uprobe") int on_##name(void *registers) { return enter(registers, kind); }

ENTRY(launch_0, LAUNCH)
ENTRY(launch_1, LAUNCH)
ENTRY(launch_2, LAUNCH)
ENTRY(launch_3, LAUNCH)
ENTRY(slow_launch_0, SLOW_LAUNCH)
ENTRY(slow_launch_1, SLOW_LAUNCH)
ENTRY(slow_launch_2, SLOW_LAUNCH)
ENTRY(slow_launch_3, SLOW_LAUNCH)
ENTRY(sync_0, SYNC)
ENTRY(sync_1, SYNC)
ENTRY(sync_2, SYNC)
ENTRY(sync_3, SYNC)
ENTRY(copy_0, COPY)
ENTRY(copy_1, COPY)
ENTRY(copy_2, COPY)
