//! What lies beyond a partner: the sites that it would pass jobs on to. Hints, which bind nobody.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Card, Document, Invalid, Name, Proposal, Rates, Rule, SiteId, Terms, Time};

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
    /// That one partner may tell of.
    pub const MOST: usize = 256;

    /// `None` only in one that fails [`Self::check`].
    pub fn host(&self) -> Option<SiteId> {
        self.via.last().map(|(site, _)| *site)
    }

    pub fn check(&self) -> Result<(), Invalid> {
        require((1..Proposal::MOST_HOPS).contains(&self.via.len()), "a way has 1 to 7 further sites")?;
        self.card.check().and(Rule::check_all(&self.rules))
    }
}
