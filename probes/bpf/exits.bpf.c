// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Notes how the processes that probes/hangs/exits.py has put in the map are asked to end, and how they do.
#include "task.h"

// SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGUSR1, SIGUSR2, SIGTERM and SIGXCPU: users and schedulers end jobs with these.
#define STOP_REQUESTS (1 << 1 | 1 << 2 | 1 << 3 | 1 << 9 | 1 << 10 | 1 << 12 | 1 << 15 | 1 << 24)
// With no handler, these dump core: SIGQUIT to SIGFPE, SIGSEGV, SIGXCPU, SIGXFSZ and SIGSYS.
#define CORE_SIGNALS (0x3f << 3 | 1 << 11 | 1 << 24 | 1 << 25 | 1U << 31)
#define SIGNAL_IGNORED 1
#define SIGNAL_UNKILLABLE 0x40
#define SIGTERM 15
#define SIGNAL_BITS 0x7f
// A worker that dies within this time of another only follows it.
#define SAME_LOSS_NS 15000000000ULL
// A process that has outlived a request by this long has taken it for something else.
#define FORGET_REQUEST_NS 120000000000ULL
// The first eight letters of `pt_gloo_runloop`, `pt_nccl_watchdg` and `pt_data_worker`.
#define GLOO_THREAD 0x5f6f6f6c675f7470ULL
#define NCCL_THREAD 0x5f6c63636e5f7470ULL
#define DATA_WORKER 0x5f617461645f7470ULL

struct fate {
	u64 left_ns; // when a thread of a process group last ended
	u64 crashed_ns; // when it took a signal that dumps core
	u64 ended_ns, asked_ns;
	u64 worker_died_ns; // when a signal killed one of its DataLoader workers
	char sender_name[16];
	u32 sender, asked_signal;
	u32 code; // as `wait` gives it
	u32 out_of_memory;
	u32 worker;
	u16 worker_signal, worker_out_of_memory;
};

MAP(fates, MAP_HASH, u32, struct fate, 2048);

SEC("raw_tp/signal_generate")
int on_signal(u64 *args)
{
	struct task_struct *task = (struct task_struct *)args[2];
	u32 signal = args[0], result = args[4], sender = current_pid_tgid() >> 32, tgid;
	struct fate *fate;
	u64 now;

	if (signal > 31 || !(STOP_REQUESTS >> signal & 1))
		return 0;
	// A container's first process ignores SIGTERM unless it has a handler, and is then killed for it.
	if (result == SIGNAL_IGNORED && signal != SIGTERM)
		return 0;
	tgid = READ(task->tgid);
	now = monotonic_ns();
	if (tgid == sender || !(fate = map_lookup(fates, &tgid)) || fate->ended_ns || fate->crashed_ns)
		return 0;
	if (!fate->asked_ns || now - fate->asked_ns > FORGET_REQUEST_NS) {
		current_comm(fate->sender_name, sizeof(fate->sender_name));
		fate->sender = sender;
		fate->asked_signal = signal;
		fate->asked_ns = now;
	}
	return 0;
}

// A large process writes its core dump for minutes before it exits, and may be killed meanwhile.
SEC("raw_tp/signal_deliver")
int on_delivery(u64 *args)
{
	struct task_struct *task = current_task();
	u32 signal = args[0], tgid = current_pid_tgid() >> 32;
	struct signal_struct *shared;
	struct fate *fate;
	u64 handler = 0;

	if (signal > 31 || !(CORE_SIGNALS >> signal & 1) || !(fate = map_lookup(fates, &tgid)) || fate->code)
		return 0;
	shared = READ(task->signal);
	// The handler is the first field of the action. A container's first process outlives a signal that is only sent.
	if (read_kernel(&handler, sizeof(handler), (void *)args[2]) || handler || READ(shared->flags) & SIGNAL_UNKILLABLE)
		return 0;
	fate->crashed_ns = monotonic_ns();
	fate->code = signal;
	return 0;
}

// Workers come and go with each epoch, so they are not in the map. Their rank is their parent, or a fork server's.
INLINE void note_worker(struct task_struct *task, u32 pid)
{
	struct signal_struct *shared = READ(task->signal);
	u32 signal = READ(shared->group_exit_code) & SIGNAL_BITS, tgid;
	struct task_struct *above = task;
	struct fate *fate = 0;
	u64 now;

	if (!signal || signal == SIGTERM)
		return;
	for (int level = 0; level < 2 && !fate; level++) {
		above = READ(above->real_parent);
		tgid = READ(above->tgid);
		fate = map_lookup(fates, &tgid);
	}
	now = monotonic_ns();
	if (!fate || fate->code || now - fate->worker_died_ns < SAME_LOSS_NS)
		return;
	fate->worker = pid;
	fate->worker_signal = signal;
	fate->worker_out_of_memory = READ(shared->oom_mm) != 0;
	fate->worker_died_ns = now;
}

SEC("raw_tp/sched_process_exit")
int on_exit(u64 *args)
{
	struct task_struct *task = current_task();
	u32 tgid = current_pid_tgid() >> 32;
	struct fate *fate = map_lookup(fates, &tgid);
	struct signal_struct *signal;
	u64 name[2] = {};

	current_comm(name, sizeof(name));
	if (name[0] == DATA_WORKER && (u32)current_pid_tgid() == tgid)
		note_worker(task, tgid);
	if (!fate || fate->ended_ns)
		return 0;
	signal = READ(task->signal);
	if (!fate->crashed_ns && (name[0] == GLOO_THREAD || name[0] == NCCL_THREAD))
		fate->left_ns = monotonic_ns();
	if (!fate->crashed_ns && READ(signal->oom_mm))
		fate->out_of_memory = 1;
	if (!READ(signal->live.counter)) {
		fate->code = fate->code ?: READ(signal->group_exit_code) ?: READ(task->exit_code);
		fate->ended_ns = monotonic_ns();
	}
	return 0;
}
