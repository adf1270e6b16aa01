//! Balances sum to zero, and follow from the receipts. No budget, credit limit or price cap is exceeded.

use std::collections::BTreeSet;

use intertie_core::Record;
use intertie_protocol::{Contract, Ending, Hash, Paper, SiteId, Span, Time};

use super::yielding::is_eviction;
use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Balances {
    granted: BTreeSet<Hash>,
}

fn cost(contract: &Contract, span: Span) -> i128 {
    let (proposal, size) = (&contract.proposal, contract.proposal.billed());
    let rates = proposal.rates.zip(proposal.charges().rates, |one, other| one + other);
    let is_void = contract.receipt.iter().any(|receipt| receipt.outcome.ending == Ending::NotStarted);
    i128::from(rates.cpu_hour * size.cpus + rates.gpu_hour * size.gpus) * i128::from(span.0) / 3_600_000
        + i128::from(if is_void && span == Span::ZERO { 0 } else { proposal.charges().fee })
}

/// Returns the time that a contract is charged for. Until there is a receipt, that is its whole duration.
fn held(contract: &Contract) -> Span {
    let outcome = contract.receipt.as_ref().map(|receipt| &receipt.outcome);
    let ran = outcome.map(|outcome| {
        outcome
            .started
            .filter(|_| !is_eviction(outcome))
            .map_or(Span::ZERO, |started| outcome.ended - started)
    });
    ran.unwrap_or(contract.proposal.duration).min(contract.proposal.duration)
}

fn between(own: &Seen, consumer: SiteId, provider: SiteId) -> impl Iterator<Item = &Contract> {
    let all = own.entries.values().map(|entry| &entry.contract);
    all.filter(move |contract| (contract.consumer(), contract.provider()) == (consumer, provider))
}

fn paid_by(own: &Seen, other: SiteId) -> i128 {
    let payment = |paper: &Paper| match paper {
        Paper::Settlement(one) if one.statement.partner == other => i128::from(one.statement.paid),
        Paper::Settlement(one) if one.statement.signer() == other => -i128::from(one.statement.paid),
        _ => 0,
    };
    own.papers.values().map(payment).sum()
}

/// Returns what `other` owes to `own`, by the countersigned receipts and the payments that `own` holds.
fn owed_by(own: &Seen, other: SiteId) -> i128 {
    let settled = |consumer, provider| {
        let all = between(own, consumer, provider).filter(|contract| contract.received.is_some());
        all.map(|contract| cost(contract, held(contract))).sum::<i128>()
    };
    settled(other, own.id) - settled(own.id, other) - paid_by(own, other)
}

fn within_terms(host: &Seen, new: &Contract) -> Finding {
    let Some(agreement) = new.proposal.agreement.and_then(|id| host.agreements.get(&id)) else {
        return Ok(());
    };
    if new.proposal.is_prepaid() || new.proposal.added() == Span::ZERO {
        return Ok(());
    }
    let (terms, id) = (agreement.offer.lent_by(host.id), new.id().short());
    let lent = || between(host, new.consumer(), host.id);
    if let Some(budget) = terms.budget {
        let period =
            |contract: &Contract| (contract.proposal.agreement, contract.grant.issued.0 / budget.period.0);
        let alike = lent().filter(|contract| period(contract) == period(new));
        // An amendment counts for what it adds, until the contract before it has given back the rest.
        let time = |one: &Contract| if one.receipt.is_none() { one.proposal.added() } else { held(one) };
        let drawn: u64 = alike.map(|contract| time(contract).0 * contract.proposal.billed().cpus).sum();
        require(drawn <= Span::hours(budget.cpu_hours).0, || format!("contract {id} overdraws a budget"))?;
    }
    let open = || {
        lent().filter(|one| one.received.is_none()).map(|one| cost(one, one.proposal.added())).sum::<i128>()
    };
    let is_within = |credit: u64| {
        cost(new, new.proposal.added()) == 0 || owed_by(host, new.consumer()) + open() <= credit.into()
    };
    require(terms.credit.is_none_or(is_within), || format!("contract {id} exceeds a credit limit"))
}

impl Checker for Balances {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let (own, Fact::Wrote(records)) = (&sites[site], fact) else { return Ok(()) };
        let contracts = || entries(fact).map(|entry| &entry.contract);
        for contract in contracts().filter(|contract| contract.permit.is_some()) {
            let cap = own.jobs.get(&contract.proposal.job).and_then(|job| job.request.top_price);
            let is_within = cap.is_none_or(|cap| cost(contract, contract.proposal.duration) <= cap.into());
            require(is_within, || {
                format!("contract {} could cost more than its job allows", contract.id().short())
            })?;
        }
        let new: Vec<_> =
            contracts().filter(|one| one.provider() == own.id && self.granted.insert(one.id())).collect();
        // The order within one batch is not known.
        match new[..] {
            [only] if !records.iter().any(|record| matches!(record, Record::Paper(_))) => {
                within_terms(own, only)
            }
            _ => Ok(()),
        }
    }

    fn conclude(&mut self, sites: &[Seen]) -> Finding {
        sum_to_zero(sites)
    }
}

pub(super) fn sum_to_zero(sites: &[Seen]) -> Finding {
    let stated = |own: &Seen, other: &Seen| {
        let account = own.accounts.get(&other.id);
        account.map_or(0, |one| i128::from(one.lent.cost) - i128::from(one.borrowed.cost))
            - paid_by(own, other.id)
    };
    for (index, one) in sites.iter().enumerate() {
        for other in sites.iter().take(index) {
            let sums =
                [stated(one, other), -stated(other, one), owed_by(one, other.id), -owed_by(other, one.id)];
            require(sums.iter().all(|sum| *sum == sums[0]), || {
                format!("{} owes {} {sums:?}, by the two accounts and the two ledgers", other.name, one.name)
            })?;
        }
    }
    Ok(())
}
