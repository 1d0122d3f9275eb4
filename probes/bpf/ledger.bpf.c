// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Splits each user thread's wall time by state, and counts who held the CPU that it waited for.
// probes/bpf/maps.py declares the maps, and probes/jobs/accounting/bpf_threads.py reads them.
//
// `on_switch` and `on_waking` run at every context switch on the node, mostly with cold caches. So they search no hash
// map, and take their times from the scheduler, which has just worked them out.
#include "hot_threads.h"
#include "waits.h"

// The scheduler's clock is compared with the monotonic one this often.
#define SYNC_NS 20000000
#define JUMP_NS 50000
// A shorter wait on a run queue is not checked for a throttle that began in it.
#define THROTTLE_NS 500000

struct bpf_iter__task {
	struct task_struct *task;
} KERNEL;

// Holds 1 if the kernel notes when a task joins a run queue. If not, `on_wakeup` has to stay attached.
MAP(has_queue_times, MAP_ARRAY, u32, u64, 1);
MAP(missed_at, MAP_ARRAY, u32, u64, 1);

// Converts the scheduler's time on this CPU, which must be fresh, to monotonic time.
INLINE u64 to_monotonic(struct cpu *cpu, u64 clock_ns)
{
	if (UNLIKELY(!clock_ns || clock_ns - cpu->synced_ns > SYNC_NS)) {
		u64 ahead_ns = monotonic_ns() - clock_ns;

		// After a jump, as when the CPU was stolen between the readings, the next switch compares them again.
		cpu->synced_ns = ahead_ns - cpu->ahead_ns + JUMP_NS < 2 * JUMP_NS ? clock_ns : 0;
		cpu->ahead_ns = ahead_ns;
	}
	return clock_ns + cpu->ahead_ns;
}

INLINE enum state state_off_cpu(struct thread *thread, struct task_struct *task, int preempted)
{
	u64 state = task_state(task);

	if (preempted || !state) {
		// A thread that spins on sched_yield has nothing to do, and loses nothing while another runs.
		return is_yielding(task) ? ASLEEP : note_queue(thread, task);
	}
	if (UNLIKELY(state & TASK_DEAD)) {
		read_kernel(thread->comm, sizeof(thread->comm), task->comm);
		return DEAD;
	}
	return waits_for_memory(task) ? ON_MEMORY : waits_for_disk(task) ? ON_DISK : ASLEEP;
}

// Returns the entry of a user thread, with its times counted up to its last event.
INLINE struct thread *find_cool(struct task_struct *task, u64 now)
{
	struct thread *thread = find(task, now);

	if (thread && UNLIKELY(thread->hot_tick))
		cool(thread, task, now);
	return thread;
}

INLINE void leave_cpu(struct thread *thread, struct task_struct *task, int preempted, u64 now)
{
	thread->run_delay_ns = run_delay_ns(task);
	enter(thread, state_off_cpu(thread, task, preempted), now);
}

// Ends the sleep of a thread that has been woken, at the time when it joined a run queue.
INLINE void end_sleep(struct thread *thread, u64 at_ns)
{
	u64 slept_ns = spend(thread, thread->woken_from, at_ns);

	if (thread->switches >= HOT_SWITCHES)
		add_unexplained(thread, slept_ns);
	thread->woken_from = 0;
}

// Ends the sleep of a thread that gets a CPU, by what the kernel has counted of its wait on run queues.
INLINE void end_sleep_on_cpu(struct thread *thread, struct task_struct *task, u32 number, u64 clock_ns, u64 now)
{
	u64 elsewhere_ns = run_delay_ns(task) - thread->run_delay_ns;
	u64 queued_ns = queued_at_ns(task);
	u64 waited_ns = elsewhere_ns + (queued_ns && queued_ns < clock_ns ? clock_ns - queued_ns : 0);

	end_sleep(thread, waited_ns < now ? now - waited_ns : 0);
	if (!elsewhere_ns)
		thread->cpu = number;
}

INLINE void end_wait(struct thread *thread, u64 now)
{
	struct cfs_rq *queue = (struct cfs_rq *)thread->queue;
	u64 wait_ns = now - thread->since_ns;

	if (UNLIKELY(wait_ns >= THROTTLE_NS) && queue && THROTTLED_NS(queue, READ) != thread->queue_throttled_ns)
		thread->state = THROTTLED; // the quota ran out while it stood in the queue
	else
		blame_wait(thread, wait_ns, now);
}

// `clock_ns` is the scheduler's time at `now`.
INLINE void take_cpu(struct cpu *cpu, struct task_struct *task, u32 number, u64 clock_ns, u64 now)
{
	struct thread *thread = find_cool(task, now);

	if (thread) {
		// It has yielded, or it was woken just before it had left its CPU.
		if (UNLIKELY(is_blocked(thread)) && !is_yielding(task)) {
			thread->woken_from = thread->state;
			thread->state = note_queue(thread, task);
		}
		if (thread->woken_from)
			end_sleep_on_cpu(thread, task, number, clock_ns, now);
		if (thread->state == QUEUED && now > thread->since_ns)
			end_wait(thread, now);
		thread->cpu = number;
		enter(thread, RUNNING, now);
	}
	note_holder(cpu, task, now);
}

// Repairs the state after a missed switch: the kernel does not promise to run us on every one. Without this, a thread
// would seem to run for ever, and the one that took its place would seem to wait behind it.
static APART void catch_up(struct cpu *cpu, struct task_struct *task, u32 number, u64 now)
{
	struct thread *stale = cpu->running_tid ? known_thread(cpu->running_tid) : 0;
	u32 zero = 0;
	u64 *missed_ns = map_lookup(missed_at, &zero), head = cpu->head % SLICES;
	u64 began = cpu->slice[head].start_ns ?: now;
	u64 ran_ns = task->se.sum_exec_runtime - task->se.prev_sum_exec_runtime;

	if (missed_ns && cpu->slice[head].start_ns)
		*missed_ns = now;
	// If the scheduler does not tell when the task began to run, as for the idle task, it gets the whole slice.
	if (task->pid && ran_ns < now - began)
		began = now - ran_ns;
	else
		cpu->slice[head].tgid = cpu->running_tgid = task->tgid;
	if (stale && stale->state == RUNNING && (stale->cpu == number || stale->hot_tick)) {
		stale->hot_tick = 0;
		enter(stale, ASLEEP, began);
	}
	take_cpu(cpu, task, number, 0, began);
}

// Returns the thread that has left the CPU, if its place is to be marked.
static APART struct thread *switch_timed(u64 *args, struct cpu *cpu, u32 number)
{
	struct task_struct *prev = PREV(args), *next = NEXT(args);
	u64 clock_ns = scheduler_ns(next), now = to_monotonic(cpu, clock_ns);
	struct thread *thread, *arriving;
	int is_hot = 0;

	if (UNLIKELY(cpu->running_tid != prev->pid))
		catch_up(cpu, prev, number, now);
	if ((thread = find_cool(prev, now))) {
		leave_cpu(thread, prev, PREEMPTED(args), now);
		if ((is_hot = turns_hot(thread, prev, next)))
			clear_spot(thread);
	}
	if (UNLIKELY(is_hot) && next->pid && (arriving = hot_thread((u32)next->pid))) {
		arriving->state = RUNNING;
		note_holder(cpu, next, now);
	} else {
		take_cpu(cpu, next, number, clock_ns, now);
	}
	return thread && !is_hot && is_blocked(thread) && begin_sleep(thread, prev, now) ? thread : 0;
}

SEC("tp_btf/sched_switch")
int on_switch(u64 *args)
{
	u32 number = this_cpu();
	struct cpu *cpu = map_lookup(cpus, &number);
	struct thread *sleeper;

	// The two are called in turn, since a chain of calls has 512 bytes of stack in all.
	if (cpu && !switch_hot(cpu, args) && (sleeper = switch_timed(args, cpu, number)))
		mark_spot(args, sleeper, PREV(args));
	return 0;
}

// Finds a task that got this CPU in a missed switch and has not left it. While switches are being missed, Python runs
// this on each CPU before it reads.
SEC("raw_tp")
int check_cpu(void *ctx)
{
	u32 number = this_cpu(), tid = current_pid_tgid();
	struct cpu *cpu = map_lookup(cpus, &number);

	if (HAS_REGS && cpu && cpu->running_tid != tid)
		catch_up(cpu, typed_current_task(), number, monotonic_ns());
	return 0;
}

static APART void wake_timed(u64 *args)
{
	struct task_struct *task = (void *)args[0];
	u64 now = monotonic_ns();
	struct thread *thread = find(task, now);

	if (!thread || !is_blocked(thread)) // it may not have left its CPU yet
		return;
	if (UNLIKELY(thread->hot_tick))
		cool(thread, task, now);
	end_of_sleep(args, thread, task, spend(thread, thread->state, now));
	thread->woken_from = thread->state;
	thread->state = note_queue(thread, task);
}

// Runs on the waker's CPU, before the task's next CPU is chosen. The switch to it will tell when it began to queue.
SEC("tp_btf/sched_waking")
int on_waking(u64 *args)
{
	struct task_struct *task = (void *)args[0];
	struct thread *thread;

	if (task->flags & PF_KTHREAD)
		return 0;
	if (!(thread = hot_thread((u32)task->pid)))
		wake_timed(args);
	else if (thread->state == ASLEEP)
		thread->state = QUEUED;
	return 0;
}

INLINE int join_queue(struct task_struct *task)
{
	u64 now = monotonic_ns();
	struct thread *thread = find(task, now);

	if (!thread || thread->state == RUNNING)
		return 0;
	if (thread->hot_tick)
		cool(thread, task, now);
	if (!thread->woken_from && !is_blocked(thread))
		return 0;
	if (thread->woken_from)
		end_sleep(thread, now);
	thread->cpu = task->wake_cpu;
	enter(thread, note_queue(thread, task), now);
	return 0;
}

// Runs once the task's CPU is chosen. A quota throttles each CPU's queue by itself, so this is attached while a job is
// being throttled.
SEC("tp_btf/sched_wakeup")
int on_wakeup(u64 *args)
{
	return join_queue((void *)args[0]);
}

SEC("tp_btf/sched_wakeup_new")
int on_first_wakeup(u64 *args)
{
	return join_queue((void *)args[0]);
}

// Runs whenever a thread has read from a TCP connection.
SEC("tp_btf/tcp_rcv_space_adjust")
int on_tcp_read(u64 *args)
{
	u32 tid = current_pid_tgid();
	struct thread *thread = tid ? hinted_thread(tid) : 0;

	if (thread && UNLIKELY(thread->awaits_read))
		note_link(thread, (void *)args[0]);
	return 0;
}

// A thread that calls exec takes over the id of its process, so its own id ends with no last switch.
SEC("tp_btf/sched_process_exec")
int on_exec(u64 *args)
{
	struct task_struct *task = (void *)args[0];
	u32 old_tid = args[1];
	struct thread *thread = old_tid == task->pid ? 0 : known_thread(old_tid);
	u64 now = monotonic_ns();

	if (thread) {
		thread->hot_tick = 0;
		enter(thread, DEAD, now);
	}
	if ((thread = find(task, now))) {
		thread->exec_ns = now;
		forget_image(thread);
	}
	return 0;
}

// Runs once at the start, to add the threads that may go on running or waiting for long with no event.
SEC("iter/task")
int seed(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	u64 now = monotonic_ns(), *has_times;
	struct thread *thread;
	u32 zero = 0;
	u8 on_cpu = 0;

	if (!task)
		return 0;
	if (scheduler_ns(task) && run_delay_ns(task) && (has_times = map_lookup(has_queue_times, &zero)))
		*has_times = 1;
	if (task_state(task) && !BIT(task, in_iowait))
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
