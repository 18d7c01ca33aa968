//! Has the allocator keep the memory that relayed data passes through.

/// By default, glibc gives the top of its heap back to the kernel whenever a few pieces of an array have been freed, and
/// then faults it in again for the next. That takes a tenth of a transfer's time, or more.
#[cfg(target_env = "gnu")]
pub fn keep_freed_memory() {
    /// Above a piece of any usual size.
    const MAPPED_FROM_BYTES: i32 = 4 << 20;
    /// What a pipe may have on its way, in both directions.
    const MOST_KEPT_BYTES: i32 = 32 << 20;
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, MAPPED_FROM_BYTES), (libc::M_TRIM_THRESHOLD, MOST_KEPT_BYTES)] {
        // SAFETY: it takes no pointers, and holds the allocator's lock.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

#[cfg(not(target_env = "gnu"))]
pub fn keep_freed_memory() {}
