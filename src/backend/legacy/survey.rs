//! Copies the legacy topology out once, so that no client's input ever reaches its unchecked accessors.

use std::{collections::BTreeMap, ffi::c_int, ptr};

use itertools::Itertools;
use tpud_api::error::{Code, Result, error, fail};
use tpud_core::topology::{Core, CoreType, Layout, LocalDevice, Position, Shape};
use tpud_pjrt::borrow_array;

use super::{
    runtime::Runtime,
    sys::{self, Handle},
};
use crate::backend::{Abi, Survey};

type CountCores = unsafe extern "C" fn(Handle, c_int) -> c_int;
type ListCores = unsafe extern "C" fn(Handle, c_int, *mut Handle);
type ReadCoordinates = unsafe extern "C" fn(Handle, *mut c_int, *mut c_int, *mut c_int);

/// A topology, host location or core location: never null, and alive for as long as the platform.
#[derive(Clone, Copy)]
struct Borrowed(Handle);

impl Borrowed {
    fn new(handle: Handle, what: &str) -> Result<Self> {
        if handle.is_null() {
            fail!(INTERNAL, "the library has devices, but gave no {what}");
        }
        Ok(Self(handle))
    }
}

impl Runtime {
    pub fn survey(&self) -> Result<Survey> {
        let layout = if self.device_count() == 0 { Layout::flat(String::new(), Vec::new()) } else { self.layout()? };
        Ok(Survey { name: "tpu".to_owned(), version: self.version(), abi: Some(Abi::Legacy), layout })
    }

    fn version(&self) -> String {
        let Ok(optional) = sys::SoftwareVersion::load(self.library) else { return String::new() };
        // SAFETY: the platform is live.
        let said = unsafe { (optional.TpuPlatform_GetRuntimeVersion)(self.platform) };
        // SAFETY: the metadata is static text of that size.
        let metadata = String::from_utf8_lossy(unsafe { borrow_array(said.metadata, said.metadata_size) });
        format!("{} {metadata}", said.version.iter().join(".")).trim_end().to_owned()
    }

    fn layout(&self) -> Result<Layout> {
        let functions = &self.functions;
        // SAFETY: the platform is live.
        let topology = Borrowed::new(unsafe { (functions.TpuPlatform_GetTopologyPtr)(self.platform) }, "topology")?;
        // SAFETY: the platform is live.
        let host = Borrowed::new(unsafe { (functions.TpuPlatform_GetHostLocation)(self.platform) }, "host location")?;
        let of_slice = |kind| locations(topology, kind, functions.TpuTopology_NumCores, functions.TpuTopology_Cores);
        let of_host =
            locations(host, CoreType::TensorCore, functions.TpuHostLocation_NumCores, functions.TpuHostLocation_Cores)?;
        let host_of = |&location: &Borrowed| coordinates(location, functions.TpuCoreLocation_HostCoordinates);

        let mut cores = BTreeMap::new();
        for core_type in CoreType::ALL {
            cores.insert(
                core_type,
                of_slice(core_type)?.into_iter().map(|at| self.core(at)).collect::<Result<Vec<_>>>()?,
            );
        }
        let host_bounds =
            Shape::enclosing(of_slice(CoreType::TensorCore)?.iter().map(host_of).collect::<Result<Vec<_>>>()?);
        let chip_bounds = Shape::enclosing(cores[&CoreType::TensorCore].iter().map(|core| core.chip));
        let (Some(host_shape), Some(first_local)) = (chip_bounds.divided_by(host_bounds), of_host.first()) else {
            fail!(INTERNAL, "the library reports an inconsistent topology: {chip_bounds} chips on {host_bounds} hosts");
        };
        let host_id = |[x, y, z]: Position| {
            // SAFETY: the topology is live, and these coordinates are within the bounds that it gave.
            natural(unsafe { (functions.TpuTopology_IdForHost)(topology.0, x as c_int, y as c_int, z as c_int) })
        };
        let version = sys::HardwareVersion::load(self.library).ok().map(|optional| {
            // SAFETY: the topology is live.
            unsafe { (optional.TpuTopology_Version)(topology.0) }
        });

        Ok(Layout {
            other_hosts: Vec::new(),
            kind: String::new(),
            version: version.filter(|&version| version > 0),
            flat: false,
            host_shape,
            cores,
            host_ids: host_bounds.positions().map(host_id).try_collect()?,
            local_host: host_of(first_local)?,
            local_devices: (0..).zip(&of_host).map(|(ordinal, &at)| self.local_device(ordinal, at)).try_collect()?,
            assumed: Vec::new(),
        })
    }

    /// An executor knows its ordinal's core. Without one, ordinals are taken to follow the host's list.
    fn local_device(&self, ordinal: c_int, listed: Borrowed) -> Result<LocalDevice> {
        let located = self.with_executor(ordinal, |executor| {
            let locate = sys::ExecutorLocation::load(self.library).ok()?.TpuExecutor_GetCoreLocation;
            // SAFETY: the executor is live.
            Borrowed::new(unsafe { locate(executor) }, "core location").ok()
        });
        let unusable =
            located.as_ref().err().filter(|error| error.code != Code::UNIMPLEMENTED).map(ToString::to_string);
        Ok(LocalDevice { id: self.core(located.ok().flatten().unwrap_or(listed))?.id, hardware_id: None, unusable })
    }

    fn core(&self, location: Borrowed) -> Result<Core> {
        Ok(Core {
            // SAFETY: the location is live.
            id: unsafe { (self.functions.TpuCoreLocation_Id)(location.0) },
            chip: coordinates(location, self.functions.TpuCoreLocation_ChipCoordinates)?,
            // SAFETY: the location is live.
            index: natural(unsafe { (self.functions.TpuCoreLocation_Index)(location.0) })?,
        })
    }
}

fn locations(owner: Borrowed, core_type: CoreType, count: CountCores, list: ListCores) -> Result<Vec<Borrowed>> {
    // SAFETY: the owner is live, and is the kind of object that these two functions take.
    let mut handles = vec![ptr::null_mut(); unsafe { count(owner.0, core_type as c_int) }.try_into().unwrap_or(0)];
    if !handles.is_empty() {
        // SAFETY: as above, and it writes as many entries as it has just counted.
        unsafe { list(owner.0, core_type as c_int, handles.as_mut_ptr()) };
    }
    handles.into_iter().map(|handle| Borrowed::new(handle, "core location")).collect()
}

fn coordinates(location: Borrowed, read: ReadCoordinates) -> Result<Position> {
    let (mut x, mut y, mut z) = (0, 0, 0);
    // SAFETY: the location is live, and the pointers are to our integers.
    unsafe { read(location.0, &raw mut x, &raw mut y, &raw mut z) };
    Ok([natural(x)?, natural(y)?, natural(z)?])
}

fn natural(number: c_int) -> Result<usize> {
    u16::try_from(number)
        .map(usize::from)
        .map_err(|_| error!(INTERNAL, "the library gave {number} as a position or id"))
}
