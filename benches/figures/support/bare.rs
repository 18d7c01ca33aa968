//! The transport's limit: a tonic server that does no work, and a client that decodes nothing.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    task::{Context, Poll},
};

use bytes::{Buf, BufMut, Bytes};
use futures_util::future::BoxFuture;
use tonic::{
    Request, Response, Status,
    body::Body,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    server::{Grpc, NamedService},
    transport::{Channel, Server},
};
use tower::{Service, service_fn};

/// The argument that makes this executable the bare server.
pub const ROLE: &str = "serve-bare";
/// Takes a length as four bytes, and answers with that many.
pub const CALL: &str = "/bare.Bare/Call";

/// Messages as the bytes that they are.
#[derive(Clone, Copy)]
pub struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

pub async fn call(channel: &Channel, path: &'static str, request: Bytes) -> Bytes {
    let mut client = tonic::client::Grpc::new(channel.clone());
    client.ready().await.unwrap();
    client.unary(Request::new(request), http::uri::PathAndQuery::from_static(path), Raw).await.unwrap().into_inner()
}

pub fn asking_for(length: usize) -> Bytes {
    Bytes::copy_from_slice(&(length as u32).to_be_bytes())
}

/// Its replies are slices of one buffer.
#[derive(Clone)]
struct Bare(Bytes);

impl NamedService for Bare {
    const NAME: &'static str = "bare.Bare";
}

impl Bare {
    fn answer(&self, request: Request<Bytes>) -> Ready<Result<Response<Bytes>, Status>> {
        ready(Ok(Response::new(self.0.slice(..request.into_inner().get_u32() as usize))))
    }
}

impl Service<http::Request<Body>> for Bare {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let this = self.clone();
        Box::pin(async move { Ok(Grpc::new(Raw).unary(service_fn(|asked| this.answer(asked)), request).await) })
    }
}

pub fn serve(address: &str) {
    let server = Server::builder().add_service(Bare(vec![7; 4 << 20].into()));
    tokio::runtime::Runtime::new().unwrap().block_on(server.serve(address.parse().unwrap())).unwrap();
}
