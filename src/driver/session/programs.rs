//! A lease's programs. All that a caller says is checked here, before the library sees it.

use std::{io, sync::Arc};

use aws_lc_rs::digest::{SHA256, digest};
use itertools::Itertools;
use prost::Message;
use tpud_api::{
    array,
    error::{Error, Result, error, fail},
    v1::{self, argument::Source},
};
use tpud_core::text;

use super::{Session, buffers::Stored, refusals};
use crate::{
    backend::{Buffer, Event, Executable, Launch, Place},
    driver::lane::FarEnd,
    quota::Permit,
    resource::Resource,
};

const DEFAULT_INLINE_BYTES: u32 = 1024;
const MOST_INLINE_BYTES: usize = 1 << 20;

pub(super) struct Program {
    executable: Executable,
    parameters: Vec<v1::ArrayType>,
    replica_ordinals: Vec<i32>,
    _charge: Arc<Permit>,
}

impl Resource for Program {
    const TYPE: &'static str = "executable";

    fn describe(&self) -> String {
        let results = text::count(self.executable.results().len(), "result");
        format!("{} to {results}", text::count(self.parameters.len(), "parameter"))
    }
}

enum Argument {
    Stored(Arc<Stored>),
    Inline(Buffer),
}

impl Argument {
    fn buffer(&self) -> &Buffer {
        match self {
            Self::Stored(stored) => &stored.buffer,
            Self::Inline(buffer) => buffer,
        }
    }
}

/// A result that has yet to be computed.
struct Expected<'a> {
    array: &'a v1::ArrayType,
    ordinal: i32,
    room: Room,
}

/// What a result's memory is charged to.
enum Room {
    Own(Arc<Permit>),
    /// An argument, whose memory the result may take over.
    OfDonor(Arc<Stored>),
}

/// What a message is about, before the message.
fn about(what: impl std::fmt::Display) -> impl FnOnce(Error) -> Error {
    move |error| Error { message: format!("{what}: {}", error.message), ..error }
}

impl Session {
    pub fn compile(&self, request: &v1::CompileRequest) -> Result<v1::CompileResponse> {
        let handle = format!(
            "{}.{}",
            self.lease_id,
            base16ct::lower::encode_string(&digest(&SHA256, &request.encode_to_vec()).as_ref()[..16])
        );
        let known = self.resources.lookup::<Program>(&self.container, &handle);
        let cached = known.is_ok();
        let program = match known {
            Ok(program) => program,
            // If two compile it at once, the first is kept.
            Err(_) => self.resources.lookup_or_insert(&self.container, &handle, &Arc::new(self.compile_anew(request)?)),
        };
        Ok(v1::CompileResponse { executable: handle, results: program.executable.results().to_vec(), cached })
    }

    fn compile_anew(&self, request: &v1::CompileRequest) -> Result<Program> {
        if request.program.is_empty() {
            fail!(INVALID_ARGUMENT, "program is missing");
        }
        for (number, parameter) in request.parameters.iter().enumerate() {
            parameter.byte_size().map_err(about(format_args!("parameter {number}")))?;
        }
        if let Some(twice) = request.replica_ordinals.iter().duplicates().next() {
            fail!(INVALID_ARGUMENT, "replica_ordinals has {twice} twice");
        }
        let devices: Vec<_> =
            request.replica_ordinals.iter().map(|&it| self.device(it).map(|it| it.in_library)).try_collect()?;
        let _charge = self.charge(request.program.len())?;
        let compiled =
            Executable::compile_replicated(self.client()?, &request.program, request.parameters.len(), &devices);
        let executable = refusals::checked(compiled)?;
        let taken = executable.signature.as_ref().and_then(|signature| signature.parameters.as_deref());
        if let Some(taken) = taken.filter(|&taken| taken != request.parameters) {
            let [taken, given] = [taken, &request.parameters].map(|arrays| arrays.iter().join(", "));
            fail!(INVALID_ARGUMENT, "the program takes ({taken}), but parameters has ({given})");
        }
        let (parameters, replica_ordinals) = (request.parameters.clone(), request.replica_ordinals.clone());
        Ok(Program { executable, parameters, replica_ordinals, _charge })
    }

    pub fn execute(&self, request: &v1::ExecuteRequest, lane: &mut FarEnd) -> io::Result<()> {
        let reply = self.replies.find_or_begin(&request.request_id);
        let outcome = reply.outcome.get_or_init(|| self.run(request));
        let sent = lane.answer(outcome.as_ref().map(Message::encode_to_vec).map_err(Error::clone));
        if sent.is_err() && request.request_id.is_empty() {
            reply.disown();
        }
        self.delete(&reply.orphans());
        sent
    }

    fn run(&self, request: &v1::ExecuteRequest) -> Result<v1::ExecuteResponse> {
        self.delete(&request.delete);
        let program = self.resources.lookup::<Program>(&self.container, &request.executable);
        let program = program
            .map_err(|_| error!(NOT_FOUND, "this lease has no executable {}", text::quoted(&request.executable)))?;
        let (ordinals, device) = match &program.replica_ordinals[..] {
            [] => (&[request.ordinal][..], Some(self.device(request.ordinal)?.in_library)),
            replicas if request.ordinal == 0 => (replicas, None),
            _ => fail!(INVALID_ARGUMENT, "a replicated program runs where it was compiled to; leave ordinal out"),
        };
        let (each, given) = (program.parameters.len(), request.arguments.len());
        if given != each * ordinals.len() {
            let replicas =
                if device.is_some() { String::new() } else { format!(" for each of {} replicas", ordinals.len()) };
            fail!(INVALID_ARGUMENT, "the program takes {}{replicas}, but got {given}", text::count(each, "argument"));
        }

        let wanted = ordinals.iter().cartesian_product(&program.parameters);
        let arguments =
            request.arguments.iter().zip(wanted).enumerate().map(|(number, (given, (&ordinal, parameter)))| {
                self.argument(given, parameter, ordinal).map_err(about(format_args!("argument {number}")))
            });
        let arguments: Vec<_> = arguments.try_collect()?;
        let expected = self.expected_results(&program, ordinals, &arguments)?;

        let buffers = arguments.iter().map(Argument::buffer).collect_vec();
        let launch = Launch { device, device_count: ordinals.len(), arguments: &buffers, ..Launch::default() };
        let outputs = program.executable.launch(&launch).and_then(|(outputs, events)| {
            // All are awaited, even after a failure.
            events.into_iter().map(Event::wait).fold(Ok(()), Result::and).map(|()| outputs)
        });
        // Also after a failure, which may have consumed them.
        let donated = request.arguments.iter().zip(buffers).filter_map(|(argument, buffer)| match &argument.source {
            Some(Source::Handle(handle)) if buffer.is_donated() => Some(handle.clone()),
            _ => None,
        });
        let donated = donated.collect_vec();
        self.delete(&donated);

        let inline_bytes = request.inline_bytes.unwrap_or(DEFAULT_INLINE_BYTES) as usize;
        Ok(v1::ExecuteResponse { results: self.keep_results(outputs?, expected, inline_bytes)?, donated })
    }

    /// Those of each replica in turn. It fails if the lease has no room for them.
    fn expected_results<'a>(
        &self,
        program: &'a Program,
        ordinals: &[i32],
        arguments: &[Argument],
    ) -> Result<Vec<Expected<'a>>> {
        let donors = program.executable.signature.as_ref().map(|signature| &signature.donors);
        let mut expected = Vec::new();
        for (replica, &ordinal) in ordinals.iter().enumerate() {
            let own_arguments = &arguments[replica * program.parameters.len()..];
            for (number, array) in program.executable.results().iter().enumerate() {
                let room = match donors.and_then(|donors| own_arguments.get(*donors.get(&number)?)) {
                    Some(Argument::Stored(donor)) => Room::OfDonor(donor.clone()),
                    _ => Room::Own(self.charge(array.byte_size()?)?),
                };
                expected.push(Expected { array, ordinal, room });
            }
        }
        Ok(expected)
    }

    /// Those of at most `inline_bytes` come with their data.
    fn keep_results(
        &self,
        outputs: Vec<Buffer>,
        expected: Vec<Expected>,
        inline_bytes: usize,
    ) -> Result<Vec<v1::Buffer>> {
        let (mut results, mut left_for_data) = (Vec::new(), MOST_INLINE_BYTES);
        for (buffer, Expected { array, ordinal, room }) in outputs.into_iter().zip(expected) {
            let bytes = array.byte_size()?;
            let charge = match room {
                Room::Own(charge) => charge,
                Room::OfDonor(donor) if donor.buffer.is_donated() => donor.charge.clone(),
                Room::OfDonor(_) => self.charge(bytes)?,
            };
            let mut data = None;
            if bytes <= inline_bytes.min(left_for_data) {
                left_for_data -= bytes;
                buffer.read_into(array.dims.len(), data.insert(vec![0; bytes]))?;
            }
            results.push((Stored { buffer, array: array.clone(), ordinal, charge }, data));
        }
        // Only now, so that a failure leaves none of them behind.
        results.into_iter().map(|(stored, data)| self.store(stored, data)).collect()
    }

    fn argument(&self, given: &v1::Argument, parameter: &v1::ArrayType, ordinal: i32) -> Result<Argument> {
        let check = |array: &v1::ArrayType| match array == parameter {
            true => Ok(()),
            false => Err(error!(INVALID_ARGUMENT, "it is {array}, but the program takes {parameter}")),
        };
        match &given.source {
            Some(Source::Handle(handle)) => {
                let stored = self.buffer(handle)?;
                if stored.ordinal != ordinal {
                    fail!(INVALID_ARGUMENT, "it is on ordinal {}, but is needed on ordinal {ordinal}", stored.ordinal);
                }
                check(&stored.array).map(|()| Argument::Stored(stored))
            }
            Some(Source::Data(data)) => {
                check(array::required(given.r#type.as_ref())?.0)?;
                let place = Place::Device(self.device(ordinal)?.in_library);
                Buffer::copied(self.client()?, place, parameter, data).map(Argument::Inline)
            }
            None => fail!(INVALID_ARGUMENT, "give a handle or data"),
        }
    }
}
