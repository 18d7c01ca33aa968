//! The command line. Each command has a file.

mod acquire;
mod arguments;
mod cancel;
mod cordon;
mod credentials;
mod doctor;
mod environment;
mod fit;
mod history;
mod job_log;
mod leases;
mod logs;
mod manuals;
mod output;
mod platforms;
mod probe;
mod progress;
mod release;
mod render;
mod renew;
mod requeue;
mod revoke;
mod run;
mod serve;
mod session;
mod slurm;
mod status;
mod top;
mod topology;
mod unguard;
mod usage;

use std::{env, io, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};

use self::session::Options;
use crate::{daemon::Config, driver};

/// Leases TPU chips, and answers questions about them
#[derive(Parser)]
#[command(name = "tpud", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

// Each command is described only if it is asked for, which saves memory in every waiting job.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run the daemon
    Serve(Box<Config>),
    /// Wait for chips, run a command on them, and give them back when it ends
    Run(run::Arguments),
    /// Print the output of a job that was started with --detach
    Logs(logs::Arguments),
    /// End your jobs, running or waiting
    Cancel(cancel::Arguments),
    /// Show every chip's state, and the queue
    Status,
    /// Show the same, live
    Top,
    /// Draw the slice's chips by host
    Topology(topology::Arguments),
    /// List the platforms, or one platform's devices
    Platforms(platforms::Arguments),
    /// List leases and waiters, or show one
    Leases(leases::Arguments),
    /// List the leases that have ended, and what became of their jobs
    History(history::Arguments),
    /// Show how much chip-time each user has had
    Usage(usage::Arguments),
    /// Say whether chips could be had now, and if not, why
    Fit(arguments::Demand),
    /// Lease chips
    Acquire(acquire::Arguments),
    /// Give a lease its full time again
    Renew(renew::Arguments),
    /// End a lease
    Release(arguments::Held),
    /// End anyone's lease, after a notice (admins)
    Revoke(revoke::Arguments),
    /// Keep chips from being granted (admins)
    Cordon(cordon::Arguments),
    /// Let cordoned chips be granted again (admins)
    Uncordon(cordon::Targets),
    /// Have the library measure the topology again (admins)
    Probe(probe::Arguments),
    /// Give the chips' device nodes the permissions that they had before `serve --enforce` (root)
    Unguard(unguard::Arguments),
    /// Find what keeps this host's chips from working, with or without a daemon
    Doctor(doctor::Arguments),
    /// Serve as Slurm's Prolog, TaskProlog and Epilog. Run by hand, it prints the lines for slurm.conf and gres.conf
    SlurmHook(slurm::Arguments),
    /// Write the man pages and shell completions
    Manuals(manuals::Arguments),
    /// Make the certificates and tokens for serving beyond loopback
    Credentials(credentials::Arguments),
    /// For the service, as root: gives its user the nodes if it is to guard them, and otherwise unguards them
    #[command(hide = true)]
    PrepareNodes(Box<Config>),
    #[command(name = driver::SUBCOMMAND, hide = true)]
    Driver { sandbox: Option<driver::Sandbox> },
}

pub fn main() -> ExitCode {
    let Cli { command, options } = Cli::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() && acquire::may_be_evaluated(env::args_os()) {
            acquire::stop_the_shell();
        }
        error.exit()
    });
    let succeed = |()| ExitCode::SUCCESS;
    let outcome = match command {
        Command::Serve(config) => serve::run(*config),
        Command::Driver { sandbox } => driver::main(sandbox).map(succeed),
        Command::Credentials(arguments) => credentials::run(arguments).map(succeed),
        Command::Manuals(arguments) => manuals::run(Cli::command(), arguments).map(succeed),
        Command::Run(arguments) => run::run(&options, arguments),
        Command::Doctor(arguments) => doctor::run(&options, arguments),
        Command::Logs(arguments) => logs::run(arguments).map(succeed),
        Command::SlurmHook(arguments) => slurm::run(&options, arguments),
        Command::Unguard(arguments) => unguard::run(arguments).map(succeed),
        Command::PrepareNodes(config) => unguard::prepare(*config).map(succeed),
        Command::Cancel(arguments) => options.run(async |session| cancel::run(session, arguments).await),
        Command::History(arguments) => options.run(async |session| history::run(session, arguments).await),
        Command::Usage(arguments) => session::block_on(usage::run(options, arguments)).flatten(),
        Command::Top => session::block_on(top::run(options)).flatten(),
        Command::Probe(arguments) => options.run(async |session| probe::run(session, arguments).await),
        Command::Status => session::block_on(status::run(options)).flatten(),
        Command::Topology(arguments) => options.run(async |session| topology::run(session, arguments).await),
        Command::Platforms(arguments) => options.run(async |session| platforms::run(session, arguments).await),
        Command::Leases(arguments) => options.run(async |session| leases::run(session, arguments).await),
        Command::Fit(demand) => options.run(async |session| fit::run(session, demand).await),
        Command::Acquire(arguments) => acquire::run(options, arguments),
        Command::Renew(arguments) => options.run(async |session| renew::run(session, arguments).await),
        Command::Release(held) => options.run(async |session| release::run(session, held).await),
        Command::Revoke(arguments) => options.run(async |session| revoke::run(session, arguments).await),
        Command::Cordon(arguments) => options.run(async |session| cordon::cordon(session, arguments).await),
        Command::Uncordon(targets) => options.run(async |session| cordon::uncordon(session, targets).await),
    };
    outcome.unwrap_or_else(|error| match error.downcast_ref::<io::Error>() {
        // Whoever was reading, such as `head`, has seen enough.
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        _ => output::report(&error),
    })
}
