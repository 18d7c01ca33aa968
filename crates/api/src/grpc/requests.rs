//! Requests that are parts of others.

use super::v1;

impl From<v1::AcquireRequest> for v1::HoldRequest {
    fn from(request: v1::AcquireRequest) -> Self {
        let v1::AcquireRequest {
            chips,
            shape,
            chip_ids,
            ordinals,
            host_id,
            name,
            labels,
            wait,
            request_id,
            hosted,
            preemptible,
            owner,
            ttl,
            per_chip,
            on_this_host,
            time_limit,
            priority,
            until_released: _,
            unattended: _,
        } = request;
        Self {
            chips,
            shape,
            chip_ids,
            ordinals,
            host_id,
            name,
            labels,
            wait,
            request_id,
            hosted,
            preemptible,
            owner,
            ttl,
            per_chip,
            on_this_host,
            time_limit,
            priority,
            ..Self::default()
        }
    }
}

impl From<&v1::HoldRequest> for v1::CheckFitRequest {
    fn from(request: &v1::HoldRequest) -> Self {
        Self {
            chips: request.chips,
            shape: request.shape.clone(),
            chip_ids: request.chip_ids.clone(),
            ordinals: request.ordinals.clone(),
            host_id: request.host_id,
        }
    }
}
