// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Splits each user thread's wall time by state, and counts who held the CPU that it waited for.
// probes/bpf/maps.py declares the maps, and probes/jobs/accounting/bpf_threads.py reads them.
#include "waits.h"

#define TASK_DEAD 0x80
#define SLICES 8
// Waits shorter than this are summed and attributed together, which bounds the work for a thread that switches often.
#define BLAME_NS 500000

struct bpf_iter__task {
	struct task_struct *task;
} KERNEL;

// The first five states are also the indexes of `spent_ns`.
enum state { RUNNING, QUEUED, THROTTLED, ON_DISK, ON_MEMORY, ASLEEP, DEAD };

struct thread {
	u64 since_ns;
	u32 state;
	u32 tgid;
	u64 spent_ns[ASLEEP];
	u64 first_seen_ns;
	u32 cpu;
	u32 parent_tgid;
	u64 exec_ns;
	char comm[16];
	// The run queue that it waits on, and that queue's throttled time when the wait began.
	u64 queue;
	u64 queue_throttled_ns;
	u64 unblamed_ns;
	struct sleeper sleeper;
};

// Lists the processes that last ran on a CPU. `slice[head]` runs now; tgid 0 is the idle task.
struct history {
	struct {
		u64 start_ns;
		u64 tgid;
	} slice[SLICES];
	u64 head;
	u64 running_tid;
	u64 to_cache_line[6];
};

struct blame {
	u32 waiter_tid;
	u32 holder_tgid;
};

MAP(threads, MAP_HASH, u32, struct thread, 16384);
MAP(cpus, MAP_ARRAY, u32, struct history, 1);
MAP(held, MAP_HASH, struct blame, u64, 4096);
MAP(missed_at, MAP_ARRAY, u32, u64, 1);

INLINE u64 task_state(struct task_struct *task)
{
	return HAS(task->__state) ? task->__state : task->state;
}

#define BIT(task, name)                                                                                    \
	({                                                                                                 \
		u64 bits_ = 0;                                                                             \
		read_kernel(&bits_, FIELD_INFO(task->name, FIELD_SIZE),                                    \
			    (void *)task + FIELD_INFO(task->name, FIELD_OFFSET));                          \
		bits_ << FIELD_INFO(task->name, FIELD_LSHIFT) >> FIELD_INFO(task->name, FIELD_RSHIFT);     \
	})

// io_getevents and io_pgetevents wait for a disk, but the kernel does not count them as iowait.
INLINE int in_aio_wait(struct task_struct *task)
{
	return HAS(task->mm->ioctx_table) && task->mm->ioctx_table && system_call(task) == AIO_WAIT;
}

// Reads a run queue's throttled time, which grows whenever its cgroup, or an ancestor, comes out of a throttle.
#define THROTTLED_NS(queue, get)                                                        \
	(HAS(queue->throttled_clock_self_time)	 ? get(queue->throttled_clock_self_time) \
	 : HAS(queue->throttled_clock_pelt_time) ? get(queue->throttled_clock_pelt_time) \
	 : HAS(queue->throttled_clock_task_time) ? get(queue->throttled_clock_task_time) \
						 : 0)

// Starts the entry of a thread. It is apart so that its large variable is off the stack while Python frames are read: a
// chain of calls has 512 bytes in all.
APART int add_thread(u32 tid, u32 tgid, u32 parent_tgid, u32 cpu, u64 now)
{
	struct thread *thread = map_lookup(threads, &tid);
	struct thread fresh = {
		.since_ns = now,
		.state = ASLEEP,
		.tgid = tgid,
		.first_seen_ns = now,
		.cpu = cpu,
		.parent_tgid = parent_tgid,
	};

	if (!thread)
		map_insert(threads, &tid, &fresh);
	else if (thread->state == DEAD)
		*thread = fresh; // the thread id has been reused
	return 0;
}

INLINE struct thread *find(struct task_struct *task, u64 now)
{
	u32 tid = task->pid;
	struct thread *thread;

	if (task->flags & PF_KTHREAD || !tid)
		return 0;
	thread = map_lookup(threads, &tid);
	if (thread && thread->state != DEAD)
		return thread;
	add_thread(tid, task->tgid, task->real_parent->tgid, task->wake_cpu, now);
	return map_lookup(threads, &tid);
}

INLINE int is_blocked(struct thread *thread)
{
	return thread->state >= ON_DISK && thread->state <= ASLEEP;
}

INLINE void enter(struct thread *thread, enum state state, u64 now)
{
	u64 left = thread->state;

	if (now > thread->since_ns) {
		if (left < ASLEEP)
			thread->spent_ns[left] += now - thread->since_ns;
		thread->since_ns = now;
	}
	thread->state = state;
}

INLINE void enqueue(struct thread *thread, struct task_struct *task, u64 now)
{
	struct cfs_rq *queue = 0;

	if (!HAS(queue->throttle_count)) {
		enter(thread, QUEUED, now);
		return;
	}
	queue = task->se.cfs_rq;
	enter(thread, queue->throttle_count ? THROTTLED : QUEUED, now);
	thread->queue = (u64)queue;
	thread->queue_throttled_ns = THROTTLED_NS(queue, DIRECT);
}

INLINE void leave_cpu(struct thread *thread, struct task_struct *task, int preempted, u64 now)
{
	u64 state = task_state(task);

	if (preempted || !state) {
		// A thread that spins on sched_yield has nothing to do, and loses nothing while another runs.
		if (system_call(task) == YIELD)
			enter(thread, ASLEEP, now);
		else
			enqueue(thread, task, now);
	} else if (state & TASK_DEAD) {
		read_kernel(thread->comm, sizeof(thread->comm), task->comm);
		enter(thread, DEAD, now);
	} else if (HAS(task->in_memstall) && BIT(task, in_memstall)) {
		enter(thread, ON_MEMORY, now);
	} else {
		enter(thread, BIT(task, in_iowait) || in_aio_wait(task) ? ON_DISK : ASLEEP, now);
	}
}

// Divides a thread's summed wait among the processes that ran on its CPU during the last part of that wait.
INLINE void blame(struct thread *thread, u32 tid, u64 now)
{
	u32 cpu = thread->cpu;
	struct history *history = map_lookup(cpus, &cpu);
	u64 from = thread->since_ns, end = now, oldest, head, nothing = 0;

	if (!history)
		return;
	head = history->head;
	oldest = history->slice[(head + 1) % SLICES].start_ns;
	if (from < oldest)
		from = oldest;
	for (u64 age = 0; age < SLICES && end > from; age++) {
		u64 start = history->slice[(head - age) % SLICES].start_ns;
		struct blame key = { tid, history->slice[(head - age) % SLICES].tgid };
		u64 *total;

		if (start < from)
			start = from;
		if (start >= end)
			continue;
		total = map_lookup(held, &key) ?: map_insert(held, &key, &nothing);
		if (total)
			*total += (end - start) * 1024 / (now - from) * thread->unblamed_ns / 1024;
		end = start;
	}
	thread->unblamed_ns = 0;
}

INLINE void end_wait(struct thread *thread, u32 tid, u64 now)
{
	struct cfs_rq *queue = (struct cfs_rq *)thread->queue;
	u64 wait_ns = now - thread->since_ns;

	if (wait_ns >= BLAME_NS && queue && THROTTLED_NS(queue, READ) != thread->queue_throttled_ns) {
		thread->state = THROTTLED; // the quota ran out while it stood in the queue
		return;
	}
	thread->unblamed_ns += wait_ns;
	if (thread->unblamed_ns >= BLAME_NS)
		blame(thread, tid, now);
}

INLINE void take_cpu(struct history *history, struct task_struct *task, u32 cpu, u64 now)
{
	struct thread *thread = find(task, now);
	u64 head = history->head % SLICES;

	if (thread) {
		if (thread->state == QUEUED && now > thread->since_ns)
			end_wait(thread, task->pid, now);
		thread->cpu = cpu;
		enter(thread, RUNNING, now);
	}
	history->running_tid = task->pid;
	if (history->slice[head].tgid != task->tgid) {
		head = (head + 1) % SLICES;
		history->slice[head].start_ns = now;
		history->slice[head].tgid = task->tgid;
		history->head = head;
	}
}

// Repairs the state after a missed switch: the kernel does not promise to run us on every one. Without this, a thread
// would seem to run for ever, and the one that took its place would seem to wait behind it.
INLINE void catch_up(struct history *history, struct task_struct *task, u32 cpu, u64 now)
{
	u32 tid = history->running_tid, zero = 0;
	struct thread *stale = map_lookup(threads, &tid);
	u64 *missed_ns = map_lookup(missed_at, &zero), head = history->head % SLICES;
	u64 began = history->slice[head].start_ns ?: now;
	u64 ran_ns = task->se.sum_exec_runtime - task->se.prev_sum_exec_runtime;

	if (missed_ns && history->slice[head].start_ns)
		*missed_ns = now;
	// If the scheduler does not tell when the task began to run, as for the idle task, it gets the whole slice.
	if (task->pid && ran_ns < now - began)
		began = now - ran_ns;
	else
		history->slice[head].tgid = task->tgid;
	if (stale && stale->state == RUNNING && stale->cpu == cpu)
		enter(stale, ASLEEP, began);
	take_cpu(history, task, cpu, began);
}

SEC("tp_btf/sched_switch")
int on_switch(u64 *args)
{
	struct task_struct *prev = (void *)args[1], *next = (void *)args[2];
	u64 now = monotonic_ns();
	u32 cpu = this_cpu();
	struct history *history = map_lookup(cpus, &cpu);
	struct thread *thread;

	if (!history)
		return 0;
	if (history->running_tid != prev->pid)
		catch_up(history, prev, cpu, now);
	thread = find(prev, now);
	if (thread)
		leave_cpu(thread, prev, args[0] & 1, now);
	take_cpu(history, next, cpu, now);
	if (thread && is_blocked(thread))
		mark_spot(args, &thread->sleeper, prev, thread->state, now);
	return 0;
}

// Finds a task that got its CPU in a missed switch and never leaves it. This is attached only while switches are being
// missed.
SEC("tp_btf/hrtimer_expire_exit")
int on_timer(u64 *args)
{
	u32 cpu = this_cpu(), tid = current_pid_tgid();
	struct history *history = map_lookup(cpus, &cpu);

	if (HAS_REGS && history && tid && history->running_tid != tid)
		catch_up(history, typed_current_task(), cpu, monotonic_ns());
	return 0;
}

INLINE int wake(struct task_struct *task)
{
	u64 now = monotonic_ns();
	struct thread *thread = find(task, now);

	// A thread can be woken before it has left the CPU.
	if (thread && thread->state >= ON_DISK) {
		thread->cpu = task->wake_cpu;
		enqueue(thread, task, now);
	}
	return 0;
}

// Unlike sched_wakeup, this always runs on the waker's CPU.
SEC("tp_btf/sched_waking")
int on_waking(u64 *args)
{
	struct task_struct *task = (void *)args[0];
	u32 tid = task->pid;
	struct thread *thread = task->flags & PF_KTHREAD ? 0 : map_lookup(threads, &tid);
	u64 now;

	if (thread && is_blocked(thread) && (now = monotonic_ns()) > thread->since_ns)
		explain(args, &thread->sleeper, task, thread->state, thread->state != ASLEEP, thread->since_ns, now);
	return 0;
}

// Runs whenever a thread has read from a TCP connection.
SEC("tp_btf/tcp_rcv_space_adjust")
int on_tcp_read(u64 *args)
{
	u32 tid = current_pid_tgid();
	struct thread *thread = map_lookup(threads, &tid);

	if (thread && thread->sleeper.unread_ns)
		note_link(&thread->sleeper, tid, (void *)args[0]);
	return 0;
}

SEC("tp_btf/sched_wakeup")
int on_wakeup(u64 *args)
{
	return wake((void *)args[0]);
}

SEC("tp_btf/sched_wakeup_new")
int on_first_wakeup(u64 *args)
{
	return wake((void *)args[0]);
}

// A thread that calls exec takes over the id of its process, so its own id ends with no last switch.
SEC("tp_btf/sched_process_exec")
int on_exec(u64 *args)
{
	struct task_struct *task = (void *)args[0];
	u32 old_tid = args[1];
	struct thread *thread = old_tid == task->pid ? 0 : map_lookup(threads, &old_tid);
	u64 now = monotonic_ns();

	if (thread)
		enter(thread, DEAD, now);
	if ((thread = find(task, now)))
		thread->exec_ns = now;
	return 0;
}

// Runs once at the start, to add the threads that may go on running or waiting for long with no event.
SEC("iter/task")
int seed(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	u64 now = monotonic_ns();
	struct thread *thread;
	u8 on_cpu = 0;

	if (!task || (task_state(task) && !BIT(task, in_iowait)))
		return 0;
	thread = find(task, now);
	if (!thread || thread->first_seen_ns != now)
		return 0;
	// The field is an int or a byte, by kernel version. In both cases its first byte holds the answer.
	read_kernel(&on_cpu, sizeof(on_cpu), (void *)task + FIELD_INFO(task->on_cpu, FIELD_OFFSET));
	if (on_cpu)
		enter(thread, RUNNING, now);
	else
		leave_cpu(thread, task, 0, now);
	return 0;
}
