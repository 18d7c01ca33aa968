//! Compiled programs. One reply has all that JAX asks about every one.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;
use tpud_api::{
    LARGEST_PAYLOAD_BYTES,
    error::{Result, error, fail},
    stream::{self, command::Kind},
};
use tpud_pjrt as sys;
use tpud_pjrt::{Handle, borrow_array};

use super::{
    buffer::Form,
    client::Client,
    destroy,
    device::Device,
    give, handles,
    pace::Pace,
    parts, serialized, share,
    values::{Values, figures},
};
use crate::{process, remote::reply_of};

/// Both a `PJRT_LoadedExecutable` and its `PJRT_Executable`.
pub struct Program {
    pub client: &'static Client,
    pub id: u64,
    pub described: stream::Program,
    pub devices: Vec<&'static Device>,
    pub outputs: Vec<Arc<Form>>,
    pub pace: Arc<Pace>,
    pub is_deleted: AtomicBool,
    lists: Lists,
    layouts: OnceLock<(Vec<usize>, Vec<Bytes>)>,
    costs: OnceLock<Values>,
}

/// Of the outputs, as PJRT passes them.
#[derive(Default)]
struct Lists {
    element_types: Vec<i32>,
    ranks: Vec<usize>,
    dims: Vec<i64>,
    /// The addresses of the texts.
    memory_kinds: Vec<usize>,
    memory_kind_sizes: Vec<usize>,
}

impl Program {
    fn compile(client: &'static Client, code: &[u8], format: &[u8], options: &[u8]) -> Result<Handle> {
        if code.len() + options.len() > LARGEST_PAYLOAD_BYTES {
            fail!(
                RESOURCE_EXHAUSTED,
                "this program takes {} MiB, and the limit is 1 GiB; pass large arrays as arguments, not as constants",
                code.len() >> 20
            );
        }
        let (code, options) = (Bytes::copy_from_slice(code), Bytes::copy_from_slice(options));
        let command = Kind::Compile(stream::Compile { code, format: String::from_utf8_lossy(format).into(), options });
        let (remote, id) = (&client.remote, client.remote.new_ids(1));
        let reply = process::wait(remote.ask(id, command), || true).inspect_err(|_| remote.delete(id))?;
        let described = reply_of!(Program, reply)?;
        let device = |&place: &u32| client.devices.get(place as usize).copied();
        let devices: Option<_> = described.devices.iter().map(device).collect();
        let (mut outputs, mut lists) = (Vec::new(), Lists::default());
        for output in &described.outputs {
            let array = output.r#type.clone().unwrap_or_default();
            lists.element_types.push(array.element_type);
            lists.ranks.push(array.dims.len());
            lists.dims.extend(&array.dims);
            lists.memory_kinds.push(output.memory_kind.as_ptr().expose_provenance());
            lists.memory_kind_sizes.push(output.memory_kind.len());
            outputs.push(Arc::new(Form { bytes: array.byte_size()?, array, layout: output.layout.clone().into() }));
        }
        let devices = devices.ok_or_else(|| error!(INTERNAL, "the daemon's program is for an unknown device"))?;
        let (pace, is_deleted, layouts, costs) = Default::default();
        Ok(give(Arc::new(Self { client, id, described, devices, outputs, pace, is_deleted, lists, layouts, costs })))
    }

    pub fn output_layouts(&self) -> (*const Handle, usize) {
        let (addresses, _) = self.layouts.get_or_init(|| {
            let layouts: Vec<_> = self.outputs.iter().map(|form| self.client.layout_of(form)).collect();
            (layouts.iter().map(|layout| std::ptr::from_ref(layout).expose_provenance()).collect(), layouts)
        });
        (addresses.as_ptr().cast(), addresses.len())
    }

    fn costs(&self) -> Result<&Values> {
        if let Some(known) = self.costs.get() {
            return Ok(known);
        }
        let said = reply_of!(Values, self.client.remote.call(Kind::CostAnalysis(self.id))?)?;
        Ok(self.costs.get_or_init(|| Values::new(said.values)))
    }

    /// Given no room for the code, it only says how much that needs.
    ///
    /// # Safety
    /// `program` must have the room that it says.
    unsafe fn copy_optimized(&self, program: &mut sys::PJRT_Program) -> Result<()> {
        let stream::Program { optimized_code: code, optimized_format: format, .. } = &self.described;
        if format.is_empty() || (!program.code.is_null() && program.code_size < code.len()) {
            fail!(UNIMPLEMENTED, "the optimized program is not available");
        }
        if !program.code.is_null() {
            // SAFETY: as the caller promised.
            unsafe { program.code.cast_mut().copy_from_nonoverlapping(code.as_ptr(), code.len()) };
        }
        ((program.format, program.format_size), program.code_size) = (parts(format), code.len());
        Ok(())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.client.remote.delete(self.id);
    }
}

serve! {
    PJRT_Client_Compile_Args(call, client: Client, program: sys::PJRT_Program) {
        let given = [
            (program.code, program.code_size),
            (program.format, program.format_size),
            (call.compile_options, call.compile_options_size),
        ];
        // SAFETY: the caller has that many bytes of each.
        let [code, format, options] = given.map(|(bytes, size)| unsafe { borrow_array(bytes, size) });
        call.executable = Program::compile(client, code, format, options)?
    }
    PJRT_Executable_DeserializeAndLoad_Args(call, client: Client) {
        let given = [
            (call.serialized_executable, call.serialized_executable_size),
            (call.overridden_serialized_compile_options, call.overridden_serialized_compile_options_size),
        ];
        // SAFETY: the caller has that many bytes of each.
        let [code, options] = given.map(|(bytes, size)| unsafe { borrow_array(bytes, size) });
        call.loaded_executable = Program::compile(client, code, &[], options)?
    }
    PJRT_Executable_Serialize_Args(call, executable: Program) {
        let bytes = reply_of!(Serialized, executable.client.remote.call(Kind::Serialize(executable.id))?)?;
        (call.serialized_bytes, call.serialized_bytes_size, call.serialized_executable, call.serialized_executable_deleter) =
            serialized(bytes)
    }
    PJRT_Executable_GetCostAnalysis_Args(call, executable: Program) {
        (call.properties, call.num_properties) = executable.costs()?.parts()
    }
    PJRT_Executable_GetCompiledMemoryStats_Args(call, executable: Program) {
        let said = reply_of!(Values, executable.client.remote.call(Kind::MemoryAnalysis(executable.id))?)?;
        call.figures().into_iter().zip(figures(&said.values)).for_each(|(figure, said)| *figure = said.unwrap_or(0))
    }
    PJRT_Executable_OptimizedProgram_Args(call, executable: Program) {
        // SAFETY: the caller gives a program to fill in.
        let program = unsafe { &mut *call.program };
        // SAFETY: the caller keeps to the header.
        unsafe { executable.copy_optimized(program) }?
    }

    PJRT_Executable_Name_Args(call, executable: Program) {
        (call.executable_name, call.executable_name_size) = parts(&executable.described.name)
    }
    PJRT_Executable_NumReplicas_Args(call, executable: Program) { call.num_replicas = executable.described.replicas as usize }
    PJRT_Executable_NumPartitions_Args(call, executable: Program) {
        call.num_partitions = executable.described.partitions as usize
    }
    PJRT_Executable_NumOutputs_Args(call, executable: Program) { call.num_outputs = executable.outputs.len() }
    PJRT_Executable_SizeOfGeneratedCodeInBytes_Args(call, executable: Program) {
        call.size_in_bytes = executable.described.generated_code_bytes
    }
    PJRT_Executable_OutputElementTypes_Args(call, executable: Program) {
        (call.output_types, call.num_output_types) = parts(&executable.lists.element_types)
    }
    PJRT_Executable_OutputDimensions_Args(call, executable: Program) {
        ((call.dim_sizes, call.num_outputs), call.dims) = (parts(&executable.lists.ranks), executable.lists.dims.as_ptr())
    }
    PJRT_Executable_OutputMemoryKinds_Args(call, executable: Program) {
        if executable.lists.memory_kind_sizes.contains(&0) {
            fail!(UNIMPLEMENTED, "the server's library does not give the memory kinds of outputs");
        }
        call.memory_kinds = executable.lists.memory_kinds.as_ptr().cast();
        (call.memory_kind_sizes, call.num_outputs) = parts(&executable.lists.memory_kind_sizes)
    }
    PJRT_Executable_Fingerprint_Args(call, executable: Program) {
        (call.executable_fingerprint, call.executable_fingerprint_size) = parts(&executable.described.fingerprint)
    }
    PJRT_Executable_Destroy_Args(call) {
        // SAFETY: the caller gives it up.
        unsafe { destroy::<Program>(call.executable) }
    }

    PJRT_LoadedExecutable_GetExecutable_Args(call) {
        // SAFETY: it is one that we gave out.
        call.executable = give(unsafe { share::<Program>(call.loaded_executable) })
    }
    PJRT_LoadedExecutable_AddressableDevices_Args(call, executable: Program) {
        (call.addressable_devices, call.num_addressable_devices) = handles(&executable.devices)
    }
    PJRT_LoadedExecutable_GetDeviceAssignment_Args(call, executable: Program) {
        (
            call.serialized_bytes,
            call.serialized_bytes_size,
            call.serialized_device_assignment,
            call.serialized_device_assignment_deleter,
        ) = serialized(executable.described.device_assignment.clone())
    }
    PJRT_LoadedExecutable_Delete_Args(_, executable: Program) { executable.is_deleted.store(true, Relaxed) }
    PJRT_LoadedExecutable_IsDeleted_Args(call, executable: Program) { call.is_deleted = executable.is_deleted.load(Relaxed) }
    PJRT_LoadedExecutable_Destroy_Args(call) {
        // SAFETY: the caller gives it up.
        unsafe { destroy::<Program>(call.executable) }
    }
}
