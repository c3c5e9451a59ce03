/* As much of libnvidia-ml.so.1 and libcuda.so.1 as we call, for three cards.
 * STAND_IN picks the machine: "mig", "mixed", "shared", "container", "services",
 * "unloaded", "garbled" or nothing. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NOT_LOADED = 9 };
typedef struct { const char *uuid; unsigned long long gib; unsigned percent; } Device;
typedef struct { unsigned pid; unsigned long long bytes; unsigned instance[2]; } Process;

static Device devices[] = {
    {"GPU-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", 16, 0},
    {"GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb", 32, 10},
    {"GPU-cccccccc-cccc-cccc-cccc-cccccccccccc", 80, 20},
    {"MIG-dddddddd-dddd-dddd-dddd-dddddddddddd", 5, 0}, /* instances of the second card */
    {"MIG-eeeeeeee-eeee-eeee-eeee-eeeeeeeeeeee", 10, 0},
};

static int is(const char *machine) {
    return getenv("STAND_IN") && !strcmp(getenv("STAND_IN"), machine);
}
static int put(char *out, const char *text) {
    strcpy(out, is("garbled") ? "\xf8\x95" : text); /* not UTF-8, as under WSL2 */
    return OK;
}
static int is_instance(Device *d) { return d >= devices + 3; }
static int is_split(Device *d) { return is("mig") && d == devices + 1; }

int nvmlInitWithFlags(unsigned flags) { return is("unloaded") ? NOT_LOADED : OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return put(out, "580.1"); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Device **d) { *d = devices + i; return OK; }
int nvmlDeviceGetUUID(Device *d, char *out, unsigned size) { return put(out, d->uuid); }
int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *count) { *count = 7; return OK; }

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **d) {
    for (*d = devices; *d < devices + 5; ++*d)
        if (!strcmp((*d)->uuid, uuid)) return OK;
    return NOT_FOUND;
}
int nvmlDeviceGetName(Device *d, char *out, unsigned size) {
    int fast = is("mixed") && d == devices + 2;
    return put(out, is_instance(d) ? "Card MIG" : fast ? "Fast" : "Card");
}
int nvmlDeviceGetMemoryInfo(Device *d, unsigned long long *total_free_used) {
    total_free_used[0] = d->gib << 30;
    total_free_used[2] = is("container") && d == devices + 1 ? 20ULL << 30 : 500ULL << 20;
    total_free_used[1] = total_free_used[0] - total_free_used[2];
    return OK;
}
int nvmlDeviceGetUtilizationRates(Device *d, unsigned *gpu_memory) {
    if (is_instance(d) || is_split(d)) return NOT_SUPPORTED;
    gpu_memory[0] = (is("container") || is("services")) && d == devices + 2 ? 97 : d->percent;
    return OK;
}
int nvmlDeviceGetMigMode(Device *d, unsigned *current, unsigned *pending) {
    *current = *pending = is_split(d);
    return is("mig") ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned slot, Device **instance) {
    if (slot != 1 && slot != 4) return NOT_FOUND;
    *instance = devices + (slot == 1 ? 3 : 4);
    return OK;
}
/* When shared, the caller is on the first card and process 1 on the third. As services, there is an
 * MPS server on the first card, a desktop on the second, and a nameless MPS server on the third,
 * whose client is at work. */
int nvmlDeviceGetComputeRunningProcesses_v3(Device *d, unsigned *count, Process *out) {
    *count = is("services") || (is("shared") && d != devices + 1);
    if (*count && !out) return TOO_SMALL;
    if (*count) out->pid = is("services") ? 1 + (d - devices) : d == devices ? getpid() : 1;
    if (*count) out->bytes = is("services") && d == devices + 2 ? 30 << 20 : 400 << 20;
    return OK;
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *d, unsigned *count, Process *out) {
    *count = 0;
    return d == devices + 1 ? nvmlDeviceGetComputeRunningProcesses_v3(d, count, out) : OK;
}
int nvmlSystemGetProcessName(unsigned pid, char *out, unsigned size) {
    strcpy(out, is("services") ? "/usr/bin/nvidia-cuda-mps-server" : "python");
    return pid == 1 ? OK : NOT_FOUND;
}

/* CUDA puts the fastest card, the third, first. */
int cuInit(unsigned flags) { return OK; }
int cuDeviceGetCount(int *count) { *count = 3; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = (ordinal + 2) % 3; return OK; }
int cuDeviceGetUuid(char *raw, int device) { memset(raw, 0xaa + 0x11 * device, 16); return OK; }
