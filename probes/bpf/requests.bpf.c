// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Times the HTTP/1 requests on the endpoints that probes/requests/ has put in the map, from TCP's own segments.
// So it does not matter when the server reads, or by which call it writes. A socket's lock guards its connection here.
#include "flights.h"
#include "packets.h"

// A connection that was open before we looked gets this many segments to begin a request.
#define MOST_MISSES 4096
// A handshake that took longer has waited for room in the accept queue.
#define SLOW_HANDSHAKE_NS 150000000ULL
#define FIN 1

enum slot { ARRIVAL_SLOT, READ_SLOT, SEND_SLOT };
enum mode { IDLE, IN_CHECK, IN_FLIGHT, OBSTRUCTED, IGNORED };

struct connection {
	struct message request, reply;
	u64 began_ns, request_bytes, reply_bytes;
	u64 client_ns, unowed_ns; // how long the request has waited for its client, and since when it does so now
	u64 opened_ns, handshake_ns; // until its first request
	u32 received_to, sent_to; // sequence numbers
	u32 port, misses;
	u32 worker; // the process that reads it, if that is in `workers`; else 0
	u8 mode, obstacle, is_owed;
	u8 is_client_full, is_server_full; // it has told the other that it has no room
};

struct tcp_header {
	u32 ports, seq, ack;
	u8 words, flags;
	u16 window;
};

// Describes a packet's data.
struct segment {
	struct sk_buff *packet;
	u32 seq, offset, end;
};

struct port_filter {
	u8 is_set[1024];
};

MAP(endpoints, MAP_HASH, struct endpoint, u32, 1024);
// Has a byte for each port number, modulo its size, which is set if an endpoint may have that number.
MAP(port_filter, MAP_ARRAY, u32, struct port_filter, 1);
MAP(connections, MAP_HASH, u64, struct connection, 16384);

#define ADD_TO_WORKER(connection, field, change)                                                    \
	({                                                                                          \
		struct worker *worker_ = connection->worker ? map_lookup(workers, &connection->worker) : 0; \
		if (worker_)                                                                        \
			ADD(worker_->field, change);                                                \
	})

// Notes whether a request waits for the server, or for its client to send the rest or to take the reply.
INLINE void set_owed(struct connection *connection, struct port *port, u64 now)
{
	u8 is_sent = connection->request.phase == ENDED || connection->is_server_full;
	u8 is_owed = connection->mode == IN_FLIGHT && is_sent && !connection->is_client_full;

	if (is_owed == connection->is_owed)
		return;
	if (is_owed)
		connection->client_ns += now - connection->unowed_ns;
	connection->unowed_ns = now;
	if (!port->owed)
		port->silent_since_ns = now;
	ADD(port->owed, is_owed ? 1 : -1);
	ADD_TO_WORKER(connection, owed, is_owed ? 1 : -1);
	connection->is_owed = is_owed;
}

// Ends the exchange that is under way, with no time counted.
INLINE void leave(struct connection *connection, struct port *port, enum mode mode, u64 now)
{
	if (connection->mode == IN_FLIGHT)
		add_flights(port, -1, now, 0);
	connection->mode = mode;
	connection->request = (struct message){};
	connection->began_ns = 0;
	set_owed(connection, port, now);
}

INLINE void obstruct(struct connection *connection, struct port *port, enum obstacle obstacle, u64 now)
{
	leave(connection, port, OBSTRUCTED, now);
	connection->obstacle = obstacle;
	if (obstacle > HTTP2) // a greeting in one of the first two may yet be refused
		ADD(port->untimed[obstacle], 1);
}

// A server that is still loading, or that sheds load, refuses at once. Such times would only hide those of its work.
INLINE int is_timed(struct connection *connection)
{
	return connection->mode == IN_FLIGHT && connection->reply.status != 503 && connection->reply.status != 429;
}

INLINE void finish(struct connection *connection, struct port *port, u64 now)
{
	if (is_timed(connection)) {
		count_time(connection->port, WHOLE, now - connection->began_ns);
		ADD(port->total_ns, now - connection->began_ns);
		ADD(port->client_ns, connection->client_ns + (connection->is_owed ? 0 : now - connection->unowed_ns));
		ADD(port->request_bytes, connection->request_bytes);
		ADD(port->reply_bytes, connection->reply_bytes);
		ADD_TO_WORKER(connection, finished, 1);
	}
	leave(connection, port, IDLE, now);
}

// Returns the number of the watched endpoint at an address and a port in a socket's namespace.
INLINE u32 *number_of(struct sock *sock, u32 address, u16 port)
{
	struct endpoint endpoint = { sock->__sk_common.skc_net.net->ns.inum, address, port };
	u32 *number = map_lookup(endpoints, &endpoint);

	endpoint.address = 0;
	return number ?: map_lookup(endpoints, &endpoint);
}

// Starts to follow a connection, if it was made to a watched endpoint.
INLINE struct connection *follow(struct sock *sock)
{
	u32 *number = number_of(sock, sock->__sk_common.skc_rcv_saddr, sock->__sk_common.skc_num);
	struct tcp_sock *tcp = (struct tcp_sock *)sock;
	struct connection fresh, *connection;
	u64 key = (u64)sock;
	struct port *port;

	if (!number)
		return 0;
	__builtin_memset(&fresh, 0, sizeof(fresh));
	fresh.port = *number;
	fresh.received_to = READ(tcp->rcv_nxt);
	fresh.sent_to = READ(tcp->snd_nxt);
	connection = map_insert(connections, &key, &fresh);
	if (!connection && (port = map_lookup(ports, number)))
		ADD(port->untimed[UNSEEN], 1);
	return connection;
}

// Tells at little cost whether a socket may be of a watched endpoint. Only one that a listener accepted has a backlog.
INLINE int may_be_watched(struct sock *sock)
{
	struct port_filter *filter;
	u32 zero = 0;

	if (!sock || !sock->sk_max_ack_backlog || sock->__sk_common.skc_family == AF_UNIX)
		return 0;
	filter = map_lookup(port_filter, &zero);
	return filter && filter->is_set[sock->__sk_common.skc_num % sizeof(filter->is_set)];
}

INLINE struct connection *connection_of(struct sock *sock)
{
	u64 key = (u64)sock;

	return map_lookup(connections, &key);
}

// Cuts off what was seen before `next`, and tells whether new data begins there.
INLINE int trim(struct segment *segment, u32 next)
{
	u32 seen = next - segment->seq;

	if (segment->offset >= segment->end || seen >= segment->end - segment->offset)
		return 0;
	segment->offset += seen;
	return 1;
}

// Tells what a connection speaks whose segment was no HTTP/1: TLS, HTTP/2, or else OBSTACLES.
INLINE enum obstacle recognise(struct cursor *cursor, u32 slot, struct bpf_dynptr *view, struct segment *segment)
{
	u32 bytes = segment->end - segment->offset, length, stream;
	u8 *start = cursor->piece;

	cursor->at = segment->offset;
	if (bytes < 9 || copy_piece(cursor, slot, view, 9) != 9)
		return OBSTACLES;
	if (*(u64 *)start == 0x5448202a20495250) // "PRI * HT"
		return HTTP2;
	if (start[0] == 22 && start[1] == 3 && start[5] == 1) // ClientHello
		return TLS;
	if (start[0] == 23 && start[1] == 3 && start[2] == 3 && (start[3] << 8 | start[4]) + 5 == bytes) // a record
		return TLS;
	// In the middle of HTTP/2, a call is a HEADERS frame of a client's stream, with another frame of it behind.
	length = start[1] << 8 | start[2];
	stream = *(u32 *)(start + 4) >> 8 | start[8] << 24;
	if (start[0] || start[3] != 1 || !(start[4] & 4) || !(start[8] & 1) || length + 18 > bytes)
		return OBSTACLES;
	cursor->at += length + 9;
	if (copy_piece(cursor, slot, view, 9) != 9 || (start[3] && start[3] != 8))
		return OBSTACLES;
	return stream == (*(u32 *)(start + 4) >> 8 | start[8] << 24) ? HTTP2 : OBSTACLES;
}

// Parses a segment as the next part of a message. Returns how many of its bytes lie past the message's end or, if
// it cannot be parsed, the obstacle.
INLINE u32 parse(struct message *message, struct segment *segment, u32 slot, int has_views)
{
	struct cursor *cursor = map_lookup(cursors, &slot);
	struct bpf_dynptr whole, *view = has_views ? &whole : 0;
	u32 bytes, result, was_http = 0;

	if (!cursor || cursor->is_in_use) {
		message->phase = NOT_HTTP;
		return OBSTACLES;
	}
	cursor->is_in_use = 1;
	if (has_views)
		bpf_dynptr_from_skb((struct __sk_buff *)segment->packet, 0, view);
	else
		cursor->packet = (u64)segment->packet;
	cursor->message = *message;
	cursor->at = segment->offset;
	cursor->end = segment->end;
	for (u32 pieces = 0; (bytes = skip_to_piece(slot, pieces)); pieces++) {
		if (pieces == PIECES || !(bytes = copy_piece(cursor, slot, view, bytes))) {
			was_http = cursor->message.phase >= NAME;
			cursor->message.phase = NOT_HTTP;
			break;
		}
		parse_piece(slot, bytes);
	}
	*message = cursor->message;
	result = cursor->end - cursor->at;
	if (slot != SEND_SLOT && message->phase == NOT_HTTP) {
		result = was_http ? UNSEEN : recognise(cursor, slot, view, segment);
		__builtin_memset(cursor->piece, 0, 16);
	}
	cursor->is_in_use = 0;
	return result;
}

// Returns when a request began whose first byte is seen now. A connection's first may have been kept waiting.
INLINE u64 beginning(struct connection *connection, u64 now, int is_read)
{
	u64 opened = connection->opened_ns, handshake = connection->handshake_ns;

	connection->opened_ns = connection->handshake_ns = 0;
	if (handshake > SLOW_HANDSHAKE_NS && (is_read || now - opened < 2 * handshake))
		return opened - handshake;
	return opened && is_read ? opened : now;
}

INLINE void receive(struct connection *connection, struct segment *segment, u32 slot, int has_views)
{
	struct port *port = map_lookup(ports, &connection->port);
	u32 bytes = segment->end - segment->offset, result;
	struct message *request = &connection->request;
	u64 now = monotonic_ns();

	if (!port)
		return;
	connection->received_to += bytes;
	if (!connection->began_ns) {
		connection->began_ns = beginning(connection, now, slot == READ_SLOT);
		connection->request_bytes = connection->client_ns = 0;
		connection->unowed_ns = now;
	}
	connection->request_bytes += bytes;
	result = parse(request, segment, slot, has_views);
	if (request->phase == NOT_HTTP) {
		if (connection->mode != IDLE || result < OBSTACLES)
			obstruct(connection, port, result == TLS ? TLS : result == HTTP2 ? HTTP2 : UNSEEN, now);
		else
			leave(connection, port, ++connection->misses < MOST_MISSES ? IDLE : IGNORED, now);
	} else if (result > 2) { // old clients send a line break after a body
		obstruct(connection, port, PIPELINED, now);
	} else if (request->phase == METHOD && !request->letters) {
		connection->began_ns = 0;
	} else if (request->has_head && connection->mode == IDLE) {
		connection->reply = (struct message){ .phase = PROTOCOL, .is_head = request->is_head };
		connection->misses = connection->reply_bytes = 0;
		connection->mode = request->is_check ? IN_CHECK : IN_FLIGHT;
		if (!request->is_check) {
			ADD(port->started, 1);
			ADD_TO_WORKER(connection, started, 1);
			add_flights(port, 1, now, now - connection->began_ns);
		}
	}
	set_owed(connection, port, now);
}

// Follows what a client's acknowledgement tells: that it has no room for the reply, or got bytes that we did not see.
INLINE void acknowledge(struct connection *connection, struct tcp_header *header)
{
	u32 ack = __builtin_bswap32(header->ack);
	int has_unseen = (int)(ack - connection->sent_to) > 0;
	struct port *port;

	if ((!has_unseen && connection->is_client_full == !header->window) || !(port = map_lookup(ports, &connection->port)))
		return;
	connection->is_client_full = !header->window;
	if (has_unseen) {
		connection->sent_to = ack;
		if (connection->mode == IN_FLIGHT)
			ADD(port->untimed[UNSEEN], 1);
		if (connection->mode != IDLE)
			leave(connection, port, IDLE, monotonic_ns());
	}
	set_owed(connection, port, monotonic_ns());
}

// Counts a client's turn on a connection whose requests cannot be timed: data that follows some of the server's.
INLINE void count_turn(struct connection *connection, struct tcp_header *header)
{
	u32 ack = __builtin_bswap32(header->ack);
	u64 obstacle = connection->obstacle;
	struct port *port;

	if (ack != connection->sent_to && (port = map_lookup(ports, &connection->port)) && obstacle < OBSTACLES)
		ADD(port->untimed[obstacle], 1);
	connection->sent_to = ack;
}

INLINE int arrive(u64 *args, int has_views)
{
	struct sock *sock = (struct sock *)args[0];
	struct sk_buff *packet = (struct sk_buff *)args[1];
	struct connection *connection;
	struct tcp_header header;
	struct segment segment;
	u64 key = (u64)sock;

	if (!may_be_watched(sock) || !(connection = connection_of(sock) ?: follow(sock)) || connection->mode == IGNORED)
		return 0;
	if (read_kernel(&header, sizeof(header), packet->data))
		return 0;
	segment = (struct segment){ packet, __builtin_bswap32(header.seq), (header.words >> 4) * 4, packet->len };
	if (segment.offset < segment.end && !map_lookup(ports, &connection->port)) {
		map_delete(connections, &key); // its endpoint may be watched again, under another number
		return 0;
	}
	if (connection->mode == OBSTRUCTED) {
		if (segment.offset < segment.end)
			count_turn(connection, &header);
		return 0;
	}
	acknowledge(connection, &header);
	if (trim(&segment, connection->received_to))
		receive(connection, &segment, ARRIVAL_SLOT, has_views);
	return 0;
}

// Gives a connection, with the request that has arrived on it, to the worker that first reads it.
INLINE void note_reader(struct connection *connection)
{
	u32 tgid = current_pid_tgid() >> 32;
	struct worker *worker = map_lookup(workers, &tgid);

	if (!worker)
		return;
	connection->worker = tgid;
	ADD(worker->started, connection->mode == IN_FLIGHT);
	ADD(worker->owed, connection->is_owed);
}

// Takes the data that `arrive` could not: what came out of order, or with the last packet of the handshake.
INLINE int read(u64 *args, int has_views)
{
	struct sk_buff *packet = (struct sk_buff *)args[0];
	struct connection *connection = may_be_watched(packet->sk) ? connection_of(packet->sk) : 0;
	struct segment segment = { packet };

	if (!connection || connection->mode >= OBSTRUCTED)
		return 0;
	if (!connection->worker)
		note_reader(connection);
	read_kernel(&segment.seq, sizeof(segment.seq), packet->cb);
	segment.end = packet->len;
	if (trim(&segment, connection->received_to))
		receive(connection, &segment, READ_SLOT, has_views);
	return 0;
}

INLINE void answer(struct connection *connection, struct port *port, struct segment *segment, int has_views)
{
	struct message *reply = &connection->reply;
	u32 status_before = reply->status;
	u64 now = monotonic_ns();

	parse(reply, segment, SEND_SLOT, has_views);
	connection->reply_bytes += segment->end - segment->offset;
	if (reply->status == 101 && connection->mode == IN_CHECK) { // a dashboard's WebSocket
		leave(connection, port, IGNORED, now);
		return;
	}
	if (reply->phase == NOT_HTTP || reply->status == 101) {
		obstruct(connection, port, reply->status == 101 ? UPGRADED : UNSEEN, now);
		return;
	}
	if (is_timed(connection)) {
		port->silent_since_ns = now;
		if (status_before >= 200) {
			ADD(port->streamed, 1);
			ADD_TO_WORKER(connection, streamed, 1);
		} else if (reply->status >= 200) {
			count_time(connection->port, FIRST_BYTE, now - connection->began_ns);
		}
	}
	if (reply->phase == ENDED)
		finish(connection, port, now);
}

// A packet comes by once for each device on its way, and again when it is sent again. Only its first time counts.
INLINE int send(u64 *args, int has_views)
{
	struct sk_buff *packet = (struct sk_buff *)args[0];
	struct connection *connection = may_be_watched(packet->sk) ? connection_of(packet->sk) : 0;
	struct tcp_header header;
	struct segment segment;
	struct port *port;
	u8 *start;

	if (!connection || connection->mode >= OBSTRUCTED)
		return 0;
	start = READ(packet->head) + packet->transport_header;
	if (read_kernel(&header, sizeof(header), start) || !(port = map_lookup(ports, &connection->port)))
		return 0;
	segment = (struct segment){ packet, __builtin_bswap32(header.seq), 0, packet->len };
	segment.offset = start - READ(packet->data) + (header.words >> 4) * 4;
	if (connection->is_server_full != !header.window) {
		connection->is_server_full = !header.window;
		set_owed(connection, port, monotonic_ns());
	}
	if (trim(&segment, connection->sent_to)) {
		connection->sent_to += segment.end - segment.offset;
		if (connection->mode != IDLE)
			answer(connection, port, &segment, has_views);
	} else if (segment.seq != connection->sent_to) {
		return 0;
	}
	if (header.flags & FIN) {
		if (connection->reply.phase == UNTIL_CLOSE)
			finish(connection, port, monotonic_ns());
		leave(connection, port, IGNORED, monotonic_ns());
	}
	return 0;
}

#define BOTH_WAYS(tracepoint, function)                                                   \
	SEC("tp_btf/" tracepoint) int on_##function(u64 *args) { return function(args, 1); } \
	SEC("tp_btf/" tracepoint) int on_##function##_pages(u64 *args) { return function(args, 0); }

BOTH_WAYS("tcp_probe", arrive)
BOTH_WAYS("skb_copy_datagram_iovec", read)
BOTH_WAYS("net_dev_queue", send)

// Notes who connects to a watched endpoint by loopback, which shows a proxy within the job.
INLINE void note_caller(struct sock *sock)
{
	u32 address = sock->__sk_common.skc_daddr, *number;
	struct port *port;

	if (sock->__sk_common.skc_family == AF_INET && (u8)address != 127)
		return;
	number = number_of(sock, address, __builtin_bswap16(sock->__sk_common.skc_dport));
	if (number && (port = map_lookup(ports, number)))
		port->caller = current_pid_tgid() >> 32;
}

SEC("tp_btf/inet_sock_set_state")
int on_state(u64 *args)
{
	struct sock *sock = (struct sock *)args[0];
	struct tcp_sock *tcp = (struct tcp_sock *)sock;
	struct connection *connection = sock->sk_max_ack_backlog ? connection_of(sock) : 0;
	u32 before = args[1], state = args[2], resent;
	int is_new = before == TCP_SYN_RECV && state == TCP_ESTABLISHED;
	u64 key = (u64)sock;
	struct port *port;

	if (connection && (is_new || state == TCP_CLOSE || state == TCP_CLOSE_WAIT)) {
		if ((port = map_lookup(ports, &connection->port))) {
			if (connection->reply.says_done)
				finish(connection, port, monotonic_ns());
			if (connection->mode == IN_FLIGHT) {
				ADD(port->abandoned, 1);
				ADD_TO_WORKER(connection, abandoned, 1);
			}
			leave(connection, port, IGNORED, monotonic_ns());
		}
		if (state != TCP_CLOSE_WAIT)
			map_delete(connections, &key);
	}
	if (state == TCP_SYN_SENT)
		note_caller(sock);
	if (is_new && (connection = follow(sock))) {
		// The answer to a SYN is sent again after 1 s, and then at doubling intervals.
		resent = READ(tcp->total_retrans) & 7;
		connection->handshake_ns = resent ? ((1ULL << resent) - 1) * 1000000000 : READ(tcp->srtt_us) / 8 * 1000ULL;
		connection->opened_ns = monotonic_ns();
		connection->misses = MOST_MISSES - 1;
	}
	return 0;
}
