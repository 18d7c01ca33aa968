//! All that a remote client is told about the library and its devices.

use itertools::Itertools;
use tpud_api::{
    error::{Result, error},
    stream::{self, Greeting, NamedValue},
    v1::{ArrayType, ElementType},
};
use tpud_pjrt as sys;
use tpud_pjrt::{Handle, borrow_array};

use super::{
    api::{Api, call, take_serialized, text},
    client::{Client, Device, copy_values},
};

/// One of a device's kinds of memory. It lives as long as the client.
#[derive(Clone, Copy, PartialEq)]
pub struct Memory(pub(super) Handle);

impl Client {
    /// For these local devices. The memories are in the greeting's order.
    pub fn greeting(&self, ordinals: &[usize]) -> Result<(Greeting, Vec<Memory>)> {
        let mut memories = Vec::new();
        let devices =
            ordinals.iter().map(|&ordinal| self.local_device(ordinal).describe(&mut memories)).try_collect()?;
        // SAFETY: it takes no pointers.
        let said = unsafe { call!(self.api, PJRT_Plugin_Attributes_Args {}) }?;
        let (topology_attributes, topology) = self.topology().unwrap_or_default();
        let greeting = Greeting {
            platform_name: self.platform_name()?,
            platform_version: self.platform_version()?,
            // SAFETY: the library keeps its attributes for good.
            plugin_attributes: unsafe { copy_values(said.attributes, said.num_attributes) },
            devices,
            memories: memories.iter().map(|memory| memory.describe(self.api)).try_collect()?,
            topology_attributes,
            topology: topology.into(),
            has_layouts: self.api.has_layouts(),
            has_memory_stats: ordinals.iter().any(|&ordinal| self.local_device(ordinal).memory_stats().is_ok()),
        };
        Ok((greeting, memories))
    }

    /// Its attributes, and itself serialized.
    fn topology(&self) -> Result<(Vec<NamedValue>, Vec<u8>)> {
        let api = self.api;
        // SAFETY: the client is live, and owns its topology.
        let topology = unsafe { call!(api, PJRT_Client_TopologyDescription_Args { client: self.client }) }?.topology;
        // SAFETY: the topology is live.
        let said = unsafe { call!(api, PJRT_TopologyDescription_Attributes_Args { topology }) }?;
        // SAFETY: the attributes live as long as the topology.
        let attributes = unsafe { copy_values(said.attributes, said.num_attributes) };
        // SAFETY: the topology is live.
        let serialized = unsafe { call!(api, PJRT_TopologyDescription_Serialize_Args { topology }) }.map(|it| {
            let (owner, deleter) = (it.serialized_topology, it.serialized_topology_deleter);
            // SAFETY: these are that call's outputs.
            unsafe { take_serialized(it.serialized_bytes, it.serialized_bytes_size, owner, deleter) }
        });
        Ok((attributes, serialized.unwrap_or_default()))
    }

    /// Serialized.
    pub fn default_layout(&self, array: &ArrayType) -> Result<Vec<u8>> {
        self.api.check_array(array)?;
        // It has none, and XLA aborts if it is asked.
        if array.element_type() == ElementType::Token {
            return Ok(b"{}".into());
        }
        let arguments = sys::PJRT_Layouts_PJRT_Client_GetDefaultLayout_Args {
            client: self.client,
            r#type: array.element_type,
            dims: array.dims.as_ptr(),
            num_dims: array.dims.len(),
            ..Default::default()
        };
        // SAFETY: the type is a real one, and its dimensions outlive the call.
        let layout = unsafe { self.api.call(arguments) }?.layout;
        // SAFETY: the layout is live.
        let serialized = unsafe { serialize_layout(self.api, layout) };
        // SAFETY: the layout is ours, and is not used again.
        unsafe { call!(self.api, PJRT_Layouts_MemoryLayout_Destroy_Args { layout }) }.and(serialized)
    }
}

/// # Safety
/// `layout` must be live.
pub(super) unsafe fn serialize_layout(api: Api, layout: Handle) -> Result<Vec<u8>> {
    // SAFETY: as the caller promised.
    let it = unsafe { call!(api, PJRT_Layouts_MemoryLayout_Serialize_Args { layout }) }?;
    let (owner, deleter) = (it.serialized_layout, it.serialized_layout_deleter);
    // SAFETY: these are that call's outputs.
    Ok(unsafe { take_serialized(it.serialized_bytes, it.serialized_bytes_size, owner, deleter) })
}

impl Device<'_> {
    /// Adds its memories to `known`, which several devices may share.
    fn describe(self, known: &mut Vec<Memory>) -> Result<stream::Device> {
        let (api, device, device_description) = (self.client.api, self.device, self.description_handle()?);
        // SAFETY: the device lives as long as its client.
        let listed = unsafe { call!(api, PJRT_Device_AddressableMemories_Args { device }) }?;
        let mut memories = Vec::new();
        // SAFETY: the list lives as long as the device.
        for memory in unsafe { borrow_array(listed.memories, listed.num_memories) }.iter().copied().map(Memory) {
            let place = known.iter().position(|&it| it == memory).unwrap_or_else(|| {
                known.push(memory);
                known.len() - 1
            });
            memories.push(place as u32);
        }
        // SAFETY: the device is live.
        let default = Memory(unsafe { call!(api, PJRT_Device_DefaultMemory_Args { device }) }?.memory);
        let default = known.iter().position(|&it| it == default);
        let description = self.description()?;
        Ok(stream::Device {
            id: description.id,
            hardware_id: self.hardware_id().unwrap_or(-1),
            kind: description.kind,
            // SAFETY: the description is live.
            name: unsafe {
                text!(api, PJRT_DeviceDescription_ToString_Args { device_description }, to_string, to_string_size)
            }?,
            // SAFETY: the description is live.
            debug_name: unsafe {
                text!(
                    api,
                    PJRT_DeviceDescription_DebugString_Args { device_description },
                    debug_string,
                    debug_string_size
                )
            }?,
            attributes: description.attributes,
            memories,
            default_memory: default.ok_or_else(|| error!(INTERNAL, "a device cannot reach its default memory"))? as u32,
        })
    }
}

impl Memory {
    fn describe(self, api: Api) -> Result<stream::Memory> {
        let memory = self.0;
        Ok(stream::Memory {
            // SAFETY: the memory is live.
            id: unsafe { call!(api, PJRT_Memory_Id_Args { memory }) }?.id,
            // SAFETY: the memory is live.
            kind: unsafe { text!(api, PJRT_Memory_Kind_Args { memory }, kind, kind_size) }?,
            // SAFETY: the memory is live.
            kind_id: unsafe { call!(api, PJRT_Memory_Kind_Id_Args { memory }) }.map_or(0, |said| said.kind_id),
            // SAFETY: the memory is live.
            name: unsafe { text!(api, PJRT_Memory_ToString_Args { memory }, to_string, to_string_size) }?,
            // SAFETY: the memory is live.
            debug_name: unsafe {
                text!(api, PJRT_Memory_DebugString_Args { memory }, debug_string, debug_string_size)
            }?,
        })
    }
}
