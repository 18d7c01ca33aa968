//! The fields that we use of etcd's v3 API (`etcdserverpb`), under its own names and numbers.
//!
//! The `etcd-client` crate needs `protoc` to build.

use prost::{Message, Oneof};

#[derive(Clone, Message)]
pub struct ResponseHeader {
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

#[derive(Clone, Message)]
pub struct KeyValue {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(int64, tag = "3")]
    pub mod_revision: i64,
    #[prost(bytes = "vec", tag = "5")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "6")]
    pub lease: i64,
}

#[derive(Clone, Message)]
pub struct RangeRequest {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub range_end: String,
    #[prost(int64, tag = "3")]
    pub limit: i64,
    #[prost(bool, tag = "8")]
    pub keys_only: bool,
    #[prost(bool, tag = "9")]
    pub count_only: bool,
}

#[derive(Clone, Message)]
pub struct RangeResponse {
    #[prost(message, repeated, tag = "2")]
    pub kvs: Vec<KeyValue>,
    #[prost(bool, tag = "3")]
    pub more: bool,
    #[prost(int64, tag = "4")]
    pub count: i64,
}

#[derive(Clone, Message)]
pub struct PutRequest {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub lease: i64,
}

#[derive(Clone, Message)]
pub struct DeleteRangeRequest {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub range_end: String,
}

#[derive(Clone, Oneof)]
pub enum Request {
    #[prost(message, tag = "1")]
    Range(RangeRequest),
    #[prost(message, tag = "2")]
    Put(PutRequest),
    #[prost(message, tag = "3")]
    DeleteRange(DeleteRangeRequest),
}

#[derive(Clone, Message)]
pub struct RequestOp {
    #[prost(oneof = "Request", tags = "1, 2, 3")]
    pub request: Option<Request>,
}

#[derive(Clone, Message)]
pub struct ResponseOp {
    #[prost(message, optional, tag = "1")]
    pub response_range: Option<RangeResponse>,
}

/// Always a test for equality.
#[derive(Clone, Message)]
pub struct Compare {
    #[prost(int32, tag = "2")]
    pub target: i32,
    #[prost(string, tag = "3")]
    pub key: String,
    #[prost(int64, optional, tag = "6")]
    pub mod_revision: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "7")]
    pub value: Option<Vec<u8>>,
}

#[derive(Clone, Message)]
pub struct TxnRequest {
    #[prost(message, repeated, tag = "1")]
    pub compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub success: Vec<RequestOp>,
    #[prost(message, repeated, tag = "3")]
    pub failure: Vec<RequestOp>,
}

#[derive(Clone, Message)]
pub struct TxnResponse {
    #[prost(message, required, tag = "1")]
    pub header: ResponseHeader,
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
    #[prost(message, repeated, tag = "3")]
    pub responses: Vec<ResponseOp>,
}

/// Every request that is one number: a revision to compact to, a time to live in seconds, or a lease's id.
#[derive(Clone, Message)]
pub struct Number {
    #[prost(int64, tag = "1")]
    pub value: i64,
}

/// The answer to a grant or a keep-alive.
#[derive(Clone, Message)]
pub struct LeaseResponse {
    #[prost(int64, tag = "2")]
    pub id: i64,
    /// Not positive if the lease has lapsed.
    #[prost(int64, tag = "3")]
    pub ttl: i64,
}

impl Compare {
    /// A key that is absent has the revision 0.
    pub fn revision(key: &str, mod_revision: i64) -> Self {
        Self { target: 2, key: key.to_owned(), mod_revision: Some(mod_revision), value: None }
    }

    pub fn holds(key: &str, value: &[u8]) -> Self {
        Self { target: 3, key: key.to_owned(), mod_revision: None, value: Some(value.to_vec()) }
    }
}

impl RequestOp {
    pub fn get(key: &str, keys_only: bool) -> Self {
        Self { request: Some(Request::Range(RangeRequest { key: key.to_owned(), keys_only, ..Default::default() })) }
    }

    /// With a `lease` of 0 the key stays.
    pub fn put(key: &str, value: impl Into<Vec<u8>>, lease: i64) -> Self {
        Self { request: Some(Request::Put(PutRequest { key: key.to_owned(), value: value.into(), lease })) }
    }

    pub fn delete(key: &str) -> Self {
        Self::delete_range(key.to_owned(), String::new())
    }

    pub fn delete_range(key: String, range_end: String) -> Self {
        Self { request: Some(Request::DeleteRange(DeleteRangeRequest { key, range_end })) }
    }
}

impl TxnResponse {
    /// What the `get` at this place in the branch that ran has found.
    pub fn found(&self, place: usize) -> Option<&KeyValue> {
        self.responses.get(place)?.response_range.as_ref()?.kvs.first()
    }
}
