//! Statements, by which two sites agree on what one owes the other.

use std::collections::BTreeSet;

use intertie_protocol::{
    Contract, Credits, Endorsement, Hash, Message, Paper, Refusal, RuleName, Settlement, Signed, SiteId,
    Statement, Totals,
};

use super::{Accounts, MOST_UNSETTLED};
use crate::agreements::Agreements;
use crate::context::Context;
use crate::contracts::OpenContracts;
use crate::ids::ContractId;
use crate::interface::{Dropped, authorise};
use crate::peers::Peers;
use crate::records::PartnerBalance;

impl Accounts {
    /// Asks a partner to endorse the balance. Returns the number that [`Output::Answered`] will carry, and the statement's
    /// id. The statement is stored only once both sites have signed.
    pub(crate) fn state_balance(
        &self,
        cx: &mut Context,
        agreements: &Agreements,
        contracts: &OpenContracts,
        partner: SiteId,
        paid: u64,
    ) -> Result<(u64, Hash), Refusal> {
        agreements.check_room_for_paper(partner)?;
        let (PartnerBalance { lent, borrowed, .. }, owed) =
            (self.with(partner), self.owed_by(agreements, partner));
        let balance = owed - i128::from(paid);
        if paid > 0 && balance < 0 {
            let reason =
                format!("the payment is more than the {} credits that are owed", Credits(owed.max(0)));
            return Err(Refusal::never(RuleName::StatementPaid, reason));
        }
        let statement = cx.sign(Statement { partner, issued: cx.now, lent, borrowed, paid, balance });
        let ended =
            contracts.live().map(|entry| &entry.contract).filter(|contract| contract.receipt.is_some());
        let unsettled = ended.filter(|contract| contract.consumer() == partner).map(Contract::id).collect();
        let (id, named) = (cx.rng.u64(..), statement.id());
        cx.send(partner, Message::Statement { id, statement, unsettled });
        Ok((id, named))
    }

    /// Checks that a partner's statement is sound in form.
    pub(crate) fn vet_statement(
        &self,
        peers: &Peers,
        from: SiteId,
        statement: &Signed<Statement>,
        unsettled: &[ContractId],
    ) -> Result<(), Dropped> {
        authorise(statement.partner == self.me, "a statement for another site")?;
        if unsettled.len() > 2 * MOST_UNSETTLED as usize {
            return Err(Dropped::Oversized("too many contracts"));
        }
        Ok(peers.keys().verify(statement, from)?)
    }

    /// Endorses a statement if it matches this site's own figures. `is_heard` says whether those figures are up to date.
    ///
    /// Every countersignature from the sender has arrived before its statement, but this site's own countersignatures may
    /// still be on their way. The statement lists those contracts as `unsettled`, and they are left out of the comparison.
    pub(crate) fn endorse(
        &self,
        cx: &mut Context,
        agreements: &mut Agreements,
        contracts: &OpenContracts,
        statement: Signed<Statement>,
        unsettled: Vec<ContractId>,
        is_heard: Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let from = statement.signer();
        if let Some(earlier) = agreements.settlements(from).iter().find(|known| known.statement == statement)
        {
            cx.send(from, Message::Paper(Paper::Settlement(earlier.clone())));
            return Ok(());
        }
        is_heard.and(agreements.check_room_for_paper(from))?;
        let listed = BTreeSet::from_iter(unsettled)
            .into_iter()
            .filter_map(|id| Some(contracts.look_up(cx, id)?.contract));
        let crossing = listed.filter(|contract| contract.provider() == from && contract.received.is_some());
        let crossing = crossing.fold(Totals::default(), |sum, contract| sum.plus(Totals::of(&contract)));
        let PartnerBalance { lent, borrowed, .. } = self.with(from);
        let owed = -self.owed_by(agreements, from) - i128::from(crossing.cost) - i128::from(statement.paid);
        if (statement.lent, statement.borrowed, statement.balance) != (borrowed.minus(crossing), lent, owed) {
            let reason = format!(
                "its ledger has {} contracts lent, {} borrowed and a debt of {}; \
                 see `intertie ledger compare`, or try again",
                lent.contracts,
                borrowed.contracts,
                Credits(owed)
            );
            return Err(Refusal::later(RuleName::LedgerDiffers, reason, None));
        }
        let endorsement = cx.sign(Endorsement { statement: statement.id() });
        agreements.file(cx, Paper::Settlement(Settlement { statement, endorsement }));
        Ok(())
    }
}
