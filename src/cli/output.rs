//! Standard output for results, and standard error for everything else.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use itertools::Itertools;
use prost::{Message, Name};
use prost_reflect::{DescriptorPool, DynamicMessage};
use tonic::{Code, Status};

use crate::{
    api::{self, root_cause},
    text,
};

/// `EX_TEMPFAIL`: there is no room now, and trying later may work.
pub const TRY_LATER: u8 = 75;

/// Colour is kept only for a terminal that wants it.
pub fn print(text: &str) -> io::Result<()> {
    writeln!(anstream::stdout().lock(), "{}", text.trim_end())
}

/// A remark on standard error. The daemon's words and other users' may be in it.
pub fn note(message: &str) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr(), "tpud: {}", message.lines().map(text::printable).join("\n"));
}

pub fn json<M: Message + Name>(message: &M) -> anyhow::Result<String> {
    let descriptor = DescriptorPool::decode(api::DESCRIPTORS)?.get_message_by_name(&M::full_name());
    let dynamic = DynamicMessage::decode(descriptor.expect("a public message"), &*message.encode_to_vec())?;
    Ok(serde_json::to_string_pretty(&dynamic)?)
}

pub fn describe(status: &Status) -> String {
    match api::is_broken_connection(status) {
        true => format!("lost the daemon: {}. If it has credentials, give --identity", root_cause(status)),
        false => text::printable(status.message()),
    }
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    let status = error.downcast_ref::<Status>();
    note(&status.map_or_else(|| format!("{error:#}"), describe));
    match status.map(Status::code) {
        Some(Code::ResourceExhausted | Code::DeadlineExceeded) => TRY_LATER.into(),
        _ => ExitCode::FAILURE,
    }
}
