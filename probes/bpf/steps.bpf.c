// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Follows each thread of a training job through its phases, from entry uprobes in PyTorch and JAX. It sums the time of
// each phase, and leaves a copy of the sums at each step. probes/steps/ attaches it and reads the maps.
#include "python.h"

// A stretch between two phases is a checkpoint if it dirtied so much of files, or if torch.save wrote so much in it.
// The latter covers tmpfs and FUSE, whose writes the kernel counts only together with those to pipes.
#define CHECKPOINT_BYTES (256 << 10)
#define SAVED_BYTES (16 << 10)
// After so many optimizer steps that end no step, the optimizer that used to end them is taken to be gone.
#define MOST_OPTIMIZERS 8
#define CALL_SITE_FRAMES 16
// PyTorch opens an optimizer's range from `wrapper(*args, **kwargs)`, whose first own variable is the optimizer.
#define WRAPPER_NAME 0x72657070617277ULL // its bytes and the closing zero, as one number
#define WRAPPER_FRAMES 6
#define OPTIMIZER_VARIABLE 2
// An optimizer is told by the addresses of so many of its attributes, which its constructor sets.
#define FIRST_ATTRIBUTES 4
#define DICT_VALUES 40

enum phase { INPUT, FORWARD, BACKWARD, OPTIMIZER, OTHER, BETWEEN_BATCHES, CHECKPOINT, PHASES };
enum kind { EXECUTION, BACKWARD_PASS, OPTIMIZER_STEP };
enum range { NO_RANGE, IN_LOADER, IN_OPTIMIZER };

// Holds a thread's sums since it was first seen.
struct mark {
	u64 at_ns;
	u64 spent_ns[PHASES];
	u64 spare_input_ns; // the input time of the spare batches
	u64 saved_bytes;
	u64 object; // the address of JAX's executable, or as `note_optimizer` sets it; 0 if it is not known
	u32 kind;
	u32 passes; // backward
	u32 batches;
	u32 spare_batches; // those that another batch followed, with no backward pass in between
	u32 zero_grads;
	u32 saves_in_forward;
	u32 untimed; // rises while the ends of phases are not seen
	u32 torch_saves; // the checkpoints in which torch.save was called
};

struct mark_key {
	u32 tid, tgid;
	u64 number;
};

struct thread {
	struct mark sums;
	u64 marks;
	u64 dirtied_bytes, written_bytes; // the task's counters at `sums.at_ns`
	u64 last_input_ns;
	u64 backward_sp; // the stack pointer in its outermost backward pass
	u64 step_site; // where the optimizer that ends its steps is called
	u32 range, range_depth, backward_depth;
	u32 passes_at_optimizer, passes_at_step, passes_per_step, batches_at_step, other_optimizers;
	u32 attributes; // a hash of those of its optimizer
	u8 after_batch, has_saved, misses_backward_ends, attributes_held;
};

struct hits {
	u64 ranges, passes;
};

MAP(steppers, MAP_LRU_HASH, u64, struct thread, 512);
MAP(marks, MAP_HASH, struct mark_key, struct mark, 4096);
MAP(hits, MAP_HASH, u32, struct hits, 512);
// Holds the processes in which the ends of ranges are probed too. Elsewhere a range ends as it begins.
MAP(timed, MAP_HASH, u32, u32, 512);

// Returns the first argument of a function that returns a struct. On x86-64, the struct's address comes before it.
INLINE u64 argument(u64 *registers)
{
	volatile u64 on_x86 = registers[13], on_arm = registers[0];

	return is_x86() ? on_x86 : on_arm;
}

INLINE u64 stack_pointer(struct pt_regs *regs)
{
	return READ(regs->sp);
}

INLINE struct hits *own_hits(void)
{
	u32 tgid = current_pid_tgid() >> 32;
	struct hits none = {};

	return map_lookup(hits, &tgid) ?: map_insert(hits, &tgid, &none);
}

INLINE struct thread *known_thread(void)
{
	u64 ids = current_pid_tgid();

	return map_lookup(steppers, &ids);
}

INLINE struct thread *own_thread(void)
{
	u64 ids = current_pid_tgid();
	struct thread first = {};

	return map_lookup(steppers, &ids) ?: map_insert(steppers, &ids, &first);
}

// Gives the time since the thread's last event to a phase, or to a checkpoint if it wrote one. Returns that time.
INLINE u64 end_stretch(struct thread *thread, const enum phase phase)
{
	struct task_struct *task = current_task();
	u64 now = monotonic_ns(), spent_ns = thread->sums.at_ns ? now - thread->sums.at_ns : 0;
	u64 dirtied = HAS(task->ioac.write_bytes) ? READ(task->ioac.write_bytes) : 0;
	u64 written = HAS(task->ioac.wchar) ? READ(task->ioac.wchar) : 0;
	u64 saved = dirtied - thread->dirtied_bytes;
	int is_checkpoint = saved >= CHECKPOINT_BYTES;

	if (!is_checkpoint && thread->has_saved) {
		saved = written - thread->written_bytes;
		is_checkpoint = saved >= SAVED_BYTES;
	}
	if (is_checkpoint && spent_ns && (phase == FORWARD || phase == OTHER || phase == BETWEEN_BATCHES)) {
		thread->sums.spent_ns[CHECKPOINT] += spent_ns;
		thread->sums.saved_bytes += saved;
		thread->sums.saves_in_forward += phase == FORWARD;
		thread->sums.torch_saves += thread->has_saved;
	} else {
		thread->sums.spent_ns[phase] += spent_ns;
	}
	thread->sums.at_ns = now;
	thread->dirtied_bytes = dirtied;
	thread->written_bytes = written;
	thread->has_saved = 0;
	return spent_ns;
}

INLINE void leave_mark(struct thread *thread, enum kind kind)
{
	u64 ids = current_pid_tgid();
	struct mark_key key = { .tid = ids, .tgid = ids >> 32, .number = ++thread->marks };

	thread->sums.kind = kind;
	if (map_add(marks, &key, &thread->sums))
		count_drop();
}

INLINE struct layout *own_layout(void)
{
	struct task_struct *task = current_task();
	struct image image = IMAGE_OF(task, READ);

	return map_lookup(images, &image);
}

// Returns the Python frame that has called us, or 0 if it cannot be read.
INLINE u64 calling_frame(struct layout *layout)
{
	u64 state = layout->runtime ? thread_state(current_task(), layout, main_interpreter(layout)) : 0;

	return state ? innermost_frame(pack_offsets(layout), state) : 0;
}

// Returns the address of the optimizer whose range is being opened, or 0.
APART u64 optimizer_address(void)
{
	struct layout *layout = own_layout();
	u64 frame;

	if (!layout)
		return 0;
	frame = calling_frame(layout);
	for (int i = 0; i < WRAPPER_FRAMES && frame; i++) {
		u64 name = USER(u64, code_of(pack_offsets(layout), frame) + layout->name);
		u64 end = name + layout->ascii_bytes + USER(u64, name + STRING_LENGTH) + 1;

		if (USER(u64, end - sizeof(u64)) == WRAPPER_NAME) // from 3.11, the name is a qualified one
			return USER(u64, frame + layout->locals + 8 * OPTIMIZER_VARIABLE) & ~7ULL;
		frame = USER(u64, frame + layout->caller);
	}
	return 0;
}

// Returns a hash of the first attributes of a plain Python object. Each version keeps them in another place.
APART u32 attributes_of(u64 object)
{
	struct layout *layout = own_layout();
	u64 values = object + 24, dict = 0, hash = 0, first[FIRST_ATTRIBUTES];

	if (!layout || !object)
		return 0;
	if (layout->minor < 13) {
		dict = USER(u64, layout->minor == 10 ? object + 16 : object - 24);
		values = layout->minor == 11 ? USER(u64, object - 32) : dict & 1 ? dict + 1 : 0;
	}
	if (!values && !(values = USER(u64, dict + DICT_VALUES)))
		return dict;
	read_user(first, sizeof(first), values);
	for (int i = 0; i < FIRST_ATTRIBUTES; i++)
		hash = mix(hash, first[i]);
	return hash;
}

// Notes which optimizer makes a step. A new one often gets the address of the last, so the three low bits count how
// often the attributes have changed. Attributes that change in every step tell nothing.
INLINE void note_optimizer(struct thread *thread)
{
	u64 address = optimizer_address();
	u32 attributes = attributes_of(address);
	int is_new = thread->attributes_held && attributes != thread->attributes;

	thread->sums.object = address ? address | (thread->sums.object + is_new) % 8 : 0;
	thread->attributes_held = attributes == thread->attributes;
	thread->attributes = attributes;
}

// Returns a hash of the place from which Python has called us, or 0 if its frames cannot be read.
APART u64 call_site(void)
{
	struct layout *layout = own_layout();
	u64 frame, hash = 0;

	if (!layout)
		return 0;
	frame = calling_frame(layout);
	for (int i = 0; i < CALL_SITE_FRAMES && frame; i++) {
		if (!layout->owner || USER(u8, frame + layout->owner) < FIRST_SHIM_OWNER)
			hash = mix(hash, USER(u32, frame + layout->instruction));
		frame = USER(u64, frame + layout->caller);
	}
	return hash;
}

// Tells whether an optimizer's step ends a training step. With two optimizers, only one of them does: the first after
// a batch, or with no DataLoader the one that is called from the same place as last time.
INLINE int ends_step(struct thread *thread)
{
	int has_new_batch = thread->sums.batches != thread->batches_at_step;
	u64 site = has_new_batch && thread->step_site ? thread->step_site : call_site();
	int is_same = site ? site == thread->step_site : !thread->sums.batches;

	if (!has_new_batch && !is_same && thread->passes_per_step && ++thread->other_optimizers < MOST_OPTIMIZERS)
		return 0;
	thread->step_site = site;
	thread->other_optimizers = 0;
	return 1;
}

INLINE void begin_optimizer(struct thread *thread)
{
	end_stretch(thread, OTHER);
	thread->after_batch = 0;
	if (thread->sums.passes != thread->passes_at_optimizer && ends_step(thread)) {
		thread->passes_per_step = thread->sums.passes - thread->passes_at_step;
		thread->passes_at_step = thread->sums.passes;
		thread->batches_at_step = thread->sums.batches;
		note_optimizer(thread);
		leave_mark(thread, OPTIMIZER_STEP);
	}
	thread->passes_at_optimizer = thread->sums.passes;
}

INLINE void begin_batch(struct thread *thread)
{
	if (thread->after_batch) {
		end_stretch(thread, BETWEEN_BATCHES);
		thread->sums.spare_batches++;
		thread->sums.spare_input_ns += thread->last_input_ns;
	} else {
		end_stretch(thread, OTHER);
	}
	thread->sums.batches++;
	thread->last_input_ns = 0;
	thread->after_batch = 1;
	if (thread->backward_depth)
		thread->misses_backward_ends = 1;
	thread->backward_depth = 0;
}

// It has no branch for each letter: an older kernel's verifier would follow them all, and give up.
#define STARTS_WITH(text, word)                                         \
	({                                                              \
		u64 differs_ = 0;                                       \
		_Pragma("unroll") for (int i_ = 0; i_ < sizeof(word) - 1; i_++) { \
			differs_ |= (u8)text[i_] ^ (u8)word[i_];        \
			asm volatile("" : "+r"(differs_));              \
		}                                                       \
		!differs_;                                              \
	})

// Runs where PyTorch opens a named range, which it does with no profiler too.
SEC("uprobe")
int on_range(void *ctx)
{
	u32 tgid = current_pid_tgid() >> 32;
	struct hits *count = own_hits();
	struct thread *thread;
	char name[16];
	int is_batch, is_step, is_zero_grad;

	if (count)
		ADD(count->ranges, 1);
	read_user(name, sizeof(name), USER(u64, argument(ctx)));
	is_batch = STARTS_WITH(name, "enumerate(DataL");
	is_step = STARTS_WITH(name, "Optimizer.step#");
	is_zero_grad = STARTS_WITH(name, "Optimizer.zero_");
	if (!(thread = is_batch | is_step | is_zero_grad ? own_thread() : known_thread()))
		return 0;
	thread->sums.zero_grads += is_zero_grad;
	if (is_step && thread->backward_depth) // it runs in a hook, for each parameter
		is_step = 0;
	if (!map_lookup(timed, &tgid)) {
		thread->sums.untimed++;
		thread->range_depth = 0;
		if (is_batch)
			begin_batch(thread);
		else if (is_step)
			begin_optimizer(thread);
	} else if (thread->range_depth && !(is_step && thread->sums.passes != thread->passes_at_optimizer)) {
		thread->range_depth++;
	} else if (is_batch | is_step) {
		if (is_batch)
			begin_batch(thread);
		else
			begin_optimizer(thread);
		thread->range = is_batch ? IN_LOADER : IN_OPTIMIZER;
		thread->range_depth = 1;
	}
	return 0;
}

SEC("uprobe")
int on_range_end(void *ctx)
{
	struct thread *thread = known_thread();

	if (!thread || !thread->range_depth || --thread->range_depth)
		return 0;
	if (thread->range == IN_LOADER)
		thread->last_input_ns = end_stretch(thread, INPUT);
	else
		end_stretch(thread, OPTIMIZER);
	return 0;
}

SEC("uprobe")
int on_backward(void *ctx)
{
	struct hits *count = own_hits();
	struct thread *thread = own_thread();
	u64 sp = stack_pointer(ctx);

	if (count)
		ADD(count->passes, 1);
	if (!thread)
		return 0;
	if (thread->backward_depth && sp < thread->backward_sp) { // activation checkpointing nests passes
		thread->backward_depth++;
		return 0;
	}
	if (thread->backward_depth) // as in compiled autograd, or a stripped library
		thread->misses_backward_ends = 1;
	end_stretch(thread, FORWARD);
	thread->sums.untimed += thread->misses_backward_ends;
	thread->backward_depth = !thread->misses_backward_ends;
	thread->backward_sp = sp;
	thread->after_batch = 0;
	// Each pass is a mark of its own only while no optimizer is seen.
	if (++thread->sums.passes - thread->passes_at_optimizer > 2 * thread->passes_per_step)
		leave_mark(thread, BACKWARD_PASS);
	return 0;
}

SEC("uprobe")
int on_backward_end(void *ctx)
{
	struct thread *thread = known_thread();

	if (!thread)
		return 0;
	thread->misses_backward_ends = 0;
	if (thread->backward_depth && !--thread->backward_depth)
		end_stretch(thread, BACKWARD);
	return 0;
}

SEC("uprobe")
int on_save(void *ctx)
{
	struct thread *thread = known_thread();

	if (thread)
		thread->has_saved = 1;
	return 0;
}

// Runs where JAX starts a compiled computation.
SEC("uprobe")
int on_execution(void *ctx)
{
	struct hits *count = own_hits();
	struct thread *thread = own_thread();

	if (count)
		ADD(count->passes, 1);
	if (!thread || thread->sums.passes)
		return 0;
	end_stretch(thread, OTHER);
	thread->after_batch = 0;
	thread->sums.object = argument(ctx);
	leave_mark(thread, EXECUTION);
	return 0;
}
