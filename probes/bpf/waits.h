// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Tells where the threads of jobs wait, and who ends each wait. probes/jobs/accounting/bpf_waits.py reads the maps.
#pragma once
#include "python.h"

// Waits under LONG_NS are summed, and the one that brings the sum to LUMP_NS stands for them all.
#define LONG_NS 2000000
#define LUMP_NS 10000000
// Taking stacks costs ten times the rest of a switch. So they are reused at the same site, for this many periods of
// `stack_every_ns`.
// That time doubles whenever they come out the same, at most REUSE_DOUBLINGS times. A main thread's stacks tell the
// job's phase, and must not be older than it takes to confirm a stall.
#define REUSE_TURNS 250
// That doubles each time that they come out the same, so many times at most. A main thread's tell the job's phase,
// and must not be older than it takes to confirm a stall.
#define REUSE_DOUBLINGS(task) (task->pid == task->tgid ? 1 : 4)
// A thread's unused allowance of stacks builds up to this many, for a step that waits many times in a row.
#define SAVED_STACKS 32
// Stands for any futex of the GIL.
#define THE_GIL 1
// These stand for a waker's stack, where its system call tells enough.
enum { BY_THREAD = 1, BY_TIMER = 2 };

struct in6_addr {
	u64 words[2];
};
struct sock_common {
	u32 skc_daddr;
	unsigned short skc_dport, skc_family;
	struct in6_addr skc_v6_daddr;
} KERNEL;
struct sock {
	struct sock_common __sk_common;
	u32 sk_max_ack_backlog;
} KERNEL;
struct tcp_sock {
	u64 bytes_received, bytes_acked;
	u32 srtt_us, total_retrans, rcv_ooopack;
} KERNEL;

// Tells where a thread went to sleep. All is 0 if it sleeps too often for a stack to be taken each time.
struct spot {
	u64 kernel_stack, python_stack, user_address, start_stack;
	u64 futex;
};

// Holds the part of `struct thread` that this file uses.
struct sleeper {
	struct spot spot;
	u64 next_stack_ns;
	u64 unexplained_ns;
	u64 unread_ns; // the wait that has just ended, until the thread reads from a connection
	u64 site;
	u64 python_state;
};

// Caches the stacks of a site: where a thread sleeps in the same call, with the same argument, under the same Python
// frame.
struct site {
	u64 until_ns, doublings;
	u64 kernel_stack, python_stack, user_address, is_gil;
	u64 waker, waker_stack;
	u64 own_steps, own_path; // the arguments and the hash of `retrace`, up to the job's own frame
};

struct wait {
	struct spot spot;
	u64 waker_stack;
	u64 waker_pid_tgid; // in an interrupt, this is whoever happened to run; the stack tells
	u64 pid_tgid;
	u32 device; // of the file system, if the call's first argument is an open file
	u32 state;
};

struct total {
	u64 ns, count;
};

struct link {
	u32 tid;
	unsigned short port, family;
	struct in6_addr address;
};

struct traffic {
	struct total waits;
	u64 received, sent; // bytes in the connection's whole life
	u32 round_trip_us, retransmits, out_of_order, accepted;
};

struct settings {
	u64 read_ns; // Python has already counted the waiting time before this
	u64 stack_every_ns;
};

MAP(settings, MAP_ARRAY, u32, struct settings, 1);
MAP(sites, MAP_LRU_HASH, u64, struct site, 4096);
MAP(waits, MAP_HASH, struct wait, struct total, 8192);
MAP(links, MAP_HASH, struct link, struct traffic, 1024);

static long (*const get_task_stack)(struct task_struct *task, void *addresses, u32 size, u64 flags) = (void *)141;

INLINE u32 device_of_call(struct task_struct *task)
{
	enum call call = system_call(task);
	u64 fd = first_argument(task);
	struct super_block *system;
	struct fdtable *table;
	struct inode *inode;
	struct file *file = 0;

	if (call == SLEEP || call == FUTEX)
		return 0;
	table = task->files->fdt;
	if (fd >= table->max_fds)
		return 0;
	read_kernel(&file, sizeof(file), READ(table->fd) + fd);
	inode = READ(file->f_inode);
	system = READ(inode->i_sb);
	return READ(system->s_dev);
}

// Returns the key of the task's site, or 0 if sites cannot be told apart. A Python frame's address depends on its
// callers, so it stands for them too.
INLINE u64 site_of(struct sleeper *sleeper, struct task_struct *task, struct layout *layout, u32 state)
{
	u64 key, frame;

	if (!HAS_REGS)
		return 0;
	key = mix(mix(mix((u64)task->pid << 32 | state, call_number(task)), first_argument(task)), return_address(task));
	key = mix(key, device_of_call(task));
	if (sleeper->python_state) {
		frame = innermost_frame(layout, sleeper->python_state);
		key = mix(mix(key, frame), USER(u64, frame + layout->code));
	}
	return key;
}

// Returns what `retrace` finds now on the way to a site's own frame, or 0 if it has none.
INLINE u64 retrace_site(struct site *site, struct sleeper *sleeper)
{
	return site && site->own_steps ? retrace(sleeper->python_state, site->own_steps) : 0;
}

// Records where the current task, which is about to sleep, will wait.
INLINE void mark_spot(void *ctx, struct sleeper *sleeper, struct task_struct *task, u32 state, u64 now)
{
	u32 zero = 0;
	struct site *site, fresh = {};
	struct workspace *space;
	struct settings *wanted;
	struct layout *layout;
	struct image image;
	u64 own, caller = 0;

	sleeper->spot = (struct spot){};
	sleeper->unread_ns = sleeper->site = 0;
	if (now < sleeper->next_stack_ns || !(wanted = map_lookup(settings, &zero)) || !(space = own_workspace()))
		return;
	image = IMAGE_OF(task, DIRECT);
	if (!(layout = map_lookup(images, &image))) {
		sleeper->next_stack_ns = now + wanted->stack_every_ns;
		return;
	}
	if (sleeper->next_stack_ns < now - SAVED_STACKS * wanted->stack_every_ns)
		sleeper->next_stack_ns = now - SAVED_STACKS * wanted->stack_every_ns;
	sleeper->next_stack_ns += wanted->stack_every_ns;
	sleeper->spot.start_stack = image.start_stack;
	sleeper->spot.futex = system_call(task) == FUTEX ? first_argument(task) : 0;
	sleeper->site = site_of(sleeper, task, layout, state);
	site = map_lookup(sites, &sleeper->site);
	space->layout = *layout;
	// The own frame's instruction is read at each wait, since one site serves all lines of a function. Another
	// function of the job that leads to the same site gets a site of its own.
	own = retrace_site(site, sleeper);
	if (site && site->own_path != (own & ~INSTRUCTION_BITS)) {
		caller = own & ~INSTRUCTION_BITS;
		sleeper->site ^= caller;
		site = map_lookup(sites, &sleeper->site);
		own = retrace_site(site, sleeper);
	}
	if (!site || now >= site->until_ns || site->own_path != (own & ~INSTRUCTION_BITS)) {
		fresh.kernel_stack = kernel_stack(ctx);
		fresh.user_address = HAS_REGS ? return_address(task) : user_address(ctx);
		fresh.python_stack = python_stack(layout, 0) & ~INSTRUCTION_BITS;
		fresh.is_gil = sleeper->spot.futex && is_in_gil(layout, sleeper->spot.futex);
		if (site && site->kernel_stack == fresh.kernel_stack && site->python_stack == fresh.python_stack)
			fresh.doublings = site->doublings + (site->doublings < REUSE_DOUBLINGS(task));
		fresh.until_ns = now + (REUSE_TURNS * wanted->stack_every_ns << fresh.doublings);
		site = &fresh;
		sleeper->python_state = layout->runtime ? space->state : 0;
		fresh.own_steps = fresh.python_stack ? space->own.steps : 0;
		own = retrace_site(site, sleeper);
		fresh.own_path = own & ~INSTRUCTION_BITS;
		if ((sleeper->site = site_of(sleeper, task, layout, state) ^ caller))
			map_update(sites, &sleeper->site, site);
	}
	sleeper->spot.kernel_stack = site->kernel_stack;
	sleeper->spot.python_stack = site->python_stack | (own & INSTRUCTION_BITS);
	sleeper->spot.user_address = site->user_address;
	if (site->is_gil)
		sleeper->spot.futex = THE_GIL;
}

// Returns the key of the waker's stack, or BY_THREAD or BY_TIMER. The current task may be the waker, or only the task
// that an interrupt landed on.
INLINE u64 waker_stack(void *ctx, struct sleeper *sleeper, struct task_struct *task, int blocked)
{
	struct task_struct *current;
	struct site *site;
	enum call call;
	u64 waker;
	int number;

	if (!HAS_REGS)
		return kernel_stack(ctx);
	current = typed_current_task();
	call = blocked ? OTHER_CALL : system_call(task);
	number = current->flags & PF_KTHREAD ? -1 : call_number(current);
	if (call == SLEEP)
		return BY_TIMER;
	if (call == FUTEX && !(current->flags & PF_EXITING)) {
		if (number != call_number(task))
			return BY_TIMER;
		if (first_argument(current) == first_argument(task))
			return BY_THREAD;
	}
	// A wait for a page ends with the same stack, whichever task its interrupt lands on.
	waker = blocked ? 1 : number < 0 ? 0 : mix(current_pid_tgid(), number);
	if (!waker || !(site = map_lookup(sites, &sleeper->site)))
		return kernel_stack(ctx);
	if (site->waker != waker) {
		site->waker_stack = kernel_stack(ctx);
		site->waker = waker;
	}
	return site->waker_stack;
}

// Adds a wait that is ending to `waits`. The task is being woken by the current one, or by an interrupt.
INLINE void explain(void *ctx, struct sleeper *sleeper, struct task_struct *task, u32 state, int blocked,
		    u64 since_ns, u64 now)
{
	u32 zero = 0;
	u64 wait_ns = now - since_ns;
	struct total *total, none = {};
	struct settings *wanted;
	struct stack *stack;
	struct image image;

	if (wait_ns < LONG_NS) {
		sleeper->unexplained_ns += wait_ns;
		if (sleeper->unexplained_ns < LUMP_NS)
			return;
		wait_ns = sleeper->unexplained_ns;
		sleeper->unexplained_ns = 0;
	}
	image = IMAGE_OF(task, DIRECT);
	if (!map_lookup(images, &image) || !(wanted = map_lookup(settings, &zero)))
		return;
	sleeper->unread_ns = wait_ns;
	if (since_ns < wanted->read_ns)
		wait_ns = now > wanted->read_ns ? now - wanted->read_ns : 0;

	struct wait wait = {
		.spot = sleeper->spot,
		.waker_stack = waker_stack(ctx, sleeper, task, blocked),
		.waker_pid_tgid = current_pid_tgid(),
		.pid_tgid = (u64)task->tgid << 32 | task->pid,
		.device = device_of_call(task),
		.state = state,
	};
	if (!wait.spot.kernel_stack && (stack = map_lookup(scratch, &zero)) &&
	    get_task_stack(task, stack, sizeof(*stack), 0) > 0)
		wait.spot.kernel_stack = keep_stack(stack);
	total = map_lookup(waits, &wait) ?: map_insert(waits, &wait, &none);
	if (total) {
		total->ns += wait_ns;
		total->count++;
	}
}

// Attributes the last wait to the connection that the thread reads first after it. Neither poll nor epoll says which
// connection a thread waited for.
INLINE void note_link(struct sleeper *sleeper, u32 tid, struct sock *sock)
{
	struct tcp_sock *tcp = (struct tcp_sock *)sock;
	struct link link = { tid, READ(sock->__sk_common.skc_dport), READ(sock->__sk_common.skc_family) };
	struct traffic *traffic, none = {};

	if (link.family == 2) // AF_INET
		link.address.words[0] = READ(sock->__sk_common.skc_daddr);
	else if (HAS(sock->__sk_common.skc_v6_daddr))
		read_kernel(&link.address, sizeof(link.address), &sock->__sk_common.skc_v6_daddr);
	traffic = map_lookup(links, &link) ?: map_insert(links, &link, &none);
	if (traffic) {
		traffic->waits.ns += sleeper->unread_ns;
		traffic->waits.count++;
		traffic->received = READ(tcp->bytes_received);
		traffic->sent = READ(tcp->bytes_acked);
		traffic->round_trip_us = READ(tcp->srtt_us) >> 3;
		traffic->retransmits = READ(tcp->total_retrans);
		traffic->out_of_order = READ(tcp->rcv_ooopack);
		// An accepted connection inherits this from its listener.
		traffic->accepted = READ(sock->sk_max_ack_backlog);
	}
	sleeper->unread_ns = 0;
}
