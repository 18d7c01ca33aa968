//! What an agent sees, as daemons tell each other of it.

use tpud_api::error::{Code, Error};
use tpud_core::lease::{
    Confirmation, Driver, Holder, JobReport, LeaseKey, Load, Observation, Process, Secret, Status, View, Warnings,
};

use super::time::{time_of, unix_nanos};
use crate::wire::peer;

impl From<Process> for peer::Process {
    fn from(Process { pid, start_ticks }: Process) -> Self {
        Self { pid, start_ticks }
    }
}

impl From<peer::Process> for Process {
    fn from(peer::Process { pid, start_ticks }: peer::Process) -> Self {
        Self { pid, start_ticks }
    }
}

impl From<&JobReport> for peer::Outcome {
    fn from(report: &JobReport) -> Self {
        Self {
            is_gone: report.is_gone,
            failure: report.failure.as_deref().map(Into::into),
            exit_status: report.exit_status,
            ended_unix_nanos: report.gone_at.map(unix_nanos),
            was_preempted: report.was_preempted,
        }
    }
}

impl From<peer::Outcome> for JobReport {
    fn from(peer::Outcome { is_gone, failure, exit_status, ended_unix_nanos, was_preempted }: peer::Outcome) -> Self {
        let gone_at = ended_unix_nanos.map(time_of);
        Self { is_gone, failure: failure.map(Into::into), exit_status, gone_at, was_preempted }
    }
}

impl From<&Holder> for peer::Holder {
    fn from(holder: &Holder) -> Self {
        Self {
            pid: holder.pid,
            user: holder.user.clone(),
            command: holder.command.clone(),
            started_unix_nanos: unix_nanos(holder.started),
            lineage: holder.lineage.iter().map(|&process| process.into()).collect(),
        }
    }
}

impl From<peer::Holder> for Holder {
    fn from(peer::Holder { pid, user, command, started_unix_nanos, lineage }: peer::Holder) -> Self {
        let started = time_of(started_unix_nanos);
        Self { pid, user, command, started, lineage: lineage.into_iter().map(Into::into).collect() }
    }
}

impl From<&Observation> for peer::Observation {
    fn from(seen: &Observation) -> Self {
        Self {
            open: seen.open,
            checking: seen.checking,
            holders: seen.holders.iter().map(Into::into).collect(),
            unavailable: seen.unavailable.as_deref().map(Into::into),
            unverified: seen.unverified.as_deref().map(Into::into),
            driver_index: seen.driver_index.map(|index| index as u32),
            nodes: seen.nodes.to_vec(),
            pair_shape: seen.pair_shape.map(|shape| shape.to_string()),
            is_hidden: seen.is_hidden,
        }
    }
}

impl From<peer::Observation> for Observation {
    fn from(seen: peer::Observation) -> Self {
        Self {
            open: seen.open,
            checking: seen.checking,
            holders: seen.holders.into_iter().map(Into::into).collect(),
            unavailable: seen.unavailable.map(Into::into),
            silent: false,
            unverified: seen.unverified.map(Into::into),
            driver_index: seen.driver_index.map(|index| index as usize),
            nodes: seen.nodes.into(),
            pair_shape: seen.pair_shape.and_then(|shape| shape.parse().ok()),
            is_hidden: seen.is_hidden,
        }
    }
}

pub fn encode_status((id, secret): &LeaseKey, status: &Status) -> peer::Status {
    let error = if let Some(Driver::Gone(error)) = &status.driver { error.as_ref() } else { None };
    peer::Status {
        lease_id: *id,
        secret: secret.reveal().to_owned(),
        confirmation: (status.confirmation.as_ref())
            .map(|it| peer::status::Confirmation { round: it.round, refusal: it.refusal.as_deref().map(Into::into) }),
        driver_open: status.driver == Some(Driver::Open),
        driver_gone: matches!(status.driver, Some(Driver::Gone(_))),
        driver_error: error.map(|it| peer::status::DriverError { code: it.code.0, message: it.message.clone() }),
        ended_job: status.ended_job.map(Into::into),
        outcome: status.outcome.as_ref().map(Into::into),
        load: status.load.map(|Load { memory_used_bytes, memory_total_bytes, duty_cycle, is_idle }| peer::Load {
            memory_used_bytes,
            memory_total_bytes,
            duty_cycle,
            is_idle,
        }),
    }
}

pub fn decode_status(status: peer::Status) -> (LeaseKey, Status) {
    let error = status.driver_error.map(|it| Error::new(Code(it.code), it.message));
    let decoded = Status {
        confirmation: status
            .confirmation
            .map(|it| Confirmation { round: it.round, refusal: it.refusal.map(Into::into) }),
        driver: if status.driver_gone { Some(Driver::Gone(error)) } else { status.driver_open.then_some(Driver::Open) },
        ended_job: status.ended_job.map(Into::into),
        outcome: status.outcome.map(Into::into),
        load: status.load.map(|peer::Load { memory_used_bytes, memory_total_bytes, duty_cycle, is_idle }| Load {
            memory_used_bytes,
            memory_total_bytes,
            duty_cycle,
            is_idle,
        }),
    };
    ((status.lease_id, Secret::new(&status.secret)), decoded)
}

impl From<&View> for peer::View {
    fn from(view: &View) -> Self {
        let leases = view.leases.iter().map(|(key, status)| encode_status(key, status)).collect();
        let Warnings { is_preempted, ref maintenance, is_maintenance_due } = view.warnings;
        let chips = view.chips.iter().map(Into::into).collect();
        let maintenance = maintenance.as_deref().map(Into::into);
        Self { chips, leases, is_preempted, maintenance, is_maintenance_due }
    }
}

impl From<peer::View> for View {
    fn from(peer::View { chips, leases, is_preempted, maintenance, is_maintenance_due }: peer::View) -> Self {
        Self {
            chips: chips.into_iter().map(Into::into).collect(),
            leases: leases.into_iter().map(decode_status).collect(),
            warnings: Warnings { is_preempted, maintenance: maintenance.map(Into::into), is_maintenance_due },
        }
    }
}
