// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Remembers who ran on each CPU, and divides a thread's wait for that CPU among them.
#pragma once
#include "threads.h"

#define SLICES 8
// In 1024ths of a wait.
#define LEAST_SHARE 16
// Waits under BLAME_NS are summed, and the one that brings the sum to BLAME_LUMP_NS stands for them all.
#define BLAME_NS 500000
#define BLAME_LUMP_NS 1000000

// Holds what is kept for one CPU, in four cache lines.
struct cpu {
	u32 running_tid, running_tgid;
	u64 head;
	// The scheduler's clock when the monotonic one was last read, and what that was ahead by.
	u64 synced_ns, ahead_ns;
	u64 unused[12];
	// Lists the processes that last ran. `slice[head]` runs now; tgid 0 is the idle task.
	struct {
		u64 start_ns;
		u64 tgid;
	} slice[SLICES];
};

struct blame {
	u32 waiter_tid;
	u32 holder_tgid;
};

SHARED_ARRAY(cpus, struct cpu, 1);
MAP(held, MAP_HASH, struct blame, u64, 4096);

INLINE void note_holder(struct cpu *cpu, struct task_struct *task, u64 now)
{
	u32 tgid = task->tgid;

	cpu->running_tid = task->pid;
	if (cpu->running_tgid != tgid) {
		u64 head = (cpu->head + 1) % SLICES;

		cpu->slice[head].start_ns = now;
		cpu->slice[head].tgid = cpu->running_tgid = tgid;
		cpu->head = head;
	}
}

APART int add_held(u32 waiter_tid, u32 holder_tgid, u64 wait_ns)
{
	struct blame key = { waiter_tid, holder_tgid };
	u64 nothing = 0, *total = map_lookup(held, &key) ?: map_insert(held, &key, &nothing);

	if (total)
		*total += wait_ns;
	return 0;
}

// Divides `wait_ns` among the processes that ran on a CPU in the last part of a wait, which lasted from `from`.
APART int blame(u32 tid, u32 number, u64 from, u64 now, u64 wait_ns)
{
	struct cpu *cpu = map_lookup(cpus, &number);
	u64 end = now, head;

	if (!cpu)
		return 0;
	head = cpu->head;
	from = MAX(from, cpu->slice[(head + 1) % SLICES].start_ns);
	for (u64 age = 0; age < SLICES && end > from; age++) {
		u64 start = MAX(from, cpu->slice[(head - age) % SLICES].start_ns), share;

		if (start >= end)
			continue;
		// What is held is only a weight, so the least shares are not worth a search of the map.
		if ((share = (end - start) * 1024 / (now - from)) >= LEAST_SHARE)
			add_held(tid, cpu->slice[(head - age) % SLICES].tgid, share * wait_ns / 1024);
		end = start;
	}
	return 0;
}

// Attributes a wait for a CPU that ends now, or leaves it to a later one.
INLINE void blame_wait(struct thread *thread, u64 wait_ns, u64 now)
{
	if (LIKELY(wait_ns < BLAME_NS)) {
		if (LIKELY((thread->unblamed_ns += wait_ns) < BLAME_LUMP_NS))
			return;
		wait_ns = thread->unblamed_ns;
		thread->unblamed_ns = 0;
	}
	blame(thread->tid, thread->cpu, thread->since_ns, now, wait_ns);
}
