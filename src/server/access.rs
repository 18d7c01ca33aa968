//! Who is calling, and what they may do.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tonic::Request;

use crate::{
    api::v1,
    coordinator::Forwarder,
    credentials::Role,
    error::{Result, error, fail},
    host::process,
    lease::{Lease, Process},
};

/// Everyone on loopback TCP while there are no credentials. No account can have a space in its name.
const ANONYMOUS: &str = "anonymous (loopback)";

#[derive(Clone, Serialize, Deserialize)]
pub struct Caller {
    pub name: Arc<str>,
    pub role: Role,
    pub is_on_this_host: bool,
    /// Known on the Unix socket, if the process is in the daemon's pid namespace.
    pub pid: Option<u32>,
    pub via: Option<Via>,
}

/// The daemon of the slice that has forwarded a call. It is the host that the caller's `is_on_this_host` is about.
#[derive(Clone, Serialize, Deserialize)]
pub struct Via {
    pub host_id: usize,
    pub boot_id: Arc<str>,
    pub session: u64,
    /// What it has made of a `local_job`.
    pub job: Option<Process>,
    #[serde(skip)]
    pub forwarder: Option<Arc<dyn Forwarder>>,
}

impl Caller {
    /// Believed only on the peer port.
    pub const HEADER: &str = "tpud-caller";

    pub fn new(name: Arc<str>, role: Role, is_on_this_host: bool) -> Self {
        Self { name, role, is_on_this_host, pid: None, via: None }
    }

    pub fn anonymous() -> Self {
        Self::new(ANONYMOUS.into(), Role::User, true)
    }

    pub fn to_header(&self) -> String {
        base16ct::lower::encode_string(&serde_json::to_vec(self).expect("it has no maps"))
    }

    pub fn from_header(header: &[u8]) -> Option<Self> {
        serde_json::from_slice(&base16ct::lower::decode_vec(header).ok()?).ok()
    }

    pub fn forwarder(&self) -> Option<Arc<dyn Forwarder>> {
        self.via.as_ref()?.forwarder.clone()
    }

    /// The process behind a `local_job`, if its host's daemon can see it.
    pub fn job(&self, asked: &v1::HoldRequest) -> Option<Process> {
        let claimed = asked.process.map(|v1::Process { pid, start_ticks }| Process { pid, start_ticks });
        match (&self.via, self.pid) {
            _ if !asked.local_job || !self.is_on_this_host => None,
            (Some(via), _) => via.job,
            (None, Some(pid)) => process::identify(pid),
            (None, None) => claimed.filter(|claimed| process::identify(claimed.pid) == Some(*claimed)),
        }
    }

    /// The caller of a request, if it has at least this role.
    pub fn of<T>(request: &Request<T>, needs: Role) -> Result<Self> {
        let caller = request.extensions().get::<Self>().ok_or_else(|| error!(UNAUTHENTICATED, "no caller is known"))?;
        caller.require(needs, "this call")?;
        Ok(caller.clone())
    }

    pub fn is_anonymous(&self) -> bool {
        *self.name == *ANONYMOUS
    }

    pub fn require(&self, needs: Role, what: &str) -> Result<()> {
        match needs {
            _ if self.role >= needs => Ok(()),
            Role::Admin => fail!(
                PERMISSION_DENIED,
                "{what} is for admins, and {} is not one; on the Unix socket, root and the daemon's own user are",
                self.name
            ),
            _ => fail!(
                PERMISSION_DENIED,
                "{what} needs the role {}, and {} is a {}",
                needs.name(),
                self.name,
                self.role.name()
            ),
        }
    }

    /// Running a program is running code on the host.
    pub fn check_may_compute(&self, allowed: &[String]) -> Result<()> {
        self.require(Role::User, "running programs")?;
        if self.is_anonymous() {
            fail!(
                PERMISSION_DENIED,
                "running programs needs an identity; use the Unix socket, or TLS with credentials"
            );
        }
        if self.role < Role::Admin && !allowed.iter().any(|name| ["*", &self.name].contains(&name.trim())) {
            fail!(PERMISSION_DENIED, "{} may not run programs; an admin can allow it with --compute-users", self.name);
        }
        Ok(())
    }

    /// Whether this caller may keep, use or end a lease. A wrong secret is refused whoever sends it, since it
    /// means that they have another lease in mind.
    pub fn check_holds(&self, lease: &Lease, secret: &str) -> Result<()> {
        self.require(Role::User, "acting on a lease")?;
        let (id, owner, secret) = (lease.id, &lease.request.owner, secret.trim());
        if !secret.is_empty() && !lease.secret.matches(secret) {
            fail!(PERMISSION_DENIED, "that is not the secret of lease {id}");
        }
        // Where either side has no identity, the secret is all that there is to go by.
        let goes_by_secret = self.is_anonymous() || **owner == *ANONYMOUS;
        match self.role {
            Role::Admin => Ok(()),
            _ if goes_by_secret && secret.is_empty() => fail!(PERMISSION_DENIED, "lease {id} needs its secret"),
            _ if goes_by_secret || self.name == *owner => Ok(()),
            _ => {
                fail!(PERMISSION_DENIED, "lease {id} belongs to {owner}, not to {}; an admin can revoke it", self.name)
            }
        }
    }
}
