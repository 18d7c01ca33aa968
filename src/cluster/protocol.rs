//! What a member and its leader tell each other, in `proto/tpud/peer/v2`.

use std::sync::Arc;

use tpud_api::error::{Result, error};
use tpud_core::lease::{Assignment, Lease, Phase, Record};

use crate::{
    store::{Decoded, RecordCodec},
    wire::peer,
};

/// Raised when a daemon must know whether another understands something. 0.1.0 spoke version 1.
pub const VERSION: u32 = 2;

pub fn encode_assignment(codec: &RecordCodec, assignment: &Assignment) -> peer::Assignment {
    let duty = |lease: &Arc<Lease>| peer::assignment::Duty {
        lease: codec.encode(&Record::Lease(lease.clone())).and_then(|(_, bytes)| bytes).unwrap_or_default(),
        round: (lease.phase == Phase::Confirming).then_some(lease.volatile.round),
    };
    let Assignment { ref leases, last_lease_id, last_fence } = *assignment;
    peer::Assignment { duties: leases.iter().map(duty).collect(), last_lease_id, last_fence }
}

pub fn decode_assignment(codec: &RecordCodec, assignment: peer::Assignment) -> Result<Assignment> {
    let lease = |duty: peer::assignment::Duty| match (codec.decode(&duty.lease), duty.round) {
        (Some(Decoded::Record(Record::Lease(lease))), None) => Ok(lease),
        (Some(Decoded::Record(Record::Lease(lease))), Some(round)) => {
            Ok(Arc::new(lease.with(|it| (it.phase, it.volatile.round) = (Phase::Confirming, round))))
        }
        _ => Err(error!(INTERNAL, "a lease from another daemon is unreadable")),
    };
    let peer::Assignment { duties, last_lease_id, last_fence } = assignment;
    Ok(Assignment { leases: duties.into_iter().map(lease).collect::<Result<_>>()?, last_lease_id, last_fence })
}
