//! Who is calling, and what they may do.

use std::sync::Arc;

use tonic::Request;

use crate::{
    credentials::Role,
    error::{Result, error, fail},
    lease::Lease,
};

/// Everyone on loopback TCP while there are no credentials. No account can have a space in its name.
const ANONYMOUS: &str = "anonymous (loopback)";

#[derive(Clone, Debug, PartialEq)]
pub struct Caller {
    pub name: Arc<str>,
    pub role: Role,
    pub is_on_this_host: bool,
    /// Known on the Unix socket, if the process is in the daemon's pid namespace.
    pub pid: Option<u32>,
}

impl Caller {
    pub fn anonymous() -> Self {
        Self { name: ANONYMOUS.into(), role: Role::User, is_on_this_host: true, pid: None }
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
