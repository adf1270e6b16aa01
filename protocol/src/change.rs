//! What a manager can ask of a VO's keeper.

use serde::{Deserialize, Serialize};

use crate::{Group, Person, Quota, SiteId, Span, Tally, VoId};

/// Sent by the manager's site, which vouches for the user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Petition {
    pub id: u64,
    pub vo: VoId,
    /// The edition that the manager saw, so that a repeated or late petition undoes nothing that was done since.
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
    /// Makes those weights even again, which leaves the rest to the sites' demand.
    Rebalance,
    SetLease(Span),
    Dissolve,
    /// Only a keeper with the feature `governance` can read this change and those that follow.
    SetFloor(Tally),
    HandOver(SiteId),
    NameHeir(SiteId, Span),
    DismissHeir,
    /// A manager's word that a site is gone for good, and that its jobs are over. It is removed, and its lease ends now.
    Forget(SiteId),
    /// The heir takes over. This is made at the heir, and never sent.
    Recover,
}

impl Change {
    pub fn needs_governance(&self) -> bool {
        matches!(
            self,
            Self::SetFloor(_)
                | Self::HandOver(_)
                | Self::NameHeir(..)
                | Self::DismissHeir
                | Self::Forget(_)
                | Self::Recover
        )
    }
}

/// A change to one group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edit {
    pub group: String,
    pub change: Change,
}

impl Edit {
    /// The most that make one version of a charter.
    pub const MOST: usize = 8192;

    /// Whether two edits are about the same thing, so that the later might undo the earlier unseen.
    pub fn clashes_with(&self, other: &Self) -> bool {
        use Change::*;
        let is_beneath = |low: &Self, high: &Self| Group::lineage(&low.group).any(|path| path == high.group);
        let is_same_group = self.group == other.group;
        match (&self.change, &other.change) {
            (RemoveGroup, RemoveGroup) | (Split(_) | Rebalance, Split(_) | Rebalance) => {
                is_beneath(self, other) || is_beneath(other, self)
            }
            (RemoveGroup, _) => is_beneath(other, self),
            (_, RemoveGroup) => is_beneath(self, other),
            (AddMember(one) | RemoveMember(one), AddMember(two) | RemoveMember(two))
            | (AddManager(one) | RemoveManager(one), AddManager(two) | RemoveManager(two)) => {
                is_same_group && one == two
            }
            (AddSite(one) | RemoveSite(one) | Forget(one), AddSite(two) | RemoveSite(two) | Forget(two)) => {
                one == two
            }
            (NameHeir(..) | DismissHeir, NameHeir(..) | DismissHeir) => true,
            (one, two) => is_same_group && std::mem::discriminant(one) == std::mem::discriminant(two),
        }
    }
}
