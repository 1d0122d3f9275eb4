// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Stops timing a thread that switches thousands of times a second, for the rest of the timer tick. While it is hot,
// only its state is kept. Its first event in a later tick takes its times from the kernel's own sums, so a wait that
// outlasts the tick is timed and explained as any other.
#pragma once
#include "holders.h"

// A thread becomes hot when it has left a CPU so often in one timer tick, or sooner if it was hot in the last.
#define HOT_SWITCHES 32
#define STILL_HOT_SWITCHES 4
#define LONGEST_TICK_NS 10000000

// These are the arguments of sched_switch.
#define PREEMPTED(args) (args[0] & 1)
#define PREV(args) ((struct task_struct *)args[1])
#define NEXT(args) ((struct task_struct *)args[2])

static u64 (*const jiffies)(void) = (void *)118;

// Returns the number of the current timer tick, which is never 0.
INLINE u64 this_tick(void)
{
	return (jiffies() << 1 | 1) & 0x7fffffff;
}

// Returns the entry of a thread that is hot in this tick, or else 0.
INLINE struct thread *hot_thread(u64 tid)
{
	struct thread *thread = hinted_thread(tid);

	return thread && thread->hot_tick == this_tick() ? thread : 0;
}

// Counts that a thread has left its CPU to `next`, and returns whether that has made it hot.
INLINE int turns_hot(struct thread *thread, struct task_struct *task, struct task_struct *next)
{
	u32 tick = this_tick();

	if (thread->tick != tick) {
		int was_hot = thread->switches >= HOT_SWITCHES && tick - thread->tick == 2;

		thread->switches = was_hot ? HOT_SWITCHES - STILL_HOT_SWITCHES : 0;
		thread->tick = tick;
	}
	if (LIKELY(++thread->switches < HOT_SWITCHES))
		return 0;
	// The kernel has no sums that tell the other states apart, nor a wait for AIO or after a yield.
	if ((thread->state != ASLEEP && thread->state != QUEUED) || is_yielding(task) || uses_aio(task) ||
	    !thread->run_delay_ns || !scheduler_ns(task)) {
		thread->switches = 0;
		return 0;
	}
	note_queue(thread, task);
	thread->ran_ns = task->se.sum_exec_runtime;
	thread->last.ran_at_ns = task->se.exec_start;
	thread->partner_tgid = next->tgid;
	thread->hot_tick = tick;
	return 1;
}

// Counts the time that a thread has run, queued and slept since it became hot, but for its current wait.
static APART void cool(struct thread *thread, struct task_struct *task, u64 now)
{
	u64 ran_ns = task->se.sum_exec_runtime - thread->ran_ns, queued_ns = run_delay_ns(task) - thread->run_delay_ns;
	u64 hot_ns = (u32)(task->se.exec_start - thread->last.ran_at_ns), last_ran_ns = thread->since_ns + hot_ns;

	thread->hot_tick = 0;
	thread->run_delay_ns += queued_ns;
	spend(thread, RUNNING, MIN(now, thread->since_ns + ran_ns));
	if ((queued_ns = spend(thread, QUEUED, MIN(now, thread->since_ns + queued_ns))))
		add_held(thread->tid, thread->partner_tgid, queued_ns);
	if (thread->state == RUNNING)
		add_unexplained(thread, spend(thread, ASLEEP, now));
	else if (thread->state == QUEUED)
		thread->woken_from = ASLEEP;
	else if (hot_ns <= LONGEST_TICK_NS) // some kernels clear `exec_start` when they move a task
		add_unexplained(thread, spend(thread, ASLEEP, MIN(now, last_ran_ns)));
}

// Returns the state that a hot thread leaves its CPU in, or RUNNING if it cannot stay hot.
INLINE enum state hot_state_off_cpu(struct task_struct *task, int preempted)
{
	if (preempted || !task_state(task))
		return is_throttled(task) ? RUNNING : QUEUED;
	return task_state(task) & TASK_DEAD || waits_for_memory(task) || BIT(task, in_iowait) ? RUNNING : ASLEEP;
}

// Follows a switch between two hot threads, or one and the idle task. Returns whether it was such a switch.
INLINE int switch_hot(struct cpu *cpu, u64 *args)
{
	struct thread *arriving = 0, *leaving;
	u64 tid = (u32)NEXT(args)->pid, state;

	if (tid && !(arriving = hot_thread(tid)))
		return 0;
	if (cpu->running_tid != (tid = (u32)PREV(args)->pid))
		return 0;
	if (tid) {
		if (!(leaving = hot_thread(tid)) || (state = hot_state_off_cpu(PREV(args), PREEMPTED(args))) == RUNNING)
			return 0;
		leaving->state = state;
	}
	if (arriving)
		arriving->state = RUNNING;
	cpu->running_tid = NEXT(args)->pid;
	return 1;
}
