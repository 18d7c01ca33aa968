//! Where a daemon listens unless told otherwise.

use std::path::{Path, PathBuf};

pub const DEFAULT_PORT: u16 = 8460;
/// The daemon's Unix socket if it may create that, and otherwise [`SHARED_SOCKET`].
pub const SYSTEM_SOCKET: &str = "/run/tpud/tpud.sock";
/// In Linux's abstract namespace, where any user's daemon can listen and every user's client can look.
pub const SHARED_SOCKET: &str = "@tpud";

pub fn is_default_socket(name: &Path) -> bool {
    [SYSTEM_SOCKET, SHARED_SOCKET].map(Path::new).contains(&name)
}

/// A socket's name as the kernel takes it: there a leading NUL, and not `@`, marks the abstract namespace.
pub fn socket_address(name: &Path) -> PathBuf {
    name.to_str()
        .and_then(|name| name.strip_prefix('@'))
        .map_or_else(|| name.to_owned(), |name| format!("\0{name}").into())
}
