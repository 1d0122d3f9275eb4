// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The fields of a task that the programs read.
#pragma once
#include "common.h"

struct cfs_rq {
	int throttle_count;
	u64 throttled_clock_self_time; // from 6.6
	u64 throttled_clock_pelt_time; // from 5.19
	u64 throttled_clock_task_time;
} KERNEL;
struct sched_entity {
	struct cfs_rq *cfs_rq;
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
struct task_struct {
	unsigned int __state; // from 5.14
	long state;
	unsigned int flags;
	u8 on_cpu;
	int wake_cpu;
	struct sched_entity se;
	struct mm_struct *mm;
	unsigned int in_iowait : 1;
	unsigned int in_memstall : 1; // with PSI
	int pid;
	int tgid;
	struct task_struct *real_parent;
	char comm[16];
	struct files_struct *files;
	struct thread_struct thread;
} KERNEL;
struct pt_regs {
	unsigned long orig_ax, di; // x86-64
	int syscallno; // arm64
	u64 orig_x0;
} KERNEL;
enum bpf_func_id { BPF_FUNC_task_pt_regs = 175 }; // from 5.15

static struct task_struct *(*const current_task)(void) = (void *)35;
static struct pt_regs *(*const task_pt_regs)(struct task_struct *task) = (void *)BPF_FUNC_task_pt_regs;

#define HAS_REGS __builtin_preserve_enum_value(*(enum bpf_func_id *)BPF_FUNC_task_pt_regs, 0)

enum call { OTHER_CALL, AIO_WAIT, YIELD, FUTEX };

INLINE enum call system_call(struct task_struct *task)
{
	struct pt_regs *regs;
	int number;

	if (!HAS_REGS)
		return OTHER_CALL;
	regs = task_pt_regs(task);
	if (HAS(regs->orig_ax)) {
		number = regs->orig_ax;
		return number == 208 || number == 333 ? AIO_WAIT : number == 24 ? YIELD : number == 202 ? FUTEX : OTHER_CALL;
	}
	if (HAS(regs->syscallno)) {
		number = regs->syscallno;
		return number == 4 || number == 292 ? AIO_WAIT : number == 124 ? YIELD : number == 98 ? FUTEX : OTHER_CALL;
	}
	return OTHER_CALL;
}

// Of the system call that the task is in.
INLINE u64 first_argument(struct task_struct *task)
{
	struct pt_regs *regs;

	if (!HAS_REGS)
		return -1;
	regs = task_pt_regs(task);
	return HAS(regs->di) ? regs->di : HAS(regs->orig_x0) ? regs->orig_x0 : -1;
}
