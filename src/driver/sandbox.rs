//! Keeps a driver process that runs users' programs away from the daemon's state, credentials and admin calls.
//!
//! A program can be native code, and the process has the daemon's uid. Landlock and seccomp need no privilege and no
//! namespace, so they work under the systemd unit and in a container. What they forbid, children inherit.

use std::{
    collections::BTreeMap,
    env, fs, io,
    path::{Path, PathBuf},
    str::FromStr,
};

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus,
    Scope, path_beneath_rules,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};
use serde::{Deserialize, Serialize};

/// The rights of later versions are left unhandled where the kernel lacks them, and seccomp stands in for those.
const NEWEST_ABI: ABI = ABI::V6;

/// Other processes' memory, environment and descriptors stay out of reach within `/proc`.
const READABLE: [&str; 20] = [
    "/bin",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/opt",
    "/proc",
    "/sbin",
    "/sys",
    "/usr",
    "/etc/alternatives",
    "/etc/hosts",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/nsswitch.conf",
    "/etc/os-release",
    "/etc/passwd",
    "/etc/resolv.conf",
    "/etc/ssl/certs",
    "/etc/tpu",
];
/// The beginnings of names in `/dev`. Not all of it, since root owns the disks.
const DEVICES: [&str; 12] =
    ["accel", "dri", "full", "iommu", "kfd", "null", "nvidia", "random", "shm", "urandom", "vfio", "zero"];

/// How this daemon's driver processes are confined.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Confinement {
    /// What an admin has added to the paths that they may read and write.
    pub paths: Vec<PathBuf>,
    /// Out of reach, even inside a folder that is not.
    pub secrets: Vec<PathBuf>,
}

/// The files of one driver process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sandbox {
    pub confinement: Confinement,
    pub library: Option<PathBuf>,
}

impl Confinement {
    /// Says what the kernel lacks, if anything.
    pub fn check_kernel() -> Result<(), String> {
        let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        (ruleset.handle_access(AccessFs::from_all(ABI::V1)).and_then(Ruleset::create))
            .map_err(|_| "Landlock is not available (it needs Linux 5.13, and `landlock` among the kernel's lsm)")?;
        // A filter stays with its thread.
        let trial = std::thread::spawn(|| seccompiler::apply_filter(&filter()?).map_err(io::Error::other)).join();
        trial.ok().and_then(Result::ok).ok_or_else(|| "seccomp filters are not available".to_owned())
    }
}

impl FromStr for Sandbox {
    type Err = serde_json::Error;

    fn from_str(json: &str) -> serde_json::Result<Self> {
        serde_json::from_str(json)
    }
}

impl Sandbox {
    /// Call it while there is one thread, and with a folder of this process's own as `TMPDIR`.
    pub fn enter(&self) -> anyhow::Result<()> {
        let searched = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let readable = (READABLE.iter().map(PathBuf::from))
            .chain(env::current_exe())
            .chain(env::split_paths(&searched))
            .chain(self.library.iter().flat_map(|library| installed_with(library)));
        let is_device =
            |path: &PathBuf| DEVICES.iter().any(|name| path.to_string_lossy().starts_with(&format!("/dev/{name}")));
        let writable = (children(Path::new("/dev")).filter(is_device))
            .chain([env::temp_dir(), "/proc/self".into()])
            .chain(self.confinement.paths.iter().cloned());

        let everything = AccessFs::from_all(NEWEST_ABI);
        let allow = |paths: Vec<PathBuf>, access: BitFlags<AccessFs>| path_beneath_rules(paths, access);
        let status = (Ruleset::default().handle_access(everything)?.scope(Scope::from_all(NEWEST_ABI))?.create()?)
            .add_rules(allow(self.without_secrets(readable), AccessFs::from_read(NEWEST_ABI)))?
            .add_rules(allow(self.without_secrets(writable), everything))?
            .restrict_self()?;
        anyhow::ensure!(status.ruleset != RulesetStatus::NotEnforced, "the kernel has not enforced Landlock");
        Ok(())
    }

    /// Landlock can only allow, so a folder that holds a secret gives way to the rest of what it holds.
    fn without_secrets(&self, paths: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
        let secrets: Vec<_> = self.confinement.secrets.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let (mut allowed, mut pending): (Vec<PathBuf>, Vec<_>) =
            (Vec::new(), paths.filter_map(|path| path.canonicalize().ok()).collect());
        while let Some(path) = pending.pop() {
            if secrets.iter().any(|secret| path.starts_with(secret)) {
                continue;
            }
            match secrets.iter().any(|secret| secret.starts_with(&path)) {
                true => pending.extend(children(&path).filter(|child| !child.is_symlink())),
                false => allowed.push(path),
            }
        }
        allowed
    }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A library from pip finds what it needs in other packages. Any other gets just itself and the libraries beside it.
fn installed_with(library: &Path) -> Vec<PathBuf> {
    let library = library.canonicalize().unwrap_or_default();
    let packages = library.ancestors().find(|it| it.ends_with("site-packages") || it.ends_with("dist-packages"));
    let is_library = |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().contains(".so"));
    let beside = library.parent().into_iter().flat_map(children).filter(is_library);
    beside.chain(packages.map(Path::to_owned)).chain([library.clone()]).collect()
}

/// Call it once the library has started, which may need the metadata server, and before any user's program runs.
pub fn refuse_calls() -> io::Result<()> {
    seccompiler::apply_filter_all_threads(&filter()?).map_err(io::Error::other)
}

fn filter() -> io::Result<BpfProgram> {
    use SeccompCmpOp::{Eq, MaskedEq, Ne};
    use libc::*;

    /// Numbered alike on every architecture.
    const LATER_CALLS: [(&str, i64); 4] =
        [("fchmodat2", 452), ("setxattrat", 463), ("removexattrat", 466), ("file_setattr", 469)];
    const F_SETOWN_EX: u64 = 15;
    const FIOSETOWN: u64 = 0x8901;
    const SIOCSPGRP: u64 = 0x8902;

    let always = [
        // To reach the daemon's socket, or etcd, or the cloud's credentials.
        &[SYS_connect, SYS_io_uring_setup][..],
        // To change a file without opening it for writing, which Landlock does not see.
        &[
            SYS_truncate,
            SYS_fchmod,
            SYS_fchmodat,
            SYS_fchown,
            SYS_fchownat,
            SYS_utimensat,
            SYS_setxattr,
            SYS_lsetxattr,
            SYS_removexattr,
            SYS_lremovexattr,
            SYS_fsetxattr,
            SYS_fremovexattr,
            // Its flags are out of a filter's sight.
            SYS_openat2,
        ],
        #[cfg(target_arch = "x86_64")]
        &[SYS_chmod, SYS_chown, SYS_lchown, SYS_utime, SYS_utimes, SYS_futimesat],
        &LATER_CALLS.map(|(_, number)| number),
        // To outlive the lease, whose end kills the process group.
        &[SYS_setsid, SYS_setpgid],
        // To signal another process, or to read the user's keys.
        &[SYS_tkill, SYS_pidfd_send_signal, SYS_keyctl, SYS_add_key, SYS_request_key],
    ];
    let (own_pid, fast_open, truncating) = (u64::from(std::process::id()), MSG_FASTOPEN as u64, O_TRUNC as u64);
    // As a mode, all of O_ACCMODE opens a file for neither reading nor writing.
    let with_any_access = truncating | O_ACCMODE as u64;
    let depending_on_an_argument = [
        (SYS_kill, 0, Ne, own_pid),
        (SYS_tgkill, 0, Ne, own_pid),
        (SYS_rt_sigqueueinfo, 0, Ne, own_pid),
        (SYS_rt_tgsigqueueinfo, 0, Ne, own_pid),
        (SYS_prlimit64, 0, Ne, 0),
        // These have the kernel send the signal.
        (SYS_fcntl, 1, Eq, F_SETOWN as u64),
        (SYS_fcntl, 1, Eq, F_SETOWN_EX),
        (SYS_ioctl, 1, Eq, FIOSETOWN),
        (SYS_ioctl, 1, Eq, SIOCSPGRP),
        // These connect as they send.
        (SYS_sendto, 3, MaskedEq(fast_open), fast_open),
        (SYS_sendmsg, 2, MaskedEq(fast_open), fast_open),
        (SYS_sendmmsg, 3, MaskedEq(fast_open), fast_open),
        // Before Linux 6.2, Landlock lets a file that may only be read be emptied.
        (SYS_openat, 2, MaskedEq(with_any_access), truncating),
        (SYS_openat, 2, MaskedEq(with_any_access), with_any_access),
        #[cfg(target_arch = "x86_64")]
        (SYS_open, 1, MaskedEq(with_any_access), truncating),
        #[cfg(target_arch = "x86_64")]
        (SYS_open, 1, MaskedEq(with_any_access), with_any_access),
    ];

    let compile = || -> Result<BpfProgram, seccompiler::BackendError> {
        let mut rules: BTreeMap<_, Vec<_>> = always.concat().into_iter().map(|call| (call, Vec::new())).collect();
        for (call, argument, comparison, value) in depending_on_an_argument {
            let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?;
            rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
        }
        let refusal = SeccompAction::Errno(EPERM as u32);
        // The x32 ABI reaches the same calls by other numbers.
        #[cfg(target_arch = "x86_64")]
        rules.extend(
            rules.keys().copied().chain(512..548).map(|call| (call | 0x4000_0000, Vec::new())).collect::<Vec<_>>(),
        );
        SeccompFilter::new(rules, SeccompAction::Allow, refusal, env::consts::ARCH.try_into()?)?.try_into()
    };
    compile().map_err(io::Error::other)
}
