//! Who is calling, and what they may do.

use std::{sync::Arc, time::Duration};

use prost::Message;
use tonic::Request;
use tpud_api::{
    error::{Result, error, fail},
    v1,
};
use tpud_core::lease::{Lease, Principal, Process, UnixUser};

use crate::{
    blocking,
    coordinator::Forwarder,
    credentials::Role,
    host::{
        process,
        tcp_peer::{self, Ends, TcpPeer},
    },
    wire::peer,
};

const PROCESS_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Caller {
    pub principal: Principal,
    /// The Unix user behind an anonymous caller, whose leases and cap its own count towards. It has none of that user's
    /// rights, since it may be anyone whom a tunnel or proxy of theirs lets in.
    pub counts_as: Option<Principal>,
    pub role: Role,
    pub origin: Origin,
}

/// How a call has come.
#[derive(Clone)]
pub enum Origin {
    /// The pid is known if the process is in the daemon's pid namespace.
    UnixSocket {
        pid: Option<u32>,
    },
    LocalTcp(Ends),
    Remote,
    Forwarded {
        via: Via,
        is_on_that_host: bool,
    },
}

/// The daemon of the slice that has forwarded a call.
#[derive(Clone)]
pub struct Via {
    pub host_id: usize,
    pub boot_id: Arc<str>,
    pub session: u64,
    /// What it has made of a `local_job`.
    pub job: Option<Process>,
    pub forwarder: Option<Arc<dyn Forwarder>>,
}

impl Caller {
    /// Believed only on the peer port.
    pub const HEADER: &str = "tpud-caller";

    pub fn new(principal: Principal, role: Role, origin: Origin) -> Self {
        Self { principal, counts_as: None, role, origin }
    }

    pub fn to_header(&self, via: Via) -> String {
        let uid_of = |principal: &Principal| principal.unix_user().map(|user| user.uid);
        let header = peer::Caller {
            name: self.principal.to_string(),
            uid: uid_of(&self.principal),
            counts_as_name: self.counts_as.as_ref().map(Principal::to_string).unwrap_or_default(),
            counts_as_uid: self.counts_as.as_ref().and_then(uid_of),
            role: self.role.name().to_owned(),
            is_on_that_host: self.is_on_this_host(),
            host_id: via.host_id as u32,
            boot_id: via.boot_id.to_string(),
            session: via.session,
            job: via.job.map(Into::into),
        };
        base16ct::lower::encode_string(&header.encode_to_vec())
    }

    pub fn from_header(header: &[u8]) -> Option<Self> {
        let header = peer::Caller::decode(&base16ct::lower::decode_vec(header).ok()?[..]).ok()?;
        let host_id = header.host_id as usize;
        let job = header.job.map(Into::into);
        let via = Via { host_id, boot_id: header.boot_id.into(), session: header.session, job, forwarder: None };
        // In a slice on etcd, a host's id is its rank of position.
        let user = |uid| UnixUser { host: host_id, uid };
        Some(Self {
            principal: Principal::new(&header.name, header.uid.map(user)),
            counts_as: header.counts_as_uid.map(|uid| Principal::new(&header.counts_as_name, Some(user(uid)))),
            role: header.role.parse().ok()?,
            origin: Origin::Forwarded { via, is_on_that_host: header.is_on_that_host },
        })
    }

    /// The caller of a request, if it has at least this role.
    pub fn of<T>(request: &Request<T>, needs: Role) -> Result<Self> {
        let caller = request.extensions().get::<Self>().ok_or_else(|| error!(UNAUTHENTICATED, "no caller is known"))?;
        caller.require(needs, "this call")?;
        Ok(caller.clone())
    }

    /// Whose its leases are.
    pub fn account(&self) -> &Principal {
        self.counts_as.as_ref().unwrap_or(&self.principal)
    }

    pub fn is_anonymous(&self) -> bool {
        self.principal == Principal::Anonymous
    }

    /// Whether it is on the host of the daemon that it asked.
    pub fn is_on_this_host(&self) -> bool {
        !matches!(self.origin, Origin::Remote | Origin::Forwarded { is_on_that_host: false, .. })
    }

    pub fn via(&self) -> Option<&Via> {
        if let Origin::Forwarded { via, .. } = &self.origin { Some(via) } else { None }
    }

    pub fn forwarder(&self) -> Option<Arc<dyn Forwarder>> {
        self.via()?.forwarder.clone()
    }

    /// The process behind a `local_job`, if its host's daemon can see it.
    pub async fn job(&self, asked: &v1::HoldRequest) -> Result<Option<Process>> {
        let claimed = asked.process.map(|v1::Process { pid, start_ticks }| Process { pid, start_ticks });
        let needs_a_job = asked.lease_id.is_empty() || !asked.gang.is_empty() || asked.guest;
        if !asked.local_job || !needs_a_job {
            return Ok(None);
        }
        let found = match (&self.origin, claimed) {
            (Origin::Forwarded { via, .. }, _) => return Ok(via.job),
            (&Origin::UnixSocket { pid: Some(pid) }, _) => {
                blocking::within(PROCESS_PATIENCE, move || Ok(process::identify(pid))).await
            }
            (&Origin::LocalTcp(ends), Some(claimed)) => {
                blocking::within(PROCESS_PATIENCE, move || check_claim(claimed, ends)).await
            }
            _ => return Ok(None),
        };
        found.unwrap_or_else(|| {
            fail!(Reason::DaemonSilent, "the daemon's reading of the job's process in /proc is stuck")
        })
    }

    pub fn require(&self, needs: Role, what: &str) -> Result<()> {
        if self.role >= needs {
            return Ok(());
        }
        let caller = &self.principal;
        let role = self.role.name();
        match needs {
            Role::Admin => fail!(
                PERMISSION_DENIED,
                "{what} is for admins, and {caller} is not one; on the Unix socket, root and the daemon's own user usually are"
            ),
            _ => fail!(PERMISSION_DENIED, "{what} needs the role {}, and {caller} is a {role}", needs.name()),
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
        let caller = self.principal.name();
        if self.role < Role::Admin && !allowed.iter().any(|name| name == "*" || name == caller) {
            fail!(PERMISSION_DENIED, "{caller} may not run programs; an admin can allow it with --compute-users");
        }
        Ok(())
    }

    /// Whether this caller may keep, use or end a lease. A wrong secret is refused whoever sends it, since it
    /// means that they have another lease in mind.
    pub fn check_holds(&self, lease: &Lease, secret: &str) -> Result<()> {
        self.require(Role::User, "acting on a lease")?;
        let Lease { id, request, .. } = lease;
        let secret = secret.trim();
        if !secret.is_empty() && !lease.secret.matches(secret) {
            fail!(PERMISSION_DENIED, "that is not the secret of lease {id}");
        }
        let is_owner = self.principal.compare(&request.owner);
        if self.role == Role::Admin || (is_owner == Some(true) && !self.is_anonymous()) {
            return Ok(());
        }
        // Where either side's identity is not known, the secret is all that there is to go by.
        let may_be_owner = is_owner.is_none() && request.caller == request.owner;
        if !self.is_anonymous() && request.caller != Principal::Anonymous && !may_be_owner {
            let (owner, caller) = (&request.owner, &self.principal);
            fail!(PERMISSION_DENIED, "lease {id} belongs to {owner}, not to {caller}; an admin can revoke it");
        }
        if secret.is_empty() {
            fail!(PERMISSION_DENIED, "lease {id} needs its secret");
        }
        Ok(())
    }
}

/// A lease's chips wait for its job to exit, so nobody may name a process that is not their own.
fn check_claim(claimed: Process, ends: Ends) -> Result<Option<Process>> {
    // Otherwise it is a process of another pid namespace.
    if process::identify(claimed.pid) != Some(claimed) {
        return Ok(None);
    }
    let is_theirs = match tcp_peer::find(ends) {
        TcpPeer::User(uid) => process::users(claimed.pid).is_some_and(|users| users.contains(&uid)),
        TcpPeer::Gone => false,
        TcpPeer::Unknown => return Ok(None),
    };
    if !is_theirs || claimed.pid == 1 {
        fail!(PERMISSION_DENIED, "pid {} is not the caller's own process; give that one as `process`", claimed.pid);
    }
    Ok(Some(claimed))
}
