// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Moves through a segment in pieces. It parses those that hold a head or the size of a chunk, and skips the body.
#pragma once
#include "http.h"

#define PIECE_BYTES 128
// A segment gets this many pieces. That limits a head to 8 KiB in one segment.
#define PIECES 64

struct cursor {
	struct message message;
	u32 at, end; // offsets in the packet
	u64 packet;
	u32 is_in_use;
	u32 used; // of the piece
	u8 piece[PIECE_BYTES + 24]; // three words are read from any place in it
};

// Has one for each program that parses, since one may interrupt another.
MAP(cursors, MAP_PERCPU_ARRAY, u32, struct cursor, 3);

// Returns how many of eight bytes come before the first that is less than `least`.
INLINE u64 before_less(u64 bytes, u8 least)
{
	u64 ones = 0x0101010101010101, found = (bytes - ones * least) & ~bytes & ones << 7;

	return (((found & -found) - 1) >> 7 & ones) * ones >> 56;
}

// Parses the first `bytes` of the cursor's piece, until a phase comes that looks at no byte. It then wipes the piece.
APART int parse_piece(u32 slot, u32 bytes)
{
	struct cursor *cursor = map_lookup(cursors, &slot);
	struct message *message;

	if (!cursor)
		return 0;
	message = &cursor->message;
	cursor->used = 0;
	for (u64 round = 0; round < PIECE_BYTES; round++) {
		u64 at, taken, *words;
		u8 byte, phase;

		asm volatile("" ::: "memory"); // with the state in memory, the verifier's paths join after each round
		at = cursor->used;
		phase = message->phase;
		if (at >= bytes || phase >= BODY)
			break;
		asm volatile("" : "+r"(at));
		at &= PIECE_BYTES - 1;
		words = (u64 *)(cursor->piece + at);
		if (phase == VALUE && message->field == OTHER_FIELD) { // most of a head is passed over here
			taken = before_less(*words ^ 0x0101010101010101 * '\n', 1);
			cursor->used += taken;
			if (taken < 8 && at + taken < bytes) {
				cursor->used++;
				next_word(message, NAME);
			}
			continue;
		}
		if (phase == QUERY)
			taken = before_less(*words, ' ' + 1);
		else if (phase > NAME || phase == PATH || message->letters)
			taken = 0;
		else if (phase == NAME)
			taken = take_whole_name(message, words, bytes - at);
		else
			taken = take_first_line_word(message, words, bytes - at);
		if (taken) {
			cursor->used += taken;
			continue;
		}
		byte = cursor->piece[at];
		cursor->used++;
		if (phase == NAME)
			take_name(message, byte);
		else if (phase == VALUE)
			take_value(message, byte);
		else if (phase < NAME)
			take_first_line(message, byte);
		else
			take_chunk_line(message, byte);
	}
	cursor->at += cursor->used < bytes ? cursor->used : bytes;
	__builtin_memset(cursor->piece, 0, PIECE_BYTES);
	return 0;
}

// Moves the cursor past what needs no look, and returns how many bytes to read there. `pieces` have been read so far.
APART int skip_to_piece(u32 slot, u32 pieces)
{
	struct cursor *cursor = map_lookup(cursors, &slot);
	struct message *message;
	u32 rest;

	if (!cursor)
		return 0;
	message = &cursor->message;
	rest = cursor->end - cursor->at;
	if (message->phase == BODY || message->phase == CHUNK) {
		u32 skipped = message->left < rest ? message->left : rest;

		rest -= skipped;
		if (!(message->left -= skipped))
			message->phase = message->phase == BODY ? ENDED : CHUNK_SIZE;
	}
	// With more chunks in a segment than can be followed, it looks at each segment's end instead.
	if (pieces == PIECES - 1 && message->phase >= CHUNK_SIZE && message->phase <= SHORT_CHUNK) {
		message->phase = CHUNK_SEARCH;
		message->left = 0;
	}
	if (message->phase == CHUNK_SEARCH && rest > LAST_CHUNK_BYTES) {
		rest = LAST_CHUNK_BYTES;
		message->left = 0;
	}
	if (message->phase == UNTIL_CLOSE)
		rest = 0;
	cursor->at = cursor->end - rest;
	return message->phase >= BODY ? 0 : rest < PIECE_BYTES ? rest : PIECE_BYTES;
}
