// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Declares the fields of a task that the programs read, and tells which system call a task is in.
#pragma once
#include "common.h"

#define PF_EXITING 0x00000004
#define PF_KTHREAD 0x00200000

struct rq {
	u64 clock;
} KERNEL;
struct cfs_rq {
	struct rq *rq;
	int throttle_count;
	u64 throttled_clock_self_time; // from 6.6
	u64 throttled_clock_pelt_time; // from 5.19
	u64 throttled_clock_task_time;
} KERNEL;
struct sched_entity {
	struct cfs_rq *cfs_rq;
	u64 exec_start, sum_exec_runtime, prev_sum_exec_runtime;
} KERNEL;
struct sched_info {
	u64 run_delay, last_queued;
} KERNEL;
struct mm_struct {
	void *ioctx_table;
	unsigned long start_code, end_code, start_stack;
} KERNEL;
struct thread_struct {
	unsigned long fsbase; // x86-64
	struct {
		unsigned long tp_value;
	} KERNEL uw; // arm64
} KERNEL;
struct super_block {
	u32 s_dev;
} KERNEL;
struct inode {
	struct super_block *i_sb;
} KERNEL;
struct file {
	struct inode *f_inode;
} KERNEL;
struct fdtable {
	unsigned int max_fds;
	struct file **fd;
} KERNEL;
struct files_struct {
	struct fdtable *fdt;
} KERNEL;
struct task_io_accounting {
	u64 wchar, write_bytes;
} KERNEL;
struct signal_struct {
	struct {
		int counter;
	} KERNEL live;
	int group_exit_code;
	unsigned int flags;
	struct mm_struct *oom_mm;
} KERNEL;
struct task_struct {
	unsigned int __state; // from 5.14
	long state;
	unsigned int flags;
	void *stack;
	u8 on_cpu;
	int wake_cpu;
	struct sched_entity se;
	struct sched_info sched_info;
	struct mm_struct *mm;
	unsigned int in_iowait : 1;
	unsigned int in_memstall : 1; // with PSI
	int pid;
	int tgid;
	struct task_struct *real_parent;
	char comm[16];
	struct files_struct *files;
	struct signal_struct *signal;
	int exit_code;
	struct task_io_accounting ioac;
	struct thread_struct thread;
} KERNEL;
struct pt_regs {
	unsigned long orig_ax, di, ip; // x86-64
	int syscallno; // arm64
	u64 orig_x0, pc;
	u64 sp; // both
} KERNEL;
enum bpf_func_id { BPF_FUNC_task_pt_regs = 175 }; // from 5.15

INLINE int is_x86(void)
{
	struct pt_regs *regs = 0;

	return HAS(regs->di);
}

// The verifier allows only constant offsets into the registers, so the compiler must not merge the two loads.
#define LOAD(registers, index)                                                                          \
	({                                                                                              \
		u64 value_;                                                                             \
		asm volatile("%0 = *(u64 *)(%1 + %2)" : "=r"(value_) : "r"(registers), "i"(8 * index)); \
		value_;                                                                                 \
	})
// Gives a saved register, by its position on each machine.
#define REGISTER(registers, on_x86, on_arm) (is_x86() ? LOAD(registers, on_x86) : LOAD(registers, on_arm))

static struct task_struct *(*const current_task)(void) = (void *)35;
static struct task_struct *(*const typed_current_task)(void) = (void *)158; // older than task_pt_regs
static struct pt_regs *(*const task_pt_regs)(struct task_struct *task) = (void *)BPF_FUNC_task_pt_regs;

#define HAS_REGS __builtin_preserve_enum_value(*(enum bpf_func_id *)BPF_FUNC_task_pt_regs, 0)

// The first argument of these calls is no file that they wait for. POLL includes select and epoll.
enum call { OTHER_CALL, FUTEX, SLEEP, POLL };

// Returns the number of the task's system call. It is negative if the task is in none, or if that is unknown.
INLINE long call_number(struct task_struct *task)
{
	struct pt_regs *regs;

	if (!HAS_REGS)
		return -1;
	regs = task_pt_regs(task);
	return HAS(regs->orig_ax) ? regs->orig_ax : HAS(regs->syscallno) ? regs->syscallno : -1;
}

INLINE enum call system_call(struct task_struct *task)
{
	long n = call_number(task);

	if (is_x86()) {
		BARRIER(); // else the compiler merges the two branches, and works out both
		return n == 202						   ? FUTEX
		       : n == 35 || n == 230				   ? SLEEP
		       : n == 7 || n == 23 || n == 232 || n == 270	   ? POLL
		       : n == 271 || n == 281 || n == 441		   ? POLL
									   : OTHER_CALL;
	}
	return n == 98					   ? FUTEX
	       : n == 101 || n == 115			   ? SLEEP
	       : n == 22 || n == 72 || n == 73 || n == 441 ? POLL
							   : OTHER_CALL;
}

// Returns the address at which the task left user code. The caller checks HAS_REGS.
INLINE u64 return_address(struct task_struct *task)
{
	struct pt_regs *regs = task_pt_regs(task);

	return HAS(regs->ip) ? regs->ip : HAS(regs->pc) ? regs->pc : 0;
}

INLINE u64 user_stack_pointer(struct task_struct *task)
{
	return HAS_REGS ? task_pt_regs(task)->sp : 0;
}

// Returns the first argument of the system call that the task is in.
INLINE u64 first_argument(struct task_struct *task)
{
	struct pt_regs *regs;

	if (!HAS_REGS)
		return -1;
	regs = task_pt_regs(task);
	return HAS(regs->di) ? regs->di : HAS(regs->orig_x0) ? regs->orig_x0 : -1;
}
