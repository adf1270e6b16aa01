//! The subleases that this site has signed. Every proposal under one comes to this site first, so it can revoke them alone.

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{JobId, Proposal, Refusal, RuleName, Signed, Span, Sublease};

use super::OpenContracts;
use crate::context::Context;
use crate::ids::ContractId;
use crate::records::{Record, Subleased};

/// The most subleases that the site remembers.
const MOST_SUBLEASES: usize = 4096;
/// A revocation must outlast its sublease, since a start may be granted late and clocks differ.
const REMEMBERED_FOR: Span = Span::hours(1);

impl OpenContracts {
    pub(crate) fn subleases(&self) -> impl Iterator<Item = &Subleased> {
        self.subleases.values()
    }

    /// Takes up a stored sublease, or lets the store drop it if its time is over.
    pub(crate) fn restore_sublease(&mut self, cx: &mut Context, one: Subleased) {
        if one.sublease.start + one.sublease.duration + REMEMBERED_FOR <= cx.now {
            return cx.write(Record::Subleased(Subleased { is_over: true, ..one }));
        }
        self.subleases.insert(one.sublease.id(), one);
    }

    pub(crate) fn make_room_for_sublease(&mut self, cx: &mut Context) -> Result<(), Refusal> {
        for one in std::mem::take(&mut self.subleases).into_values() {
            self.restore_sublease(cx, one);
        }
        if self.subleases.len() < MOST_SUBLEASES {
            return Ok(());
        }
        let reason = format!("the site has signed {MOST_SUBLEASES} subleases whose time is not over");
        Err(Refusal::later(RuleName::ReservationCount, reason, None))
    }

    pub(crate) fn note_sublease(
        &mut self,
        cx: &mut Context,
        reservation: JobId,
        sublease: Signed<Sublease>,
        is_revoked: bool,
    ) {
        let one = Subleased { sublease, reservation, is_revoked, is_over: false };
        cx.write(Record::Subleased(one.clone()));
        self.subleases.insert(one.sublease.id(), one);
    }

    pub(crate) fn check_not_revoked(&self, proposal: &Proposal) -> Result<(), Refusal> {
        let known = proposal.sublease().and_then(|sublease| self.subleases.get(&sublease.id()));
        if known.is_some_and(|one| one.is_revoked) && !is_planted(Bug::RevocationIgnored) {
            return Err(Refusal::never(
                RuleName::ReservationSublease,
                "the holder has revoked that sublease",
            ));
        }
        Ok(())
    }

    /// The open contracts by which a partner has taken up the sublease.
    pub(crate) fn sublets_under<'a>(
        &'a self,
        sublease: &'a Signed<Sublease>,
    ) -> impl Iterator<Item = ContractId> + 'a {
        let reservations = self.reserved.iter().map(|(_, id)| *id);
        reservations.filter(move |id| {
            let proposal = self.proposal(*id);
            self.is_unended(*id)
                && proposal.sublease() == Some(sublease)
                && proposal.provider == sublease.signer()
        })
    }
}
