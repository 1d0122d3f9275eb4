// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Keeps an entry for each user thread, and finds it with no hash lookup. probes/jobs/accounting/bpf_slots.py reads the
// entries and frees their slots.
#pragma once
#include "scheduler.h"

#define HINTS 16384
#define NO_SLOT 0xffffffff

// The first five states are also the indexes of `spent_ns`.
enum state { RUNNING, QUEUED, THROTTLED, ON_DISK, ON_MEMORY, ASLEEP, DEAD };

// Tells where a thread went to sleep. All is 0 if it sleeps too often for a stack to be taken each time.
struct spot {
	u64 kernel_stack, python_stack, user_address, start_stack;
	u64 futex;
};

// An entry is four cache lines, of which most events touch only the first two.
struct thread {
	u64 since_ns;
	u32 tid; // 0 in a free slot
	u32 hot_tick; // the timer tick in which it became hot, until its times since then are counted; else 0
	u8 state;
	u8 woken_from; // the state that it has been woken from, until it is known when it joined a run queue; else 0
	u8 has_spot, awaits_read;
	u32 partner_tgid; // the process that got its CPU when it became hot
	u64 spent_ns[ASLEEP];

	u32 tgid, cpu;
	u32 tick, switches; // the timer tick in which it last left a CPU, and how often it did in that tick
	// The run queue that it waits on, and that queue's throttled time when the wait began.
	u64 queue, queue_throttled_ns;
	u64 run_delay_ns; // the kernel's sum of its time on run queues, when it last left a CPU
	u64 ran_ns; // the kernel's sum of its running time, when it became hot
	u32 unblamed_ns, unexplained_ns;
	u64 next_stack_ns;

	struct spot spot;
	u64 python_state;
	u32 device;
	u32 call; // its kind; this and `device` hold while it has a spot
	u64 start_stack; // of its image, if that is a job's; else 0

	u64 images_version; // `start_stack` was looked up in this version of `images`
	u64 gil; // with `python_state`, its address as last found
	u64 frame_offsets; // as `pack_offsets` gives them
	u64 first_seen_ns, exec_ns;
	char comm[16];
	u32 parent_tgid;
	union {
		u32 unread_us; // the wait that has just ended, while `awaits_read`
		u32 ran_at_ns; // when it became hot, by the scheduler's clock, while it is hot
	} last;
};

SHARED_ARRAY(threads, struct thread, 16384);
MAP(slots, MAP_HASH, u32, u32, 16384);
STACK_OF(free_slots, u32, 16384);
// Holds the slot that was last used for a thread id with these low bits.
static u32 hints[HINTS];

INLINE struct thread *thread_in(u32 slot, u64 tid)
{
	struct thread *thread = map_lookup(threads, &slot);

	return LIKELY(thread && thread->tid == tid) ? thread : 0;
}

// Returns a thread's entry if its hint is right, which it nearly always is.
INLINE struct thread *hinted_thread(u64 tid)
{
	return thread_in(hints[tid % HINTS], tid);
}

// Corrects the hint of a thread, and returns its slot, or NO_SLOT. Another CPU may change the hint again at once.
APART u32 renew_hint(u32 tid)
{
	u32 *slot = map_lookup(slots, &tid);

	return slot ? (hints[tid % HINTS] = *slot) : NO_SLOT;
}

// Returns the entry of a thread, or 0 if it has none. `tid` must not be 0.
INLINE struct thread *known_thread(u32 tid)
{
	struct thread *thread = hinted_thread(tid);

	return LIKELY(thread) ? thread : thread_in(renew_hint(tid), tid);
}

// Gives a thread a blank entry, unless it has one that is in use. Returns whether it did.
APART int add_thread(u32 tid)
{
	struct thread *thread = known_thread(tid);
	int is_reused = !!thread;
	u32 slot = 0;

	if (thread && thread->state != DEAD)
		return 0;
	if (!thread && (pop_element(&free_slots, &slot) || !(thread = map_lookup(threads, &slot)))) {
		count_drop();
		return 0;
	}
	*thread = (struct thread){ .tid = tid, .state = ASLEEP };
	if (is_reused)
		return 1;
	if (map_add(slots, &tid, &slot)) { // another CPU was first
		thread->tid = 0;
		push_element(&free_slots, &slot, 0);
		return 0;
	}
	hints[tid % HINTS] = slot;
	return 1;
}

INLINE int is_user_thread(struct task_struct *task)
{
	return !(task->flags & PF_KTHREAD) && task->pid;
}

static APART struct thread *find_or_add(struct task_struct *task, u64 now)
{
	int is_new = add_thread(task->pid);
	struct thread *thread = known_thread(task->pid);

	if (thread && is_new) {
		thread->since_ns = thread->first_seen_ns = now;
		thread->parent_tgid = task->real_parent->tgid;
		thread->cpu = task->wake_cpu;
		thread->run_delay_ns = run_delay_ns(task);
		BARRIER();
		thread->tgid = task->tgid; // Python passes over an entry until this is set
	}
	return thread;
}

// Returns the entry of a user thread, and starts one if need be.
INLINE struct thread *find(struct task_struct *task, u64 now)
{
	struct thread *thread;

	if (!is_user_thread(task))
		return 0;
	thread = hinted_thread(task->pid);
	return LIKELY(thread && thread->state != DEAD) ? thread : find_or_add(task, now);
}

INLINE int is_blocked(struct thread *thread)
{
	return thread->state >= ON_DISK && thread->state <= ASLEEP;
}

// Counts a thread's time up to `now` under a state, and returns that time.
INLINE u64 spend(struct thread *thread, u64 state, u64 now)
{
	u64 spent_ns = now > thread->since_ns ? now - thread->since_ns : 0;

	asm volatile("" : "+r"(state)); // so that the verifier sees the bound on the register that is used
	if (state < ASLEEP)
		thread->spent_ns[state] += spent_ns;
	thread->since_ns += spent_ns;
	return spent_ns;
}

INLINE void enter(struct thread *thread, enum state state, u64 now)
{
	spend(thread, thread->state, now);
	thread->state = state;
}

// Adds to a thread's short waits that have not been explained yet.
INLINE void add_unexplained(struct thread *thread, u64 wait_ns)
{
	thread->unexplained_ns = MIN(thread->unexplained_ns + wait_ns, 1U << 30);
}

// Notes the run queue that a task waits on, and returns the state of that wait.
INLINE enum state note_queue(struct thread *thread, struct task_struct *task)
{
	struct cfs_rq *queue = 0;

	if (!HAS(queue->throttle_count))
		return QUEUED;
	queue = task->se.cfs_rq;
	thread->queue = (u64)queue;
	thread->queue_throttled_ns = THROTTLED_NS(queue, DIRECT);
	return queue->throttle_count ? THROTTLED : QUEUED;
}
