// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Lists the listening TCP sockets of every process, in any network namespace, for probes/requests/listeners.py.
#include "sockets.h"

#define FILE_TYPE 0170000
#define SOCKET_FILE 0140000

struct task_struct {
	int tgid;
} KERNEL;
struct inode {
	u16 i_mode;
} KERNEL;
struct file {
	struct inode *f_inode;
	void *private_data;
} KERNEL;
struct socket {
	struct sock *sk;
} KERNEL;
struct bpf_iter__task_file {
	struct task_struct *task;
	struct file *file;
} KERNEL;

struct listener {
	struct endpoint endpoint;
	u32 tgid;
};

MAP(listeners, MAP_HASH, struct listener, u32, 4096);
// Counts how often a socket began or ceased to listen, so that the list is made only when it may have changed.
MAP(listen_changes, MAP_ARRAY, u32, u64, 1);

SEC("tp_btf/inet_sock_set_state")
int on_listen(u64 *args)
{
	u32 before = args[1], state = args[2], zero = 0;
	u64 *changes;

	if ((before == TCP_LISTEN) == (state == TCP_LISTEN) || state == TCP_SYN_RECV) // a new connection copies its listener
		return 0;
	if ((changes = map_lookup(listen_changes, &zero)))
		ADD(*changes, 1);
	return 0;
}

SEC("iter/task_file")
int find_listeners(struct bpf_iter__task_file *ctx)
{
	struct task_struct *task = ctx->task;
	struct file *file = ctx->file;
	struct listener listener;
	struct socket *socket;
	struct sock *sock;
	struct net *net;
	u32 family;

	if (!task || !file || (file->f_inode->i_mode & FILE_TYPE) != SOCKET_FILE)
		return 0;
	socket = READ(file->private_data);
	sock = READ(socket->sk);
	if (READ(sock->__sk_common.skc_state) != TCP_LISTEN)
		return 0;
	family = READ(sock->__sk_common.skc_family);
	if (family != AF_INET && family != AF_INET6)
		return 0;
	net = READ(sock->__sk_common.skc_net.net);
	listener.endpoint.network = READ(net->ns.inum);
	listener.endpoint.address = family == AF_INET ? READ(sock->__sk_common.skc_rcv_saddr) : 0;
	listener.endpoint.port = READ(sock->__sk_common.skc_num);
	listener.tgid = task->tgid;
	if (map_update(listeners, &listener, &family))
		count_drop();
	return 0;
}
