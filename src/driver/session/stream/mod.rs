//! Carries out the plugin's commands in order, without waiting for the devices.
//!
//! The thread that reads a command also runs it, so a device that is behind holds the client back through its pipe.
//! Nothing is checked that the library checks itself: at worst a client ends its own driver process.

mod callbacks;
mod outbox;
mod table;
mod throttle;

use std::{io, sync::Arc, thread};

pub use callbacks::CallbackRelay;
use itertools::Itertools;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tpud_api::{
    array,
    error::{Error, Result, error, fail},
    stream::{self, Command, NamedValue, PipeKind, Values, command, named_value::Value, reply},
    v1::ArrayType,
};

use self::{outbox::Outbox, table::Table, throttle::Throttle};
use super::{Session, refusals};
use crate::{
    backend::{Buffer, Callbacks, Client, Executable, Launch, Memory, Place, Staging},
    driver::{STACK_BYTES, lane::FarEnd},
    quota::Permit,
};

/// Beyond two of them, downloads wait while this much of them has yet to be sent.
const DOWNLOADING_BYTES: usize = 256 << 20;

struct Program {
    executable: Executable,
    device_count: usize,
    result_bytes: Vec<usize>,
    _charge: Arc<Permit>,
}

/// `None` while it is being compiled, so that it can be deleted meanwhile.
type Programs = Mutex<FxHashMap<u64, Option<Arc<Program>>>>;

/// An array of which only a part has arrived.
struct Upload {
    array: ArrayType,
    memory: Memory,
    data: Staging,
    filled: usize,
}

/// What every thread of the stream needs.
#[derive(Clone, Copy)]
struct Shared<'a> {
    session: &'a Session,
    client: &'a Arc<Client>,
    /// The library's own, for each of the lease's devices.
    ordinals: &'a [usize],
    programs: &'a Programs,
    outbox: &'a Arc<Outbox>,
}

struct Executor<'scope, 'env> {
    shared: Shared<'env>,
    threads: &'scope thread::Scope<'scope, 'env>,
    memories: Vec<Memory>,
    buffers: Table<'env>,
    uploads: FxHashMap<u64, Upload>,
    /// Made since the last launch, which most likely keeps them in memory until it has run.
    fresh_bytes: usize,
    running: Arc<Throttle>,
    downloading: Arc<Throttle>,
}

impl Session {
    /// Serves one pipe until its lane closes.
    pub fn attach(&self, pipe: PipeKind, lane: &mut FarEnd) -> io::Result<()> {
        if pipe == PipeKind::Callbacks {
            return self.callbacks.serve(lane);
        }
        let outbox = Outbox::new(lane.socket()?);
        thread::scope(|threads| {
            threads.spawn(|| outbox.write_until_closed());
            let outcome = self.serve_commands(lane, &outbox);
            outbox.reply(0, outcome.map(|()| None));
            outbox.close();
        });
        Ok(())
    }

    fn serve_commands(&self, lane: &mut FarEnd, outbox: &Arc<Outbox>) -> Result<()> {
        let ordinals: Vec<_> =
            (0..self.device_count as i32).map(|it| self.device(it).map(|device| device.in_library)).try_collect()?;
        let programs = Programs::default();
        let shared = Shared { session: self, client: self.client()?, ordinals: &ordinals, programs: &programs, outbox };
        thread::scope(|threads| {
            let mut executor = Executor {
                shared,
                threads,
                memories: Vec::new(),
                buffers: Table::new(self)?,
                uploads: FxHashMap::default(),
                fresh_bytes: 0,
                running: Throttle::new(self.memory.limit / 4),
                downloading: Throttle::new(DOWNLOADING_BYTES),
            };
            loop {
                let command: Command = lane.next_message().map_err(malformed)?;
                outbox.expect_more(lane.has_more());
                executor.carry_out(command, lane)?;
                outbox.expect_more(lane.has_more());
            }
        })
    }
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(INVALID_ARGUMENT, "the stream is malformed: {cause}")
}

fn figures(figures: Vec<Option<i64>>) -> reply::Kind {
    let value = |figure: Option<i64>| NamedValue { name: String::new(), value: figure.map(Value::Integer) };
    reply::Kind::Values(Values { values: figures.into_iter().map(value).collect() })
}

impl<'scope, 'env> Executor<'scope, 'env> {
    /// An error ends the stream. What is merely a failure of the command is answered, or kept with its buffers.
    fn carry_out(&mut self, command: Command, lane: &mut FarEnd) -> Result<()> {
        use command::Kind::*;
        let (Command { id, deletes, data_bytes, kind }, shared) = (command, self.shared);
        self.delete(&deletes);
        let answer = |outcome: Result<reply::Kind>| shared.outbox.reply(id, outcome.map(Some));
        match kind {
            Some(Hello(_)) => answer(shared.client.greeting(shared.ordinals).map(|(greeting, memories)| {
                self.memories = memories;
                reply::Kind::Greeting(greeting)
            })),
            Some(Upload(upload)) => {
                self.begin_upload(id, upload);
                return self.continue_upload(id, data_bytes as usize, lane);
            }
            None if data_bytes > 0 => return self.continue_upload(id, data_bytes as usize, lane),
            Some(Copy(copy)) => self.copy(id, copy),
            Some(Execute(execute)) => self.execute(id, &execute)?,
            Some(Download(download)) => self.download(id, &download).unwrap_or_else(|error| answer(Err(error))),
            Some(AwaitBuffer(buffer)) => match self.buffers.get(buffer).and_then(Buffer::ready) {
                Ok(event) => {
                    let outbox = shared.outbox.clone();
                    event.on_ready(move |outcome| outbox.reply(id, outcome.map(|()| None)));
                }
                Err(error) => answer(Err(error)),
            },
            Some(Compile(compile)) => {
                shared.programs.lock().insert(id, None);
                self.answer_aside(id, move || shared.compile(id, &compile));
            }
            Some(Serialize(program)) => {
                let program = shared.program(program)?;
                self.answer_aside(id, move || Ok(reply::Kind::Serialized(program.executable.serialize()?.into())));
            }
            Some(CostAnalysis(program)) => {
                let values = shared.program(program)?.executable.cost_analysis();
                answer(values.map(|values| reply::Kind::Values(Values { values })));
            }
            Some(MemoryAnalysis(program)) => answer(shared.program(program)?.executable.memory_figures().map(figures)),
            Some(MemoryStats(device)) => {
                answer(shared.client.local_device(shared.ordinal(device)?).memory_figures().map(figures));
            }
            Some(DefaultLayout(array)) => {
                answer(shared.client.default_layout(&array).map(|layout| reply::Kind::Serialized(layout.into())));
            }
            None if id == 0 => {}
            None => answer(Err(error!(UNIMPLEMENTED, "the daemon is too old for this call; have an admin upgrade it"))),
        }
        Ok(())
    }

    /// For what takes long, and concerns no buffer.
    fn answer_aside(&self, id: u64, work: impl FnOnce() -> Result<reply::Kind> + Send + 'scope) {
        let outbox = self.shared.outbox;
        let thread = thread::Builder::new().stack_size(STACK_BYTES);
        if let Err(cause) = thread.spawn_scoped(self.threads, move || outbox.reply(id, work().map(Some))) {
            outbox.reply(id, Err(error!(RESOURCE_EXHAUSTED, "the driver process cannot start a thread: {cause}")));
        }
    }

    fn delete(&mut self, ids: &[u64]) {
        for &id in ids {
            if !self.buffers.remove(id) {
                self.shared.programs.lock().remove(&id);
            } else if !self.uploads.is_empty() {
                self.uploads.remove(&id);
            }
        }
        self.buffers.settle();
    }

    fn memory(&self, place: u32) -> Result<Memory> {
        self.memories.get(place as usize).copied().ok_or_else(|| error!(NOT_FOUND, "this lease has no memory {place}"))
    }

    fn begin_upload(&mut self, id: u64, upload: stream::Upload) {
        let mut begin = || {
            let ((array, bytes), memory) = (array::required(upload.r#type.as_ref())?, self.memory(upload.memory)?);
            self.buffers.reserve(&[bytes], 1, 0)?;
            Ok(Upload { array: array.clone(), memory, data: Staging::new(bytes)?, filled: 0 })
        };
        match begin() {
            Ok(upload) => {
                self.buffers.insert(id, upload.data.len(), Err(Arc::new(malformed("an upload is unfinished"))));
                self.uploads.insert(id, upload);
            }
            Err(error) => self.buffers.insert(id, 0, Err(Arc::new(error))),
        }
    }

    fn continue_upload(&mut self, id: u64, bytes: usize, lane: &mut FarEnd) -> Result<()> {
        // It has failed already.
        let Some(mut upload) = self.uploads.remove(&id) else { return lane.skip(bytes).map_err(malformed) };
        let piece = upload.data.get_mut(upload.filled..upload.filled + bytes);
        lane.fill(piece.ok_or_else(|| malformed("an upload is too long"))?).map_err(malformed)?;
        upload.filled += bytes;
        if upload.filled < upload.data.len() {
            self.uploads.insert(id, upload);
        } else {
            let buffer = Buffer::adopting(self.shared.client, Place::Memory(upload.memory), &upload.array, upload.data);
            self.buffers.insert(id, upload.filled, buffer.map_err(Arc::new));
            self.fresh_bytes += upload.filled;
        }
        Ok(())
    }

    fn copy(&mut self, id: u64, stream::Copy { buffer, memory }: stream::Copy) {
        let bytes = self.buffers.bytes_of(buffer);
        let copied =
            self.buffers.reserve(&[bytes], 1, 0).and_then(|()| self.buffers.get(buffer)?.copy_to(self.memory(memory)?));
        self.buffers.insert(id, if copied.is_ok() { bytes } else { 0 }, copied.map_err(Arc::new));
        self.fresh_bytes += bytes;
    }

    fn download(&self, id: u64, download: &stream::Download) -> Result<()> {
        let (buffer, bytes) = (self.buffers.get(download.buffer)?, self.buffers.bytes_of(download.buffer));
        if download.bytes != bytes as u64 {
            fail!(INVALID_ARGUMENT, "the buffer has {bytes} bytes, not {}", download.bytes);
        }
        let (pass, outbox) = (self.downloading.admit(bytes), self.shared.outbox.clone());
        buffer.read_later(&download.minor_to_major, Staging::new(bytes)?, move |outcome| match outcome {
            Ok(data) => outbox.download(id, data, pass),
            Err(error) => outbox.reply(id, Err(refusals::explained(error))),
        });
        Ok(())
    }

    fn execute(&mut self, id: u64, execute: &stream::Execute) -> Result<()> {
        let program = self.shared.program(execute.program)?;
        let device = execute.device.map(|device| self.shared.ordinal(device)).transpose()?;
        let device_count = if device.is_some() { 1 } else { program.device_count };
        if device_count == 0 || !execute.arguments.len().is_multiple_of(device_count) {
            return Err(malformed("the arguments do not divide among the devices"));
        }
        let donatable = program.executable.signature.iter().flat_map(|signature| &signature.donated);
        let donatable =
            donatable.filter(|&&parameter| !execute.non_donatable.contains(&(parameter as i64))).collect_vec();
        let lists = execute.arguments.chunks((execute.arguments.len() / device_count).max(1));
        let donated = lists.flat_map(|list| donatable.iter().filter_map(|&&it| list.get(it).copied())).collect_vec();

        let launch = Launch { device, device_count, ..Launch::default() };
        let launched = self.launch(id, execute, &program, launch, &donated);
        donated.into_iter().for_each(|buffer| _ = self.buffers.remove(buffer));
        let results = (1..).map(|number| id.wrapping_add(number));
        match launched.map_err(refusals::explained) {
            Ok(buffers) => {
                for (id, buffer, &bytes) in itertools::izip!(results, buffers, program.result_bytes.iter().cycle()) {
                    self.buffers.insert(id, bytes, Ok(buffer));
                }
            }
            Err(error) => {
                let failure = Arc::new(error.clone());
                let results = results.take(device_count * program.result_bytes.len());
                results.for_each(|id| self.buffers.insert(id, 0, Err(failure.clone())));
                self.shared.outbox.reply(id, Err(error));
            }
        }
        self.buffers.settle();
        Ok(())
    }

    fn launch(
        &mut self,
        id: u64,
        execute: &stream::Execute,
        program: &Program,
        on: Launch,
        donated: &[u64],
    ) -> Result<Vec<Buffer>> {
        let Shared { session, client, outbox, .. } = self.shared;
        let freed = donated.iter().map(|&buffer| self.buffers.bytes_of(buffer)).sum();
        let reserved = self.buffers.reserve(&program.result_bytes, on.device_count, freed);
        // The failure of an argument came first, and is the one to report.
        let arguments: Vec<_> = execute.arguments.iter().map(|&buffer| self.buffers.get(buffer)).try_collect()?;
        reserved?;
        let pass = self.running.admit(self.buffers.reserved() + std::mem::take(&mut self.fresh_bytes));
        let channels = [&execute.send_channels[..], &execute.recv_channels[..]];
        let callbacks = channels.iter().any(|channels| !channels.is_empty()).then(|| {
            let host = session.callbacks.host_of(id);
            Arc::new(Callbacks::new(client, host, on.device_count, channels, execute.row_major_callbacks))
        });
        let launch = Launch {
            arguments: &arguments,
            non_donatable: &execute.non_donatable,
            id: execute.launch_id,
            callbacks,
            ..on
        };
        let (buffers, events) = program.executable.launch(&launch)?;
        let completion = outbox.completion(id, pass);
        for (event, completion) in events.into_iter().zip(std::iter::repeat_n(completion, on.device_count)) {
            event.on_ready(move |outcome| completion.note(outcome.map_err(refusals::explained)));
        }
        Ok(buffers)
    }
}

impl Shared<'_> {
    fn ordinal(self, device: u32) -> Result<usize> {
        self.ordinals
            .get(device as usize)
            .copied()
            .ok_or_else(|| malformed(format_args!("there is no device {device}")))
    }

    fn program(self, id: u64) -> Result<Arc<Program>> {
        self.programs
            .lock()
            .get(&id)
            .cloned()
            .flatten()
            .ok_or_else(|| malformed(format_args!("there is no program {id}")))
    }

    fn compile(self, id: u64, stream::Compile { code, format, options }: &stream::Compile) -> Result<reply::Kind> {
        let _charge = self.session.charge(code.len())?;
        let executable = refusals::checked(match format.as_str() {
            "" => Executable::deserialize(self.client, code, options),
            _ => Executable::compile(self.client, code, format, options),
        })?;
        let described = executable.describe(self.ordinals)?;
        let result_bytes = executable.results().iter().map(ArrayType::byte_size).try_collect()?;
        let program = Program { executable, device_count: described.devices.len(), result_bytes, _charge };
        if let Some(place) = self.programs.lock().get_mut(&id) {
            *place = Some(Arc::new(program));
        }
        Ok(reply::Kind::Program(described))
    }
}
