// A stand-in for libcudart.so.13, over driver.c. Device memory is the host's, and is touched only by copies.
// build.py adds every other function that PyTorch imports, as one that succeeds and does nothing.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver.h"

#define MEMORY_BYTES (80ULL << 30)
#define THREADS_PER_NS 30
#define COPIED_BYTES_PER_NS 25
#define MAX_PINNED 256

enum { NO_MEMORY = 2, NOT_READY = 600 };
enum { DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3 };

typedef struct {
	unsigned x, y, z;
} dim3;

// The start of CUDA 13's cudaDeviceProp, as far as PyTorch needs it.
struct properties {
	char name[256], uuid[16], luid[8];
	unsigned node_mask;
	size_t memory, shared_per_block;
	int registers_per_block, warp;
	size_t pitch;
	int threads_per_block, block[3], grid[3];
	size_t constant_memory;
	int major, minor;
	size_t alignments[2];
	int multiprocessors, integrated, maps_host_memory, texture_sizes[39];
	size_t surface_alignment;
	int flags[11], threads_per_multiprocessor;
};
#define PROPERTIES_BYTES 1008

static __thread struct {
	dim3 grid, block;
	size_t shared;
	void *stream;
} configuration;

static struct {
	char *start;
	size_t bytes;
} pinned[MAX_PINNED];
static int pinned_count;

#define GIVES(name, type, value, ...) \
	int name(__VA_ARGS__) { return *result = (type)(value), 0; }

GIVES(cudaGetDeviceCount, int, 1, int *result)
GIVES(cudaGetDevice, int, 0, int *result)
GIVES(cudaDriverGetVersion, int, 13000, int *result)
GIVES(cudaRuntimeGetVersion, int, 13000, int *result)
GIVES(cudaDeviceGetAttribute, int, 1024, int *result)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2, int *result)
GIVES(cudaStreamIsCapturing, int, 0, void *stream, int *result)
GIVES(cudaStreamGetCaptureInfo, int, 0, void *stream, int *result)
GIVES(cudaStreamCreateWithPriority, void *, malloc(1), void **result)
GIVES(cudaEventCreateWithFlags, void *, calloc(1, sizeof(u64)), void **result)
GIVES(cudaEventElapsedTime, float, (*end - *start) / 1e6, float *result, u64 *start, u64 *end)
GIVES(cudaEventRecord, u64, rig_queue_end(), u64 *result)
GIVES(cudaEventRecordWithFlags, u64, rig_queue_end(), u64 *result)
GIVES(__cudaGetKernel, void *, function, void **result, void *function)

int cudaEventDestroy(u64 *event) { return free(event), 0; }
int cudaEventQuery(u64 *event) { return *event > rig_now() ? NOT_READY : 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -5, 0; }
int cudaMemGetInfo(size_t *left, size_t *total) { return *left = *total = MEMORY_BYTES, 0; }
const char *cudaGetErrorString(int error) { return "an error of the stand-in"; }
const char *cudaGetErrorName(int error) { return "cudaErrorOfTheStandIn"; }
void **__cudaRegisterFatBinary(void *code) { return calloc(1, sizeof(void *)); }

int cudaGetDeviceProperties(struct properties *properties, int device)
{
	memset(properties, 0, PROPERTIES_BYTES);
	*properties = (struct properties){
		.name = "Stand-in SXM", .major = 9, .memory = MEMORY_BYTES, .shared_per_block = 48 << 10,
		.registers_per_block = 1 << 16, .warp = 32, .threads_per_block = 1024, .block = { 1024, 1024, 64 },
		.grid = { 0x7fffffff, 65535, 65535 }, .multiprocessors = 132, .threads_per_multiprocessor = 2048,
	};
	return 0;
}

static int nothing(void) { return 0; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, u64 flags, int *found)
{
	*function = dlsym(RTLD_DEFAULT, name) ?: nothing;
	if (found)
		*found = 0;
	return 0;
}

int cudaMalloc(void **memory, size_t bytes)
{
	*memory = mmap(NULL, bytes ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	return *memory == MAP_FAILED ? NO_MEMORY : 0;
}

int cudaHostAlloc(void **memory, size_t bytes)
{
	int slot = __sync_fetch_and_add(&pinned_count, 1);

	if (slot >= MAX_PINNED || cudaMalloc(memory, bytes))
		return NO_MEMORY;
	pinned[slot].start = *memory;
	pinned[slot].bytes = bytes;
	return 0;
}

static int is_pinned(const char *address)
{
	for (int slot = 0; slot < pinned_count && slot < MAX_PINNED; slot++)
		if ((size_t)(address - pinned[slot].start) < pinned[slot].bytes)
			return 1;
	return 0;
}

GIVES(cudaPointerGetAttributes, int, is_pinned(address), int *result, void *address)

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream)
{
	configuration = (__typeof__(configuration)){ grid, block, shared, stream };
	return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream)
{
	*grid = configuration.grid, *block = configuration.block;
	*shared = configuration.shared, *stream = configuration.stream;
	return 0;
}

int cudaLaunchKernel(void *kernel, dim3 grid, dim3 block)
{
	rig_launch((u64)grid.x * grid.y * grid.z * block.x * block.y * block.z / THREADS_PER_NS);
	return 0;
}

// As in the real library, PyTorch's launches enter here and go on to cudaLaunchKernel.
int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block) { return cudaLaunchKernel(kernel, grid, block); }

int cudaMemsetAsync(void *memory, int value, size_t bytes) { return rig_launch(0), 0; }
int cudaStreamSynchronize(void *stream) { return rig_wait_until(rig_queue_end()), 0; }
int cudaDeviceSynchronize(void) { return rig_wait_until(rig_queue_end()), 0; }
int cudaEventSynchronize(u64 *event) { return rig_wait_until(*event), 0; }

// A copy to or from pageable memory waits for all that is queued, in spite of its name.
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind)
{
	int on_device = kind == DEVICE_TO_DEVICE;

	rig_launch(on_device ? bytes / 1000 : bytes / COPIED_BYTES_PER_NS);
	if (on_device)
		return 0;
	if (!is_pinned(kind == DEVICE_TO_HOST ? to : from))
		rig_wait_until(rig_queue_end());
	memmove(to, from, bytes);
	return 0;
}
