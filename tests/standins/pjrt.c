/* A stand-in for libtpu's PJRT interface, compiled against the real header. See machine.h.
 * -DWITHOUT_ATTRIBUTES leaves a function out of the table, and -DMAJOR=1 claims another version. */
#include "machine.h"
#include "pjrt_c_api.h"

#ifndef MAJOR
#define MAJOR PJRT_API_MAJOR
#endif

struct PJRT_Error { PJRT_Error_Code code; const char *message; };
struct PJRT_DeviceDescription { Core *core; int64_t coords[3]; PJRT_NamedValue attributes[2]; };
struct PJRT_Device { struct PJRT_DeviceDescription description; };
struct PJRT_Client { PJRT_Device *all[MOST_CORES], *local[16]; };

static bool initialized;

static PJRT_Error *failure(PJRT_Error_Code code, const char *message) {
  PJRT_Error *error = malloc(sizeof *error);
  *error = (PJRT_Error){code, message};
  return error;
}

/* Each function refuses arguments that are too small, as real plugins do. */
#define FUNCTION(name, ...)                                                                  \
  static PJRT_Error *name(PJRT_##name##_Args *args) {                                        \
    if (args->struct_size < PJRT_##name##_Args_STRUCT_SIZE)                                  \
      return failure(PJRT_Error_Code_INVALID_ARGUMENT, "unexpected size of " #name "_Args"); \
    __VA_ARGS__;                                                                             \
    return NULL;                                                                             \
  }
#define TEXT(field, text) args->field = text, args->field##_size = strlen(text)

static void Error_Destroy(PJRT_Error_Destroy_Args *args) { free(args->error); }
static void Error_Message(PJRT_Error_Message_Args *args) { TEXT(message, args->error->message); }
FUNCTION(Error_GetCode, args->code = args->error->code)
FUNCTION(Plugin_Initialize, initialized = true; note("init args %s", getenv("LIBTPU_INIT_ARGS") ? getenv("LIBTPU_INIT_ARGS") : ""))

static void note_option(const PJRT_NamedValue *option) {
  int length = (int)option->name_size;
  if (option->type == PJRT_NamedValue_kInt64) note("option %.*s int %ld", length, option->name, option->int64_value);
  if (option->type == PJRT_NamedValue_kBool) note("option %.*s bool %d", length, option->name, option->bool_value);
  if (option->type == PJRT_NamedValue_kString)
    note("option %.*s string %.*s", length, option->name, (int)option->value_size, option->string_value);
}

static PJRT_Device *new_device(Core *core) {
  PJRT_Device *device = calloc(1, sizeof *device);
  PJRT_DeviceDescription *it = &device->description;
  it->core = core;
  for (int axis = 0; axis < 3; axis++) it->coords[axis] = core->chip[axis];
  it->attributes[0] = (PJRT_NamedValue){.name = "coords", .name_size = 6, .type = PJRT_NamedValue_kInt64List,
                                        .int64_array_value = it->coords, .value_size = 3};
  it->attributes[1] = (PJRT_NamedValue){.name = "core_on_chip", .name_size = 12, .type = PJRT_NamedValue_kInt64,
                                        .int64_value = core->index, .value_size = 1};
  return device;
}

FUNCTION(Client_Create, {
  if (!initialized) abort();
  for (size_t n = 0; n < args->num_options; n++) note_option(&args->create_options[n]);
  misbehave();
  if (fault_is("error")) return failure(PJRT_Error_Code_UNAVAILABLE, "open(/dev/vfio/0): Device or resource busy");
  open_chips();
  args->client = calloc(1, sizeof *args->client);
  for (int n = 0, local = 0; n < machine.core_count; n++) {
    args->client->all[n] = new_device(&machine.cores[n]);
    if (machine.cores[n].chip_index >= 0) args->client->local[local++] = args->client->all[n];
  }
  note("client created with %d", machine.local_count);
})
FUNCTION(Client_Destroy, note("client destroyed"); free(args->client))
FUNCTION(Client_PlatformName, TEXT(platform_name, "TPU"))
FUNCTION(Client_PlatformVersion, TEXT(platform_version, "stand-in"))
FUNCTION(Client_Devices, args->devices = args->client->all, args->num_devices = machine.core_count)
FUNCTION(Client_AddressableDevices,
         args->addressable_devices = args->client->local, args->num_addressable_devices = machine.local_count)
FUNCTION(Device_GetDescription, args->device_description = &args->device->description)
FUNCTION(Device_LocalHardwareId, args->local_hardware_id = args->device->description.core->chip_index)
FUNCTION(DeviceDescription_Id, args->id = args->device_description->core->id)
FUNCTION(DeviceDescription_ProcessIndex, args->process_index = args->device_description->core->host_id)
FUNCTION(DeviceDescription_Kind, TEXT(device_kind, getenv("STANDIN_KIND") ? getenv("STANDIN_KIND") : "TPU v4"))
#ifndef WITHOUT_ATTRIBUTES
FUNCTION(DeviceDescription_Attributes, args->attributes = args->device_description->attributes, args->num_attributes = 2)
#endif
FUNCTION(Device_MemoryStats, {
  Core *core = args->device->description.core;
  if (is_broken(core) || (fault_is("second") && core->id == 1)) return failure(PJRT_Error_Code_DATA_LOSS, "HBM has failed");
  args->bytes_in_use = signature(core);
  args->bytes_limit = INT64_C(32) << 30;
  args->bytes_limit_is_set = true;
  args->num_allocs = 77; /* but not marked as set */
})

const PJRT_Api *GetPjrtApi(void) {
#define SLOT(name) .PJRT_##name = name
  static const PJRT_Api api = {
      .struct_size = PJRT_Api_STRUCT_SIZE,
      .pjrt_api_version = {.struct_size = PJRT_Api_Version_STRUCT_SIZE, .major_version = MAJOR, .minor_version = PJRT_API_MINOR},
      SLOT(Error_Destroy), SLOT(Error_Message), SLOT(Error_GetCode), SLOT(Plugin_Initialize),
      SLOT(Client_Create), SLOT(Client_Destroy), SLOT(Client_PlatformName), SLOT(Client_PlatformVersion),
      SLOT(Client_Devices), SLOT(Client_AddressableDevices),
      SLOT(Device_GetDescription), SLOT(Device_LocalHardwareId), SLOT(Device_MemoryStats),
      SLOT(DeviceDescription_Id), SLOT(DeviceDescription_ProcessIndex), SLOT(DeviceDescription_Kind),
#ifndef WITHOUT_ATTRIBUTES
      SLOT(DeviceDescription_Attributes),
#endif
  };
  return &api;
}
