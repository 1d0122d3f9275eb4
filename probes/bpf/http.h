// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Finds where an HTTP/1 request or reply ends, and whether a request is only a health check or a metric scrape.
// It takes the head and the chunks' sizes a byte or a word at a time, and keeps only a hash of the current word.
#pragma once
#include "http_names.h"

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
