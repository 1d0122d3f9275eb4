// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Times one kernel function, for code that timer samples cannot see. probes/bpf/function_timer.py reads the maps.
#include "common.h"

#define DEPTH 32
#define STACK_EVERY 64

struct call {
	u64 began_ns;
	u64 count;
	u64 stack[DEPTH];
};

struct total {
	u64 calls;
	u64 spent_ns;
};

// The functions that we time do not sleep, so a CPU is in one call at a time. A nested call only hides the outer one.
MAP(calls, MAP_PERCPU_ARRAY, u32, struct call, 1);
MAP(totals, MAP_HASH, u64, struct total, 1024);
// Holds the stack of one recent call for each CPU.
MAP(callers, MAP_HASH, u32, struct call, 1024);

INLINE int enter(void *ctx)
{
	u32 zero = 0, cpu = this_cpu();
	struct call *call = map_lookup(calls, &zero);

	if (!call)
		return 0;
	if (call->count++ % STACK_EVERY == 0 && get_stack(ctx, call->stack, sizeof(call->stack), 0) > 0)
		map_update(callers, &cpu, call);
	call->began_ns = monotonic_ns();
	return 0;
}

INLINE int leave(void)
{
	u64 now = monotonic_ns(), pid_tgid = current_pid_tgid();
	u32 zero = 0;
	struct call *call = map_lookup(calls, &zero);
	struct total *total, first = {};

	if (!call || !call->began_ns)
		return 0;
	total = map_lookup(totals, &pid_tgid) ?: map_insert(totals, &pid_tgid, &first);
	if (total) {
		ADD(total->calls, 1);
		ADD(total->spent_ns, now - call->began_ns);
	}
	call->began_ns = 0;
	return 0;
}

SEC("kprobe")
int on_kprobe(void *ctx)
{
	return enter(ctx);
}

SEC("kretprobe")
int on_kretprobe(void *ctx)
{
	return leave();
}

// These need no perf event, which some kernels refuse to the service.
SEC("fentry")
int on_fentry(void *ctx)
{
	return enter(ctx);
}

SEC("fexit")
int on_fexit(void *ctx)
{
	return leave();
}
