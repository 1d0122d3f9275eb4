// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Finds where an HTTP/1 request or reply ends, and whether a request is only a health check or a metric scrape.
// It reads the head and the chunks' sizes, in pieces, and skips the body. Only a hash of the current word outlasts a piece.
#pragma once
#include "common.h"

#define PIECE_BYTES 128
// A segment gets this many pieces. That limits a head to 8 KiB in one segment.
#define PIECES 64
// What ends a chunked body that has no trailer: "\r\n0\r\n\r\n", with its first byte lowest.
#define LAST_CHUNK 0x0a0d0a0d300a0dULL
#define LAST_CHUNK_BYTES 7
// The last event of a stream in OpenAI's style, with its chunk's line break. Some clients hang up as soon as it comes.
#define DONE_EVENT "data: [DONE]\n\n\r\n"

// From BODY on, a phase looks at no byte.
enum phase {
	METHOD, PATH, QUERY, VERSION, PROTOCOL, STATUS, NAME, VALUE, CHUNK_SIZE, CHUNK_LINE, SHORT_CHUNK, CHUNK_SEARCH,
	BODY, CHUNK, UNTIL_CLOSE, ENDED, NOT_HTTP,
};
enum field { OTHER_FIELD, LENGTH_FIELD, AGENT_FIELD };
enum check { FOR_GOOD = 1, BY_LAST_PART = 2 };
enum framing { NO_FRAMING, BY_LENGTH, BY_CHUNKS };

struct message {
	u64 left; // of the body or the chunk; in CHUNK_SEARCH, how much of LAST_CHUNK has matched
	u32 word; // a hash
	u32 status;
	u8 phase, field, framing, letters;
	u8 has_head, is_get, is_head, is_check;
	u8 says_done;
};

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

#define HASHED(hash, letter) ((hash) * 16777619u + ((letter) | 0x20))
// The compiler turns this into a number.
#define WORD(text)                                                          \
	({                                                                  \
		u32 hash_ = 0;                                              \
		_Pragma("unroll") for (int i_ = 0; i_ < sizeof(text) - 1; i_++) \
			hash_ = HASHED(hash_, text[i_]);                    \
		hash_;                                                      \
	})
#define IS_WORD(text) (word == WORD(text))

APART int is_method(u32 word)
{
	return IS_WORD("post") || IS_WORD("get") || IS_WORD("put") || IS_WORD("head") || IS_WORD("options") ||
	       IS_WORD("delete") || IS_WORD("patch");
}

// Tells whether a part of a path asks after the server, and not for its work.
APART int names_a_check(u32 word, u32 is_get)
{
	if (IS_WORD("health") || IS_WORD("healthz") || IS_WORD("healthy") || IS_WORD("healthcheck") ||
	    IS_WORD("health_check") || IS_WORD("health-check") || IS_WORD("health_generate") || IS_WORD("_health") ||
	    IS_WORD("ping") || IS_WORD("metrics"))
		return 1;
	return is_get && (IS_WORD("ready") || IS_WORD("readyz") || IS_WORD("readiness") || IS_WORD("live") ||
			  IS_WORD("livez") || IS_WORD("liveness") || IS_WORD("alive") || IS_WORD("startup") ||
			  IS_WORD("status") || IS_WORD("stats") || IS_WORD("prometheus") ||
			  IS_WORD("version") || IS_WORD("info") || IS_WORD("models") || IS_WORD("config") ||
			  IS_WORD("load") || IS_WORD("props") || IS_WORD("slots") || IS_WORD("tags") || IS_WORD("ps") ||
			  IS_WORD("v2") || IS_WORD("get_load") || IS_WORD("model_info") || IS_WORD("get_model_info") ||
			  IS_WORD("server_info") || IS_WORD("get_server_info") || IS_WORD("docs") ||
			  IS_WORD("openapi.json") || IS_WORD("favicon.ico") || IS_WORD("robots.txt"));
}

// Tells whether a User-Agent, up to its first slash or space, is that of a prober or a scraper. So is a browser that
// only fetches: it shows the dashboard of a job that need not be a server at all.
APART int names_an_onlooker(u32 word, u32 is_get)
{
	if (is_get && IS_WORD("mozilla"))
		return 1;
	return IS_WORD("kube-probe") || IS_WORD("prometheus") || IS_WORD("elb-healthchecker") || IS_WORD("googlehc") ||
	       IS_WORD("consul") || IS_WORD("blackbox") || IS_WORD("blackbox-exporter") || IS_WORD("vm_promscrape") ||
	       IS_WORD("stallwatch");
}

INLINE void next_word(struct message *message, enum phase phase)
{
	message->phase = phase;
	message->word = message->letters = 0;
}

INLINE void add_letter(struct message *message, u8 byte)
{
	message->word = HASHED(message->word, byte);
	message->letters++;
}

INLINE void end_head(struct message *message)
{
	u32 status = message->status;

	if (message->has_head) { // this was the trailer
		message->phase = ENDED;
	} else if (status / 100 == 1 && status != 101) { // the real reply follows
		message->status = message->framing = message->left = 0;
		next_word(message, PROTOCOL);
	} else {
		message->has_head = 1;
		if (status && (message->is_head || status == 101 || status == 204 || status == 304)) {
			message->phase = ENDED;
		} else if (message->framing == BY_CHUNKS) {
			message->left = 0;
			message->phase = CHUNK_SIZE;
		} else if (message->framing == BY_LENGTH) {
			message->phase = message->left ? BODY : ENDED;
		} else {
			message->phase = status ? UNTIL_CLOSE : ENDED;
		}
	}
}

INLINE void take_first_line(struct message *message, u8 byte)
{
	u32 word = message->word;

	switch (message->phase) {
	case METHOD:
		if (byte >= 'A' && byte <= 'Z' && message->letters < 7) {
			add_letter(message, byte);
		} else if (message->letters || (byte != '\r' && byte != '\n')) {
			message->is_get = IS_WORD("get");
			message->is_head = IS_WORD("head");
			message->is_check = message->is_head | IS_WORD("options");
			next_word(message, byte == ' ' && is_method(word) ? PATH : NOT_HTTP);
		}
		return;
	case PATH:
		if (byte == '/' || byte == '?' || byte == ' ') {
			// But for two words, the last part decides, so that `/v2/models/m/infer` is work.
			if (message->letters)
				message->is_check = (message->is_check & FOR_GOOD) | IS_WORD("health") | IS_WORD("heartbeat") |
						    (names_a_check(word, message->is_get) ? BY_LAST_PART : 0);
			next_word(message, byte == '/' ? PATH : byte == '?' ? QUERY : VERSION);
		} else if (byte < ' ') {
			message->phase = NOT_HTTP;
		} else {
			add_letter(message, byte);
		}
		return;
	case QUERY:
		if (byte <= ' ')
			message->phase = byte == ' ' ? VERSION : NOT_HTTP;
		return;
	case VERSION:
	case PROTOCOL:
		if (byte > ' ' && message->letters < 8)
			add_letter(message, byte);
		else if (!IS_WORD("http/1.1") && !IS_WORD("http/1.0"))
			message->phase = NOT_HTTP;
		else
			next_word(message, message->phase == PROTOCOL ? STATUS : byte == '\n' ? NAME : VALUE);
		return;
	default:
		if (byte >= '0' && byte <= '9')
			message->status = message->status * 10 + byte - '0';
		else
			next_word(message, !message->status ? NOT_HTTP : byte == '\n' ? NAME : VALUE);
	}
}

INLINE void take_name(struct message *message, u8 byte)
{
	u32 word = message->word;

	if (byte == ':') {
		if (IS_WORD("transfer-encoding")) {
			message->framing = BY_CHUNKS;
		} else if (IS_WORD("content-length") && !message->framing) {
			message->framing = BY_LENGTH;
			message->field = LENGTH_FIELD;
		} else if (IS_WORD("user-agent")) {
			message->field = AGENT_FIELD;
		}
		next_word(message, VALUE);
	} else if (byte == '\n') {
		if (word)
			next_word(message, NAME);
		else
			end_head(message);
	} else if (byte != '\r') {
		add_letter(message, byte);
		if (message->letters == 1 && (byte | 0x20) != 'c' && (byte | 0x20) != 't' && (byte | 0x20) != 'u')
			next_word(message, VALUE); // none of the three fields above
	}
}

INLINE void take_value(struct message *message, u8 byte)
{
	if (byte == '\n') {
		message->field = OTHER_FIELD;
		next_word(message, NAME);
	} else if (message->field == LENGTH_FIELD) {
		if (byte >= '0' && byte <= '9')
			message->left = message->left * 10 + byte - '0';
	} else if (message->field == AGENT_FIELD) {
		if (byte > ' ' && byte != '/') {
			add_letter(message, byte);
		} else if (message->letters) {
			message->is_check |= names_an_onlooker(message->word, message->is_get);
			message->field = OTHER_FIELD;
		}
	}
}

INLINE void take_chunk_line(struct message *message, u8 byte)
{
	u8 letter = byte | 0x20;

	if (message->phase == CHUNK_SEARCH) {
		message->left = byte == (u8)(LAST_CHUNK >> 8 * (message->left & 7)) ? message->left + 1 : byte == '\r';
		if (message->left == LAST_CHUNK_BYTES)
			message->phase = ENDED;
	} else if (message->phase == SHORT_CHUNK) {
		add_letter(message, byte);
		if (!--message->left) {
			message->says_done = message->word == WORD(DONE_EVENT);
			next_word(message, CHUNK_SIZE);
		}
	} else if (byte == '\n') {
		message->left += 2; // the line break after its data
		next_word(message, message->left == 2 ? NAME : message->left == sizeof(DONE_EVENT) - 1 ? SHORT_CHUNK : CHUNK);
	} else if (message->phase == CHUNK_SIZE) {
		if (byte >= '0' && byte <= '9')
			message->left = message->left << 4 | (byte - '0');
		else if (letter >= 'a' && letter <= 'f')
			message->left = message->left << 4 | (letter - 'a' + 10);
		else
			message->phase = CHUNK_LINE;
	}
}

// Tells whether up to eight bytes spell a text. The compiler turns the text into a number.
#define SPELLS(bytes, text)                                                     \
	({                                                                      \
		u64 number_ = 0;                                                \
		_Pragma("unroll") for (int i_ = 0; i_ < sizeof(text) - 1; i_++) \
			number_ |= (u64)text[i_] << 8 * i_;                     \
		!(((bytes) ^ number_) << 8 * (9 - sizeof(text)));               \
	})
#define LOWER_CASE 0x2020202020202020ULL

// Takes the usual forms of a method, a version or a status in one step. Returns how many of the `left` bytes it took.
INLINE u32 take_first_line_word(struct message *message, u64 *words, u32 left)
{
	u64 first = words[0], second = words[1];

	if (message->phase == METHOD && left >= 5 && (SPELLS(first, "POST ") || SPELLS(first, "GET "))) {
		message->is_get = (u8)first == 'G';
		message->phase = PATH;
		return message->is_get ? 4 : 5;
	}
	if (message->phase == VERSION && left >= 9 && SPELLS(first, "HTTP/1.1") && SPELLS(second, "\r")) {
		message->phase = VALUE;
		return 9;
	}
	if (message->phase == PROTOCOL && left >= 13 && SPELLS(first, "HTTP/1.1") && SPELLS(second, " 200 ")) {
		message->status = 200;
		message->phase = VALUE;
		return 13;
	}
	return 0;
}

// Takes a field's name in one step, or the empty line. Returns how many of the `left` bytes it took.
INLINE u32 take_whole_name(struct message *message, u64 *words, u32 left)
{
	u64 first = words[0] | LOWER_CASE, second = words[1] | LOWER_CASE;

	if (left >= 2 && SPELLS(words[0], "\r\n")) {
		end_head(message);
		return 2;
	}
	if (left < 16 || (u8)words[0] < 'A' || (SPELLS(first, "transfer") && SPELLS(second, "-encodin") && left < 18))
		return 0;
	message->phase = VALUE;
	if (SPELLS(first, "content-") && SPELLS(second, "length:") && !message->framing) {
		message->framing = BY_LENGTH;
		message->field = LENGTH_FIELD;
		return 15;
	}
	if (SPELLS(first, "user-age") && SPELLS(second, "nt:")) {
		message->field = AGENT_FIELD;
		return 11;
	}
	if (SPELLS(first, "transfer") && SPELLS(second, "-encodin") && SPELLS(words[2] | LOWER_CASE, "g:"))
		message->framing = BY_CHUNKS;
	return 1;
}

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
