//! What a driver process gives up, since it runs a vendor's code and users' programs.

use std::{fs, io, num::NonZero};

use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs},
};

/// Call it while there is one thread, since each has capabilities of its own.
pub fn give_up_privileges() -> io::Result<()> {
    // VFIO pins device memory, which without a capability counts against this limit. Only root can lift it altogether.
    let memory = getrlimit(Resource::Memlock);
    (setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None }))
        .or_else(|_| setrlimit(Resource::Memlock, Rlimit { current: memory.maximum, ..memory }))?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(set_no_new_privs(true)?)
}

/// The daemon's own descriptors close on exec, but those that it inherited do not.
///
/// Call it first of all.
#[allow(unsafe_code)]
pub fn close_inherited_descriptors() {
    // SAFETY: nothing in this process owns a descriptor yet.
    unsafe { close_fds::close_open_fds(3, &[]) }
}

/// Bounds what no count of buffers can: the compiler, and a program's own working memory.
pub fn limit_growth(host_memory_bytes: u64) -> io::Result<()> {
    // A library starts several threads for each core, and their stacks count.
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get) as u64;
    let headroom = (1 << 30) + cores * (64 << 20);
    let status = procfs::process::Process::myself().and_then(|us| us.status()).map_err(io::Error::other)?;
    let most = (status.vmdata.unwrap_or(0) * 1024 + headroom).saturating_add(host_memory_bytes.saturating_mul(2));
    let most = getrlimit(Resource::Data).maximum.into_iter().chain([most]).min();
    setrlimit(Resource::Data, Rlimit { current: most, maximum: most })?;
    // If the host runs short all the same, this process goes before the daemon or anyone's job.
    fs::write("/proc/self/oom_score_adj", "1000")
}
