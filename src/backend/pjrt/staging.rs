//! Host memory for arrays on their way to or from a device.

use std::{
    ops::{Deref, DerefMut},
    sync::OnceLock,
};

use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;
use tpud_api::error::{Result, error};

/// Having the kernel supply fresh pages takes longer than filling them, and a job moves the same sizes again and
/// again. So the latest few mappings are kept, oldest first.
static SPARE: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());
const MOST_SPARES: usize = 8;
const MOST_SPARE_BYTES: usize = 4 << 30;
static SPARE_ALLOWANCE: OnceLock<usize> = OnceLock::new();
/// Mapped memory comes in whole pages.
const MAPPED_FROM_BYTES: usize = 64 << 10;

/// It may hold an earlier array of this process's lease.
pub struct Staging {
    small: Vec<u8>,
    /// Aligned so that a library can use it in place.
    mapped: Option<MmapMut>,
}

impl Staging {
    /// Until this is called, none is kept.
    pub fn keep_spares_up_to(bytes: usize) {
        SPARE_ALLOWANCE.get_or_init(|| bytes.min(MOST_SPARE_BYTES));
    }

    pub fn new(bytes: usize) -> Result<Self> {
        Ok(match bytes {
            ..MAPPED_FROM_BYTES => Self { small: vec![0; bytes], mapped: None },
            _ => Self { small: Vec::new(), mapped: Some(Self::map(bytes)?) },
        })
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.mapped.is_some()
    }

    fn map(bytes: usize) -> Result<MmapMut> {
        let mut spare = SPARE.lock();
        if let Some(place) = spare.iter().rposition(|memory| memory.len() == bytes) {
            return Ok(spare.remove(place));
        }
        let memory = MmapMut::map_anon(bytes)
            .map_err(|cause| error!(RESOURCE_EXHAUSTED, "no memory for {bytes} bytes: {cause}"))?;
        // Only a saving, in page faults.
        let _ = memory.advise(Advice::HugePage);
        Ok(memory)
    }
}

impl Deref for Staging {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.mapped.as_deref().unwrap_or(&self.small)
    }
}

impl DerefMut for Staging {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.mapped.as_deref_mut().unwrap_or(&mut self.small)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let most_bytes = SPARE_ALLOWANCE.get().copied().unwrap_or(0);
        let Some(memory) = self.mapped.take().filter(|memory| memory.len() <= most_bytes) else { return };
        let mut spare = SPARE.lock();
        spare.push(memory);
        while spare.len() > MOST_SPARES || spare.iter().map(|memory| memory.len()).sum::<usize>() > most_bytes {
            spare.remove(0);
        }
    }
}
