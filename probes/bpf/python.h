// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Takes the Python stack of the current thread, with the names of its functions. All that it reads is a job's, and
// untrusted. probes/bpf/stack_maps.py reads the maps.
#pragma once
#include "cache.h"
#include "own_code.h"
#include "python_frames.h"

#define TEXT_BYTES 128
#define GENERATION_BYTES 24
// A code object that has been the same for some time is not read again for a part of that time, up to a limit.
#define TRUSTED_PART 8
#define MOST_TRUSTED_NS 2000000000
// This turns nanoseconds into about milliseconds.
#define MS_SHIFT 20
// The fields that are read of a frame, or of a code object, lie within so many bytes.
#define OBJECT_BYTES 256
// The kernel refuses to read here at once, while address 0 would cost a page fault.
#define NO_ADDRESS (1ULL << 63)

enum { STRING_LENGTH = 16, STRING_HASH = 24, STRING_STATE = 32, STRING_IS_ASCII = 1 << 6 };

struct text {
	u32 bytes, width;
	char data[TEXT_BYTES];
};

struct function {
	struct text name, file;
	u64 line;
	u32 origin, table_is_copied;
};

// Tells which function a process has at the address of a code object.
struct known_code {
	struct cached cached;
	u64 function;
	u32 since_ms, origin;
};

// Holds the keys of a stack's functions, innermost first.
struct frames {
	u64 function[FRAMES];
	u64 own; // the function of the job's own frame, or 0
};

// Mirrors the end of the garbage collector's state, which is the same from 3.10 on.
struct collector {
	u64 statistics[9];
	int collecting;
};

// Describes the frame that is the best so far to count as the job's own.
struct own_frame {
	u64 origin, frame;
	u64 steps; // how many frames lead to it, with itself and the innermost
};

struct workspace {
	struct layout layout;
	u64 depth, hash, pass, state, steps, now, tgid;
	struct own_frame own;
	struct known_code code;
	u64 object[OBJECT_BYTES / 8];
	struct frames frames;
	struct function function;
	struct collector collector;
};

MAP(workspace, MAP_PERCPU_ARRAY, u32, struct workspace, 1);
// Names are copied here, so that they outlive their process.
MAP(functions, MAP_LRU_HASH, u64, struct function, 4096);
CACHE(known_code, struct known_code, 8192);
MAP(python_stacks, MAP_LRU_HASH, u64, struct frames, 2048);

INLINE struct workspace *own_workspace(void)
{
	u32 zero = 0;

	return map_lookup(workspace, &zero);
}

// Copies the start of an object to the workspace, up to the field at `last`. That is one read for all fields.
INLINE void copy_object(struct workspace *space, u64 address, u64 last)
{
	u64 bytes = last + 8;

	asm volatile("" : "+r"(bytes)); // else the compiler drops the mask, which the verifier needs
	read_user(space->object, bytes & (OBJECT_BYTES - 1), address);
}

#define COPIED(type, space, offset) (((type *)(space)->object)[(u64)(offset) % OBJECT_BYTES / sizeof(type)])

struct string {
	u64 data, bytes, width;
};

INLINE struct string string_at(struct layout *layout, u64 object)
{
	u32 state = USER(u32, object + STRING_STATE), width = state >> 2 & 7;
	u64 data = object + (state & STRING_IS_ASCII ? layout->ascii_bytes : layout->compact_bytes);

	return (struct string){ data, USER(u64, object + STRING_LENGTH) * width, width };
}

// Copies a Python string, or only its end if it is long.
INLINE void copy_text(struct text *text, struct string string)
{
	u64 kept = string.bytes < TEXT_BYTES - 4 ? string.bytes : TEXT_BYTES - 4;

	text->width = string.width;
	text->bytes = kept;
	asm volatile("" : "+r"(kept)); // else the compiler drops the mask, which the verifier needs
	read_user(text->data, kept & (TEXT_BYTES - 1), string.data + string.bytes - kept);
}

// Returns the key of a code object's function, and sets `space->function.origin`.
INLINE u64 keep_function(struct workspace *space, u64 code)
{
	struct function *function = &space->function;
	struct layout *layout = &space->layout;

	copy_object(space, code, MAX(layout->name, layout->file)); // the line comes before both

	u64 name = COPIED(u64, space, layout->name), file = COPIED(u64, space, layout->file);
	u64 line = COPIED(u32, space, layout->line);
	// A forked child may put another function at the same addresses, so the name's hash counts too. So does the code
	// object, since torch.compile makes copies of it that differ only in their instructions and lines.
	u64 key = mix(mix(mix(mix(mix(layout->runtime, code), name), file), line), USER(u64, name + STRING_HASH)) | 1;
	struct function *known = map_lookup(functions, &key);
	struct string path;

	if (known) {
		function->origin = known->origin;
		return key;
	}
	copy_text(&function->name, string_at(layout, name));
	copy_text(&function->file, path = string_at(layout, file));
	function->line = line;
	// From 3.13, the interpreter puts a frame with no line between a class's caller and its `__init__`.
	function->origin = line ? origin_of(path.data, path.bytes, path.width) : LIBRARY;
	map_add(functions, &key, function);
	return key;
}

// Sets `space->code` to the function that a code object is, if that is known, and returns whether it is to be trusted.
// The code objects of outer frames are in no CPU's cache, so reading them is most of the cost of a stack.
INLINE int recall_code(struct workspace *space, u64 code)
{
	u64 key = mix(mix(0, space->tgid), code);
	struct known_code *known = cache_place(known_code, key);

	space->code = known && known->cached.key == key ? *known : (struct known_code){ { key } };
	return space->now < space->code.cached.until_ns;
}

// Notes which function the code object of `space->code` has been read to be.
APART int remember_code(u64 function)
{
	struct workspace *space = own_workspace();
	struct known_code *place;
	u32 now_ms;

	if (!space || !(place = cache_place(known_code, space->code.cached.key)))
		return 0;
	now_ms = space->now >> MS_SHIFT;
	if (space->code.function != function)
		space->code.since_ms = now_ms;
	space->code.function = function;
	space->code.origin = space->function.origin;
	space->code.cached.until_ns =
		space->now + MIN(((u64)(now_ms - space->code.since_ms) << MS_SHIFT) / TRUSTED_PART, MOST_TRUSTED_NS);
	cache_store(place, space->code);
	return 0;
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

// Adds a frame to the workspace's stack, and returns its caller.
APART u64 take_frame(u64 frame)
{
	struct workspace *space = own_workspace();
	struct layout *layout;
	u64 depth, caller;

	if (!space || (depth = space->depth) >= FRAMES)
		return 0;
	layout = &space->layout;
	space->steps++;
	copy_object(space, frame, MAX(MAX(layout->caller, layout->code), layout->owner & ~7));
	caller = COPIED(u64, space, layout->caller);
	if (!layout->owner || COPIED(u8, space, layout->owner) < FIRST_SHIM_OWNER) {
		u64 code = COPIED(u64, space, layout->code) & ~7ULL, key;

		if (!recall_code(space, code))
			remember_code(keep_function(space, code));
		key = space->code.function;
		if (space->code.origin > space->own.origin) {
			space->own = (struct own_frame){ space->code.origin, frame, space->steps };
			space->frames.own = key;
		}
		space->frames.function[depth] = key;
		space->hash = mix(space->hash, key);
		space->depth++;
	}
	return caller;
}

// Returns the instruction of the workspace's own frame, and copies its line table the first time.
APART u64 take_own_frame(void)
{
	struct workspace *space = own_workspace();
	struct function *function;
	u64 code;

	if (!space || !space->frames.own)
		return 0;
	code = code_of(pack_offsets(&space->layout), space->own.frame);
	function = map_lookup(functions, &space->frames.own);
	if (function && !function->table_is_copied) {
		copy_line_table(space->frames.own, USER(u64, code + space->layout.line_table), space->layout.bytecode);
		function->table_is_copied = 1;
	}
	return instruction_of(pack_offsets(&space->layout), space->own.frame, code);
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
	space->depth = space->hash = space->pass = space->steps = 0;
	space->own = (struct own_frame){};
	space->now = monotonic_ns();
	space->tgid = current_pid_tgid() >> 32;
	interpreter = main_interpreter(layout);
	if (!(space->state = state = thread_state(current_task(), layout, interpreter)))
		return 0;
	if (on_cpu)
		space->pass = collector_pass(&space->collector, layout, interpreter, state);
	frame = innermost_frame(pack_offsets(layout), state);
	read_user(&space->frames, sizeof(space->frames), NO_ADDRESS); // a read that fails clears its target
	for (int i = 0; i < 2 * FRAMES && frame; i++)
		frame = take_frame(frame);
	// The job's own code may be among the outer frames that were not read.
	if (space->depth >= FRAMES && space->own.origin != OWN)
		space->frames.own = space->own.steps = 0;
	space->hash &= ~INSTRUCTION_BITS;
	if (space->hash && !map_lookup(python_stacks, &space->hash))
		map_add(python_stacks, &space->hash, &space->frames);
	return space->hash | take_own_frame();
}

// Returns the key of the Python stack that the current thread runs, or 0, and sets `pass` as `collector_pass` does.
INLINE u64 python_stack(struct layout *layout, u32 *pass)
{
	struct workspace *space = own_workspace();
	u64 key;

	if (!space || !layout->runtime)
		return 0;
	space->layout = *layout;
	key = take_frames(1);
	*pass = space->pass;
	return key;
}
