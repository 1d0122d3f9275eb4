// A stand-in for the way in which CUDA and NCCL wait: it spins. Built as libcuda.so.1.
#include <sched.h>
#include <time.h>

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

void spin_for(double seconds)
{
	for (double end = now() + seconds; now() < end;)
		for (volatile int i = 0; i < 20000; i++)
			;
}

void spin_for_all(volatile long *reached, int ranks, int rank, int step)
{
	reached[rank] = step;
	for (int other = 0; other < ranks; other++)
		while (reached[other] < step)
			;
}

void proxy(void)
{
	for (;;)
		sched_yield();
}
