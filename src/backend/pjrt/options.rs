//! XLA's compile options: our own, and those that a remote client has sent.

use prost::{
    Message,
    encoding::{DecodeContext, WireType, bytes::encode, decode_key, decode_varint, skip_field},
};
use tpud_api::error::{Result, error};

/// The fields that we set of XLA's `CompileOptionsProto` and the messages in it. Without any, plugins abort.
#[derive(Message)]
struct CompileOptions {
    #[prost(bool, tag = "2")]
    parameter_is_tupled_arguments: bool,
    #[prost(message, required, tag = "3")]
    executable_build_options: BuildOptions,
    #[prost(bool, tag = "4")]
    compile_portable_executable: bool,
}

#[derive(Message)]
struct BuildOptions {
    #[prost(int64, tag = "4")]
    num_replicas: i64,
    #[prost(int64, tag = "5")]
    num_partitions: i64,
    #[prost(message, optional, tag = "9")]
    device_assignment: Option<DeviceAssignment>,
}

#[derive(Message)]
struct DeviceAssignment {
    #[prost(int32, tag = "1")]
    replica_count: i32,
    #[prost(int32, tag = "2")]
    computation_count: i32,
    #[prost(message, repeated, tag = "3")]
    computation_devices: Vec<ComputationDevice>,
}

#[derive(Message)]
struct ComputationDevice {
    #[prost(int64, repeated, tag = "1")]
    replica_device_ids: Vec<i64>,
}

/// For a replica on each of these devices or, given none, for any one device.
pub fn replicated(replica_device_ids: Vec<i64>, parameter_is_tupled_arguments: bool) -> Vec<u8> {
    let replicas = replica_device_ids.len();
    let device_assignment = (replicas > 0).then(|| DeviceAssignment {
        replica_count: replicas as i32,
        computation_count: 1,
        computation_devices: vec![ComputationDevice { replica_device_ids }],
    });
    let executable_build_options =
        BuildOptions { num_replicas: replicas.max(1) as i64, num_partitions: 1, device_assignment };
    let compile_portable_executable = replicas == 0;
    CompileOptions { parameter_is_tupled_arguments, executable_build_options, compile_portable_executable }
        .encode_to_vec()
}

const BUILD_OPTIONS: u32 = 3;
const DEBUG_OPTIONS: u32 = 3;
/// A map from the names of flags to their values.
const OVERRIDES: u32 = 7;

/// The fields of XLA's `DebugOptions` that name files.
const PATHS: [(u32, &str); 16] = [
    (61, "xla_gpu_cuda_data_dir"),
    (109, "xla_dump_to"),
    (127, "xla_gpu_ptx_file"),
    (128, "xla_gpu_algorithm_denylist_path"),
    (150, "xla_gpu_llvm_ir_file"),
    (210, "xla_gpu_pgle_profile_file_or_directory_path"),
    (222, "xla_gpu_dump_autotune_results_to"),
    (223, "xla_gpu_load_autotune_results_from"),
    (261, "xla_gpu_target_config_filename"),
    (292, "xla_gpu_dump_autotune_logs_to"),
    (306, "xla_gpu_kernel_cache_file"),
    (310, "xla_gpu_per_fusion_autotune_cache_dir"),
    (377, "xla_gpu_experimental_collective_perf_table_path"),
    (383, "xla_gpu_experimental_matmul_perf_table_path"),
    (407, "xla_gpu_experimental_autotuner_cache_dir"),
    (434, "xla_gpu_gemm_autotuner_override_file"),
];
/// With no folder to go to, what these ask for would be printed: `xla_dump_hlo_pass_re` and `xla_dump_hlo_as_text`.
const DUMP_REQUESTS: [u32; 2] = [111, 112];

#[derive(Message)]
struct Override {
    #[prost(string, tag = "1")]
    name: String,
}

/// A client's paths are those of its own machine. Every field that is not known to be one passes through.
pub fn without_paths(options: &[u8]) -> Result<Vec<u8>> {
    let is_unwanted = |tag| PATHS.iter().any(|&(path, _)| path == tag) || DUMP_REQUESTS.contains(&tag);
    let in_debug_options = |tag, _: &[u8]| Some(if is_unwanted(tag) { Edit::Remove } else { Edit::Keep });
    let in_build_options = |tag, value: &[u8]| match tag {
        DEBUG_OPTIONS => edit(value, in_debug_options).map(Edit::Replace),
        _ => Some(Edit::Keep),
    };
    let is_path = |name: &str| PATHS.iter().any(|path| path.1 == name) || name.ends_with("_dump_to");
    let edited = edit(options, |tag, value| match tag {
        BUILD_OPTIONS => edit(value, in_build_options).map(Edit::Replace),
        OVERRIDES if is_path(&Override::decode(value).ok()?.name) => Some(Edit::Remove),
        _ => Some(Edit::Keep),
    });
    edited.ok_or_else(|| error!(INVALID_ARGUMENT, "the compile options are not a CompileOptionsProto"))
}

enum Edit {
    Keep,
    Remove,
    Replace(Vec<u8>),
}

/// Edits a message whose type we do not have. `decide` sees each field's tag, and its contents if it has a length.
fn edit(mut message: &[u8], decide: impl Fn(u32, &[u8]) -> Option<Edit>) -> Option<Vec<u8>> {
    let mut edited = Vec::new();
    while !message.is_empty() {
        let start = message;
        let (tag, wire_type) = decode_key(&mut message).ok()?;
        let mut contents = message;
        skip_field(wire_type, tag, &mut message, DecodeContext::default()).ok()?;
        let length = if wire_type == WireType::LengthDelimited { decode_varint(&mut contents).ok()? } else { 0 };
        match decide(tag, &contents[..length as usize])? {
            Edit::Keep => edited.extend(&start[..start.len() - message.len()]),
            Edit::Remove => {}
            Edit::Replace(contents) => encode(tag, &contents, &mut edited),
        }
    }
    Some(edited)
}
