//! Standard output for results, and standard error for everything else.

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use itertools::Itertools;
use prost::{Message, Name};
use prost_reflect::{DescriptorPool, DynamicMessage};
use tonic::{Code, Status};
use tpud_api::{error::Reason, root_cause};
use tpud_client::ANSWER_DEADLINE;
use tpud_core::text;

use crate::blocking::Worker;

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

/// As [`note`], for a keeper. Its job may have filled the pipe, and must be ended all the same.
pub async fn note_without_blocking(message: String) {
    const PATIENCE: Duration = Duration::from_millis(200);
    static WRITER: Worker = Worker::new("tpud-notes");
    if let Ok(written) = WRITER.run(move || note(&message)) {
        // If this times out, the note is written once the pipe has room.
        let _ = tokio::time::timeout(PATIENCE, written).await;
    }
}

pub fn json<M: Message + Name>(message: &M) -> anyhow::Result<String> {
    Ok(serde_json::to_string_pretty(&as_json(message)?)?)
}

/// It serialises as proto3 JSON.
pub fn as_json<M: Message + Name>(message: &M) -> anyhow::Result<DynamicMessage> {
    let descriptor = DescriptorPool::decode(tpud_api::DESCRIPTORS)?.get_message_by_name(&M::full_name());
    Ok(DynamicMessage::decode(descriptor.expect("a public message"), &*message.encode_to_vec())?)
}

pub fn explain(error: &anyhow::Error) -> String {
    error.downcast_ref::<Status>().map_or_else(|| format!("{error:#}"), describe)
}

pub fn describe(status: &Status) -> String {
    if !tpud_api::is_broken_connection(status) {
        text::printable(status.message())
    } else if tpud_api::reason_of(status) == Some(Reason::DaemonSilent) {
        format!(
            "the daemon has not answered within {}; it may be stopped, or stuck on its disk",
            text::span(ANSWER_DEADLINE)
        )
    } else {
        format!("lost the daemon: {}", root_cause(status))
    }
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    note(&explain(error));
    match error.downcast_ref::<Status>().map(Status::code) {
        Some(Code::ResourceExhausted | Code::DeadlineExceeded) => TRY_LATER.into(),
        _ => ExitCode::FAILURE,
    }
}
