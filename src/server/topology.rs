//! `TopologyService`.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tonic::{Request, Response};
use tpud_api::{
    error::{Result, error, fail},
    v1::{self, get_device_request, get_host_request, get_platform_request, topology_service_server::TopologyService},
};
use tpud_core::{
    lease::Place,
    topology::{CoreType, Device, Devices},
};

use super::{
    Caller, Shared, prepared,
    route::{Route, Routing},
};
use crate::{
    convert::{
        request,
        topology::{self as view, coordinates, core_type, number, position},
    },
    credentials::Role,
    platform::Platform,
    server::Reply,
};

pub(super) const ROUTING: Routing = Routing {
    service: v1::topology_service_server::SERVICE_NAME,
    by_method: |method| match method {
        "Probe" => Route::Leader,
        "GetDevice" => Route::LeaderIf(|it| v1::GetDeviceRequest::decode(it).is_ok_and(|it| !it.lease_id.is_empty())),
        "GetDeviceOrdinal" => {
            Route::LeaderIf(|it| v1::GetDeviceOrdinalRequest::decode(it).is_ok_and(|it| !it.lease_id.is_empty()))
        }
        _ => Route::Here,
    },
};

pub struct Service {
    shared: Arc<Shared>,
    /// By platform and core type, which an export has none of. A topology never changes.
    encoded: Mutex<HashMap<(String, Option<i32>), Bytes>>,
}

fn written(at: &v1::Coordinates) -> String {
    format!("({}, {}, {})", at.x(), at.y(), at.z())
}

impl Service {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, encoded: Mutex::default() }
    }

    fn platform(&self, name: &str) -> Result<&Arc<Platform>> {
        if name.is_empty() { Ok(&self.shared.platform) } else { self.shared.registry.named(name) }
    }

    fn encoded_once<M: Message + Default>(
        &self,
        platform: &Platform,
        core_type: Option<i32>,
        make: impl FnOnce() -> Result<M>,
    ) -> Reply<M> {
        let frame = match self.encoded.lock().entry((platform.name.clone(), core_type)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(unknown) => unknown.insert(tpud_api::frame(&make()?)).clone(),
        };
        Ok(prepared::unary(frame))
    }

    fn describe(&self, platform: &Arc<Platform>) -> v1::Platform {
        let is_leased = Arc::ptr_eq(platform, &self.shared.platform);
        let unconfined = match &self.shared.hosted.confinement {
            Err(why) if is_leased && platform.can_compute() => why.clone(),
            _ => String::new(),
        };
        v1::Platform { unconfined, ..view::platform(platform, is_leased) }
    }

    /// The chips of the lease that a request names, if it names one.
    fn leased(&self, platform: &Arc<Platform>, lease_id: &str) -> Result<Option<Place>> {
        if lease_id.is_empty() {
            return Ok(None);
        }
        if !Arc::ptr_eq(platform, &self.shared.platform) {
            fail!(INVALID_ARGUMENT, "leases are on the platform {}, not {}", self.shared.platform.name, platform.name);
        }
        Ok(Some(self.shared.coordinator.snapshot().live_lease(request::lease_id(lease_id)?)?.chips.clone()))
    }

    fn by_ordinal(
        &self,
        platform: &Arc<Platform>,
        devices: &Devices,
        asked: &v1::GetDeviceRequest,
        ordinal: i32,
        here: usize,
    ) -> Result<Device> {
        let topology = &platform.topology;
        let leased = self.leased(platform, &asked.lease_id)?;
        let host_of = |slot: Option<&usize>| slot.map(|&slot| topology.chip_in(slot).host_id);
        let only_host =
            leased.as_ref().and_then(|chips| host_of(chips.first()).filter(|&id| host_of(chips.last()) == Some(id)));
        let host_id = match asked.host_id {
            Some(id) => topology.host(id)?.id,
            None => only_host.unwrap_or(here),
        };
        let (in_scope, scope): (Vec<_>, _) = match &leased {
            Some(chips) => (topology.devices_within(devices, host_id, chips).collect(), "that lease has"),
            None => (devices.on_host(host_id).collect(), "there are"),
        };
        let found = usize::try_from(ordinal).ok().and_then(|ordinal| in_scope.get(ordinal));
        found
            .map(|device| **device)
            .ok_or_else(|| error!(NOT_FOUND, "no ordinal {ordinal}; {scope} {} on host {host_id}", in_scope.len()))
    }
}

#[tonic::async_trait]
impl TopologyService for Service {
    async fn list_platforms(&self, _: Request<v1::ListPlatformsRequest>) -> Reply<v1::ListPlatformsResponse> {
        let registry = &self.shared.registry;
        let failures = registry.failures.iter().cloned();
        Ok(Response::new(v1::ListPlatformsResponse {
            platforms: registry.platforms.iter().map(|platform| self.describe(platform)).collect(),
            failures: failures
                .map(|it| v1::list_platforms_response::Failure { library: it.library, reason: it.reason })
                .collect(),
        }))
    }

    async fn get_platform(&self, request: Request<v1::GetPlatformRequest>) -> Reply<v1::GetPlatformResponse> {
        use get_platform_request::Selector;
        let registry = &self.shared.registry;
        let platform = match &request.get_ref().selector {
            None | Some(Selector::Sole(false)) => registry.default_platform(),
            Some(Selector::Sole(true)) => registry.sole(),
            Some(Selector::Name(name)) => registry.named(name),
            Some(Selector::Except(name)) => registry.except(name),
        }?;
        Ok(Response::new(v1::GetPlatformResponse { platform: Some(self.describe(platform)) }))
    }

    async fn list_devices(&self, request: Request<v1::ListDevicesRequest>) -> Reply<v1::ListDevicesResponse> {
        let Platform { name, topology, .. } = &**self.platform(&request.get_ref().platform)?;
        let local = topology.tensor_cores().on_host(topology.local_host_id);
        let devices: Vec<_> = local.map(|device| view::device(topology, CoreType::TensorCore, device)).collect();
        if devices.is_empty() {
            fail!(NOT_FOUND, "the platform {name} has no devices");
        }
        Ok(Response::new(v1::ListDevicesResponse { devices }))
    }

    async fn get_topology(&self, request: Request<v1::GetTopologyRequest>) -> Reply<v1::GetTopologyResponse> {
        let asked = request.get_ref();
        let platform = self.platform(&asked.platform)?;
        let core_type = core_type(asked.core_type)?;
        if self.shared.lacks_quorum.load(Relaxed) {
            return Ok(Response::new(v1::GetTopologyResponse { stale: true, ..view::whole(platform, core_type)? }));
        }
        self.encoded_once(platform, Some(core_type as i32), || view::whole(platform, core_type))
    }

    async fn get_device(&self, request: Request<v1::GetDeviceRequest>) -> Reply<v1::GetDeviceResponse> {
        use get_device_request::Selector;
        let asked = request.get_ref();
        let platform = self.platform(&asked.platform)?;
        let core_type = core_type(asked.core_type)?;
        let topology = &platform.topology;
        let devices = topology.devices(core_type)?;
        let device = match asked.selector {
            Some(Selector::Ordinal(ordinal)) => {
                let here = Caller::of(&request, Role::Reader)?.via().map_or(topology.local_host_id, |via| via.host_id);
                self.by_ordinal(platform, devices, asked, ordinal, here)?
            }
            Some(_) if asked.host_id.is_some() || !asked.lease_id.is_empty() => {
                fail!(INVALID_ARGUMENT, "host_id and lease_id go with ordinal")
            }
            Some(Selector::DeviceId(id)) => *devices.get(id)?,
            Some(Selector::Chip(ref at)) => {
                let chip = position(at).and_then(|at| topology.chip_at(at));
                let chip = chip.ok_or_else(|| {
                    error!(NOT_FOUND, "no chip at {}; the slice is {}", written(at), topology.chip_bounds)
                })?;
                let is_it =
                    |device: &&Device| device.chip_id == chip.id && number(device.core_index) == Some(asked.core_index);
                *(devices.on_host(chip.host_id).find(is_it))
                    .ok_or_else(|| error!(NOT_FOUND, "no core {}; a chip has {}", asked.core_index, devices.per_chip))?
            }
            None => fail!(INVALID_ARGUMENT, "give one of device_id, chip and ordinal"),
        };
        Ok(Response::new(v1::GetDeviceResponse {
            device: Some(view::device(topology, core_type, &device)),
            host_coordinates: coordinates(topology.hosts()[topology.chip_of(&device).host_id].position),
        }))
    }

    async fn get_host(&self, request: Request<v1::GetHostRequest>) -> Reply<v1::GetHostResponse> {
        use get_host_request::Selector;
        let asked = request.get_ref();
        let platform = self.platform(&asked.platform)?;
        let core_type = core_type(asked.core_type)?;
        let topology = &platform.topology;
        let host = match asked.selector {
            None => topology.local_host(),
            Some(Selector::HostId(id)) => topology.host(id)?,
            Some(Selector::Coordinates(ref at)) => {
                (position(at).and_then(|at| topology.host_at(at))).ok_or_else(|| {
                    error!(NOT_FOUND, "no host at {}; the hosts form {}", written(at), topology.host_bounds)
                })?
            }
        };
        Ok(Response::new(v1::GetHostResponse {
            host_id: number(host.id),
            name: platform.host_name(host),
            address: (self.shared.peer_address.filter(|_| host.id == topology.local_host_id))
                .map(|address| address.to_string())
                .unwrap_or_default(),
            slice: self.shared.slice_name.clone().unwrap_or_default(),
            coordinates: coordinates(host.position),
            chips: host.slots.clone().map(|slot| view::chip(topology.chip_in(slot))).collect(),
            devices: topology
                .devices(core_type)?
                .on_host(host.id)
                .map(|it| view::device(topology, core_type, it))
                .collect(),
        }))
    }

    async fn has_chip(&self, request: Request<v1::HasChipRequest>) -> Reply<v1::HasChipResponse> {
        let asked = request.get_ref();
        let topology = &self.platform(&asked.platform)?.topology;
        let at = asked.chip.as_ref().ok_or_else(|| error!(INVALID_ARGUMENT, "chip is missing"))?;
        Ok(Response::new(v1::HasChipResponse {
            has_chip: Some(position(at).and_then(|at| topology.chip_at(at)).is_some()),
        }))
    }

    async fn get_device_ordinal(
        &self,
        request: Request<v1::GetDeviceOrdinalRequest>,
    ) -> Reply<v1::GetDeviceOrdinalResponse> {
        let asked = request.get_ref();
        let platform = self.platform(&asked.platform)?;
        let topology = &platform.topology;
        let devices = topology.devices(core_type(asked.core_type)?)?;
        let id = asked.device_id.ok_or_else(|| error!(INVALID_ARGUMENT, "device_id is missing"))?;
        let device = devices.get(id)?;
        let host_id = topology.chip_of(device).host_id;
        if let Some(other) = asked.host_id.filter(|&given| Some(given) != number(host_id)) {
            fail!(NOT_FOUND, "device {id} is on host {host_id}, not on host {other}");
        }
        let ordinal = match self.leased(platform, &asked.lease_id)? {
            Some(chips) => (topology.devices_within(devices, host_id, &chips).position(|leased| leased.id == id))
                .ok_or_else(|| error!(NOT_FOUND, "device {id} is not part of lease {}", asked.lease_id.trim()))?,
            None => device.ordinal,
        };
        Ok(Response::new(v1::GetDeviceOrdinalResponse { ordinal: number(ordinal), host_id: number(host_id) }))
    }

    async fn probe(&self, request: Request<v1::ProbeRequest>) -> Reply<v1::ProbeResponse> {
        let Shared { prober, platform, coordinator, .. } = &*self.shared;
        Caller::of(&request, Role::Admin)?;
        let changed = prober.probe(platform, coordinator, request::wait(request.get_ref().wait)?).await?;
        Ok(Response::new(v1::ProbeResponse { changed: Some(changed) }))
    }

    async fn export_topology(&self, request: Request<v1::ExportTopologyRequest>) -> Reply<v1::ExportTopologyResponse> {
        let platform = self.platform(&request.get_ref().platform)?;
        self.encoded_once(platform, None, || {
            Ok(v1::ExportTopologyResponse {
                topology_proto: view::for_tensorflow(&platform.topology)?.into(),
                simulated: Some(platform.is_simulated()),
                assumed: platform.topology.assumed.clone(),
            })
        })
    }
}
