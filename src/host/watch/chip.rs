//! The evidence about one chip, and what it adds up to.

use std::{io, sync::Arc};

use nix::sys::inotify::WatchDescriptor;

use crate::{
    host::node::{Driver, Identity, Node},
    lease::{Holder, Observation},
};

pub struct WatchedNode {
    pub node: Node,
    pub identity: Result<Identity, io::ErrorKind>,
    pub hints: Option<WatchDescriptor>,
    /// The last hint was an open. Hints merge, so they cannot be counted, but the last one is never lost.
    pub was_opened: bool,
}

#[derive(Default)]
pub struct Chip {
    pub nodes: Vec<WatchedNode>,
    /// Why it is unavailable whatever its nodes show.
    pub fault: Option<Arc<str>>,
    /// A lease's holder may open it at any moment.
    pub is_in_use: bool,
    /// Something has happened since the last census began.
    pub needs_census: bool,
    /// The census that it needed is running.
    pub awaits_census: bool,
    pub holders: Vec<Holder>,
    /// What VFIO said when last asked.
    pub is_busy: Option<Result<bool, io::ErrorKind>>,
    pub reported: Observation,
}

impl Chip {
    /// Whether it could be opened or closed without a hint: through a twin of its node, or one that we cannot watch.
    pub fn can_change_unseen(&self) -> bool {
        self.nodes.iter().any(|it| it.hints.is_none() || !matches!(it.identity, Ok(Identity::File { .. })))
    }

    /// Asks VFIO, if it is such a chip, and returns whether it was.
    pub fn try_opening(&mut self) -> bool {
        let is_vfio =
            |it: &WatchedNode| it.node.driver == Driver::Vfio && matches!(it.identity, Ok(Identity::Device(_)));
        if self.is_in_use || self.nodes.is_empty() || !self.nodes.iter().all(is_vfio) {
            return false;
        }
        let answer = self.nodes.iter().try_fold(false, |busy, it| Ok(busy || it.node.refuses_to_open()?));
        let answer = answer.map_err(|error: io::Error| error.kind());
        match (self.is_busy.replace(answer), answer) {
            (_, Ok(false)) => {
                (self.needs_census, self.awaits_census, self.holders) = Default::default();
                self.nodes.iter_mut().for_each(|node| node.was_opened = false);
            }
            // The census is only to name the holder.
            (earlier, Ok(true)) if earlier != Some(Ok(true)) => self.needs_census = true,
            _ => {}
        }
        answer == Ok(false)
    }

    pub fn observation(&self, blind_spot: Option<&str>) -> Observation {
        let unavailable = self.fault.clone().or_else(|| {
            let missing = self.nodes.iter().find(|it| it.identity == Err(io::ErrorKind::NotFound))?;
            Some(format!("missing: there is no {}", missing.node.path.display()).into())
        });
        if unavailable.is_some() || self.nodes.is_empty() {
            return Observation { unavailable, ..Default::default() };
        }

        let denied = Some(io::ErrorKind::PermissionDenied);
        let forbidden =
            self.nodes.iter().find(|it| it.identity.err() == denied || self.is_busy.and_then(Result::err) == denied);
        let unverified = match (forbidden, blind_spot) {
            _ if matches!(self.is_busy, Some(Ok(_))) => None,
            (Some(it), _) if it.identity.is_err() || blind_spot.is_some() => {
                Some(format!("forbidden: the daemon may not open {}", it.node.path.display()))
            }
            (_, blind_spot) => blind_spot.map(|cause| format!("{cause} from the daemon")),
        };
        let checking = self.needs_census || self.awaits_census;
        let is_seen_open = !self.holders.is_empty() || self.nodes.iter().any(|node| node.was_opened);
        Observation {
            // Presuming it open while in use makes it drain when its lease ends, until it has been looked at.
            open: checking
                || is_seen_open
                || self.is_busy == Some(Ok(true))
                || (self.is_in_use && self.can_change_unseen()),
            checking: checking || (self.is_in_use && self.can_change_unseen()),
            holders: self.holders.clone(),
            unavailable: None,
            silent: false,
            unverified: unverified.map(Into::into),
        }
    }
}
