//! A virtual organisation's statement about itself.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Amount, Document, Invalid, Name, Signed, SiteId, Time, VoId, codec};

/// Signed by the VO's key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charter {
    pub name: Name,
    /// A higher version replaces a lower one.
    pub version: u64,
    pub issued: Time,
    /// The sites that may say who is a member.
    pub vouchers: Vec<SiteId>,
    pub managers: Vec<Manager>,
    pub allowances: Vec<Allowance>,
}

/// A user of a vouching site who manages a group and all beneath it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manager {
    pub site: SiteId,
    pub user: String,
    pub group: String,
}

/// The part of a group's quota that one home site may spend.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    pub site: SiteId,
    pub group: String,
    pub at_once: Amount,
    pub expires: Time,
}

impl Charter {
    /// The first charter of the VO that holds a site's own users.
    pub fn of_site(name: Name, site: SiteId, issued: Time) -> Self {
        Self { name, version: 1, issued, vouchers: vec![site], managers: vec![], allowances: vec![] }
    }
}

impl Signed<Charter> {
    pub fn vo(&self) -> VoId {
        VoId(self.signer().0)
    }
}

impl Document for Charter {
    const TAG: &'static str = "intertie/charter/1";

    fn check(&self) -> Result<(), Invalid> {
        let entries = self.vouchers.len() + self.managers.len() + self.allowances.len();
        require(entries <= 4096, "a charter has more than 4096 entries")?;
        require(codec::encode(self).len() <= codec::LARGEST / 4, "a charter is larger than 256K")?;
        let managers = self.managers.iter().flat_map(|manager| [&manager.user, &manager.group]);
        let mut texts = managers.chain(self.allowances.iter().map(|allowance| &allowance.group));
        require(texts.all(|text| text.len() <= 255), "a user or group is longer than 255 bytes")
    }
}
