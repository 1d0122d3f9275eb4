// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Notes where a job's thread goes to sleep: its kernel stack, its Python stack and the line of the job's own code.
#pragma once
#include "python.h"
#include "threads.h"
#include "wait_stacks.h"

// Taking stacks costs fifty times the rest of a switch, so they are reused at the same site. The time for that doubles
// whenever they come out the same, at most so often. A main thread's stacks tell the job's phase, and must not be older
// than it takes to confirm a stall.
#define REUSE_DOUBLINGS(task) (task->pid == task->tgid ? 1 : 4)
// While a site's frames run the same code objects, their names are read again only after this many times of reuse.
#define NAMES_REUSE 8
// A thread's unused allowance of stacks builds up to this many, for a step that waits many times in a row.
#define SAVED_STACKS 32
// Stands for any futex of the GIL.
#define THE_GIL 1
// A condition variable alternates between two futex words, so these bits of an address are dropped.
#define FUTEX_WORD_BITS 15ULL

// Caches the stacks of a site: where a thread sleeps in the same call, on the same file, under the same Python frame.
struct site {
	struct cached cached;
	u64 kernel_stack, python_stack;
	u64 own_path; // the hash of `retrace` for `own_steps` frames, which lead to the job's own
	u64 whole_path, names_until_ns;
	u32 own_steps, doublings;
};

struct settings {
	u64 read_ns; // Python has already counted the waiting time before this
	u64 stack_every_ns;
	u64 reuse_ns;
	u64 images_version; // changes whenever `images` has
};

MAP(settings, MAP_ARRAY, u32, struct settings, 1);
CACHE(sites, struct site, 16384);
MAP(fresh_site, MAP_PERCPU_ARRAY, u32, struct site, 1);

INLINE struct settings *own_settings(void)
{
	u32 zero = 0;

	return map_lookup(settings, &zero);
}

INLINE int is_in_job(struct thread *thread, struct task_struct *task, struct settings *wanted)
{
	if (UNLIKELY(thread->images_version != wanted->images_version)) {
		struct image image = IMAGE_OF(task, DIRECT);

		thread->images_version = wanted->images_version;
		thread->start_stack = map_lookup(images, &image) ? image.start_stack : 0;
	}
	return !!thread->start_stack;
}

INLINE void forget_image(struct thread *thread)
{
	thread->images_version = thread->start_stack = thread->python_state = thread->gil = 0;
}

// Returns the innermost Python frame of the current thread, or 0.
INLINE u64 frame_of(struct thread *thread)
{
	return thread->python_state ? innermost_frame(thread->frame_offsets, thread->python_state) : 0;
}

// Returns the key of a thread's site. `call` is the hash of its system call. A Python frame's address depends on its
// callers, so it stands for them too; with no Python, the stack pointer does.
INLINE u64 site_of(struct thread *thread, struct task_struct *task, u64 call, u64 frame)
{
	u64 key = mix(call, (u64)thread->tid << 1 | (thread->spot.futex == THE_GIL));

	return frame ? mix(mix(key, frame), code_of(thread->frame_offsets, frame)) : mix(key, user_stack_pointer(task));
}

// Returns what `retrace` finds now on the way to a site's own frame, or 0 if it has none.
INLINE u64 retrace_site(struct site *site, struct thread *thread, u64 frame)
{
	return site->own_steps ? retrace(thread->frame_offsets, frame, site->own_steps) : 0;
}

INLINE u64 whole_path(struct thread *thread, u64 frame)
{
	return retrace(thread->frame_offsets, frame, 2 * FRAMES) & ~INSTRUCTION_BITS;
}

INLINE u64 futex_of(struct thread *thread, struct task_struct *task, enum call kind)
{
	u64 address = kind == FUTEX ? first_argument(task) : 0;

	return address && address - thread->gil < GIL_BYTES ? THE_GIL : address & ~FUTEX_WORD_BITS;
}

// Takes the current thread's Python stack for `fresh`, and notes what its frames are found by.
INLINE void name_frames(struct site *fresh, struct thread *thread, struct task_struct *task)
{
	struct image image = IMAGE_OF(task, DIRECT);
	struct layout *layout = map_lookup(images, &image);
	struct workspace *space = own_workspace();

	thread->python_state = thread->gil = fresh->python_stack = fresh->own_steps = 0;
	if (!space || !layout || !layout->runtime)
		return;
	space->layout = *layout;
	fresh->python_stack = take_frames(0) & ~INSTRUCTION_BITS;
	fresh->own_steps = fresh->python_stack ? space->own.steps : 0;
	thread->python_state = space->state;
	thread->frame_offsets = pack_offsets(layout);
	thread->gil = gil_holder(layout, main_interpreter(layout));
}

INLINE void set_stacks(struct thread *thread, struct site *site, u64 own)
{
	thread->spot.kernel_stack = site->kernel_stack;
	thread->spot.python_stack = site->python_stack | (own & INSTRUCTION_BITS);
}

// Takes the stacks of the current thread's site anew. `old` is what was known of it, or 0. `caller` is what sets it
// apart from the first site with the same key, or 0.
static APART void renew_site(void *ctx, struct thread *thread, struct task_struct *task, struct site *old, u64 caller)
{
	u64 now = thread->since_ns, frame = frame_of(thread), call, own;
	struct settings *wanted = own_settings();
	enum call kind = system_call(task);
	u32 zero = 0;
	struct site *fresh = map_lookup(fresh_site, &zero), *place;

	if (!wanted || !fresh)
		return;
	if (old && frame && now < old->names_until_ns && old->whole_path == whole_path(thread, frame)) {
		*fresh = *old;
	} else {
		name_frames(fresh, thread, task);
		fresh->whole_path = whole_path(thread, frame = frame_of(thread));
		fresh->names_until_ns = now + NAMES_REUSE * wanted->reuse_ns;
		thread->spot.futex = futex_of(thread, task, kind);
	}
	own = retrace_site(fresh, thread, frame);
	fresh->own_path = own & ~INSTRUCTION_BITS;
	call = hash_of_call(task, kind, thread->state, thread->device);
	fresh->kernel_stack = sleeper_stack(ctx, call, now, wanted->reuse_ns);
	fresh->doublings = 0;
	if (old && old->kernel_stack == fresh->kernel_stack && old->python_stack == fresh->python_stack)
		fresh->doublings = old->doublings + (old->doublings < REUSE_DOUBLINGS(task));
	fresh->cached.key = site_of(thread, task, call, frame) ^ caller;
	fresh->cached.until_ns = now + (wanted->reuse_ns << fresh->doublings);
	set_stacks(thread, fresh, own);
	if (HAS_REGS && (place = cache_place(sites, fresh->cached.key)))
		cache_store(place, *fresh);
}

INLINE struct site *find_site(u64 key)
{
	struct site *site = cache_place(sites, key);

	return site && site->cached.key == key ? site : 0;
}

// Records where the current task, which is a job's and is about to sleep, will wait.
static APART void mark_spot(void *ctx, struct thread *thread, struct task_struct *task)
{
	enum call kind = system_call(task);
	u64 frame = frame_of(thread), key, own = 0, caller = 0;
	struct site *site;

	thread->has_spot = 1;
	thread->call = kind;
	thread->device = kind == OTHER_CALL ? device_of_call(task) : 0;
	thread->spot.futex = futex_of(thread, task, kind);
	thread->spot.start_stack = thread->start_stack;
	thread->spot.user_address = HAS_REGS ? return_address(task) : user_address(ctx);
	key = site_of(thread, task, hash_of_call(task, kind, thread->state, thread->device), frame);
	// The own frame's instruction is read at each wait, since one site serves all lines of a function. Another
	// function of the job that leads to the same site gets a site of its own.
	site = find_site(key);
	if (site && site->own_path != ((own = retrace_site(site, thread, frame)) & ~INSTRUCTION_BITS)) {
		caller = own & ~INSTRUCTION_BITS;
		site = find_site(key ^ caller);
		if (site && site->own_path != ((own = retrace_site(site, thread, frame)) & ~INSTRUCTION_BITS))
			site = 0;
	}
	if (LIKELY(site && thread->since_ns < site->cached.until_ns))
		set_stacks(thread, site, own);
	else
		renew_site(ctx, thread, task, site, caller);
}

// Tells whether a thread that goes to sleep is a job's and may have its stacks taken, which uses up some allowance.
INLINE int may_take_stack(struct thread *thread, struct task_struct *task, struct settings *wanted, u64 now)
{
	u64 every_ns = wanted->stack_every_ns;

	if (!is_in_job(thread, task, wanted)) {
		thread->next_stack_ns = now + every_ns;
		return 0;
	}
	if (thread->next_stack_ns < now - SAVED_STACKS * every_ns)
		thread->next_stack_ns = now - SAVED_STACKS * every_ns;
	thread->next_stack_ns += every_ns;
	return 1;
}

INLINE void clear_spot(struct thread *thread)
{
	thread->awaits_read = 0;
	if (thread->has_spot) {
		thread->spot = (struct spot){};
		thread->has_spot = 0;
	}
}

// Runs when the current task is about to sleep, and returns whether `mark_spot` is to follow.
INLINE int begin_sleep(struct thread *thread, struct task_struct *task, u64 now)
{
	struct settings *wanted;

	thread->awaits_read = 0;
	if (now >= thread->next_stack_ns && (wanted = own_settings()) && may_take_stack(thread, task, wanted, now))
		return 1;
	clear_spot(thread);
	return 0;
}
