//! A VO manager's request for resources.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Hash, Invalid, Name, Offer, SiteId, Span, Terms, Time, codec};

/// The draft of an offer. Nobody signs it, and it binds nobody.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plea {
    /// The manager's site, which would borrow, and the site that would lend.
    pub home: SiteId,
    pub host: SiteId,
    pub user: String,
    /// The name of the one VO in `terms`.
    pub vo_name: Name,
    pub terms: Terms,
    /// When the agreement would end.
    pub expires: Time,
    pub note: String,
    pub issued: Time,
    /// The site whose admin has turned it down, and the reason.
    pub rejection: Option<(SiteId, String)>,
}

impl Plea {
    pub const LASTS: Span = Span::days(30);

    /// The id stays the same when the request is turned down.
    pub fn id(&self) -> Hash {
        Hash::of(&codec::encode(&Self { rejection: None, ..self.clone() }))
    }

    pub fn lapses(&self) -> Time {
        self.issued + Self::LASTS
    }

    pub fn other(&self, me: SiteId) -> SiteId {
        if self.home == me { self.host } else { self.home }
    }

    pub fn check(&self) -> Result<(), Invalid> {
        let reason = self.rejection.as_ref().map_or(0, |(_, reason)| reason.len());
        require(
            self.note.len().max(reason) <= Offer::LONGEST_NOTE,
            "a note or a reason is longer than 1024 bytes",
        )?;
        require(self.user.len() <= 255, "a user is longer than 255 bytes")?;
        require(
            self.terms.vos.len() == 1 && self.home != self.host,
            "a request is for one VO, and between two sites",
        )?;
        self.terms.check()
    }
}
