//! Taking in a partner's copy of a contract that this site lacks or doubts, and going on with it once the partner is heard.

use intertie_protocol::{Contract, Evidence, Paper, SiteId};

use crate::base::Base;
use crate::consumer::Consumer;
use crate::facts::Fact;
use crate::interface::{Arrival, Dropped};
use crate::jobs::Jobs;
use crate::provider::Provider;
use crate::records::{Entry, Record};
use crate::timers::Timer;

/// Keeps the contracts that this site lacks or doubts, and checks them.
pub(crate) fn missing_contracts(base: &Base, mut all: Vec<Evidence>) -> Result<Vec<Evidence>, Dropped> {
    all.retain(|Evidence { contract, .. }| match base.look_up(contract.id()) {
        Some(own) => own.is_live() && own.is_doubted,
        None => !base.accounts.is_archived(contract),
    });
    for evidence in &all {
        evidence.verify()?;
        base.peers.keys_with(&evidence.contract.proposal.route(), &evidence.certificates)?;
    }
    Ok(all)
}

/// Takes a contract through the steps that the site has forgotten. Its evidence has been checked.
pub(crate) fn take_back(
    base: &mut Base,
    consumer: &mut Consumer,
    provider: &mut Provider,
    jobs: &mut Jobs,
    evidence: Evidence,
) {
    let Evidence { certificates, charter, agreement, contract: theirs } = evidence;
    let (id, me) = (theirs.id(), base.cx.me);
    base.peers.learn(&mut base.cx, &certificates);
    if let Some(agreement) = agreement {
        base.agreements.keep(&mut base.cx, Paper::Agreement(agreement));
    }
    if base.cx.store.edition(charter.id()).is_none() {
        base.cx.write(Record::Edition(charter.clone()));
    }
    if base.vos.charter(charter.vo()).is_none_or(|known| known.version < charter.version) {
        base.vos.adopt_charter(&mut base.cx, &base.peers, &base.agreements, charter, theirs.other(me));
    }
    if base.contracts.get(id).is_none() {
        let granted =
            Contract { permit: None, original: None, receipt: None, received: None, ..theirs.clone() };
        let entry = Entry { is_doubted: true, ..Entry::new(granted) };
        if theirs.provider() == me {
            provider.enter(base, entry);
        } else {
            consumer.enter(&entry.contract);
            base.contracts.insert(entry);
        }
    }
    let own = &base.contracts.entry(id).contract;
    if own.received.is_some() {
        return;
    }
    let permit = theirs.permit.filter(|_| own.permit.is_none());
    let receipt = theirs.receipt.filter(|receipt| own.receipt.as_ref() != Some(receipt));
    let (is_home, had_receipt) = (!own.proposal.is_forwarded(), own.receipt.is_some());
    if receipt.is_some() {
        base.contracts.edit(id).contract.original = theirs.original;
    }
    if theirs.proposal.provider == me {
        if permit.is_some() {
            base.contracts.edit(id).contract.permit = permit;
        }
        if let Some(receipt) = receipt {
            provider.take_receipt_back(base, id, receipt);
        }
        if let Some(received) = theirs.received {
            provider.settle(base, id, received);
        }
        return;
    }
    if let Some(permit) = permit {
        consumer.keep_permit(base, id, permit.clone());
        if is_home {
            jobs.take_permit_back(base, consumer, &theirs.proposal, &permit);
        }
    }
    if let Some(receipt) = receipt {
        consumer.keep_receipt(base, id, receipt);
        if is_home && !had_receipt {
            base.vos.refund(&mut base.cx, &base.contracts.entry(id).contract);
        }
    }
    if let Some(received) = theirs.received {
        consumer.keep_countersignature(base, id, received, Ok(Arrival::default()));
    }
}

/// Goes on with the contracts that were frozen until this partner was heard, unless they still wait for another site.
pub(crate) fn thaw(base: &mut Base, consumer: &mut Consumer, provider: &mut Provider, site: SiteId) {
    let is_due = |entry: &&Entry| {
        entry.is_doubted && !base.restore.is_frozen(entry) && entry.contract.proposal.route().contains(&site)
    };
    let due: Vec<_> = base.contracts.live().filter(is_due).map(|entry| entry.contract.clone()).collect();
    let (provided, consumed): (Vec<_>, Vec<_>) =
        due.into_iter().partition(|contract| contract.provider() == base.cx.me);
    for contract in provided {
        join_legs(base, consumer, provider, &contract);
        if base.contracts.is_unended(contract.id()) {
            provider.resume_doubted(base, contract.id());
        }
        provider.resume(&mut base.cx, contract.id());
    }
    for contract in consumed {
        consumer.resume(&mut base.cx, contract.id());
        base.cx.note(Fact::ResultsReady(contract.id()));
    }
}

/// At a site in between, ties an upstream contract to the downstream contract that backs it.
fn join_legs(base: &mut Base, consumer: &mut Consumer, provider: &mut Provider, upstream: &Contract) {
    let Some((leg, onward)) = upstream.onward.split_first() else { return };
    let id = leg.proposal.id();
    let downstream = base.look_up(id).unwrap_or_else(|| {
        let granted = Contract::new(leg.proposal.clone(), leg.grant.clone());
        base.cx.wake(Timer::Consumed(id));
        Entry {
            is_doubted: true,
            ..Entry::new(Contract { onward: onward.into(), wholes: upstream.wholes.clone(), ..granted })
        }
    });
    let has_ended = downstream.contract.receipt.is_some();
    consumer.enter(&downstream.contract);
    base.contracts.insert(Entry { upstream: Some(upstream.id()), ..downstream });
    if has_ended {
        provider.pass_receipt(base, id, upstream.id());
    }
}
