/* A stand-in for libtpu's legacy interface. See machine.h.
 * -DOLDER gives the signatures of TensorFlow 2.17 and before. -DMINIMAL leaves out everything optional, and
 * -DWITHOUT_NODE_FREE something required. */
#include "machine.h"

typedef struct { int code; const char *message; } Status;
typedef struct { int ordinal; } Numbered;
typedef struct { int version[3]; const char *metadata; size_t metadata_size; } RuntimeVersion;
typedef struct {
  int64_t num_allocs, bytes_in_use, peak_bytes_in_use, largest_alloc_size;
  bool has_bytes_limit;
  int64_t bytes_limit, bytes_reserved, peak_bytes_reserved;
  bool has_bytes_reservable_limit;
  int64_t bytes_reservable_limit, largest_free_block_bytes;
} AllocatorStats;
enum { TENSOR_CORE, EMBEDDING_V1, EMBEDDING_V2 };

static bool library_ready, platform_ready;
static Core embedding_cores[MOST_CORES];

static Numbered *numbered(int ordinal) {
  Numbered *it = malloc(sizeof *it);
  it->ordinal = ordinal;
  return it;
}

Status *TpuStatus_New(void) { return calloc(1, sizeof(Status)); }
void TpuStatus_Free(Status *status) { free(status); }
int TpuStatus_Code(Status *status) { return status->code; }
const char *TpuStatus_Message(Status *status) { return status->message; }

void TfTpu_Initialize(bool init_library, int argc, const char **argv) {
  library_ready = init_library;
  for (int n = 0; n < argc; n++) note("init arg [%s]", argv[n]);
  note("lock file %s", access("/tmp/libtpu_lockfile", F_OK) ? "absent" : "present");
  misbehave();
}

void *TpuPlatform_New(void) { return library_ready && !fault_is("null") ? numbered(0) : NULL; }
void TpuPlatform_Free(void *platform) { note("platform freed"), free(platform); }
bool TpuPlatform_Initialized(void *platform) { return platform_ready; }

#ifdef OLDER
void TpuPlatform_Initialize(void *platform, size_t options, const char **keys, const char **values, Status *status) {
  if (options) abort();
#else
void TpuPlatform_Initialize(void *platform, Status *status) {
#endif
  *status = fault_is("error") ? (Status){14, "open(/dev/accel0): Device or resource busy"} : (Status){0, ""};
  platform_ready = !status->code;
  open_chips();
}

int64_t TpuPlatform_VisibleDeviceCount(void *platform) { return machine.local_count; }
void *TpuPlatform_GetTopologyPtr(void *platform) { return platform_ready ? &machine : NULL; }
void *TpuPlatform_GetHostLocation(void *platform) { return &machine.host_rank; }

/* One first-generation embedding core a chip, and none of the second. */
int TpuTopology_NumCores(void *topology, int type) {
  return type == TENSOR_CORE ? machine.core_count : type == EMBEDDING_V1 ? machine.core_count / machine.cores_per_chip : 0;
}

void TpuTopology_Cores(void *topology, int type, Core **cores) {
  for (int n = 0; n < TpuTopology_NumCores(topology, type); n++) {
    if (type == EMBEDDING_V1) embedding_cores[n] = machine.cores[n * machine.cores_per_chip], embedding_cores[n].id = n;
    cores[n] = type == TENSOR_CORE ? &machine.cores[n] : &embedding_cores[n];
  }
}

int TpuTopology_IdForHost(void *topology, int x, int y, int z) {
  for (Core *core = machine.cores; core < machine.cores + machine.core_count; core++)
    if (core->host[0] == x && core->host[1] == y && core->host[2] == z) return core->host_id;
  abort(); /* The real accessors check nothing either. */
}

void TpuCoreLocation_ChipCoordinates(Core *it, int *x, int *y, int *z) { *x = it->chip[0], *y = it->chip[1], *z = it->chip[2]; }
void TpuCoreLocation_HostCoordinates(Core *it, int *x, int *y, int *z) { *x = it->host[0], *y = it->host[1], *z = it->host[2]; }
int TpuCoreLocation_Index(Core *core) { return core->index; }
int TpuCoreLocation_Id(Core *core) { return core->id; }
int TpuHostLocation_NumCores(void *host, int type) { return machine.local_count; }
void TpuHostLocation_Cores(void *host, int type, Core **cores) { memcpy(cores, machine.local, machine.local_count * sizeof *cores); }

Numbered *TpuNodeContext_Create(int ordinal, Status *status) {
  if (ordinal >= machine.local_count) abort();
  if (fault_is("second") && ordinal == 1) *status = (Status){15, "HBM has failed"};
  note("node %d created", ordinal);
  return numbered(ordinal);
}

#ifndef WITHOUT_NODE_FREE
void TpuNodeContext_Free(Numbered *node) { note("node %d freed", node->ordinal), free(node); }
#endif

#ifndef MINIMAL
int TpuTopology_Version(void *topology) { return read_number("STANDIN_VERSION", "3"); }
RuntimeVersion TpuPlatform_GetRuntimeVersion(void *platform) { return (RuntimeVersion){{0, 0, 1}, "stand-in!", 8}; }
void TpuNodeContext_Initialize(int ordinal, Status *status) { *status = (Status){0, ""}; }

#ifdef OLDER
Numbered *TpuStreamExecutorConfig_Default(void) { return numbered(-1); }
void TpuStreamExecutorConfig_SetOrdinal(Numbered *config, int ordinal) { config->ordinal = ordinal; }
void TpuStreamExecutorConfig_Free(Numbered *config) { free(config); }
Numbered *TpuPlatform_GetExecutor(void *platform, Numbered *config, Status *status) {
  int ordinal = config->ordinal;
#else
Numbered *TpuPlatform_GetExecutor(void *platform, int ordinal, Status *status) {
#endif
  if (is_broken(machine.local[ordinal])) return *status = (Status){15, "HBM has failed"}, NULL;
  return numbered(ordinal);
}

void TpuExecutor_Free(Numbered *executor) { free(executor); }
Core *TpuExecutor_GetCoreLocation(Numbered *executor) { return machine.local[executor->ordinal]; }

/* The older build has only the coarser of the two ways to ask about memory. */
#ifdef OLDER
bool TpuExecutor_DeviceMemoryUsage(Numbered *executor, int64_t *free_bytes, int64_t *total) {
  *total = INT64_C(32) << 30, *free_bytes = *total - signature(machine.local[executor->ordinal]);
  return true;
}
#else
bool TpuExecutor_GetAllocatorStats(Numbered *executor, AllocatorStats *stats) {
  *stats = (AllocatorStats){.bytes_in_use = signature(machine.local[executor->ordinal]), .has_bytes_limit = true,
                            .bytes_limit = INT64_C(32) << 30, .largest_free_block_bytes = 5};
  return true;
}
#endif
#endif
