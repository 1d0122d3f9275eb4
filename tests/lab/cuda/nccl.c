// A stand-in for libnccl.so.2, with one communicator. It moves no data: a collective is a kernel that ends once every
// rank has entered it. The ranks count their collectives in the file that CUDA_RIG_PEERS names.
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "driver.h"

#define MOST_RANKS 8
#define COLLECTIVE_NS 100000

static volatile u64 *entered;
static int own_rank, ranks;
// The job sets this to cut its link, so that the collectives it enters never reach the others.
int rig_link_is_down;

int ncclGetVersion(int *version) { return *version = 22900, 0; }
int ncclCommGetAsyncError(void *communicator, int *error) { return *error = 0; }
int ncclCommCount(void *communicator, int *count) { return *count = ranks, 0; }

struct unique_id {
	char bytes[128];
};

int ncclCommInitRankConfig(void **communicator, int count, struct unique_id id, int rank)
{
	int fd = open(getenv("CUDA_RIG_PEERS"), O_RDWR | O_CLOEXEC);

	entered = mmap(NULL, MOST_RANKS * sizeof(u64), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	own_rank = rank, ranks = count;
	return !(*communicator = malloc(1));
}

int ncclAllReduce(void)
{
	static u64 number;

	number++;
	if (!rig_link_is_down)
		entered[own_rank] = number;
	rig_launch_collective(COLLECTIVE_NS, entered, ranks, number);
	return 0;
}
