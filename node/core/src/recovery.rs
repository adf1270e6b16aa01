//! Noticing that the store has lost something, and catching up from the partners' ledgers.

mod taking_back;

use std::collections::BTreeMap;

use intertie_protocol::{
    Contract, Document, Evidence, Message, Place, Recollection, Signed, SiteId, Span, Time, codec,
};

pub(crate) use self::taking_back::{missing_contracts, take_back, thaw};
use crate::base::Base;
use crate::ids::ContractId;
use crate::interface::{Dropped, Output, authorise};
use crate::timers::Timer;

const ASK_AGAIN: Span = Span::seconds(5);
/// The most entries that are looked at for one answer.
const STRETCH: usize = 512;

#[derive(Default)]
pub(crate) struct CatchUp {
    /// The question that each partner has yet to answer: its number, and the place in the ledger that it asks from.
    asked: BTreeMap<SiteId, (u64, Option<Place>)>,
}

fn is_between(contract: &Contract, one: SiteId, other: SiteId) -> bool {
    [(one, other), (other, one)].contains(&(contract.consumer(), contract.provider()))
}

impl CatchUp {
    /// Asks a partner that has not been heard since the restore for the next stretch of its ledger.
    pub(crate) fn recall(&mut self, base: &mut Base, site: SiteId) {
        if base.restore.is_unheard(site) && base.agreements.is_partner(site) && base.cx.is_connected(site) {
            let (id, after) = *self.asked.entry(site).or_insert_with(|| (base.cx.rng.u64(..), None));
            base.cx.send(site, Message::Recall { id, after });
            base.cx.timers.set(Timer::Recall(site), base.cx.now + ASK_AGAIN);
        }
    }

    /// Whether this is the answer to the open question. An answer is dropped if it holds a contract that is not between its
    /// sender and this site.
    pub(crate) fn is_awaited(
        &self,
        me: SiteId,
        from: SiteId,
        answer: &Recollection,
    ) -> Result<bool, Dropped> {
        if self.asked.get(&from) != Some(&(answer.id, answer.after)) {
            return Ok(false);
        }
        if answer.contracts.len() > Recollection::MOST_CONTRACTS {
            return Err(Dropped::Oversized("too many contracts"));
        }
        let is_shared = |evidence: &Evidence| is_between(&evidence.contract, me, from);
        authorise(answer.contracts.iter().all(is_shared), "a contract between other sites").map(|()| true)
    }

    /// Asks for the next stretch once the contracts of an answer have been taken in. If the answer has no `last` place, the
    /// partner's ledger is complete, and the partner counts as heard.
    pub(crate) fn go_on(&mut self, base: &mut Base, from: SiteId, last: Option<Place>) {
        if last.is_some() {
            self.asked.entry(from).and_modify(|(_, after)| *after = last);
            self.recall(base, from);
        } else {
            self.asked.remove(&from);
            base.restore.note_heard(&mut base.cx, from);
        }
    }
}

/// Whether a partner's message about this contract must be ignored until the site has caught up. Its sender will repeat it.
pub(crate) fn is_too_soon(base: &Base, from: SiteId, contract: ContractId) -> bool {
    let restore = &base.restore;
    restore.recovery().is_some()
        && base.look_up(contract).map_or(restore.is_unheard(from), |entry| restore.is_frozen(&entry))
}

/// Sends a partner that has been restored its contracts from one stretch of the ledger.
pub(crate) fn answer_recall(base: &mut Base, from: SiteId, id: u64, after: Option<Place>) {
    let stretch = base.cx.store.contracts(after, STRETCH);
    let (mut contracts, mut last) = (Vec::new(), after);
    let (mut bytes, mut is_all) = (1024, stretch.len() < STRETCH);
    for contract in stretch {
        let is_shared = [contract.consumer(), contract.provider()].contains(&from);
        if let Some(evidence) = is_shared.then(|| base.evidence(contract.id())).flatten() {
            bytes += codec::encode(&evidence).len();
            if contracts.len() == Recollection::MOST_CONTRACTS
                || !contracts.is_empty() && bytes > codec::LARGEST
            {
                is_all = false;
                break;
            }
            contracts.push(evidence);
        }
        last = Some(contract.place());
    }
    base.cx.send(
        from,
        Message::Recollection(Recollection { id, after, contracts, last: last.filter(|_| !is_all) }),
    );
}

/// Sends a partner the last contract that was settled with it, and the newest unsettled contract that has a permit. From
/// these the partner can tell whether its store has lost something.
pub(crate) fn send_latest(base: &mut Base, site: SiteId) {
    let live = base.contracts.live().map(|entry| &entry.contract);
    let open = live.filter(|one| one.permit.is_some() && is_between(one, base.cx.me, site));
    let settled = base.accounts.with(site).last.and_then(|id| base.look_up(id)).map(|entry| entry.contract);
    let latest: Vec<_> = settled.into_iter().chain(open.max_by_key(|one| one.place()).cloned()).collect();
    if !latest.is_empty() {
        base.cx.send(site, Message::Latest(latest));
    }
}

pub(crate) fn check_latest(base: &mut Base, from: SiteId, latest: &[Contract]) -> Result<(), Dropped> {
    if latest.len() > 2 {
        return Err(Dropped::Oversized("too many contracts"));
    }
    if let Some(proof) =
        latest.iter().filter(|_| !base.restore.is_unheard(from)).find(|one| shows_loss(base, from, one))
    {
        base.restore.note_rolled_back(&mut base.cx);
        base.cx.emit(Output::RolledBack(from, proof.id()));
    }
    Ok(())
}

/// Whether a partner's copy of a contract proves that this site's store has lost something. A site sends nothing that it has
/// not stored, so the proof is a document with this site's own signature that the store lacks.
fn shows_loss(base: &Base, from: SiteId, theirs: &Contract) -> bool {
    let (keys, since) =
        (base.peers.keys(), base.restore.recovery().map_or(Time(0), |recovery| recovery.since));
    let is_proof = is_between(theirs, base.cx.me, from)
        && theirs.proposal.permit_by > since
        && !base.accounts.is_archived(theirs)
        && keys.verify(&theirs.proposal, theirs.consumer()).is_ok()
        && theirs.verify_grant(keys).is_ok();
    if !is_proof {
        return false;
    }
    let own = base.look_up(theirs.id()).map(|entry| entry.contract);
    let permit = theirs.permit.as_ref().filter(|_| own.as_ref().is_none_or(|own| own.permit.is_none()));
    let receipt = theirs.receipt.as_ref().filter(|_| own.as_ref().is_none_or(|own| own.receipt.is_none()));
    own.is_none() && is_own_signature(base, &theirs.grant)
        || permit.is_some_and(|one| theirs.verify_permit(one, keys).is_ok() && is_own_signature(base, one))
        || receipt.is_some_and(|one| one.contract == theirs.id() && is_own_signature(base, one))
}

fn is_own_signature<T: Document>(base: &Base, signed: &Signed<T>) -> bool {
    signed.key_serial() > base.cx.revoked() && base.peers.keys().verify(signed, base.cx.me).is_ok()
}
