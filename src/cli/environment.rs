//! What a lease changes in the environment of a process of this user's.

use std::{
    env, fs,
    os::unix::fs::{DirBuilderExt, MetadataExt},
};

use anyhow::ensure;
use nix::unistd::geteuid;
use tpud_api::v1;
use tpud_core::text;

use crate::host::environment::{Changes, describing_variables, is_under_a_lease};

/// Fails if no environment could give a job just this lease's chips.
pub fn check(lease: &v1::Lease) -> anyhow::Result<()> {
    ensure!(lease.obstacle.is_empty(), "{}", text::printable(&lease.obstacle));
    Ok(())
}

/// `rank` is one of the lease's, unless it has only one.
pub fn of(lease: &v1::Lease, rank: Option<&v1::Rank>) -> anyhow::Result<Changes> {
    check(lease)?;
    // An earlier lease's variables must not pass for the host's own.
    let of_earlier_lease = describing_variables().chain(["TPU_MULTIPROCESS_DP"]).map(str::to_owned);
    let unset = if is_under_a_lease() { of_earlier_lease.collect() } else { lease.unset_env.clone() };
    let mut set = lease.env.clone();
    set.extend(rank.into_iter().flat_map(|rank| rank.env.clone()));
    set.extend([("TPUD_LEASE".into(), text::printable(&lease.id)), ("TPUD_FENCE".into(), lease.fence.to_string())]);
    if set.contains_key("ALLOW_MULTIPLE_LIBTPU_LOAD") && env::var_os("TPU_LOG_DIR").is_none() {
        set.insert("TPU_LOG_DIR".into(), log_folder());
    }
    Ok(Changes { unset, set })
}

/// libtpu's usual one belongs to whoever ran first.
fn log_folder() -> String {
    let uid = geteuid().as_raw();
    let folder = format!("/tmp/tpu_logs_{uid}");
    // It may be there already, and then may be anyone's.
    let _ = fs::DirBuilder::new().mode(0o700).create(&folder);
    let is_ours = fs::symlink_metadata(&folder).is_ok_and(|it| it.is_dir() && it.uid() == uid);
    if is_ours { folder } else { "disabled".to_owned() }
}
