/* A stand-in for libnvidia-ml.so.1. All its state is in the files that nvml.py describes. */

#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7 };

typedef unsigned long long bytes;
typedef struct { bytes total, free, used; } memory_t;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } process_t;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } pci_t;

/* A handle is the GPU's index plus one, since NULL is no handle. */
static int index_of(void *handle) { return (int)(intptr_t)handle - 1; }

static bytes number(int gpu, const char *name) {
    char path[4096];
    bytes value = 0;
    if (gpu < 0) snprintf(path, sizeof path, "%s/%s", FOLDER, name);
    else snprintf(path, sizeof path, "%s/%d/%s", FOLDER, gpu, name);
    FILE *file = fopen(path, "r");
    if (file) {
        if (fscanf(file, "%llu", &value) != 1) value = 0;
        fclose(file);
    }
    return value;
}

/* The living processes that hold memory. Returns how many, and fills in up to `room` of them. */
static unsigned holders(int gpu, process_t *found, unsigned room) {
    char path[4096];
    unsigned count = 0;
    snprintf(path, sizeof path, "%s/%d", FOLDER, gpu);
    DIR *folder = opendir(path);
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        int pid = atoi(entry->d_name);
        if (pid <= 0 || kill(pid, 0) != 0) continue;
        if (count < room) found[count] = (process_t){pid, number(gpu, entry->d_name), 0, 0};
        count++;
    }
    if (folder) closedir(folder);
    return count;
}

int nvmlInitWithFlags(unsigned flags) { return number(-1, "init_error"); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "Stand-in error"; }

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = number(-1, "cuda");
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) {
    int capability = number(index_of(handle), "capability");
    *major = capability / 10;
    *minor = capability % 10;
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = number(-1, "count");
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)(intptr_t)(index + 1);
    return SUCCESS;
}

int nvmlDeviceGetName(void *handle, char *name, unsigned size) {
    snprintf(name, size, "Stand-in GPU %d", index_of(handle));
    return SUCCESS;
}

int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%x0000000-0000-0000-0000-000000000000", 10 + index_of(handle));
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(void *handle, pci_t *pci) {
    *pci = (pci_t){.bus = number(index_of(handle), "bus")};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(void *handle, memory_t *memory) {
    int gpu = index_of(handle);
    process_t found[256];
    unsigned count = holders(gpu, found, 256);
    memory->total = number(gpu, "total");
    memory->used = number(gpu, "others");
    for (unsigned i = 0; i < count && i < 256; i++) memory->used += found[i].used;
    memory->free = memory->used < memory->total ? memory->total - memory->used : 0;
    return number(gpu, "memory_error");
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, process_t *found) {
    int gpu = index_of(handle), error = number(gpu, "process_error");
    if (error) return error;
    unsigned room = *count;
    *count = holders(gpu, found, room);
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}
