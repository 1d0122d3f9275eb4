// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Counts stacks by thread on each perf event. probes/bpf/maps.py declares the maps, and probes/profiling/samplers.py
// reads them.
#include "stacks.h"
#ifndef BCC
#include "python.h"
#endif

struct place {
	u64 kernel_stack;
	u64 python_stack;
	u64 user_address;
	u64 pid_tgid;
	u64 start_stack; // identifies the image, since a process may exec between two samples
	u32 collector_pass;
	u32 unused;
};

struct tally {
	u64 count;
	char comm[16];
};

MAP(counts, MAP_HASH, struct place, struct tally, 4096);

#ifndef BCC
// Returns the address at which a sample interrupted user code, or 0 if it interrupted the kernel.
INLINE u64 interrupted_user_address(u64 *registers)
{
	u64 address = REGISTER(registers, 16, 32);

	return address >> 63 ? 0 : address;
}

INLINE void add_python(struct place *place)
{
	struct task_struct *task = current_task();
	struct image image = IMAGE_OF(task, READ);
	struct layout *layout = map_lookup(images, &image);

	place->start_stack = image.start_stack;
	if (layout)
		place->python_stack = python_stack(layout, &place->collector_pass);
}
#endif

SEC("perf_event")
int on_sample(void *ctx)
{
	struct place place = { .pid_tgid = current_pid_tgid() };
	struct tally *tally, first = {};

#ifndef BCC
	place.user_address = interrupted_user_address(ctx);
#endif
	if (!place.user_address) {
		place.kernel_stack = kernel_stack(ctx);
		place.user_address = place.pid_tgid ? user_address(ctx) : 0;
	}
#ifndef BCC
	if (place.pid_tgid)
		add_python(&place);
#endif
	tally = map_lookup(counts, &place);
	if (!tally) {
		current_comm(first.comm, sizeof(first.comm));
		tally = map_insert(counts, &place, &first);
	}
	if (tally)
		ADD(tally->count, 1);
	return 0;
}
