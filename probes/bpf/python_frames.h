// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Finds and follows the frames of the current thread in an unmodified CPython. All that it reads is a job's, and
// untrusted. probes/symbols/interpreters.py works out the layouts.
#pragma once
#include "stacks.h"
#include "task.h"

#define FRAMES 96
#define THREADS 256
#define GIL_BYTES 200
// From 3.12, frames with these owners stand for a call from C.
#define FIRST_SHIM_OWNER 3
// On arm64 a thread's descriptor lies just below its thread pointer. On x86-64 they are the same.
#define DESCRIPTOR_BYTES 4096
// These bits of a stack's key hold 1 + the index of the instruction that the job's own frame runs, or 0. The other bits
// are its key in `python_stacks`, so that a stack is stored once for all lines.
#define INSTRUCTION_BITS 0xfffffULL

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
	u32 line_table;
	u32 locals; // in a frame: its arguments, and then its other variables
	u32 minor; // of its version
};

// Holds the layout for each image that a job's process runs.
MAP(images, MAP_HASH, struct image, struct layout, 1024);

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

// Returns the address of the GIL's holder field. Its condition variables and mutexes follow within GIL_BYTES.
INLINE u64 gil_holder(struct layout *layout, u64 interpreter)
{
	return (layout->gil_in_runtime ? layout->runtime : interpreter) + layout->gil_holder;
}

INLINE u64 main_interpreter(struct layout *layout)
{
	return USER(u64, layout->runtime + layout->main_interpreter);
}

// Holds those offsets of a layout that lead along frames, in a form that fits a register.
#define OFFSET_FRAME(offsets) ((offsets) & 0xffff)
#define OFFSET_BYTECODE(offsets) ((offsets) >> 16 & 0xffff)
#define OFFSET_IN_CFRAME(offsets) ((offsets) >> 32 & 0xff)
#define OFFSET_CALLER(offsets) ((offsets) >> 40 & 0xff)
#define OFFSET_CODE(offsets) ((offsets) >> 48 & 0xff)
#define OFFSET_INSTRUCTION(offsets) ((offsets) >> 56)

INLINE u64 pack_offsets(struct layout *layout)
{
	u64 small = layout->in_cframe | layout->caller << 8 | layout->code << 16 | layout->instruction << 24;

	return small << 32 | layout->bytecode << 16 | layout->frame;
}

INLINE u64 innermost_frame(u64 offsets, u64 state)
{
	u64 frame = USER(u64, state + OFFSET_FRAME(offsets));

	return OFFSET_IN_CFRAME(offsets) ? USER(u64, frame + OFFSET_IN_CFRAME(offsets) - 1) : frame;
}

INLINE u64 code_of(u64 offsets, u64 frame)
{
	return USER(u64, frame + OFFSET_CODE(offsets)) & ~7ULL;
}

// Returns 1 + the index of the instruction that a frame runs, or 0 if it has not begun or that does not fit.
INLINE u64 instruction_of(u64 offsets, u64 frame, u64 code)
{
	u32 found = USER(u32, frame + OFFSET_INSTRUCTION(offsets)), bytecode = OFFSET_BYTECODE(offsets);
	u32 number = bytecode ? (u32)(found + 2 - code - bytecode) / 2 : found + 1;

	return number <= INSTRUCTION_BITS ? number : 0;
}

// Follows up to `steps` frames outwards. Returns a hash of their code, with the last one's instruction in
// INSTRUCTION_BITS. This is far cheaper than taking the stack.
APART u64 retrace(u64 offsets, u64 next, u64 steps)
{
	// In every version, the two fields lie within three words. Indexing those by a variable needs Linux 5.12.
	u64 first = MIN(OFFSET_CALLER(offsets), OFFSET_CODE(offsets)), words[3];
	u64 is_apart = MAX(OFFSET_CALLER(offsets), OFFSET_CODE(offsets)) - first > 8;
	u64 frame = 0, code = 0, hash = 0;

	for (int i = 0; i < 2 * FRAMES && i < steps && next; i++) {
		read_user(words, sizeof(words), (frame = next) + first);
		next = is_apart ? words[2] : words[1];
		code = words[0];
		if (OFFSET_CODE(offsets) != first) {
			code = next;
			next = words[0];
		}
		hash = mix(hash, code &= ~7ULL);
	}
	return frame ? (hash & ~INSTRUCTION_BITS) | instruction_of(offsets, frame, code) : 0;
}
