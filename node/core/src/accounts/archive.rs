//! What a site remembers of the contracts that have left its store.

use intertie_protocol::{Contract, Proposal, Refusal, RuleName, SiteId};

use super::Accounts;
use crate::context::Context;
use crate::records::{Archived, Record};

impl Accounts {
    pub(crate) fn archived(&self, partner: SiteId) -> Archived {
        let (before, lapsed, lent, borrowed) = Default::default();
        self.archived.get(&partner).copied().unwrap_or(Archived { partner, before, lapsed, lent, borrowed })
    }

    pub(crate) fn all_archived(&self) -> impl Iterator<Item = &Archived> {
        self.archived.values()
    }

    pub(crate) fn is_archived(&self, contract: &Contract) -> bool {
        contract.grant.issued < self.archived(contract.other(self.me)).before
    }

    /// A proposal that is repeated after its contract was archived must not get a second contract.
    pub(crate) fn check_not_archived(&self, proposal: &Proposal) -> Result<(), Refusal> {
        if proposal.permit_by > self.archived(proposal.consumer()).lapsed {
            return Ok(());
        }
        Err(Refusal::later(RuleName::SiteClock, "the proposal is older than the site's archive", None))
    }

    pub(crate) fn restore_archived(&mut self, archived: Archived) {
        self.archived.insert(archived.partner, archived);
    }

    pub(crate) fn note_archived(&mut self, cx: &mut Context, archived: Archived) {
        cx.write(Record::Archived(archived));
        self.restore_archived(archived);
    }
}
