//! `tpud run` until its job starts.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use anyhow::bail;
use nix::sys::signal::Signal;
use tonic::{Code, Status};
use tpud_api::v1;
use tpud_client::{Client, JobEnd, LeaseGuard};

use super::{Arguments, Circumstances, container, launcher, nested, rank};
use crate::{
    beacon::Beacon,
    cli::{
        arguments::{FOR_EVER, duration},
        output,
        progress::{self, Progress},
        requeue::{self, JOB_LABEL},
        session::Options,
    },
    job::{EarlierLeases, Front},
};

/// Ctrl-C must not wait long for a daemon that is not answering.
const CANCEL_PATIENCE: Duration = Duration::from_secs(1);

fn never_started(why: &str) -> JobEnd {
    JobEnd { is_gone: true, failure: Some(format!("it was {why} before it started")) }
}

pub struct Held {
    pub client: Client,
    pub guard: LeaseGuard,
    pub lease: v1::Lease,
    pub progress: Progress,
    pub beacon: Option<Beacon>,
}

pub enum Turn {
    Granted(Box<Held>),
    /// There is no job to run, and this is how to exit.
    Over(ExitStatus),
}

pub async fn for_chips(
    options: &Options,
    arguments: &Arguments,
    circumstances: &Circumstances,
    front: &Front,
) -> anyhow::Result<Turn> {
    let called_off = async {
        let signal = tokio::select! {
            () = front.died() => Signal::SIGKILL,
            signal = front.interrupted() => signal?,
        };
        Ok(Turn::Over(ExitStatus::from_raw(signal as i32)))
    };
    tokio::pin!(called_off);
    let (client, beacon) = tokio::select! {
        over = &mut called_off => return over,
        connected = connect(options, arguments, circumstances) => connected?,
    };
    let beacon_port = beacon.as_ref().map_or(Ok(0), Beacon::port)?.into();

    let mut progress = Progress::new(client.clone());
    progress.names_others = circumstances.background.is_none();
    let mut request = v1::HoldRequest { beacon_port, ..arguments.hold_request() };
    if let Some(earlier) = circumstances.earlier {
        request.labels.insert(JOB_LABEL.to_owned(), earlier.first.to_string());
        request.wait = duration(Some(FOR_EVER));
    }
    loop {
        let mut guard = client.hold(request.clone());
        let get_chips = async {
            let lease = progress.until(&mut guard, |_| true).await?;
            if let Some(background) = &circumstances.background {
                background.accepted(lease.id.parse()?, circumstances.earlier.map(|earlier| earlier.first))?;
            }
            if let Some(earlier) = circumstances.earlier
                && cancel_if_cancelled(options, earlier, &lease).await
            {
                bail!("the job was cancelled as it went back into the queue");
            }
            if lease.state() == v1::LeaseState::Active {
                return Ok(lease);
            }
            anyhow::Ok(progress.until_granted(&mut guard).await?)
        };
        let granted = tokio::select! {
            biased;
            over = &mut called_off => {
                // A daemon that does not hear ends the lease by itself.
                let _ = tokio::time::timeout(CANCEL_PATIENCE, guard.finish(never_started("interrupted"))).await;
                return over;
            }
            granted = get_chips => granted,
        };
        let lease = match granted {
            Err(error) if error.downcast_ref().map(Status::code) == Some(Code::AlreadyExists) => {
                output::note(&output::explain(&error));
                return Ok(Turn::Over(ExitStatus::default()));
            }
            granted => granted?,
        };
        if !front.is_stopped() || arguments.gang.is_some() {
            return Ok(Turn::Granted(Box::new(Held { client, guard, lease, progress, beacon })));
        }

        // Its turn has come while it is suspended, and the chips must not idle until `fg`.
        progress::let_go(guard.finish(never_started("suspended"))).await;
        tokio::select! {
            biased;
            over = &mut called_off => return over,
            running = front.until_running() => running?,
        }
        output::note_without_blocking(
            "its turn came while it was suspended, so it queues again with a new id".to_owned(),
        )
        .await;
    }
}

/// Cancels a requeued job's new lease if an earlier one has been cancelled, and returns whether it has.
async fn cancel_if_cancelled(options: &Options, earlier: EarlierLeases, new: &v1::Lease) -> bool {
    let check = async |client: &Client| {
        let is_cancelled = requeue::is_job_cancelled(client, &new.owner, earlier).await?;
        if is_cancelled {
            // It fails if `tpud cancel`, or another rank, has been quicker.
            let _ = client
                .send_release(v1::ReleaseRequest { lease_id: new.id.clone(), cancel: true, ..Default::default() })
                .await;
        }
        Ok(is_cancelled)
    };
    // A history that cannot be read must not cost the job its place.
    options.through_outages(Duration::MAX, check).await.unwrap_or(false)
}

/// Also refuses a command that could not work, before it joins the queue.
async fn connect(
    options: &Options,
    arguments: &Arguments,
    circumstances: &Circumstances,
) -> anyhow::Result<(Client, Option<Beacon>)> {
    container::check(&arguments.command)?;
    // Nobody is there to start a requeued job again.
    let patience = if circumstances.earlier.is_some() { Duration::MAX } else { Duration::ZERO };
    let check = async |client: &Client| {
        nested::check(client, &arguments.hold_request()).await?;
        launcher::check(client, arguments).await?;
        Ok(client.clone())
    };
    let client = options.through_outages(patience, check).await?;
    let beacon = if arguments.gang.is_some() { rank::light_beacon(&client).await } else { None };
    Ok((client, beacon))
}
