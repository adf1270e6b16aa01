//! What a manager can ask of a VO's keeper.

use serde::{Deserialize, Serialize};

use crate::{Person, Quota, SiteId, Span, VoId};

/// Sent by the manager's site, which vouches for the user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Petition {
    pub id: u64,
    pub vo: VoId,
    /// The edition that the manager saw, so that a repeated or late petition changes nothing.
    pub edition: u64,
    pub user: String,
    pub group: String,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// With those above it that are missing.
    AddGroup,
    /// With those beneath it.
    RemoveGroup,
    AddMember(Person),
    RemoveMember(Person),
    AddManager(Person),
    RemoveManager(Person),
    AddSite(SiteId),
    RemoveSite(SiteId),
    /// Adds the group if it is missing.
    SetQuota(Box<Quota>),
    SetShare(u32),
    /// Weights for the group and those beneath it. A site that is left out gets nothing, and none at all is even.
    Split(Vec<(SiteId, u32)>),
    /// Splits the group and those beneath it by each site's demand.
    Rebalance,
    SetLease(Span),
    Dissolve,
}
