//! What this site and each partner owe each other, and how well each host has served this site's jobs.

mod archive;
mod conduct;
mod statements;
mod write_offs;

use std::collections::BTreeMap;

use intertie_policy::{Bug, Suspicion, is_planted};
use intertie_protocol::{
    Budget, Contract, Credits, Outcome, Proposal, Refusal, RuleName, Settlement, SiteId, Span, Time, Totals,
};

use crate::agreements::Agreements;
use crate::context::Context;
use crate::ids::SeriesId;
use crate::records::{Archived, Drawn, PartnerBalance, Record, WriteOff};
use crate::table::Table;

/// The most receipts that one consumer may leave without a countersignature. A contract stays in memory until it is
/// countersigned.
pub(crate) const MOST_UNSETTLED: u32 = 16_384;

pub(crate) struct Accounts {
    me: SiteId,
    balances: Table<SiteId, PartnerBalance>,
    /// For each consumer, the most that its unsettled contracts could cost.
    exposure: BTreeMap<SiteId, i128>,
    archived: BTreeMap<SiteId, Archived>,
    written_off: BTreeMap<SiteId, WriteOff>,
    /// The hosts that have lost jobs or not started them.
    suspects: BTreeMap<SiteId, Suspicion>,
}

fn period_of(budget: Budget, time: Time) -> Time {
    Time(time.0 - time.0 % budget.period.0)
}

fn most_cost(proposal: &Proposal) -> i128 {
    proposal.price(proposal.duration).into()
}

impl Accounts {
    pub(crate) fn new(me: SiteId) -> Self {
        let (balances, exposure, archived, written_off, suspects) = Default::default();
        Self { me, balances, exposure, archived, written_off, suspects }
    }

    pub(crate) fn restore(&mut self, balance: PartnerBalance) {
        self.balances.restore(balance.partner, balance);
    }

    pub(crate) fn flush(&mut self, cx: &mut Context) {
        self.balances.flush(|_| true, |balance| cx.write(Record::Account(balance.clone())));
    }

    pub(crate) fn with(&self, partner: SiteId) -> PartnerBalance {
        let (lent, borrowed, drawn, last) = Default::default();
        self.balances.get(&partner).cloned().unwrap_or(PartnerBalance {
            partner,
            lent,
            borrowed,
            drawn,
            last,
        })
    }

    /// The CPU-milliseconds that this site has lent the partner, and those that it has borrowed from it.
    pub(crate) fn cpu_ms(&self, partner: SiteId) -> (u64, u64) {
        self.balances.get(&partner).map_or((0, 0), |one| (one.lent.cpu_ms, one.borrowed.cpu_ms))
    }

    fn edit(&mut self, partner: SiteId, edit: impl FnOnce(&mut PartnerBalance)) {
        let mut balance = self.with(partner);
        edit(&mut balance);
        self.balances.insert(partner, balance);
    }

    /// What the partner has paid this site, less what this site has paid the partner.
    pub(crate) fn paid_by(&self, agreements: &Agreements, partner: SiteId) -> i128 {
        let signed = |Settlement { statement, .. }: &Settlement| {
            i128::from(statement.paid) * if statement.signer() == self.me { 1 } else { -1 }
        };
        agreements.settlements(partner).iter().map(signed).sum()
    }

    /// What the partner owes this site for settled contracts, in millionths of a credit.
    pub(crate) fn owed_by(&self, agreements: &Agreements, partner: SiteId) -> i128 {
        let PartnerBalance { lent, borrowed, .. } = self.with(partner);
        i128::from(lent.cost) - i128::from(borrowed.cost) - self.paid_by(agreements, partner)
    }

    pub(crate) fn exposure(&self, consumer: SiteId) -> i128 {
        self.exposure.get(&consumer).copied().unwrap_or(0)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.exposure.values().all(|sum| *sum == 0)
    }

    fn drawn(&self, consumer: SiteId, series: SeriesId, since: Time) -> Drawn {
        let mut all = self.balances.get(&consumer).into_iter().flat_map(|balance| &balance.drawn);
        // If an amendment has lengthened the budget's period, what was drawn in the shorter period must still count.
        let found = all.find(|(of, drawn)| *of == series && drawn.since >= since);
        found.map_or(Drawn { since, ..Drawn::default() }, |(_, drawn)| *drawn)
    }

    /// At the provider, checks a proposal against its agreement's budget and credit limit.
    pub(crate) fn check(
        &self,
        agreements: &Agreements,
        proposal: &Proposal,
        now: Time,
    ) -> Result<(), Refusal> {
        let Some(offer) = agreements.offer_of(proposal) else { return Ok(()) };
        let (consumer, terms) = (proposal.consumer(), offer.lent_by(self.me));
        if let Some(budget) = terms.budget {
            self.check_budget(proposal, offer.series, budget, now)?;
        }
        let Some(credit) = terms.credit else { return Ok(()) };
        let cost = i128::from(proposal.price(proposal.added()));
        let owed = self.owed_by(agreements, consumer) + self.exposure(consumer);
        if cost == 0 || owed + cost <= credit.into() {
            return Ok(());
        }
        let [cost, owed, credit] = [cost, owed, credit.into()].map(Credits);
        let reason =
            format!("could cost {cost} credits; the agreement allows a debt of {credit}, with {owed} owed");
        Err(Refusal::later(RuleName::AgreementCredit, reason, None))
    }

    fn check_budget(
        &self,
        proposal: &Proposal,
        series: SeriesId,
        budget: Budget,
        now: Time,
    ) -> Result<(), Refusal> {
        let (since, amount) = (period_of(budget, now), proposal.billed());
        let Drawn { cpu_ms, gpu_ms, .. } = self.drawn(proposal.consumer(), series, since);
        for (unit, drawn, count, hours) in
            [("CPU", cpu_ms, amount.cpus, budget.cpu_hours), ("GPU", gpu_ms, amount.gpus, budget.gpu_hours)]
        {
            let asked = proposal.added() * count;
            if asked > Span::ZERO && asked + Span(drawn) > Span::hours(hours) {
                let [asked, drawn] = [asked, Span(drawn)].map(|span| span.as_seconds() / 3600.0);
                let reason = format!(
                    "needs {asked:.2} {unit}-hours; the agreement allows {hours} in {}, with {drawn:.2} drawn",
                    budget.period
                );
                return Err(Refusal::later(RuleName::AgreementBudget, reason, Some(since + budget.period)));
            }
        }
        Ok(())
    }

    /// Counts the most that a contract which this site provides could cost, until it is settled.
    pub(crate) fn expose(&mut self, contract: &Contract) {
        if contract.consumer() != self.me {
            *self.exposure.entry(contract.consumer()).or_default() += most_cost(&contract.proposal);
        }
    }

    /// Undoes [`Self::expose`] for another site's contract.
    pub(crate) fn unexpose(&mut self, contract: &Contract) {
        *self.exposure.entry(contract.consumer()).or_default() -= most_cost(&contract.proposal);
    }

    /// Draws all of a new contract's time from its agreement's budget.
    pub(crate) fn draw(&mut self, agreements: &Agreements, contract: &Contract) {
        self.change_drawn(agreements, contract, contract.proposal.duration, u64::saturating_add);
    }

    /// Gives back to the budget the time that a contract has not used.
    pub(crate) fn give_back(&mut self, agreements: &Agreements, contract: &Contract, outcome: &Outcome) {
        let unused = Span(contract.proposal.duration.0 - contract.proposal.charged(outcome).0);
        self.change_drawn(agreements, contract, unused, u64::saturating_sub);
    }

    /// Adds the contract's size times `span` to what is drawn from its budget, or subtracts it, as `change` decides. Does
    /// nothing if a later budget period has replaced the period in which the contract was granted.
    fn change_drawn(
        &mut self,
        agreements: &Agreements,
        contract: &Contract,
        span: Span,
        change: fn(u64, u64) -> u64,
    ) {
        let Some(offer) = agreements.offer_of(&contract.proposal) else { return };
        let Some(budget) = offer.lent_by(self.me).budget else { return };
        let (consumer, amount) = (contract.consumer(), contract.proposal.billed());
        let mut drawn = self.drawn(consumer, offer.series, period_of(budget, contract.grant.issued));
        if drawn.since <= contract.grant.issued {
            drawn.cpu_ms = change(drawn.cpu_ms, (span * amount.cpus).0);
            drawn.gpu_ms = change(drawn.gpu_ms, (span * amount.gpus).0);
            self.edit(consumer, |balance| {
                balance.drawn.retain(|(of, _)| *of != offer.series);
                balance.drawn.push((offer.series, drawn));
            });
        }
    }

    /// Adds a contract that has just been countersigned to the balance with its partner. Both of the contract's sites do
    /// this.
    pub(crate) fn enter_settled(&mut self, contract: &Contract) {
        let (consumer, provider, last) = (contract.consumer(), contract.provider(), Some(contract.id()));
        let totals = Totals::of(contract);
        if provider != self.me {
            let totals = if is_planted(Bug::BorrowedTwice) { totals.plus(totals) } else { totals };
            self.edit(provider, |one| (one.borrowed, one.last) = (one.borrowed.plus(totals), last));
        } else if consumer != self.me {
            self.unexpose(contract);
            self.edit(consumer, |one| (one.lent, one.last) = (one.lent.plus(totals), last));
        }
    }
}
