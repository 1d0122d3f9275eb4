// A stand-in for libcuda.so.1. It computes nothing: a launch only moves a clock, which so knows when the GPU idles.
// All streams share one queue. device.py maps the same file, which CUDA_RIG_CLOCK names.
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "driver.h"

#define QUEUE_DEPTH 1024
#define LAUNCH_NS 4000 // the driver's own work for a launch
#define SHORTEST_KERNEL_NS 2000

static volatile struct clock {
	u64 version; // odd during an update
	u64 busy_until_ns, queued_ns, launches, blocked_ns, pid;
	double slowness; // multiplies each kernel's time
} *shared;
static u64 ends[QUEUE_DEPTH];
static struct {
	volatile u64 *entered;
	u64 number, at_ns;
	int ranks;
} collective; // the latest
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void open_clock(void)
{
	const char *path = getenv("CUDA_RIG_CLOCK");
	int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;

	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (shared == MAP_FAILED) {
		perror("the stand-in for CUDA cannot map CUDA_RIG_CLOCK");
		abort();
	}
	close(fd);
	shared->pid = getpid();
}

static void start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, open_clock);
}

u64 rig_now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

// Like CUDA's own spin, it spends part of its time reading the clock.
static void spin_until(u64 moment)
{
	while (rig_now() < moment)
		for (volatile int i = 0; i < 60; i++)
			;
}

void rig_wait_until(u64 moment)
{
	u64 now = rig_now();

	for (int rank = 0; rank < collective.ranks && moment >= collective.at_ns; rank++)
		while (collective.entered[rank] < collective.number)
			;
	if (moment > now) {
		spin_until(moment);
		__sync_fetch_and_add(&shared->blocked_ns, moment - now);
	}
}

u64 rig_queue_end(void)
{
	u64 now = rig_now();

	start();
	return shared->busy_until_ns > now ? shared->busy_until_ns : now;
}

void rig_launch(u64 ns)
{
	u64 *slot;

	start();
	pthread_mutex_lock(&lock);
	slot = &ends[shared->launches % QUEUE_DEPTH];
	rig_wait_until(*slot);
	spin_until(rig_now() + LAUNCH_NS);
	ns = (SHORTEST_KERNEL_NS + ns) * shared->slowness;
	shared->version++;
	*slot = shared->busy_until_ns = rig_queue_end() + ns;
	shared->queued_ns += ns;
	shared->launches++;
	shared->version++;
	pthread_mutex_unlock(&lock);
}

void rig_launch_collective(u64 ns, volatile u64 *entered, int ranks, u64 number)
{
	rig_launch(ns);
	collective = (__typeof__(collective)){ entered, number, rig_queue_end(), ranks };
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
	*flags = 0;
	*active = 1;
	return 0;
}

int cuCtxGetCurrent(void **context)
{
	*context = &lock;
	return 0;
}

int cuInit(unsigned flags) { return 0; }
