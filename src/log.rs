//! The daemon's log. A thread of its own writes it, so that a standard error which nobody reads costs only lines.

use std::{
    io::{self, BufWriter, IsTerminal, Write},
    sync::OnceLock,
};

use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

/// More than a busy daemon logs in a fifth of a second.
const MOST_UNWRITTEN_LINES: usize = 4096;

static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn dropped_lines() -> usize {
    DROPPED.get().map_or(0, ErrorCounter::dropped_lines)
}

/// Dropping the guard writes what is left.
pub fn start(format: LogFormat) -> WorkerGuard {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(MOST_UNWRITTEN_LINES).thread_name("tpud-log");
    let (writer, guard) = builder.finish(Output { stderr: BufWriter::new(io::stderr()), admitted: 0 });
    DROPPED.get_or_init(|| writer.error_counter());

    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(writer)
        .with_target(false)
        .log_internal_errors(false);
    let wants_colour = anstream::AutoStream::choice(&io::stderr()) != anstream::ColorChoice::Never;
    match format {
        LogFormat::Json => logs.json().flatten_event(true).init(),
        LogFormat::Text => logs.with_ansi(wants_colour && io::stderr().is_terminal()).init(),
    }
    guard
}

struct Output {
    stderr: BufWriter<io::Stderr>,
    /// The dropped lines that the log has told of.
    admitted: usize,
}

impl Write for Output {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.stderr.write(line)
    }

    /// Called whenever the thread has caught up.
    fn flush(&mut self) -> io::Result<()> {
        let lines = dropped_lines() - self.admitted;
        if lines > 0 {
            self.admitted += lines;
            tracing::warn!(lines, "log lines were dropped, since standard error was not being read");
        }
        self.stderr.flush()
    }
}
