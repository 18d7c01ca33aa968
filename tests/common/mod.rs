//! What the tests and the benchmarks both need. Each includes this by its path.

pub mod etcd;
pub mod sysroot;
pub mod tools;
