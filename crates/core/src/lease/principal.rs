//! Who asks for a lease, and whose it is.

use std::{fmt, sync::Arc};

/// A user of one host. The same uid may be someone else's on another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UnixUser {
    pub host: usize,
    pub uid: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Principal {
    /// Known by uid on their own host, and by name on the others. The name is like `uid:1000` if there is none to be had.
    Unix { user: UnixUser, name: Arc<str> },
    /// The holder of a credential, or someone whom an admin has named.
    Named(Arc<str>),
    /// Anyone on loopback TCP while there are no credentials.
    Anonymous,
    /// The daemon itself, while it measures its chips.
    Probe,
}

// No account has a space or a colon in its name.
const ANONYMOUS: &str = "anonymous (loopback)";
const PROBE: &str = "tpud probe";
const NAMELESS: &str = "uid:";

impl Principal {
    /// The inverse of [`Self::name`] and [`Self::unix_user`].
    pub fn new(name: &str, user: Option<UnixUser>) -> Self {
        match (name, user) {
            (name, Some(user)) => Self::Unix { user, name: name.into() },
            (ANONYMOUS, None) => Self::Anonymous,
            (PROBE, None) => Self::Probe,
            (name, None) => Self::Named(name.into()),
        }
    }

    /// What to call a user who cannot be looked up.
    pub fn name_for_uid(uid: u32) -> Arc<str> {
        format!("{NAMELESS}{uid}").into()
    }

    /// The inverse of [`Self::name_for_uid`].
    pub fn uid_in_name(name: &str) -> Option<u32> {
        name.strip_prefix(NAMELESS)?.parse().ok()
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Unix { name, .. } | Self::Named(name) => name,
            Self::Anonymous => ANONYMOUS,
            Self::Probe => PROBE,
        }
    }

    pub fn unix_user(&self) -> Option<UnixUser> {
        match *self {
            Self::Unix { user, .. } => Some(user),
            _ => None,
        }
    }

    /// Whether the two are one person. `None` if only their names could tell, and one of those is not known.
    pub fn compare(&self, other: &Self) -> Option<bool> {
        match self.unix_user().zip(other.unix_user()) {
            Some((ours, theirs)) if ours.host == theirs.host => Some(ours.uid == theirs.uid),
            _ if self.name() == other.name() => Some(true),
            _ if [self, other].iter().any(|it| it.name().starts_with(NAMELESS)) => None,
            _ => Some(false),
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        self.compare(other) == Some(true)
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_goes_by_uid_on_one_host_and_by_name_between_hosts() {
        let unix = |host, uid, name| Principal::new(name, Some(UnixUser { host, uid }));
        for (other, is_the_same) in [
            (unix(0, 7, "uid:7"), Some(true)),
            (unix(0, 8, "alice"), Some(false)),
            (unix(1, 8, "alice"), Some(true)),
            (unix(1, 7, "bob"), Some(false)),
            (unix(1, 7, "uid:7"), None),
            (Principal::Named("alice".into()), Some(true)),
            (Principal::Anonymous, Some(false)),
        ] {
            assert_eq!(unix(0, 7, "alice").compare(&other), is_the_same, "{other:?}");
        }
    }
}
