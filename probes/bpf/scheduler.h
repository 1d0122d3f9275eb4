// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Reads what the scheduler knows of a task. The verifier must know the type of each task pointer here.
#pragma once
#include "task.h"

#define TASK_DEAD 0x80

// Reads a bit field of a task. Those that we read are in 32-bit words.
#define BIT(task, name)                                                                                \
	({                                                                                             \
		u64 bits_ = *(u32 *)((void *)task + FIELD_INFO(task->name, FIELD_OFFSET));             \
		bits_ << FIELD_INFO(task->name, FIELD_LSHIFT) >> FIELD_INFO(task->name, FIELD_RSHIFT); \
	})

// Reads a run queue's throttled time, which grows whenever its cgroup, or an ancestor, comes out of a throttle.
#define THROTTLED_NS(queue, get)                                                        \
	(HAS(queue->throttled_clock_self_time)	 ? get(queue->throttled_clock_self_time) \
	 : HAS(queue->throttled_clock_pelt_time) ? get(queue->throttled_clock_pelt_time) \
	 : HAS(queue->throttled_clock_task_time) ? get(queue->throttled_clock_task_time) \
						 : 0)

INLINE u64 task_state(struct task_struct *task)
{
	return HAS(task->__state) ? task->__state : task->state;
}

// Returns the scheduler's clock on a task's CPU, or 0 if the kernel has no way to it.
INLINE u64 scheduler_ns(struct task_struct *task)
{
	struct cfs_rq *queue = 0;

	return HAS(queue->rq) ? task->se.cfs_rq->rq->clock : 0;
}

// Returns the sum of a task's waits on run queues, without the current one. It is 0 if the kernel keeps none.
INLINE u64 run_delay_ns(struct task_struct *task)
{
	return HAS(task->sched_info.run_delay) ? task->sched_info.run_delay : 0;
}

// Returns when a task joined the run queue that it waits on, by the scheduler's clock, or else 0.
INLINE u64 queued_at_ns(struct task_struct *task)
{
	return HAS(task->sched_info.last_queued) ? task->sched_info.last_queued : 0;
}

INLINE int is_throttled(struct task_struct *task)
{
	struct cfs_rq *queue = 0;

	return HAS(queue->throttle_count) && task->se.cfs_rq->throttle_count;
}

INLINE int waits_for_memory(struct task_struct *task)
{
	return HAS(task->in_memstall) && BIT(task, in_memstall);
}

INLINE int uses_aio(struct task_struct *task)
{
	return HAS(task->mm->ioctx_table) && task->mm->ioctx_table;
}

// io_getevents and io_pgetevents wait for a disk, but the kernel does not count them as iowait.
INLINE int waits_for_disk(struct task_struct *task)
{
	long number;

	if (BIT(task, in_iowait))
		return 1;
	number = call_number(task);
	return (is_x86() ? number == 208 || number == 333 : number == 4 || number == 292) && uses_aio(task);
}

INLINE int is_yielding(struct task_struct *task)
{
	return call_number(task) == (is_x86() ? 24 : 124);
}
