// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Walks the frames of the current thread in an unmodified CPython. All that it reads is a job's, and untrusted.
// probes/symbols/interpreters.py works out the layouts, and probes/bpf/stack_maps.py reads the maps.
#pragma once
#include "stacks.h"
#include "task.h"

#define FRAMES 96
#define THREADS 256
#define TEXT_BYTES 128
#define GENERATION_BYTES 24
#define GIL_BYTES 200
// From 3.12, frames with these owners stand for a call from C.
#define FIRST_SHIM_OWNER 3
// On arm64 a thread's descriptor lies just below its thread pointer. On x86-64 they are the same.
#define DESCRIPTOR_BYTES 4096

enum { STRING_LENGTH = 16, STRING_HASH = 24, STRING_STATE = 32, STRING_IS_ASCII = 1 << 6 };

// Identifies the program image of a process. An exec changes it and a fork inherits it, so a new child is known at
// once, and a reused PID is never mistaken for a job's.
struct image {
	u64 start_code, end_code, start_stack;
};

struct layout { // the offsets of fields in one build of CPython
	u64 runtime; // 0 if the image is no Python that we know
	u32 main_interpreter, first_thread, next_thread, thread_id;
	u32 frame, in_cframe; // `in_cframe` is 1 + the frame's offset in a _PyCFrame, or 0 if there is none
	u32 caller, code, owner;
	u32 name, file, line, ascii_bytes, compact_bytes;
	u32 collecting, gil_holder, gil_in_runtime;
	u32 generation_counts; // the offset of the middle generation's count; that of the oldest follows
	u32 instruction; // in a frame: the index (3.10) or the address of its current instruction
	u32 bytecode; // where a code object's instructions start; 0 if `instruction` is an index
};

struct text {
	u32 bytes, width;
	char data[TEXT_BYTES];
};

struct function {
	struct text name, file;
	u64 line;
};

// Holds the keys of a stack's functions, innermost first.
struct frames {
	u64 function[FRAMES];
};

// Mirrors the end of the garbage collector's state, which is the same from 3.10 on.
struct collector {
	u64 statistics[9];
	int collecting;
};

struct workspace {
	struct layout layout;
	u64 depth, hash, pass, state;
	struct frames frames;
	struct function function;
	struct collector collector;
};

// Holds the layout for each image that a job's process runs.
MAP(images, MAP_HASH, struct image, struct layout, 1024);
MAP(workspace, MAP_PERCPU_ARRAY, u32, struct workspace, 1);
// Names are copied here, so that they outlive their process.
MAP(functions, MAP_LRU_HASH, u64, struct function, 4096);
MAP(python_stacks, MAP_LRU_HASH, u64, struct frames, 2048);

#define USER(type, address)                                  \
	({                                                   \
		type value_;                                 \
		read_user(&value_, sizeof(value_), address); \
		value_;                                      \
	})

// `get` is DIRECT or READ, as the task's pointer allows.
#define IMAGE_OF(task, get)                                                                     \
	({                                                                                      \
		struct mm_struct *mm_ = get(task->mm);                                          \
		(struct image){ get(mm_->start_code), get(mm_->end_code), get(mm_->start_stack) }; \
	})

INLINE u64 thread_state(struct task_struct *task, struct layout *layout, u64 interpreter)
{
	u64 pointer = HAS(task->thread.fsbase)	    ? READ(task->thread.fsbase)
		      : HAS(task->thread.uw.tp_value) ? READ(task->thread.uw.tp_value)
						      : 0;
	u64 state = USER(u64, interpreter + layout->first_thread);

	for (int i = 0; i < THREADS && state; i++) {
		if (pointer - USER(u64, state + layout->thread_id) < DESCRIPTOR_BYTES)
			return state;
		state = USER(u64, state + layout->next_thread);
	}
	return 0;
}

// Copies a Python string, or only its end if it is long.
INLINE void copy_text(struct text *text, struct layout *layout, u64 string)
{
	u32 state = USER(u32, string + STRING_STATE);
	u64 data = string + (state & STRING_IS_ASCII ? layout->ascii_bytes : layout->compact_bytes), bytes, kept;

	text->width = state >> 2 & 7;
	bytes = USER(u64, string + STRING_LENGTH) * text->width;
	text->bytes = kept = bytes < TEXT_BYTES - 4 ? bytes : TEXT_BYTES - 4;
	asm volatile("" : "+r"(kept)); // else the compiler drops the mask, which the verifier needs
	read_user(text->data, kept & (TEXT_BYTES - 1), data + bytes - kept);
}

INLINE u64 keep_function(struct function *function, struct layout *layout, u64 code)
{
	u64 name = USER(u64, code + layout->name), file = USER(u64, code + layout->file);
	u64 line = USER(u32, code + layout->line);
	// A forked child may put another function at the same addresses, so the name's hash counts too.
	u64 key = mix(mix(mix(mix(layout->runtime, name), file), line), USER(u64, name + STRING_HASH)) | 1;

	if (!map_lookup(functions, &key)) {
		copy_text(&function->name, layout, name);
		copy_text(&function->file, layout, file);
		function->line = line;
		map_add(functions, &key, function);
	}
	return key;
}

INLINE u64 gil_holder(struct layout *layout, u64 interpreter)
{
	return (layout->gil_in_runtime ? layout->runtime : interpreter) + layout->gil_holder;
}

// Tells whether an address lies in the GIL, whose condition variables and mutexes follow its holder field.
INLINE int is_in_gil(struct layout *layout, u64 address)
{
	return layout->runtime &&
	       address - gil_holder(layout, USER(u64, layout->runtime + layout->main_interpreter)) < GIL_BYTES;
}

// Returns an id of the garbage collector's pass that this thread is in, or 0. The lowest bit marks a pass over every
// generation.
INLINE u32 collector_pass(struct collector *collector, struct layout *layout, u64 interpreter, u64 state)
{
	u64 hash = 0, counts;

	read_user(collector, sizeof(*collector),
		  interpreter + layout->collecting - __builtin_offsetof(struct collector, collecting));
	if (collector->collecting != 1 || USER(u64, gil_holder(layout, interpreter)) != state)
		return 0;
	for (int i = 0; i < 9; i++)
		hash = mix(hash, collector->statistics[i]);
	// A pass clears the counts of the generations that it takes, and raises that of the next.
	counts = interpreter + layout->generation_counts;
	return hash << 2 | 2 | (layout->generation_counts && !USER(u32, counts) && !USER(u32, counts + GENERATION_BYTES));
}

INLINE struct workspace *own_workspace(void)
{
	u32 zero = 0;

	return map_lookup(workspace, &zero);
}

INLINE u64 innermost_frame(struct layout *layout, u64 state)
{
	u64 frame = USER(u64, state + layout->frame);

	return layout->in_cframe ? USER(u64, frame + layout->in_cframe - 1) : frame;
}

// Adds a frame to the workspace's stack, and returns its caller.
APART u64 take_frame(u64 frame)
{
	struct workspace *space = own_workspace();
	struct layout *layout;
	u64 depth;

	if (!space || (depth = space->depth) >= FRAMES)
		return 0;
	layout = &space->layout;
	if (!layout->owner || USER(u8, frame + layout->owner) < FIRST_SHIM_OWNER) {
		u64 key = keep_function(&space->function, layout, USER(u64, frame + layout->code) & ~7ULL);

		space->frames.function[depth] = key;
		space->hash = mix(space->hash, key);
		space->depth++;
	}
	return USER(u64, frame + layout->caller);
}

// Returns the key of the current thread's stack, by the workspace's layout.
APART u64 take_frames(int on_cpu)
{
	struct workspace *space = own_workspace();
	struct layout *layout;
	u64 interpreter, state, frame;

	if (!space)
		return 0;
	layout = &space->layout;
	space->depth = space->hash = space->pass = 0;
	interpreter = USER(u64, layout->runtime + layout->main_interpreter);
	if (!(space->state = state = thread_state(current_task(), layout, interpreter)))
		return 0;
	if (on_cpu)
		space->pass = collector_pass(&space->collector, layout, interpreter, state);
	frame = innermost_frame(layout, state);
	read_user(&space->frames, sizeof(space->frames), 0); // a read that fails clears its target
	for (int i = 0; i < 2 * FRAMES && frame; i++)
		frame = take_frame(frame);
	if (space->hash && !map_lookup(python_stacks, &space->hash))
		map_add(python_stacks, &space->hash, &space->frames);
	return space->hash;
}

// Returns the key of the current thread's Python stack, or 0 if it runs no Python.
INLINE u64 python_stack(struct layout *layout, u32 *pass)
{
	struct workspace *space = own_workspace();
	u64 key;

	if (!space || !layout->runtime)
		return 0;
	space->layout = *layout;
	key = take_frames(!!pass);
	if (pass)
		*pass = space->pass;
	return key;
}
