//! The part of the PJRT C API that we call, laid out as in version 0.115 of `pjrt_c_api.h`.
//!
//! Names are the header's, so that a test can compare every offset with it.

#![allow(non_camel_case_types)]

use std::{
    ffi::{c_int, c_void},
    mem::offset_of,
};

/// A pointer to something that only the plugin understands.
pub type Handle = *mut c_void;
pub type Function = unsafe extern "C" fn(arguments: *mut c_void) -> Handle;

pub const STRING: c_int = 0;
pub const INT64: c_int = 1;
pub const INT64_LIST: c_int = 2;
pub const BOOL: c_int = 4;

/// The head of the table that `GetPjrtApi` returns. Function pointers follow it.
#[repr(C)]
pub struct PJRT_Api {
    pub struct_size: usize,
    extension_start: Handle,
    version_struct_size: usize,
    version_extension_start: Handle,
    pub major_version: c_int,
    pub minor_version: c_int,
}

/// The arguments of one of the table's functions.
pub trait Call {
    const NAME: &'static str;
    const SLOT: usize;
}

/// How one of the structs below is laid out.
pub struct StructLayout {
    pub name: &'static str,
    /// For a function's arguments: the function, and where the table keeps it.
    pub function: Option<(&'static str, usize)>,
    /// Name, offset and size.
    pub fields: Vec<(&'static str, usize, usize)>,
}

macro_rules! structs {
    ($($name:ident $(= $function:ident @ $slot:literal)? { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name {
                pub struct_size: usize,
                pub extension_start: Handle,
                $(pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // The end of the last field, without tail padding.
                    let ends = [size_of::<[usize; 2]>() $(, offset_of!($name, $field) + size_of::<$type>())*];
                    Self {
                        struct_size: ends[ends.len() - 1],
                        extension_start: Handle::default(),
                        $($field: Default::default(),)*
                    }
                }
            }

            $(impl Call for $name {
                const NAME: &'static str = stringify!($function);
                const SLOT: usize = $slot;
            })?
        )*

        pub fn layouts() -> Vec<StructLayout> {
            vec![$(StructLayout {
                name: stringify!($name),
                function: None$(.or(Some((stringify!($function), slot_offset($slot)))))?,
                fields: vec![$((
                    stringify!($field).trim_start_matches("r#"),
                    offset_of!($name, $field),
                    size_of::<$type>(),
                )),*],
            }),*]
        }
    };
}

pub const fn slot_offset(slot: usize) -> usize {
    size_of::<PJRT_Api>() + slot * size_of::<Function>()
}

structs! {
    // `int64_value` stands for the header's union of every kind of value.
    PJRT_NamedValue { name: *const u8, name_size: usize, r#type: c_int, int64_value: i64, value_size: usize }

    PJRT_Error_Destroy_Args = PJRT_Error_Destroy @ 0 { error: Handle }
    PJRT_Error_Message_Args = PJRT_Error_Message @ 1 { error: Handle, message: *const u8, message_size: usize }
    PJRT_Error_GetCode_Args = PJRT_Error_GetCode @ 2 { error: Handle, code: c_int }
    PJRT_Plugin_Initialize_Args = PJRT_Plugin_Initialize @ 3 {}

    PJRT_Client_Create_Args = PJRT_Client_Create @ 10 {
        create_options: *const PJRT_NamedValue,
        num_options: usize,
        kv_get_callback: Handle,
        kv_get_user_arg: Handle,
        kv_put_callback: Handle,
        kv_put_user_arg: Handle,
        client: Handle,
        kv_try_get_callback: Handle,
        kv_try_get_user_arg: Handle,
    }
    PJRT_Client_Destroy_Args = PJRT_Client_Destroy @ 11 { client: Handle }
    PJRT_Client_PlatformName_Args = PJRT_Client_PlatformName @ 12 {
        client: Handle, platform_name: *const u8, platform_name_size: usize,
    }
    PJRT_Client_PlatformVersion_Args = PJRT_Client_PlatformVersion @ 14 {
        client: Handle, platform_version: *const u8, platform_version_size: usize,
    }
    PJRT_Client_Devices_Args = PJRT_Client_Devices @ 15 { client: Handle, devices: *const Handle, num_devices: usize }
    PJRT_Client_AddressableDevices_Args = PJRT_Client_AddressableDevices @ 16 {
        client: Handle, addressable_devices: *const Handle, num_addressable_devices: usize,
    }

    PJRT_DeviceDescription_Id_Args = PJRT_DeviceDescription_Id @ 23 { device_description: Handle, id: c_int }
    PJRT_DeviceDescription_ProcessIndex_Args = PJRT_DeviceDescription_ProcessIndex @ 24 {
        device_description: Handle, process_index: c_int,
    }
    PJRT_DeviceDescription_Attributes_Args = PJRT_DeviceDescription_Attributes @ 25 {
        device_description: Handle, num_attributes: usize, attributes: *const PJRT_NamedValue,
    }
    PJRT_DeviceDescription_Kind_Args = PJRT_DeviceDescription_Kind @ 26 {
        device_description: Handle, device_kind: *const u8, device_kind_size: usize,
    }
    PJRT_Device_GetDescription_Args = PJRT_Device_GetDescription @ 29 { device: Handle, device_description: Handle }
    PJRT_Device_LocalHardwareId_Args = PJRT_Device_LocalHardwareId @ 31 { device: Handle, local_hardware_id: c_int }
    PJRT_Device_MemoryStats_Args = PJRT_Device_MemoryStats @ 34 {
        device: Handle,
        bytes_in_use: i64,
        peak_bytes_in_use: i64, peak_bytes_in_use_is_set: bool,
        num_allocs: i64, num_allocs_is_set: bool,
        largest_alloc_size: i64, largest_alloc_size_is_set: bool,
        bytes_limit: i64, bytes_limit_is_set: bool,
        bytes_reserved: i64, bytes_reserved_is_set: bool,
        peak_bytes_reserved: i64, peak_bytes_reserved_is_set: bool,
        bytes_reservable_limit: i64, bytes_reservable_limit_is_set: bool,
        largest_free_block_bytes: i64, largest_free_block_bytes_is_set: bool,
        pool_bytes: i64, pool_bytes_is_set: bool,
        peak_pool_bytes: i64, peak_pool_bytes_is_set: bool,
        peak_allocated_bytes: i64, peak_allocated_bytes_is_set: bool,
    }
}
