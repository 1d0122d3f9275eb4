// A stand-in for NVML, built as libnvidia-ml.so.1. Every figure comes from the file that NVML_STATE names, which is
// read anew when it has changed: lines of `key value`, or `3.key value` for one GPU. A key that is absent is not supported.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { INVALID = 2, UNSUPPORTED = 3, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15, WRONG_VERSION = 25 };
// A GPU's handle is its index and one; that of a MIG instance also has its number and one, times 256.
#define INDEX(handle) ((int)((handle) & 255) - 1)
#define INSTANCE(handle) ((int)((handle) >> 8) - 1)

#define EVERY_GPU -2

static struct entry {
	int gpu;
	char key[32];
	u64 value;
} entries[1024];
static int entry_count;

static void refresh(void)
{
	static struct stat seen;
	const char *path = getenv("NVML_STATE");
	struct entry *entry = entries;
	struct stat now;
	char name[48];
	FILE *file;

	if (stat(path, &now) || (now.st_ino == seen.st_ino && !memcmp(&now.st_mtim, &seen.st_mtim, sizeof(now.st_mtim))))
		return;
	if (!(file = fopen(path, "r")))
		return;
	for (; entry < entries + 1024 && fscanf(file, "%47s %llu", name, &entry->value) == 2; entry++)
		if (sscanf(name, "%d.%31s", &entry->gpu, entry->key) != 2) {
			entry->gpu = EVERY_GPU;
			sscanf(name, "%31s", entry->key);
		}
	fclose(file);
	entry_count = entry - entries;
	seen = now;
}

static int find(int gpu, const char *key, u64 *value)
{
	int found = 0;

	for (struct entry *entry = entries; entry < entries + entry_count; entry++)
		if ((entry->gpu == gpu || (!found && entry->gpu == EVERY_GPU)) && !strcmp(entry->key, key)) {
			*value = entry->value;
			found = 1;
		}
	return found;
}

static u64 get(int gpu, const char *key)
{
	u64 value = 0;

	find(gpu, key, &value);
	return value;
}

static int enter(int gpu)
{
	for (refresh(); get(gpu, "hang"); refresh())
		usleep(50000);
	if (get(gpu, "delay_us"))
		usleep(get(gpu, "delay_us"));
	if (get(gpu, "crash"))
		abort();
	return get(gpu, "error");
}

static int wide(long handle, const char *key, u64 *value)
{
	return enter(INDEX(handle)) ?: find(INDEX(handle), key, value) ? 0 : UNSUPPORTED;
}

static int narrow(long handle, const char *key, unsigned *value)
{
	u64 whole = 0;
	int error = wide(handle, key, &whole);

	*value = whole;
	return error;
}

#define NUMBER(name, key) \
	int nvmlDeviceGet##name(long handle, unsigned *value) { return narrow(handle, key, value); }
#define OF_KIND(name, key) \
	int nvmlDeviceGet##name(long handle, int kind, unsigned *value) { return narrow(handle, key, value); }

NUMBER(PowerUsage, "milliwatts")
NUMBER(EnforcedPowerLimit, "limit")
NUMBER(PowerManagementDefaultLimit, "default_limit")
NUMBER(CurrPcieLinkGeneration, "generation")
NUMBER(MaxPcieLinkGeneration, "max_generation")
NUMBER(CurrPcieLinkWidth, "width")
NUMBER(MaxPcieLinkWidth, "max_width")
NUMBER(PcieReplayCounter, "replays")
NUMBER(MaxMigDeviceCount, "instances")
OF_KIND(ClockInfo, "mhz")
OF_KIND(MaxClockInfo, "max_mhz")
OF_KIND(Temperature, "celsius")

int nvmlInitWithFlags(unsigned flags) { return enter(-1); }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "580.00") < 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return narrow(0, "count", count); }
const char *nvmlErrorString(int error) { return "an error of the stand-in"; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle)
{
	*handle = index + 1;
	// A GPU is initialised in this call.
	for (refresh(); get(index, "starting"); refresh())
		usleep(50000);
	return index < get(-1, "count") ? enter(index) ?: (int)get(index, "handle_error") : INVALID;
}

int nvmlDeviceGetName(long handle, char *text, unsigned size)
{
	return snprintf(text, size, INSTANCE(handle) < 0 ? "Stand-in SXM" : "Stand-in MIG 1g") < 0;
}

int nvmlDeviceGetPciInfo_v3(long handle, char *info)
{
	return sprintf(info + 36, "00000000:%02X:00.0", 0x1a + INDEX(handle)) < 0;
}

// Only the name that older drivers have.
int nvmlDeviceGetCurrentClocksThrottleReasons(long handle, u64 *bits) { return wide(handle, "reasons", bits); }

int nvmlDeviceGetTotalEccErrors(long handle, int kind, int span, u64 *count)
{
	return kind == 1 && span == 0 ? wide(handle, "uncorrected", count) : INVALID;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates)
{
	return get(INDEX(handle), "instances") ? UNSUPPORTED : narrow(handle, "busy", rates) ?: narrow(handle, "dram", rates + 1);
}

// Each call has two new samples of the utilisation: `busy_before`, and then `busy`.
int nvmlDeviceGetSamples(long handle, int kind, u64 seen_us, int *type, unsigned *count, u64 (*samples)[2])
{
	*type = 1;
	*count = 2;
	if (!samples)
		return 0;
	samples[0][0] = seen_us + 1;
	samples[1][0] = seen_us + 2;
	return wide(handle, "busy_before", &samples[0][1]) ?: wide(handle, "busy", &samples[1][1]);
}

int nvmlDeviceGetMemoryInfo(long handle, u64 *bytes)
{
	int error = wide(handle, "memory", bytes) ?: wide(handle, "used", bytes + 2);

	bytes[1] = bytes[0] - bytes[2];
	return error;
}

int nvmlDeviceGetBAR1MemoryInfo(long handle, u64 *bytes) { return wide(handle, "bar1", bytes); }

int nvmlDeviceGetRemappedRows(long handle, unsigned *fixed, unsigned *unfixed, unsigned *pending, unsigned *failed)
{
	return narrow(handle, "remap_failed", failed);
}

int nvmlDeviceGetNvLinkState(long handle, unsigned link, unsigned *up)
{
	int error = narrow(handle, "nvlinks", up);

	static u64 blips;

	// The first `blips` answers for link 0 of a GPU with that key say that it is down.
	*up = link < *up && !(link == 0 && blips < get(INDEX(handle), "blips") && ++blips);
	if (link == 3 && get(INDEX(handle), "link_error"))
		return get(INDEX(handle), "link_error");
	return link < 18 ? error : INVALID;
}

struct fabric {
	unsigned char cluster[16];
	unsigned status, clique;
	unsigned char state, padding[3];
};

int nvmlDeviceGetGpuFabricInfo(long handle, struct fabric *info)
{
	unsigned state;
	int error = narrow(handle, "fabric", &state);

	*info = (struct fabric){ .status = get(INDEX(handle), "fabric_status"), .state = state, .padding = { 0xaa } };
	return error;
}

struct versioned_fabric {
	unsigned version;
	struct fabric first;
	unsigned mask;
	unsigned char summary; // from version 3 on
};

// `fabric_version` is the newest that the driver knows.
int nvmlDeviceGetGpuFabricInfoV(long handle, struct versioned_fabric *info)
{
	unsigned version = info->version >> 24, size = info->version & 0xffffff;

	if (version > get(INDEX(handle), "fabric_version") || size != (version == 2 ? sizeof(*info) - 4 : sizeof(*info)))
		return WRONG_VERSION;
	info->mask = get(INDEX(handle), "fabric_mask");
	if (version > 2)
		info->summary = get(INDEX(handle), "fabric_summary");
	return nvmlDeviceGetGpuFabricInfo(handle, &info->first);
}

enum { XID_EVENT = 8, MAX_GPUS = 16 };

struct event_set {
	int registered[MAX_GPUS];
	u64 delivered[MAX_GPUS];
};

struct event {
	long handle;
	u64 type, data;
	unsigned gpu_instance, compute_instance;
};

int nvmlEventSetCreate(struct event_set **set) { return !(*set = calloc(1, sizeof(**set))); }

// Each rise of `xids` after this call is one event, with the code `xid`.
int nvmlDeviceRegisterEvents(long handle, u64 types, struct event_set *set)
{
	int error = wide(handle, "xids", &set->delivered[INDEX(handle)]);

	set->registered[INDEX(handle)] = !error && types & XID_EVENT;
	return error;
}

int nvmlEventSetWait_v2(struct event_set *set, struct event *event, unsigned timeout_ms)
{
	refresh();
	for (int gpu = 0; gpu < MAX_GPUS; gpu++)
		if (set->registered[gpu] && set->delivered[gpu] < get(gpu, "xids")) {
			set->delivered[gpu]++;
			*event = (struct event){ gpu + 1, XID_EVENT, get(gpu, "xid"), -1, -1 };
			return 0;
		}
	usleep(1000 * timeout_ms);
	return TIMEOUT;
}

// Again the older name.
int nvmlDeviceGetComputeRunningProcesses_v2(long handle, unsigned *count, unsigned *processes)
{
	enum { WORDS_PER_PROCESS = 6 };
	const char *keys[] = { "pid", "other_pid" };
	unsigned room = *count, pid;

	*count = 0;
	for (int key = 0; key < 2 && INSTANCE(handle) <= 0; key++)
		if ((pid = get(INDEX(handle), keys[key])) && ++*count <= room)
			processes[WORDS_PER_PROCESS * (*count - 1)] = pid;
	return enter(INDEX(handle)) ?: get(INDEX(handle), "pids_error") ?: room < *count ? TOO_SMALL : 0;
}

int nvmlDeviceGetMigMode(long handle, unsigned *now, unsigned *next)
{
	*now = *next = !!get(INDEX(handle), "instances");
	return 0;
}

int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned index, long *instance)
{
	*instance = handle | (index + 1) << 8;
	return 0;
}

int nvmlDeviceGetGpuInstanceId(long handle, unsigned *id)
{
	*id = INSTANCE(handle);
	return 0;
}

struct field {
	unsigned id, scope;
	long long time, latency;
	unsigned type, error;
	u64 value;
};

int nvmlDeviceGetFieldValues(long handle, int count, struct field *fields)
{
	char key[32];

	for (struct field *field = fields; field < fields + count; field++) {
		snprintf(key, sizeof(key), "field%u", field->id);
		field->type = 3;
		field->error = wide(handle, key, &field->value);
		snprintf(key, sizeof(key), "field%u_error", field->id);
		field->error = get(INDEX(handle), key) ?: field->error;
	}
	return 0;
}

int nvmlGpmQueryDeviceSupport(long handle, unsigned *support) { return narrow(handle, "gpm", support + 1); }
int nvmlGpmSampleAlloc(long **sample) { return !(*sample = calloc(1, sizeof(long))); }

int nvmlGpmSampleGet(long handle, long *sample)
{
	*sample = handle;
	return enter(INDEX(handle));
}

int nvmlGpmMigSampleGet(long handle, unsigned instance, long *sample) { return nvmlGpmSampleGet(handle, sample); }

struct query {
	unsigned version, count;
	long *first, *second;
	struct {
		unsigned id, error;
		double value;
		char *names[3];
	} metrics[];
};

int nvmlGpmMetricsGet(struct query *query)
{
	if (query->version != 1 || query->first == query->second || *query->first != *query->second)
		return INVALID;
	for (unsigned i = 0; i < query->count; i++) {
		unsigned id = query->metrics[i].id;
		u64 value = 0;
		const char *key = id == 1 ? "graphics" : id == 2 ? "sm" : id == 5 ? "tensor" : id == 10 ? "dram" : "none";

		query->metrics[i].error = wide(*query->first, key, &value);
		query->metrics[i].value = value;
	}
	return 0;
}
