//! Compiled programs, as safe Rust.

use std::{ptr, sync::Arc};

use itertools::Itertools;
use tpud_api::{error::Result, v1::ArrayType};
use tpud_pjrt as sys;
use tpud_pjrt::Handle;

use super::{
    api::call, buffer::Buffer, callbacks::Callbacks, client::Client, event::Event, options, signature::Signature,
};

/// A TPU takes no more separate parameters than this.
const MOST_UNTUPLED_PARAMETERS: usize = 2000;

pub struct Executable {
    pub(super) client: Arc<Client>,
    pub(super) loaded: Handle,
    /// The same program as PJRT describes it, apart from any device.
    pub(super) executable: Handle,
    results: Vec<ArrayType>,
    /// `None` if the library does not say.
    pub signature: Option<Signature>,
}

// SAFETY: PJRT executables are thread-safe.
unsafe impl Send for Executable {}
// SAFETY: as above.
unsafe impl Sync for Executable {}

/// One run of a program.
#[derive(Default)]
pub struct Launch<'a> {
    /// The local device to run on, if not those that it was compiled for.
    pub device: Option<usize>,
    pub device_count: usize,
    /// Those of each device in turn.
    pub arguments: &'a [&'a Buffer],
    pub non_donatable: &'a [i64],
    pub id: i32,
    pub callbacks: Option<Arc<Callbacks>>,
}

impl Executable {
    /// With a replica on each of these local devices or, given none, for any one device.
    pub fn compile_replicated(
        client: &Arc<Client>,
        code: &[u8],
        parameters: usize,
        replicas: &[usize],
    ) -> Result<Self> {
        let device_id = |&ordinal: &usize| client.local_device(ordinal).description().map(|it| i64::from(it.id));
        let is_tupled = parameters > MOST_UNTUPLED_PARAMETERS && client.platform_name()? == "tpu";
        Self::compile(
            client,
            code,
            "mlir",
            &options::replicated(replicas.iter().map(device_id).try_collect()?, is_tupled),
        )
    }

    pub fn compile(client: &Arc<Client>, code: &[u8], format: &str, options: &[u8]) -> Result<Self> {
        let options = options::without_paths(options)?;
        let program = sys::PJRT_Program {
            code: code.as_ptr(),
            code_size: code.len(),
            format: format.as_ptr(),
            format_size: format.len(),
            ..Default::default()
        };
        let arguments = sys::PJRT_Client_Compile_Args {
            client: client.client,
            program: &program,
            compile_options: options.as_ptr(),
            compile_options_size: options.len(),
            ..Default::default()
        };
        // SAFETY: the program and options outlive the call, which only reads them.
        let loaded = unsafe { client.api.call(arguments) }?.executable;
        // SAFETY: it has just been given to us.
        unsafe { Self::new(client, loaded) }
    }

    /// Loads what [`Self::serialize`] has made. Empty options leave it with its own.
    pub fn deserialize(client: &Arc<Client>, serialized: &[u8], options: &[u8]) -> Result<Self> {
        let options = options::without_paths(options)?;
        let arguments = sys::PJRT_Executable_DeserializeAndLoad_Args {
            client: client.client,
            serialized_executable: serialized.as_ptr(),
            serialized_executable_size: serialized.len(),
            overridden_serialized_compile_options: if options.is_empty() { ptr::null() } else { options.as_ptr() },
            overridden_serialized_compile_options_size: options.len(),
            ..Default::default()
        };
        // SAFETY: the bytes and options outlive the call, which only reads them.
        let loaded = unsafe { client.api.call(arguments) }?.loaded_executable;
        // SAFETY: it has just been given to us.
        unsafe { Self::new(client, loaded) }
    }

    /// # Safety
    /// `loaded` must be a loaded executable of this client that is ours.
    unsafe fn new(client: &Arc<Client>, loaded: Handle) -> Result<Self> {
        // SAFETY: as the caller promised.
        let got = unsafe { call!(client.api, PJRT_LoadedExecutable_GetExecutable_Args { loaded_executable: loaded }) };
        let executable = got
            .inspect_err(|_| {
                // SAFETY: it is ours, and is not used again.
                let _ = unsafe { call!(client.api, PJRT_LoadedExecutable_Destroy_Args { executable: loaded }) };
            })?
            .executable;
        let mut this = Self { client: client.clone(), loaded, executable, results: Vec::new(), signature: None };
        this.results = this.result_types()?;
        this.signature = this.optimized().ok().and_then(|(format, code)| Signature::read(&format, &code));
        Ok(this)
    }

    pub fn results(&self) -> &[ArrayType] {
        &self.results
    }

    /// Starts it. The results are those of each device in turn, and there is an event for each device.
    pub fn launch(&self, launch: &Launch) -> Result<(Vec<Buffer>, Vec<Event>)> {
        let (api, num_devices, num_results) = (self.client.api, launch.device_count, self.results.len());
        let num_args = launch.arguments.len() / num_devices;
        let inputs = launch.arguments.iter().map(|argument| argument.buffer).collect_vec();
        let (mut outputs, mut events) =
            (vec![ptr::null_mut(); num_devices * num_results], vec![ptr::null_mut(); num_devices]);
        let first_output: *mut Handle = outputs.as_mut_ptr();
        let argument_lists = (0..num_devices).map(|device| inputs[device * num_args..].as_ptr()).collect_vec();
        let output_lists = (0..num_devices).map(|device| first_output.wrapping_add(device * num_results)).collect_vec();
        let options = sys::PJRT_ExecuteOptions {
            launch_id: launch.id,
            non_donatable_input_indices: launch.non_donatable.as_ptr(),
            num_non_donatable_input_indices: launch.non_donatable.len(),
            ..launch.callbacks.as_ref().map(|callbacks| callbacks.options(num_devices)).unwrap_or_default()
        };
        let arguments = sys::PJRT_LoadedExecutable_Execute_Args {
            executable: self.loaded,
            options: &options,
            argument_lists: argument_lists.as_ptr(),
            num_devices,
            num_args,
            output_lists: output_lists.as_ptr(),
            device_complete_events: events.as_mut_ptr(),
            execute_device: launch.device.map_or(ptr::null_mut(), |ordinal| self.client.addressable[ordinal]),
            ..Default::default()
        };
        // SAFETY: every list has the length that the library expects, and outlives the call. The callbacks are kept
        // below, for as long as the program runs.
        unsafe { api.call(arguments) }?;
        let results = outputs.into_iter().map(|buffer| Buffer { client: self.client.clone(), buffer }).collect();
        // SAFETY: the events are ours.
        let events =
            events.into_iter().map(|event| unsafe { Event::new(api, event) }.keeping(launch.callbacks.clone()));
        Ok((results, events.collect()))
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the executable any longer. If this fails, the process's exit frees it.
        let _ = unsafe { call!(self.client.api, PJRT_Executable_Destroy_Args { executable: self.executable }) };
        // SAFETY: as above.
        let _ = unsafe { call!(self.client.api, PJRT_LoadedExecutable_Destroy_Args { executable: self.loaded }) };
    }
}
