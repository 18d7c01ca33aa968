//! Messages as gRPC carries them.

use std::marker::PhantomData;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message;
use tonic::{
    Status,
    codec::{BufferSettings, DecodeBuf},
};
use tonic_prost::ProstEncoder;

/// What comes before each message: whether it is compressed, and its length.
pub const HEADER_BYTES: usize = 5;

/// A message as gRPC frames it.
pub fn frame(message: &impl Message) -> Bytes {
    let mut frame = BytesMut::new();
    frame_into(message, &mut frame);
    frame.freeze()
}

pub fn frame_into(message: &impl Message, frames: &mut BytesMut) {
    let length = message.encoded_len();
    frames.reserve(HEADER_BYTES + length);
    frames.put_u8(0);
    frames.put_u32(length as u32);
    message.encode_raw(frames);
}

/// Prost's codec with small first buffers: its usual 16 KiB a call would be most of what a waiter costs.
pub struct Codec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

fn buffers() -> BufferSettings {
    BufferSettings::new(1000, 32 * 1024)
}

impl<T: Message + 'static, U: Message + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Decoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(buffers())
    }

    fn decoder(&mut self) -> Self::Decoder {
        Decoder(PhantomData)
    }
}

/// Prost reads a large message half again as fast from `Bytes` as from tonic's own buffer.
pub struct Decoder<U>(PhantomData<U>);

impl<U: Message + Default> tonic::codec::Decoder for Decoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let message = buffer.copy_to_bytes(buffer.remaining());
        U::decode(message).map(Some).map_err(|cause| Status::internal(cause.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        buffers()
    }
}
