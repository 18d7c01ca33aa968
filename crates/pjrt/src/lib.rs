//! The part of the PJRT C API that the daemon calls and the plugin serves, laid out as in version 0.115 of
//! `pjrt_c_api.h`.
//!
//! Names are the header's, so that a test can compare every offset with it.

#![allow(non_camel_case_types, unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    mem::offset_of,
};

/// A pointer to something that only the plugin understands.
pub type Handle = *mut c_void;
pub type Function = unsafe extern "C" fn(arguments: *mut c_void) -> Handle;

/// Frees what backs a reply.
pub type Deleter = Option<unsafe extern "C" fn(Handle)>;

/// The head of the table that `GetPjrtApi` returns. Function pointers follow it.
#[repr(C)]
pub struct PJRT_Api {
    pub struct_size: usize,
    pub extension_start: *const PJRT_Extension_Base,
    pub version_struct_size: usize,
    pub version_extension_start: Handle,
    pub major_version: c_int,
    pub minor_version: c_int,
}

/// The arguments of one of the table's functions.
pub trait Call: Copy + Default {
    const NAME: &'static str;
    const SLOT: usize;
}

macro_rules! structs {
    (listed by $list:ident; $($name:ident $(= $function:ident @ $slot:literal)? { $($field:ident: $type:ty),* $(,)? })*) => {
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

        #[cfg(test)]
        #[allow(dead_code, reason = "an extension's header is not there to compare with")]
        pub(crate) fn $list() -> Vec<crate::tests::StructLayout> {
            vec![$(crate::tests::StructLayout {
                name: stringify!($name),
                function: None$(.or(Some((stringify!($function), $slot))))?,
                fields: vec![$((
                    stringify!($field).trim_start_matches("r#"),
                    offset_of!($name, $field),
                    size_of::<$type>(),
                )),*],
            }),*]
        }
    };
}

mod buffer;
mod client;
mod device;
mod event;
mod executable;
mod execute;
mod layouts;
#[cfg(test)]
mod tests;

pub use self::{buffer::*, client::*, device::*, event::*, executable::*, execute::*, layouts::*};

/// Borrows a C array, which may be null when it is empty.
///
/// # Safety
/// Unless null, `items` must point to `count` values that stay valid and unchanged for `'a`.
pub unsafe fn borrow_array<'a, T>(items: *const T, count: usize) -> &'a [T] {
    // SAFETY: as the caller promised.
    if items.is_null() || count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(items, count) } }
}
