//! Arrays on the lease's devices.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;
use tpud_api::{
    Pipe,
    error::{Error, Result, error, fail},
    stream::{self, command::Kind},
    v1::ArrayType,
};
use tpud_pjrt as sys;
use tpud_pjrt::{Handle, borrow_array};

use super::{
    client::Client,
    destroy,
    device::{Device, Memory},
    event::Event,
    give, lend, parts,
    strides::Runs,
};
use crate::remote::Pending;

const PIECE_BYTES: usize = Pipe::SEGMENT_BYTES;

/// What all the buffers that a program makes for one output have in common.
pub struct Form {
    pub array: ArrayType,
    pub bytes: usize,
    /// Empty for the default one.
    pub layout: Bytes,
}

pub struct Buffer {
    pub client: &'static Client,
    pub id: u64,
    pub form: Arc<Form>,
    pub device: &'static Device,
    pub memory: &'static Memory,
    /// Deleted or donated.
    pub is_gone: AtomicBool,
    /// That of the program which makes it. For any other buffer, the server is asked only if someone wants to know.
    pub ready: OnceLock<Arc<Event>>,
}

impl Buffer {
    fn new(client: &'static Client, form: Arc<Form>, memory: &'static Memory) -> Self {
        let (id, device) = (client.remote.new_ids(1), memory.devices[0]);
        Self { client, id, form, device, memory, is_gone: AtomicBool::new(false), ready: OnceLock::new() }
    }

    /// The data is copied, so it is needed only during the call.
    ///
    /// # Safety
    /// `data` must be an array of this type.
    unsafe fn upload(
        client: &'static Client,
        array: ArrayType,
        data: *const u8,
        strides: &[i64],
        memory: &'static Memory,
    ) -> Result<Self> {
        let bytes = array.byte_size()?;
        let mut runs = Runs::new(data, &array.dims, strides, bytes);
        let mut kind = Some(Kind::Upload(stream::Upload { r#type: Some(array.clone()), memory: memory.place }));
        let this = Self::new(client, Arc::new(Form { array, bytes, layout: Bytes::new() }), memory);
        for start in (0..bytes.max(1)).step_by(PIECE_BYTES) {
            client.remote.wait_for_room()?;
            // SAFETY: as the caller promised.
            let piece = unsafe { runs.next_bytes(PIECE_BYTES.min(bytes - start)) };
            client.remote.send(this.id, kind.take(), piece.into(), None)?;
        }
        Ok(this)
    }

    pub fn check_alive(&self) -> Result<()> {
        if self.is_gone.load(Relaxed) { Err(gone()) } else { Ok(()) }
    }

    fn copy_to(&self, memory: &'static Memory) -> Result<Handle> {
        self.client.remote.wait_for_room()?;
        self.check_alive()?;
        let copy = Self::new(self.client, self.form.clone(), memory);
        let command = Kind::Copy(stream::Copy { buffer: self.id, memory: memory.place });
        self.client.remote.send(copy.id, Some(command), Bytes::new(), None).map(|()| give(Arc::new(copy)))
    }

    fn ready_event(&self) -> Handle {
        if let Err(error) = crate::process::check_not_forked() {
            return Event::ready(Err(error));
        }
        give(self.ready.get_or_init(|| self.watch(Kind::AwaitBuffer(self.id), &mut [])).clone())
    }

    /// The event of a command about this buffer, which also tells of a failure to send it.
    fn watch(&self, command: Kind, destination: &'static mut [u8]) -> Arc<Event> {
        let (remote, event) = (&self.client.remote, Arc::<Event>::default());
        let pending = Pending { destination, ..event.on_reply() };
        let sent = self
            .check_alive()
            .and_then(|()| remote.send(remote.new_ids(1), Some(command), Bytes::new(), Some(pending)));
        sent.unwrap_or_else(|error| event.set(Err(error)));
        event
    }

    /// # Safety
    /// As PJRT's header demands: the destination must last until the event is ready.
    unsafe fn download(&self, call: &mut sys::PJRT_Buffer_ToHostBuffer_Args) -> Result<()> {
        let Form { array, bytes, .. } = &*self.form;
        if call.dst.is_null() {
            (call.dst_size, call.event) = (*bytes, Handle::default());
            return Ok(());
        }
        // SAFETY: it is null or a layout.
        let minor_to_major = match unsafe { call.host_layout.as_ref() } {
            None => (0..array.dims.len() as i64).rev().collect(),
            Some(layout) if layout.r#type == 0 && layout.tiled.num_tiles == 0 => {
                // SAFETY: the layout has that many.
                unsafe { borrow_array(layout.tiled.minor_to_major, layout.tiled.minor_to_major_size) }.to_vec()
            }
            Some(_) => fail!(UNIMPLEMENTED, "a remote array cannot be read into tiles or strides"),
        };
        if call.dst_size < *bytes {
            fail!(INVALID_ARGUMENT, "{array} takes {bytes} bytes, not {}", call.dst_size);
        }
        // SAFETY: as the caller promised. It is not touched once the event is ready.
        let destination = unsafe { std::slice::from_raw_parts_mut(call.dst, *bytes) };
        ask_for_huge_pages(destination);
        let command = Kind::Download(stream::Download { buffer: self.id, minor_to_major, bytes: *bytes as u64 });
        call.event = give(self.watch(command, destination));
        Ok(())
    }

    fn delete(&self) {
        if !self.is_gone.swap(true, Relaxed) {
            self.client.remote.delete(self.id);
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.delete();
    }
}

/// JAX gives a download fresh memory, and a fault for each small page of it would take as long as decrypting it.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(memory: &mut [u8]) {
    const HUGE_PAGE_BYTES: usize = 2 << 20;
    let start = memory.as_ptr().align_offset(HUGE_PAGE_BYTES);
    let aligned = memory.get_mut(start..).unwrap_or_default();
    let length = aligned.len() - aligned.len() % HUGE_PAGE_BYTES;
    if length > 0 {
        // SAFETY: the range is ours, and the advice does not change what it holds.
        unsafe { libc::madvise(aligned.as_mut_ptr().cast(), length, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn ask_for_huge_pages(_: &mut [u8]) {}

/// In XLA's words, which programs match.
pub fn gone() -> Error {
    error!(INVALID_ARGUMENT, "Buffer has been deleted or donated.")
}

fn no_pointer() -> Error {
    error!(UNIMPLEMENTED, "this array is on a remote chip, so it has no address here; copy it with numpy.asarray")
}

serve! {
    PJRT_Client_BufferFromHostBuffer_Args(call, client: Client) {
        if !call.device_layout.is_null() {
            fail!(UNIMPLEMENTED, "an upload cannot choose its layout; convert it with jax.jit and out_shardings");
        }
        // SAFETY: each is null, or one that we have lent for good.
        let (memory, device) = (unsafe { call.memory.cast::<Memory>().as_ref() }, call.device.cast::<Device>());
        // SAFETY: as above.
        let memory = memory.or_else(|| unsafe { device.as_ref() }.map(Device::default_memory));
        let memory = memory.ok_or_else(|| error!(INVALID_ARGUMENT, "an upload needs a device or a memory"))?;
        // SAFETY: the caller has that many.
        let array = ArrayType { element_type: call.r#type, dims: unsafe { borrow_array(call.dims, call.num_dims) }.to_vec() };
        // SAFETY: as above.
        let strides = unsafe { borrow_array(call.byte_strides, call.num_byte_strides) };
        // SAFETY: the data is as the caller has described it.
        call.buffer = give(Arc::new(unsafe { Buffer::upload(client, array, call.data, strides, memory) }?));
        call.done_with_host_buffer = Event::ready(Ok(()))
    }
    PJRT_Buffer_ToHostBuffer_Args(call, src: Buffer) {
        // SAFETY: the caller keeps to the header.
        unsafe { src.download(call) }?
    }
    PJRT_Buffer_CopyToMemory_Args(call, buffer: Buffer, dst_memory: Memory) { call.dst_buffer = buffer.copy_to(dst_memory)? }
    PJRT_Buffer_CopyToDevice_Args(call, buffer: Buffer, dst_device: Device) {
        call.dst_buffer = buffer.copy_to(dst_device.default_memory())?
    }
    PJRT_Buffer_ReadyEvent_Args(call, buffer: Buffer) { call.event = buffer.ready_event() }
    PJRT_Buffer_Delete_Args(_, buffer: Buffer) { buffer.delete() }
    PJRT_Buffer_Destroy_Args(call) {
        // SAFETY: the caller gives it up.
        unsafe { destroy::<Buffer>(call.buffer) }
    }

    PJRT_Buffer_ElementType_Args(call, buffer: Buffer) { call.r#type = buffer.form.array.element_type }
    PJRT_Buffer_Dimensions_Args(call, buffer: Buffer) { (call.dims, call.num_dims) = parts(&buffer.form.array.dims) }
    PJRT_Buffer_UnpaddedDimensions_Args(call, buffer: Buffer) {
        (call.unpadded_dims, call.num_dims) = parts(&buffer.form.array.dims)
    }
    PJRT_Buffer_DynamicDimensionIndices_Args(call) { (call.dynamic_dim_indices, call.num_dynamic_dims) = parts(&[]) }
    PJRT_Buffer_OnDeviceSizeInBytes_Args(call, buffer: Buffer) { call.on_device_size_in_bytes = buffer.form.bytes }
    PJRT_Buffer_Device_Args(call, buffer: Buffer) { call.device = lend(buffer.device) }
    PJRT_Buffer_Memory_Args(call, buffer: Buffer) { call.memory = lend(buffer.memory) }
    PJRT_Buffer_IsDeleted_Args(call, buffer: Buffer) { call.is_deleted = buffer.is_gone.load(Relaxed) }
    // Even if the server is a CPU, or NumPy would read it in place.
    PJRT_Buffer_IsOnCpu_Args(call) { call.is_on_cpu = false }
    PJRT_Buffer_UnsafePointer_Args(_) { return Err(no_pointer()) }
    PJRT_Buffer_IncreaseExternalReferenceCount_Args(_) { return Err(no_pointer()) }
    PJRT_Buffer_OpaqueDeviceMemoryDataPointer_Args(_) { return Err(no_pointer()) }
}
