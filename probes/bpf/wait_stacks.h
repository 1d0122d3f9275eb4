// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Gives the kernel stacks of a sleeper and of its waker. Unwinding one takes 10 µs or more, so each is reused for the
// next waits that look the same from outside.
#pragma once
#include "cache.h"
#include "scheduler.h"
#include "stacks.h"

// A kernel stack tells no phase, so it is reused so many times longer than a site's.
#define KERNEL_REUSE 8
// Every kernel stack starts at a multiple of this.
#define STACK_ALIGNMENT 4096
// These keep the keys of the three uses apart.
enum { OF_SLEEPER = 1, OF_WOKEN, OF_WAKER };

struct known_stack {
	struct cached cached;
	u64 stack, unused;
};

CACHE(known_stacks, struct known_stack, 8192);

static long (*const get_task_stack)(struct task_struct *task, void *addresses, u32 size, u64 flags) = (void *)141;

// Returns the stack that was last kept under a key, or 0 if it is too old. Before Linux 5.15 no key tells enough.
INLINE u64 recall_stack(u64 key, u64 now)
{
	struct known_stack *known = HAS_REGS ? cache_place(known_stacks, key) : 0;

	return known && known->cached.key == key && now < known->cached.until_ns ? known->stack : 0;
}

APART u64 remember_stack(u64 key, u64 stack, u64 until_ns)
{
	struct known_stack *place = cache_place(known_stacks, key), known = { { key, until_ns }, stack };

	if (place)
		cache_store(place, known);
	return stack;
}

// Returns where the kernel's stack ends now: a tracepoint's arguments lie on it. Different paths nearly always differ
// in depth. That tells nothing in a system call, to which many kernels add a random amount.
INLINE u64 stack_top(void *ctx)
{
	u64 copy = (u64)ctx;

	return READ(copy); // as a number, which the verifier lets us compute with
}

// Returns the device of the file system, if the first argument of the task's system call is an open file.
INLINE u32 device_of_call(struct task_struct *task)
{
	struct fdtable *table = task->files->fdt;
	u64 fd = first_argument(task);
	struct super_block *system;
	struct inode *inode;
	struct file *file = 0;

	if (fd >= table->max_fds)
		return 0;
	read_kernel(&file, sizeof(file), READ(table->fd) + fd);
	inode = READ(file->f_inode);
	system = READ(inode->i_sb);
	return READ(system->s_dev);
}

// Returns a hash of how a task waits, as far as its registers tell. `state` is the ledger's.
INLINE u64 hash_of_call(struct task_struct *task, enum call kind, u32 state, u32 device)
{
	u64 hash = mix((u64)call_number(task) << 32 | state << 16 | (task_state(task) & 0xffff), device);

	if (!HAS_REGS)
		return 0;
	hash = mix(hash, return_address(task));
	// A futex or a sleep always waits on the same path, so all threads can share its stack.
	if (kind == FUTEX || kind == SLEEP)
		return hash;
	return mix(mix(hash, task->pid), kind == POLL ? 0 : first_argument(task));
}

// Returns the key of the stack of the current task, which is about to sleep.
INLINE u64 sleeper_stack(void *ctx, u64 call, u64 now, u64 reuse_ns)
{
	u64 key = mix(OF_SLEEPER, call);

	return recall_stack(key, now) ?: remember_stack(key, kernel_stack(ctx), now + KERNEL_REUSE * reuse_ns);
}

// Returns the key of the stack of a task that is being woken, and that left none when it went to sleep.
INLINE u64 stack_of_woken(struct task_struct *task, u64 call, u64 now, u64 reuse_ns)
{
	u64 key = mix(OF_WOKEN, call), known = recall_stack(key, now);
	struct stack *stack;
	u32 zero = 0;

	if (known || !(stack = map_lookup(scratch, &zero)) || get_task_stack(task, stack, sizeof(*stack), 0) <= 0)
		return known;
	return remember_stack(key, keep_stack(stack), now + KERNEL_REUSE * reuse_ns);
}

// Returns the key of the waker's stack. The current task may be the waker, or only the task that an interrupt landed
// on. `sleeper` is a hash of where the other task waits.
INLINE u64 waker_stack(void *ctx, u64 sleeper, u64 now, u64 reuse_ns)
{
	struct task_struct *current;
	u64 top, key;
	long number;

	if (!HAS_REGS)
		return kernel_stack(ctx);
	current = typed_current_task();
	number = current->flags & PF_KTHREAD ? -2 : call_number(current);
	top = stack_top(ctx);
	key = mix(mix(OF_WAKER, sleeper), (u64)number << 32 | (current->flags & PF_EXITING));
	// An interrupt that lands in a system call has a stack of its own. The call itself is told by its number.
	if (number < 0 || top < (u64)READ(current->stack) || top > (u64)task_pt_regs(current))
		key = mix(key, top % STACK_ALIGNMENT);
	return recall_stack(key, now) ?: remember_stack(key, kernel_stack(ctx), now + KERNEL_REUSE * reuse_ns);
}
