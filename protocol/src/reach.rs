//! What lies beyond a partner: the sites that it would pass jobs on to. Hints, which bind nobody.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{
    Advert, Card, Document, Feature, Invalid, Label, Modules, Name, Proposal, Rates, Rule, Signed, SiteId,
    Terms, Time,
};

/// One way to one site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    /// The sites after the one that tells of it. The last is the host, which runs the job.
    pub via: Vec<(SiteId, Name)>,
    /// The host's, without its addresses and partners.
    pub card: Card,
    /// The host's, without its banned users.
    pub rules: Vec<Rule>,
    /// What all the agreements on the way allow, for any VO.
    pub terms: Terms,
    /// The range within which the host's price moves.
    pub range: (Rates, Rates),
    /// When the first of those agreements ends.
    pub expires: Time,
}

impl Reach {
    /// The most that one partner may tell of.
    pub const MOST: usize = Advert::MOST_BEYOND;

    /// `None` only in one that fails [`Self::check`].
    pub fn host(&self) -> Option<SiteId> {
        self.via.last().map(|(site, _)| *site)
    }

    pub fn check(&self) -> Result<(), Invalid> {
        require((1..Proposal::MOST_HOPS).contains(&self.via.len()), "a way has 1 to 7 further sites")?;
        self.card.check().and(Rule::check_all(&self.rules))
    }
}

/// What a site tells a partner of its own features, and of those of the hosts that it passes jobs on to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features {
    /// The sender's card, with its list of features.
    pub card: Signed<Card>,
    /// Orders the messages that have the same card.
    pub revision: u64,
    /// For each host, those of its features that every site on the way can pass on.
    pub beyond: Vec<(SiteId, Vec<Name>)>,
    /// The labels of those of the sender's rules that let jobs connect to other machines.
    pub outbound: Vec<Label>,
    /// The modules that the sender's own pools share.
    pub modules: Vec<Modules>,
    pub maintenance: Vec<Maintenance>,
}

/// A time for which a site plans to run no guests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Maintenance {
    /// `None` is the whole site.
    pub pool: Option<Name>,
    pub from: Time,
    pub until: Time,
}

impl Maintenance {
    /// The most that one site may plan.
    pub const MOST: usize = 256;
}

impl Features {
    pub fn check(&self) -> Result<(), Invalid> {
        let is_short = |(_, names): &(SiteId, Vec<Name>)| names.len() <= Feature::MOST;
        let is_small = self.beyond.len() <= Reach::MOST && self.beyond.iter().all(is_short);
        require(is_small && self.outbound.len() <= Rule::MOST, "a list of features is too long")?;
        require(
            self.maintenance.len() <= Maintenance::MOST,
            "a site plans more than 256 times of maintenance",
        )?;
        require(Modules::are_sound(&self.modules), "a list of modules is too long, or is not in order")
    }

    /// The features of the sender itself, or of a host beyond it.
    pub fn of(&self, host: SiteId) -> &[Name] {
        if host == self.card.signer() {
            return &self.card.features;
        }
        self.beyond.iter().find(|(site, _)| *site == host).map_or(&[], |(_, names)| names)
    }
}
