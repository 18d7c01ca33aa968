//! Launching a program: its results exist here at once, and fill in as it runs.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;
use tpud_api::{
    error::{Result, fail},
    stream::{self, command::Kind},
};
use tpud_pjrt as sys;
use tpud_pjrt::borrow_array;

use super::{
    buffer::{self, Buffer},
    callbacks::Execution,
    device::Device,
    event::Event,
    executable::Program,
    give,
};
use crate::{process, remote::Pending};

impl Program {
    /// # Safety
    /// `call` must be as PJRT's header demands.
    unsafe fn execute(&self, call: &sys::PJRT_LoadedExecutable_Execute_Args) -> Result<()> {
        // SAFETY: it is null, or one that we have lent for good.
        let only: Option<&'static Device> = unsafe { call.execute_device.cast::<Device>().as_ref() };
        let devices = if only.is_some() { only.as_slice() } else { &self.devices };
        if devices.len() != call.num_devices || devices.is_empty() {
            fail!(INVALID_ARGUMENT, "the program runs on {} devices, not {}", devices.len(), call.num_devices);
        }
        // SAFETY: the caller gives options, and a list of arguments for each device.
        let (options, lists) = (unsafe { read_options(call.options) }, call.argument_lists.cast::<*const &Buffer>());
        // SAFETY: as above.
        let lists = unsafe { borrow_array(lists, devices.len()) };
        // SAFETY: each argument is a live buffer of ours, and references are laid out as handles are.
        let lists: Vec<_> = lists.iter().map(|&list| unsafe { borrow_array(list, call.num_args) }).collect();
        // SAFETY: the options have that many.
        let kept =
            unsafe { borrow_array(options.non_donatable_input_indices, options.num_non_donatable_input_indices) };
        // SAFETY: the callbacks last until the events are ready.
        let callbacks = unsafe { Execution::new(&options, devices.len()) };

        let (send_channels, recv_channels) = callbacks.as_ref().map(Execution::channels).unwrap_or_default();
        let command = stream::Execute {
            program: self.id,
            arguments: lists.iter().copied().flatten().map(|buffer| buffer.id).collect(),
            device: only.map(|device| device.place),
            non_donatable: kept.to_vec(),
            launch_id: options.launch_id,
            send_channels,
            recv_channels,
            row_major_callbacks: options.use_major_to_minor_data_layout_for_callbacks,
        };
        self.wait_for_room()?;
        self.consume(&lists, kept)?;
        let (id, event) = self.launch(command, devices.len(), callbacks)?;

        let mut ids = id + 1..;
        for (place, &device) in devices.iter().enumerate() {
            // SAFETY: there is a list of outputs for each device.
            let results = unsafe { *call.output_lists.wrapping_add(place) };
            for (number, ((form, output), id)) in
                self.outputs.iter().zip(&self.described.outputs).zip(&mut ids).enumerate()
            {
                let (form, memory) = (form.clone(), device.memory(&output.memory_kind));
                let (is_gone, ready) = (AtomicBool::new(false), event.clone().into());
                let buffer = Buffer { client: self.client, id, form, device, memory, is_gone, ready };
                // SAFETY: it has room for each output.
                unsafe { results.wrapping_add(number).write(give(Arc::new(buffer))) };
            }
            if !call.device_complete_events.is_null() {
                // SAFETY: it has room for each device.
                unsafe { call.device_complete_events.wrapping_add(place).write(give(event.clone())) };
            }
        }
        Ok(())
    }

    fn wait_for_room(&self) -> Result<()> {
        let remote = &self.client.remote;
        remote.wait_for_room()?;
        if !self.pace.has_room() {
            process::hold_back(async {
                self.pace.room().await;
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Marks the donated arguments as gone, as the driver process will find them. After an error none is.
    fn consume(&self, lists: &[&[&Buffer]], kept: &[i64]) -> Result<()> {
        let arguments = || lists.iter().copied().flatten();
        if self.is_deleted.load(Relaxed) {
            fail!(INVALID_ARGUMENT, "the program has been deleted");
        }
        if arguments().any(|buffer| buffer.is_gone.load(Relaxed)) {
            return Err(buffer::gone());
        }
        let parameters = self.described.donated.iter().filter(|&&parameter| !kept.contains(&(parameter as i64)));
        let donated: Vec<_> =
            parameters.flat_map(|&it| lists.iter().filter_map(move |list| list.get(it as usize))).collect();
        if donated.is_empty() {
            return Ok(());
        }
        let marked = donated.iter().filter(|buffer| !buffer.is_gone.swap(true, Relaxed)).count();
        let is_donated_twice = marked < donated.len();
        let is_also_read = arguments().filter(|buffer| buffer.is_gone.load(Relaxed)).count() > marked;
        if is_donated_twice || is_also_read {
            donated.iter().for_each(|buffer| buffer.is_gone.store(false, Relaxed));
            fail!(
                INVALID_ARGUMENT,
                "Attempt to donate a buffer which is used by the same call to Execute(), as in f(donate(a), a) or \
                 f(donate(a), donate(a)); pass a copy"
            );
        }
        Ok(())
    }

    /// Returns the command's id, and the event of its end.
    fn launch(
        &self,
        command: stream::Execute,
        devices: usize,
        callbacks: Option<Execution>,
    ) -> Result<(u64, Arc<Event>)> {
        let (remote, pace) = (&self.client.remote, self.pace.clone());
        let (id, event) = (remote.new_ids(1 + devices * self.outputs.len()), Arc::<Event>::default());
        let ending = match callbacks {
            Some(callbacks) => self.client.callbacks.expect(&remote.transport, id, callbacks, event.clone()),
            None => event.on_reply(),
        };
        let pending = Pending::new(move |reply| {
            pace.end();
            (ending.then)(reply);
        });
        self.pace.begin();
        let sent = remote.send(id, Some(Kind::Execute(command)), Bytes::new(), Some(pending));
        sent.inspect_err(|_| self.pace.end()).map(|()| (id, event))
    }
}

/// # Safety
/// `options` must be null, or as long as it says.
unsafe fn read_options(options: *const sys::PJRT_ExecuteOptions) -> sys::PJRT_ExecuteOptions {
    // It was the only way before there was a field for it.
    let mut ours =
        sys::PJRT_ExecuteOptions { use_major_to_minor_data_layout_for_callbacks: true, ..Default::default() };
    // SAFETY: it begins with its size.
    if let Some(&size) = unsafe { options.cast::<usize>().as_ref() } {
        // SAFETY: both have that many bytes.
        unsafe { (&raw mut ours).cast::<u8>().copy_from_nonoverlapping(options.cast(), size.min(size_of_val(&ours))) };
    }
    ours
}

serve! {
    PJRT_LoadedExecutable_Execute_Args(call, executable: Program) {
        // SAFETY: the caller keeps to the header.
        unsafe { executable.execute(call) }?
    }
}
