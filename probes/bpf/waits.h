// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Sums the waits of jobs by place and by who ends them. probes/jobs/accounting/bpf_waits.py reads the maps.
#pragma once
#include "links.h"
#include "sites.h"

// Waits under LONG_NS are summed, and the one that brings the sum to LUMP_NS stands for them all.
#define LONG_NS 2000000
#define LUMP_NS 10000000
// These stand for a waker's stack, where its system call tells enough.
enum { BY_THREAD = 1, BY_TIMER = 2 };

struct wait {
	struct spot spot;
	u64 waker_stack;
	u64 waker_pid_tgid; // in an interrupt, this is whoever happened to run; the stack tells
	u64 pid_tgid;
	u32 device; // of the file system, if the call's first argument is an open file
	u32 state;
};

MAP(waits, MAP_HASH, struct wait, struct total, 8192);

// Returns BY_THREAD or BY_TIMER if the system calls of a sleeping task and of its waker tell which it is, or else 0.
INLINE u64 plain_waker(struct thread *thread, struct task_struct *task, enum call kind)
{
	struct task_struct *current;

	if (!HAS_REGS || (kind != SLEEP && kind != FUTEX))
		return 0;
	current = typed_current_task();
	if (kind == SLEEP)
		return BY_TIMER;
	if (current->flags & PF_EXITING)
		return 0;
	if (current->flags & PF_KTHREAD || system_call(current) != FUTEX)
		return BY_TIMER;
	if (futex_of(thread, current, FUTEX) != (thread->has_spot ? thread->spot.futex : futex_of(thread, task, FUTEX)))
		return 0;
	// The GIL has several futexes. A timer that lands on a thread in another of them must not pass for that thread.
	return thread->spot.futex != THE_GIL || first_argument(current) == first_argument(task) ? BY_THREAD : 0;
}

// Adds a wait that ends at `thread->since_ns` to `waits`. It lasted for `slept_ns`, and stands for `wait_ns`.
static APART void explain(void *ctx, struct thread *thread, struct task_struct *task, u64 slept_ns, u64 wait_ns)
{
	struct settings *wanted = own_settings();
	u64 now = thread->since_ns;
	struct total *total, none = {};

	if (!wanted || !is_in_job(thread, task, wanted))
		return;
	thread->last.unread_us = wait_ns / 1000;
	thread->awaits_read = 1;
	if (now - slept_ns < wanted->read_ns)
		wait_ns = now > wanted->read_ns ? now - wanted->read_ns : 0;

	enum call kind = thread->has_spot ? thread->call : system_call(task);
	struct wait wait = {
		.spot = thread->spot,
		.waker_pid_tgid = current_pid_tgid(),
		.pid_tgid = (u64)thread->tgid << 32 | thread->tid,
		.device = thread->has_spot ? thread->device : kind == OTHER_CALL ? device_of_call(task) : 0,
		.state = thread->state,
	};
	if (!wait.spot.kernel_stack)
		wait.spot.kernel_stack =
			stack_of_woken(task, hash_of_call(task, kind, wait.state, wait.device), now, wanted->reuse_ns);
	if (thread->state == ASLEEP)
		wait.waker_stack = plain_waker(thread, task, kind);
	if (!wait.waker_stack)
		wait.waker_stack = waker_stack(ctx, mix(wait.spot.kernel_stack, wait.device), now, wanted->reuse_ns);
	if (wait.waker_stack == BY_TIMER)
		wait.waker_pid_tgid = 0;
	total = map_lookup(waits, &wait) ?: map_insert(waits, &wait, &none);
	if (total) {
		total->ns += wait_ns;
		total->count++;
	}
}

// Runs when a task is being woken by the current one, or by an interrupt.
INLINE void end_of_sleep(void *ctx, struct thread *thread, struct task_struct *task, u64 slept_ns)
{
	u64 wait_ns = slept_ns;

	if (slept_ns < LONG_NS) {
		add_unexplained(thread, slept_ns);
		if (thread->unexplained_ns < LUMP_NS)
			return;
		wait_ns = thread->unexplained_ns;
		thread->unexplained_ns = 0;
	}
	explain(ctx, thread, task, slept_ns, wait_ns);
}
