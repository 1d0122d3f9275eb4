// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Tells a job's own Python code from that of libraries, and copies its line tables. All that it reads is untrusted.
// probes/symbols/own_code.py holds the rules, and probes/bpf/running_lines.py writes and reads the maps.
#pragma once
#include "common.h"

#define PATH_BYTES 1024
#define PATH_PARTS 64
// A longer name of a folder or file counts as several.
#define PART_CHARACTERS 64
// torch.compile names a file by a hash of this length, with `.py`, in a folder of two letters.
#define COMPILED_CHARACTERS 55
#define CHUNK_BYTES 512
#define CHUNKS 128

enum { BYTES_LENGTH = 16, BYTES_DATA = 32 };
// A stack's own frame is the innermost of those that rank highest. It is never a library's.
enum { LIBRARY, INSTALLED, OWN };

// Holds the hashes of two names that follow each other in a path. A `folder` of 0 stands for any.
struct path_rule {
	u64 folder, name;
};

struct chunk_key {
	u64 function, index;
};

struct chunk {
	u32 table_bytes, has_columns; // tables have columns from 3.11 on
	char data[CHUNK_BYTES];
};

struct reading {
	u64 end, width, folder, folder_characters, origin;
	u8 path[PATH_BYTES];
	struct chunk_key key;
	struct chunk chunk;
};

MAP(path_rules, MAP_HASH, struct path_rule, u32, 256);
// Holds line tables until Python takes them out.
MAP(line_tables, MAP_HASH, struct chunk_key, struct chunk, 512);
MAP(reading, MAP_PERCPU_ARRAY, u32, struct reading, 1);

INLINE struct reading *own_reading(void)
{
	u32 zero = 0;

	return map_lookup(reading, &zero);
}

// Applies the rules to the part of the path that starts at `at`, and returns where the next one starts.
APART u64 take_path_part(u64 at)
{
	struct reading *scan = own_reading();
	u64 hash = 0, start = at, characters;
	struct path_rule rule;
	u32 *origin;

	if (!scan)
		return PATH_BYTES;
	for (int i = 0; i < PART_CHARACTERS && at < scan->end; i++, at += scan->width) {
		u8 character = scan->path[at & (PATH_BYTES - 1)]; // of a wide one, the low byte

		if (character == '/')
			break;
		hash = hash * 257 + character;
	}
	characters = (at - start) / scan->width;
	rule = (struct path_rule){ scan->folder, hash };
	// The rule for a file that does not end in `.py` has an empty name.
	if (at >= scan->end && scan->path[(at - 3 * scan->width) & (PATH_BYTES - 1)] != '.')
		rule.name = 0;
	if (!(origin = map_lookup(path_rules, &rule))) {
		rule.folder = 0;
		origin = map_lookup(path_rules, &rule);
	}
	if (origin)
		scan->origin = *origin;
	if (at >= scan->end && characters == COMPILED_CHARACTERS && scan->folder_characters == 2)
		scan->origin = LIBRARY;
	scan->folder = hash;
	scan->folder_characters = characters;
	return at + scan->width;
}

// Returns whose code a file holds. Its path has `bytes` at `data`, and `width` bytes for each character.
APART u64 origin_of(u64 data, u64 bytes, u64 width)
{
	struct reading *scan = own_reading();
	u64 kept = bytes < PATH_BYTES - 4 ? bytes : PATH_BYTES - 4, at = 0;

	if (!scan || !width || !bytes || USER(u8, data) == '<')
		return LIBRARY;
	asm volatile("" : "+r"(kept)); // else the compiler drops the mask, which the verifier needs
	if (read_user(scan->path, kept & (PATH_BYTES - 1), data + bytes - kept))
		return LIBRARY;
	scan->end = kept;
	scan->width = width;
	scan->folder = scan->folder_characters = 0;
	scan->origin = OWN;
	for (int i = 0; i < PATH_PARTS && at < scan->end; i++)
		at = take_path_part(at);
	return scan->origin;
}

// Copies the next chunk of a line table, and returns whether to go on.
APART int copy_chunk(u64 table)
{
	struct reading *copy = own_reading();
	u64 start, bytes;

	if (!copy || (start = copy->key.index * CHUNK_BYTES) >= copy->chunk.table_bytes)
		return 0;
	bytes = copy->chunk.table_bytes - start;
	asm volatile("" : "+r"(bytes)); // so that the verifier sees the bound on the register that is passed
	if (bytes > CHUNK_BYTES)
		bytes = CHUNK_BYTES;
	if (read_user(copy->chunk.data, bytes, table + BYTES_DATA + start) ||
	    map_update(line_tables, &copy->key, &copy->chunk))
		return 0;
	copy->key.index++;
	return 1;
}

// Copies a function's line table, which is a `bytes` object, or only its start if it is very long.
APART int copy_line_table(u64 function, u64 table, int has_columns)
{
	struct reading *copy = own_reading();
	u64 bytes = USER(u64, table + BYTES_LENGTH);

	if (!copy)
		return 0;
	copy->key = (struct chunk_key){ function };
	copy->chunk.table_bytes = bytes < CHUNKS * CHUNK_BYTES ? bytes : CHUNKS * CHUNK_BYTES;
	copy->chunk.has_columns = has_columns;
	for (int i = 0; i < CHUNKS && copy_chunk(table); i++)
		;
	return 0;
}
