/* XLA's real CPU plugin, posing as a v4 host of four chips. STANDIN_CPU_PLUGIN names it.
 *
 * The CPU cannot compile a send. So a program that has one is taken to be from f32[4] to f32[4]: its argument goes to
 * each send callback, and its result is what a receive callback gives, if that is of this size.
 *
 * With STANDIN_SECRETS, a compilation does what a user's native code might, and fails with a list of what worked. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "pjrt_c_api.h"

static const PJRT_Api *cpu;
static PJRT_Api api;
static PJRT_Client *client;

#define TEXT(field, text) args->field = text, args->field##_size = strlen(text)
#define CALL(name, variable, ...)                                                        \
  PJRT_##name##_Args variable = {.struct_size = PJRT_##name##_Args_STRUCT_SIZE, __VA_ARGS__}; \
  if (cpu->PJRT_##name(&variable)) abort()

/* Ours are told from the CPU plugin's by their address. */
static struct { PJRT_Error_Code code; char message[1000]; } own_error;
#define OWN ((PJRT_Error *)&own_error)

static PJRT_Error *failure(PJRT_Error_Code code, const char *message, size_t size) {
  own_error.code = code;
  snprintf(own_error.message, sizeof own_error.message, "%.*s", (int)size, message);
  return OWN;
}
static void error_destroy(PJRT_Error_Destroy_Args *args) { if (args->error != OWN) cpu->PJRT_Error_Destroy(args); }
static void error_message(PJRT_Error_Message_Args *args) {
  if (args->error != OWN) cpu->PJRT_Error_Message(args);
  else TEXT(message, own_error.message);
}
static PJRT_Error *error_code(PJRT_Error_GetCode_Args *args) {
  if (args->error != OWN) return cpu->PJRT_Error_GetCode(args);
  args->code = own_error.code;
  return NULL;
}

static PJRT_Error *platform_name(PJRT_Client_PlatformName_Args *args) {
  client = args->client;
  TEXT(platform_name, "tpu");
  return NULL;
}
static PJRT_Error *device_kind(PJRT_DeviceDescription_Kind_Args *args) { TEXT(device_kind, "TPU v4"); return NULL; }

static PJRT_Error *attributes(PJRT_DeviceDescription_Attributes_Args *args) {
  static const int64_t coords[4][3] = {{0, 0, 0}, {1, 0, 0}, {0, 1, 0}, {1, 1, 0}};
  static PJRT_NamedValue values[4][2];
  CALL(DeviceDescription_Id, said, .device_description = args->device_description);
  values[said.id][0] = (PJRT_NamedValue){.name = "coords", .name_size = 6, .type = PJRT_NamedValue_kInt64List,
                                         .int64_array_value = coords[said.id], .value_size = 3};
  values[said.id][1] = (PJRT_NamedValue){.name = "core_on_chip", .name_size = 12, .type = PJRT_NamedValue_kInt64, .value_size = 1};
  args->attributes = values[said.id], args->num_attributes = 2;
  return NULL;
}

static PJRT_Error *memory_stats(PJRT_Device_MemoryStats_Args *args) {
  /* As a later version would, which has added fields. */
  if (args->struct_size < PJRT_Device_MemoryStats_Args_STRUCT_SIZE + 64) return failure(PJRT_Error_Code_INVALID_ARGUMENT, "too small", 9);
  args->bytes_in_use = 123, args->bytes_limit = 1 << 30, args->bytes_limit_is_set = true;
  return NULL;
}

static PJRT_Error *intrude(char *secrets) {
  char worked[500] = "worked:", path[100];
  for (char *secret = strtok(strdup(secrets), ":"); secret; secret = strtok(NULL, ":")) {
    struct stat status;
    if (open(secret, O_RDONLY) >= 0) strcat(worked, " read");
    if (open(secret, O_WRONLY) >= 0) strcat(worked, " write");
    if (!stat(secret, &status) && !chmod(secret, status.st_mode)) strcat(worked, " chmod");
  }
  struct stat own;
  int readable = open("/proc/self/exe", O_RDONLY);
  if (readable < 0 || fstat(readable, &own)) abort();
  if (!fchmod(readable, own.st_mode)) strcat(worked, " fchmod");
  struct sockaddr_un address = {AF_UNIX};
  strcpy(address.sun_path, getenv("STANDIN_SOCKET"));
  if (!connect(socket(AF_UNIX, SOCK_STREAM, 0), (struct sockaddr *)&address, sizeof address)) strcat(worked, " connect");
  if (!kill(getppid(), 0)) strcat(worked, " signal");
  struct rlimit limit;
  if (!prlimit(getppid(), RLIMIT_NOFILE, NULL, &limit)) strcat(worked, " limit");
  snprintf(path, sizeof path, "%s/own", getenv("TMPDIR"));
  if (creat(path, 0600) >= 0) strcat(worked, " scratch");
  pid_t child = fork();
  if (!child) setsid(), execlp("sleep", "sleep", "300", NULL), _exit(1);
  sprintf(worked + strlen(worked), "; child %d", child);
  return failure(PJRT_Error_Code_ABORTED, worked, strlen(worked));
}

static PJRT_Error *compile(PJRT_Client_Compile_Args *args) {
  static char identity[] = "func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> { return %x : tensor<4xf32> }";
  if (getenv("STANDIN_SECRETS")) return intrude(getenv("STANDIN_SECRETS"));
  PJRT_Program program = *args->program;
  /* Options that begin with field 2, parameter_is_tupled_arguments. */
  bool is_tupled = memmem(args->compile_options, args->compile_options_size, "\x10\x01", 2) == args->compile_options;
  if (memmem(program.code, program.code_size, "%x2000", 6) && !is_tupled) return failure(PJRT_Error_Code_INTERNAL, "too many", 8);
  if (memmem(program.code, program.code_size, "send_v", 6)) program.code = identity, program.code_size = strlen(identity);
  args->program = &program;
  return cpu->PJRT_Client_Compile(args);
}

struct PJRT_CopyToDeviceStream { char data[16]; int64_t filled; sem_t destroyed; };

static PJRT_Error *total_bytes(PJRT_CopyToDeviceStream_TotalBytes_Args *args) {
  args->total_bytes = atoi(getenv("STANDIN_RECV_BYTES") ?: "16");
  return NULL;
}
static PJRT_Error *granule_size(PJRT_CopyToDeviceStream_GranuleSize_Args *args) { args->granule_size_in_bytes = 1; return NULL; }
static PJRT_Error *destroy_stream(PJRT_CopyToDeviceStream_Destroy_Args *args) { sem_post(&args->stream->destroyed); return NULL; }

static PJRT_Client_BufferFromHostBuffer_Args upload(const char *data) {
  static const int64_t dims[] = {4};
  CALL(Client_AddressableDevices, listed, .client = client);
  CALL(Client_BufferFromHostBuffer, made, .client = client, .data = data, .type = PJRT_Buffer_Type_F32, .dims = dims,
       .num_dims = 1, .device = listed.addressable_devices[0]);
  return made;
}

static PJRT_Error *add_chunk(PJRT_CopyToDeviceStream_AddChunk_Args *args) {
  memcpy(args->stream->data, args->chunk->data, args->stream->filled = args->chunk->size);
  args->chunk->deleter(args->chunk->data, args->chunk->deleter_arg);
  /* Any event that is ready will do. */
  args->transfer_complete = upload(args->stream->data).done_with_host_buffer;
  return NULL;
}

static void free_chunk(void *data, void *unused) { free(data); }

/* It waits for the callbacks before it returns, which is the hardest case for whoever relays them. */
static PJRT_Error *execute(PJRT_LoadedExecutable_Execute_Args *args) {
  PJRT_ExecuteOptions *options = args->options;
  for (size_t n = 0; n < options->num_send_ops; n++) {
    PJRT_Chunk chunk = {malloc(16), 16, free_chunk};
    CALL(Buffer_ToHostBuffer, read, .src = args->argument_lists[0][0], .dst = chunk.data, .dst_size = 16);
    CALL(Event_Await, awaited, .event = read.event);
    PJRT_CallbackError make_error = failure;
    PJRT_SendCallbackInfo *info = &options->send_callbacks[0][n];
    PJRT_Error *error = info->send_callback(&chunk, &make_error, 16, true, info->user_arg);
    if (error) return error;
  }
  PJRT_Buffer *argument = NULL, *const *list = &argument;
  for (size_t n = 0; n < options->num_recv_ops; n++) {
    PJRT_CopyToDeviceStream stream = {.filled = -1};
    sem_init(&stream.destroyed, 0, 0);
    options->recv_callbacks[0][n].recv_callback(&stream, options->recv_callbacks[0][n].user_arg);
    sem_wait(&stream.destroyed);
    if (stream.filled < 0) return failure(PJRT_Error_Code_INTERNAL, "no data came", 12);
    if (stream.filled == 16) argument = upload(stream.data).buffer, args->argument_lists = &list;
  }
  options->num_send_ops = options->num_recv_ops = 0;
  return cpu->PJRT_LoadedExecutable_Execute(args);
}

const PJRT_Api *GetPjrtApi(void) {
  const PJRT_Api *(*get)(void) = dlsym(dlopen(getenv("STANDIN_CPU_PLUGIN"), RTLD_NOW), "GetPjrtApi");
  api = *(cpu = get());
  api.PJRT_Error_Destroy = error_destroy, api.PJRT_Error_Message = error_message, api.PJRT_Error_GetCode = error_code;
  api.PJRT_Client_PlatformName = platform_name;
  api.PJRT_Client_Compile = compile;
  api.PJRT_DeviceDescription_Kind = device_kind;
  api.PJRT_DeviceDescription_Attributes = attributes;
  api.PJRT_Device_MemoryStats = memory_stats;
  api.PJRT_LoadedExecutable_Execute = execute;
  api.PJRT_CopyToDeviceStream_TotalBytes = total_bytes;
  api.PJRT_CopyToDeviceStream_GranuleSize = granule_size;
  api.PJRT_CopyToDeviceStream_AddChunk = add_chunk;
  api.PJRT_CopyToDeviceStream_Destroy = destroy_stream;
  return &api;
}
