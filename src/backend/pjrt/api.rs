//! A plugin's table of functions, and the one way in which they are all called.

use std::iter;

use tpud_api::{
    error::{Code, Error, Result, error, fail},
    v1::{ArrayType, ElementType},
};
use tpud_pjrt as sys;
use tpud_pjrt::{Call, Deleter, Function, Handle, borrow_array};

use super::ENTRY_POINT;
use crate::backend::library::Library;

/// XLA's own floor.
const OLDEST_MINOR_VERSION: i32 = 29;

#[derive(Clone, Copy)]
pub struct Api {
    minor_version: i32,
    functions: &'static [Option<Function>],
    /// Those of the Layouts extension, if there is one.
    layout_functions: &'static [Option<Function>],
}

/// Calls a function by its argument struct, and gives back that struct with the outputs filled in.
///
/// Use it in an `unsafe` block: every pointer given must be valid for what the function does with it.
macro_rules! call {
    ($api:expr, $arguments:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {
        $api.call(sys::$arguments { $($field $(: $value)?,)* ..Default::default() })
    };
}
pub(super) use call;

/// As `call`, for a function whose one output is a text that the library keeps. Use it in an `unsafe` block.
macro_rules! text {
    ($api:expr, $arguments:ident $fields:tt, $text:ident, $size:ident) => {
        call!($api, $arguments $fields).map(|said| super::api::copy_text(said.$text, said.$size))
    };
}
pub(super) use text;

impl Api {
    pub fn new(library: Library) -> Result<Self> {
        // SAFETY: this is the entry point's signature in every version.
        let get_api = unsafe { library.function::<unsafe extern "C" fn() -> *const sys::PJRT_Api>(ENTRY_POINT) }?;
        // SAFETY: it takes nothing and may be called at any time.
        let table = unsafe { get_api() };
        // SAFETY: it is null or a static table that begins with these fields.
        let head = unsafe { table.as_ref() }.ok_or_else(|| error!(INTERNAL, "{ENTRY_POINT} returned null"))?;
        let (major, minor) = (head.major_version, head.minor_version);
        if major != 0 || minor < OLDEST_MINOR_VERSION {
            fail!(
                FAILED_PRECONDITION,
                "it has PJRT {major}.{minor}; tpud needs 0.{OLDEST_MINOR_VERSION} or a later 0.x"
            );
        }
        // SAFETY: the table says how large it is, and holds only function pointers after its head.
        let functions = unsafe { functions_after(table, head.struct_size) };
        // SAFETY: each link in the chain is null or a static table that begins with these fields.
        let follow = |link: *const sys::PJRT_Extension_Base| Some((link, unsafe { link.as_ref() }?));
        let mut extensions = iter::successors(follow(head.extension_start), |(_, head)| follow(head.next));
        let layouts = extensions.find(|(_, head)| head.r#type == sys::LAYOUTS_EXTENSION);
        // SAFETY: as for the main table.
        let layout_functions = layouts.map(|(table, head)| unsafe { functions_after(table, head.struct_size) });
        Ok(Self { minor_version: minor, functions, layout_functions: layout_functions.unwrap_or_default() })
    }

    /// The array's size. A library aborts on a type that is newer than itself.
    pub fn check_array(self, array: &ArrayType) -> Result<usize> {
        use ElementType::*;
        let since = match array.element_type() {
            Token | S2 | U2 => 50,
            F8e4m3 | F8e3m4 => 55,
            F4e2m1fn | F8e8m0fnu => 63,
            S1 | U1 => 94,
            F6e2m3fn | F6e3m2fn => 114,
            F8e5m3fnu => 115,
            _ => OLDEST_MINOR_VERSION,
        };
        if self.minor_version < since {
            fail!(
                UNIMPLEMENTED,
                "the server's library is too old for {array}; use another dtype, or have an admin upgrade it"
            );
        }
        array.byte_size()
    }

    pub fn has_layouts(self) -> bool {
        !self.layout_functions.is_empty()
    }

    /// # Safety
    /// Every pointer in `arguments` must be valid for what the function does with it.
    pub unsafe fn call<A: Call>(self, arguments: A) -> Result<A> {
        // SAFETY: as the caller promised.
        let (arguments, failure) = unsafe { self.invoke(arguments) }?;
        // SAFETY: the plugin has just given us this error to own.
        let checked = unsafe { self.check(failure) };
        checked.map(|()| arguments)
    }

    /// # Safety
    /// As for `call`. The handle means nothing if the function returns nothing.
    unsafe fn invoke<A: Call>(self, arguments: A) -> Result<(A, Handle)> {
        /// A newer library refuses a struct that lacks the fields it has added. Zero is their default.
        #[repr(C)]
        struct Padded<A>(A, [u64; 16]);

        let table = if A::NAME.starts_with("PJRT_Layouts_") { self.layout_functions } else { self.functions };
        let function = table.get(A::SLOT).copied().flatten();
        let function = function.ok_or_else(|| error!(UNIMPLEMENTED, "the library lacks the function {}", A::NAME))?;
        let mut padded = Padded(arguments, [0; 16]);
        let start: *mut u8 = (&raw mut padded).cast();
        // SAFETY: every argument struct begins with its size.
        let size = unsafe { start.cast::<usize>().replace(size_of::<Padded<A>>()) };
        // SAFETY: these are the bytes between its last field and the room after it.
        unsafe { start.wrapping_add(size).write_bytes(0, size_of::<A>() - size) };
        // SAFETY: `A` is the argument struct of the function in this slot, and the caller vouches for its contents.
        let failure = unsafe { function(start.cast()) };
        Ok((padded.0, failure))
    }

    /// # Safety
    /// `error` must be null, or an error from this plugin that is ours.
    pub unsafe fn check(self, error: Handle) -> Result<()> {
        if error.is_null() {
            return Ok(());
        }
        // SAFETY: `error` is live.
        let (said, _) = unsafe { self.invoke(sys::PJRT_Error_Message_Args { error, ..Default::default() }) }?;
        // SAFETY: the message lives as long as the error.
        let message = unsafe { copy_text(said.message, said.message_size) };
        // SAFETY: `error` is live.
        let (coded, _) = unsafe { self.invoke(sys::PJRT_Error_GetCode_Args { error, code: 2, ..Default::default() }) }?;
        // SAFETY: `error` is ours, and is not used again.
        unsafe { self.invoke(sys::PJRT_Error_Destroy_Args { error, ..Default::default() }) }?;
        Err(Error::new(Code(coded.code), message))
    }
}

/// # Safety
/// As for [`borrow_array`].
pub unsafe fn copy_text(bytes: *const u8, size: usize) -> String {
    // SAFETY: as the caller promised.
    String::from_utf8_lossy(unsafe { borrow_array(bytes, size) }).into_owned()
}

/// Copies what a call has serialized, and has the library free it.
///
/// # Safety
/// These must be the four outputs of one such call.
pub unsafe fn take_serialized(bytes: *const u8, size: usize, owner: Handle, deleter: Deleter) -> Vec<u8> {
    // SAFETY: the bytes live as long as their owner.
    let copy = unsafe { borrow_array(bytes, size) }.to_vec();
    if let Some(deleter) = deleter {
        // SAFETY: the owner is not used again.
        unsafe { deleter(owner) };
    }
    copy
}

/// # Safety
/// `table` must be static, `size` bytes long, and hold only function pointers after its head.
unsafe fn functions_after<Head>(table: *const Head, size: usize) -> &'static [Option<Function>] {
    let count = size.saturating_sub(size_of::<Head>()) / size_of::<Function>();
    // SAFETY: as the caller promised.
    unsafe { borrow_array(table.wrapping_add(1).cast(), count) }
}
