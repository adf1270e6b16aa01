//! What this site and each partner owe each other: balances, budgets, credit limits and statements.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{
    Budget, Certificate, Contract, Credits, Endorsement, Hash, Message, Paper, Proposal, Refusal, Seal,
    Settlement, Signed, SiteId, Span, Statement, Time, Totals,
};

use super::table::Table;
use super::{Dropped, Site};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub partner: SiteId,
    /// Over contracts that are settled.
    pub lent: Totals,
    pub borrowed: Totals,
    /// For each agreement with a budget, by its series: what guests have drawn in its latest period.
    pub drawn: Vec<(Hash, Drawn)>,
    /// The contract that was settled last.
    pub last: Option<Hash>,
}

/// All the time is drawn with the grant, and the receipt gives back what was not used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drawn {
    pub since: Time,
    pub cpu_ms: u64,
    pub gpu_ms: u64,
}

#[derive(Default)]
pub(super) struct Accounts {
    pub(super) all: Table<SiteId, Account>,
    /// By consumer: the most that its contracts that are not settled could cost.
    pub(super) exposure: BTreeMap<SiteId, i128>,
}

fn period_of(budget: Budget, time: Time) -> Time {
    Time(time.0 - time.0 % budget.period.0)
}

fn most_cost(proposal: &Proposal) -> i128 {
    proposal.price(proposal.duration).into()
}

impl Site {
    pub fn account(&self, partner: SiteId) -> Account {
        let (lent, borrowed, drawn, last) = Default::default();
        self.accounts.all.get(&partner).cloned().unwrap_or(Account { partner, lent, borrowed, drawn, last })
    }

    fn edit_account(&mut self, partner: SiteId, edit: impl FnOnce(&mut Account)) {
        let mut account = self.account(partner);
        edit(&mut account);
        self.accounts.all.insert(partner, account);
    }

    /// Every paper, after the certificates that it needs.
    pub fn all_papers(&self) -> (Vec<Signed<Certificate>>, Vec<Paper>) {
        let sites = [&self.me].into_iter().chain(self.peers.dossiers.keys());
        let certificates = sites.flat_map(|site| self.peers.keys.certificates(*site)).cloned().collect();
        (certificates, self.peers.dossiers.values().flat_map(|dossier| dossier.papers()).collect())
    }

    pub fn seal(&self, issued: Time, content: Hash) -> Signed<Seal> {
        self.identity.key.sign(Seal { issued, content })
    }

    pub fn settlements(&self, partner: SiteId) -> &[Settlement] {
        self.peers.dossiers.get(&partner).map_or(&[], |dossier| &dossier.settlements)
    }

    /// What the partner has paid this site, less what it has been paid.
    pub fn paid_by(&self, partner: SiteId) -> i128 {
        let signed = |Settlement { statement, .. }: &Settlement| {
            i128::from(statement.paid) * if statement.signer() == self.me { 1 } else { -1 }
        };
        self.settlements(partner).iter().map(signed).sum()
    }

    /// What the partner owes this site for settled contracts, in millionths of a credit.
    pub fn balance(&self, partner: SiteId) -> i128 {
        let Account { lent, borrowed, .. } = self.account(partner);
        i128::from(lent.cost) - i128::from(borrowed.cost) - self.paid_by(partner)
    }

    pub fn exposure(&self, consumer: SiteId) -> i128 {
        self.accounts.exposure.get(&consumer).copied().unwrap_or(0)
    }

    /// The series and budget of a guest's agreement, if it has one.
    fn budget_of(&self, proposal: &Proposal) -> Option<(Hash, Budget)> {
        let offer = self.offer_of(proposal)?;
        Some((offer.series, offer.lent_by(self.me).budget?))
    }

    fn drawn(&self, consumer: SiteId, series: Hash, since: Time) -> Drawn {
        let all = self.accounts.all.get(&consumer).into_iter().flat_map(|account| &account.drawn);
        // An amendment to a longer period must not forget what the shorter one has seen.
        let found = { all }.find(|(of, drawn)| *of == series && drawn.since >= since);
        found.map_or(Drawn { since, ..Drawn::default() }, |(_, drawn)| *drawn)
    }

    /// At the provider: the agreement's budget and credit limit.
    pub(super) fn check_account(&self, proposal: &Proposal) -> Result<(), Refusal> {
        let (consumer, amount) = (proposal.consumer(), proposal.billed());
        if let Some((series, budget)) = self.budget_of(proposal) {
            let since = period_of(budget, self.now);
            let Drawn { cpu_ms, gpu_ms, .. } = self.drawn(consumer, series, since);
            for (unit, drawn, count, hours) in [
                ("CPU", cpu_ms, amount.cpus, budget.cpu_hours),
                ("GPU", gpu_ms, amount.gpus, budget.gpu_hours),
            ] {
                let (asked, limit) = (proposal.added() * count, Span::hours(hours));
                if asked > Span::ZERO && asked + Span(drawn) > limit {
                    let [asked, drawn] = [asked, Span(drawn)].map(|span| span.as_seconds() / 3600.0);
                    let reason = format!(
                        "needs {asked:.2} {unit}-hours; the agreement allows {hours} in {}, with {drawn:.2} drawn",
                        budget.period
                    );
                    return Err(Refusal::later("agreement.budget", reason, Some(since + budget.period)));
                }
            }
        }
        let Some(credit) = self.offer_of(proposal).and_then(|offer| offer.lent_by(self.me).credit) else {
            return Ok(());
        };
        let (cost, owed) =
            (i128::from(proposal.price(proposal.added())), self.balance(consumer) + self.exposure(consumer));
        if cost == 0 || owed + cost <= credit.into() {
            return Ok(());
        }
        let [cost, owed, credit] = [cost, owed, credit.into()].map(Credits);
        let reason =
            format!("could cost {cost} credits; the agreement allows a debt of {credit}, with {owed} owed");
        Err(Refusal::later("agreement.credit", reason, None))
    }

    pub(super) fn expose(&mut self, contract: &Contract) {
        if contract.consumer() != self.me {
            *self.accounts.exposure.entry(contract.consumer()).or_default() += most_cost(&contract.proposal);
        }
    }

    /// Applies `change` to what is drawn and to the contract's size times `span`, unless its period is over.
    pub(super) fn draw(&mut self, contract: &Contract, span: Span, change: fn(u64, u64) -> u64) {
        let Some((series, budget)) = self.budget_of(&contract.proposal) else { return };
        let (consumer, amount) = (contract.consumer(), contract.proposal.billed());
        let mut drawn = self.drawn(consumer, series, period_of(budget, contract.grant.issued));
        if drawn.since <= contract.grant.issued {
            drawn.cpu_ms = change(drawn.cpu_ms, (span * amount.cpus).0);
            drawn.gpu_ms = change(drawn.gpu_ms, (span * amount.gpus).0);
            self.edit_account(consumer, |account| {
                account.drawn.retain(|(of, _)| *of != series);
                account.drawn.push((series, drawn));
            });
        }
    }

    /// For a contract that has just been countersigned, at either site.
    pub(super) fn enter_settled(&mut self, contract: &Contract) {
        let (consumer, provider, totals) = (contract.consumer(), contract.provider(), Totals::of(contract));
        let last = Some(contract.id());
        if provider != self.me {
            self.edit_account(provider, |one| (one.borrowed, one.last) = (one.borrowed.plus(totals), last));
        } else if consumer != self.me {
            *self.accounts.exposure.entry(consumer).or_default() -= most_cost(&contract.proposal);
            self.edit_account(consumer, |one| (one.lent, one.last) = (one.lent.plus(totals), last));
        }
    }

    /// Asks a partner to endorse the balance. [`super::Output::Answered`] bears the number that this returns, with
    /// the statement's id. The statement is stored only once both have signed.
    pub fn state_balance(&mut self, now: Time, partner: SiteId, paid: u64) -> Result<(u64, Hash), Refusal> {
        self.set_time(now);
        self.unreachable(partner).map_or(Ok(()), Err).and(self.check_room_for_paper(partner))?;
        let (Account { lent, borrowed, .. }, id) = (self.account(partner), self.rng.u64(..));
        let balance = self.balance(partner) - i128::from(paid);
        if paid > 0 && balance < 0 {
            let owed = intertie_protocol::Credits(self.balance(partner).max(0));
            return Err(Refusal::never(
                "statement.paid",
                format!("the payment is more than the {owed} credits that are owed"),
            ));
        }
        let statement =
            self.identity.key.sign(Statement { partner, issued: self.now, lent, borrowed, paid, balance });
        let ended =
            self.live_entries().map(|entry| &entry.contract).filter(|contract| contract.receipt.is_some());
        let unsettled = ended.filter(|contract| contract.consumer() == partner).map(Contract::id).collect();
        let named = statement.id();
        self.send(partner, Message::Statement { id, statement, unsettled });
        Ok((id, named))
    }

    /// All that the sender has countersigned came before its statement. What this site has countersigned may still
    /// be on its way, and is left out again.
    pub(super) fn on_statement(
        &mut self,
        from: SiteId,
        id: u64,
        statement: Signed<Statement>,
        unsettled: Vec<Hash>,
    ) -> Result<(), Dropped> {
        super::interface::authorise(statement.partner == self.me, "a statement for another site")?;
        if unsettled.len() > 2 * super::admission::MOST_UNSETTLED as usize {
            return Err(Dropped::Oversized("too many contracts"));
        }
        self.peers.keys.verify(&statement, from)?;
        let earlier = self.settlements(from).iter().find(|known| known.statement == statement).cloned();
        let refusal = self.check_statement(&statement, unsettled).err().filter(|_| earlier.is_none());
        if let Some(settlement) = earlier {
            self.send(from, Message::Paper(Paper::Settlement(settlement)));
        } else if refusal.is_none() {
            let endorsement = self.identity.key.sign(Endorsement { statement: statement.id() });
            self.file(Paper::Settlement(Settlement { statement, endorsement }));
        }
        self.send(from, Message::Answer { id, refusal });
        Ok(())
    }

    fn check_statement(&self, statement: &Signed<Statement>, unsettled: Vec<Hash>) -> Result<(), Refusal> {
        let from = statement.signer();
        self.check_heard(from).and(self.check_room_for_paper(from))?;
        let contracts =
            BTreeSet::from_iter(unsettled).into_iter().filter_map(|id| Some(self.entry(id)?.contract));
        let crossing =
            contracts.filter(|contract| contract.provider() == from && contract.received.is_some());
        let crossing = crossing.fold(Totals::default(), |sum, contract| sum.plus(Totals::of(&contract)));
        let Account { lent, borrowed, .. } = self.account(from);
        let owed = -self.balance(from) - i128::from(crossing.cost) - i128::from(statement.paid);
        if (statement.lent, statement.borrowed, statement.balance) == (borrowed.minus(crossing), lent, owed) {
            return Ok(());
        }
        let reason = format!(
            "its ledger has {} contracts lent, {} borrowed and a debt of {}; see `intertie ledger compare`, or try again",
            lent.contracts,
            borrowed.contracts,
            Credits(owed)
        );
        Err(Refusal::later("ledger.differs", reason, None))
    }
}
