//! What home jobs hold and spend of their VO's quotas. All of a job's time is charged with the permit, and the receipt
//! refunds what was not used.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Denial, Quotas};
use intertie_protocol::{
    Amount, Contract, Ending, JobId, Outlook, Proposal, Quota, Refusal, RuleName, Signed, Span, Tally, Time,
    VoId,
};

use super::Vos;
use crate::context::Context;
use crate::contracts::OpenContracts;
use crate::deadlines::START_WITHIN;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::records::{Job, Record, Request, Spent};

/// The quota that a job holds while it has an open permit, or a proposal on its way.
pub(crate) struct Hold {
    vo: VoId,
    pub(crate) group: String,
    pub(crate) held: Tally,
    pub(crate) contract: ContractId,
    /// When the job's permit was signed. It is set only if the job may be preempted.
    since: Time,
}

#[derive(Default)]
pub(super) struct Holds {
    by_job: BTreeMap<JobId, Hold>,
    /// What the jobs whose proposals are on their way will be charged if those are granted.
    intended: BTreeMap<JobId, Tally>,
    /// The jobs whose permits are preemptible, oldest first.
    preemptible: BTreeMap<VoId, BTreeSet<(Time, JobId)>>,
}

/// What a job of this size and duration takes from a quota.
pub(crate) fn quota_needed(amount: Amount, duration: Span) -> Tally {
    Tally::holding(amount) + Tally::spending(amount, duration)
}

/// What the parts of a co-allocation take from a quota together.
pub(crate) fn quota_needed_by<'a>(parts: impl IntoIterator<Item = &'a Proposal>) -> Tally {
    let needed = |part: &Proposal| {
        let held = if part.amends().is_some() { Amount::ZERO } else { part.billed() };
        Tally::holding(held) + Tally::spending(part.billed(), part.added())
    };
    parts.into_iter().fold(Tally::ZERO, |sum, part| sum + needed(part))
}

impl Vos {
    /// Whether this site may vouch for the user in the group.
    pub(crate) fn check_member(&self, request: &Request) -> Result<(), Refusal> {
        let Request { vo, group, user, .. } = request;
        let Some(charter) =
            self.charter(*vo).filter(|charter| charter.vouchers.contains(&self.me) && !self.has_left(*vo))
        else {
            return Err(Refusal::never(RuleName::VoVoucher, format!("this site does not vouch for {group}")));
        };
        if charter.find(group).is_none() {
            return Err(Refusal::never(
                RuleName::VoGroup,
                format!("there is no group {group}; see `intertie vo show`"),
            ));
        }
        if !request.by_token
            && !self.spellings(*vo, self.me, user).iter().any(|one| charter.admits(one, group))
        {
            let reason =
                format!("{user} is no member of {group}; a manager can run `intertie vo member add`");
            return Err(Refusal::never(RuleName::VoMember, reason));
        }
        Ok(())
    }

    /// Whether the quotas allow the request now, for a job that ends by `until`.
    pub(crate) fn check_quota(&self, request: &Request, amount: Amount, until: Time) -> Result<(), Denial> {
        self.quotas(request.vo).check(&request.group, quota_needed(amount, request.duration), until)
    }

    /// Whether the budgets and the site's lease allow a proposal, whatever it would hold.
    pub(crate) fn can_spend(&self, proposal: &Proposal) -> bool {
        let time = Tally::spending(proposal.shape.total(), proposal.duration);
        self.quotas(proposal.vo).check(&proposal.group, time, proposal.end_by()).is_ok()
    }

    /// Whether the quotas would let the job start within the usual window from `now`.
    pub(crate) fn check_quota_now(&self, request: &Request, amount: Amount, now: Time) -> Result<(), Denial> {
        self.check_quota(request, amount, now + START_WITHIN + request.duration)
    }

    /// Refuses a request that the quotas could never allow.
    pub(crate) fn check_quota_ever(
        &self,
        request: &Request,
        amount: Amount,
        now: Time,
    ) -> Result<(), Refusal> {
        let charter = self.known_charter(request.vo);
        if self.quotas(request.vo).is_leased() && request.duration + START_WITHIN >= charter.lease {
            let reason = format!(
                "needs {}; the VO's lease to this site is {}, which `intertie vo lease` can lengthen",
                request.duration, charter.lease
            );
            return Err(Refusal::never(RuleName::QuotaLease, reason));
        }
        match self.check_quota(request, amount, now) {
            Err(Denial { refusal, .. }) if refusal.outlook == Outlook::Never => Err(refusal),
            _ => Ok(()),
        }
    }

    /// Whether the quotas allow all the parts of a co-allocation together.
    pub(crate) fn check_quota_of(
        &self,
        request: &Request,
        parts: &[&Proposal],
        now: Time,
    ) -> Result<(), Refusal> {
        let asked = quota_needed_by(parts.iter().copied());
        if asked == Tally::ZERO {
            return Ok(());
        }
        // The user or this site may have left the VO while the hosts were asked, and then has no share of its quotas.
        // A sublet or a shrink takes nothing new from them.
        if parts.iter().any(|part| !part.is_prepaid() && part.added() > Span::ZERO) {
            self.check_member(request)?;
        }
        let until = parts.iter().map(|part| part.end_by()).max().unwrap_or(now);
        self.quotas(request.vo).check(&request.group, asked, until).map_err(|denial| denial.refusal)
    }

    /// Lets `trial` hold quota for a moment, to see what fits together. It must release all that it holds.
    pub(crate) fn try_out<T>(&mut self, vo: VoId, trial: impl FnOnce(&mut Quotas) -> T) -> T {
        trial(&mut self.vo_mut(vo).quotas)
    }

    /// Holds quota for a job under this contract, in place of what the job held before.
    pub(crate) fn hold(
        &mut self,
        cx: &mut Context,
        contracts: &OpenContracts,
        job: &Job,
        contract: ContractId,
        amount: Amount,
    ) {
        self.let_go(cx, job.id);
        let (vo, group, held) = (job.request.vo, job.request.group.clone(), Tally::holding(amount));
        self.vo_mut(vo).quotas.hold(&group, held);
        let preemptible =
            contracts.get(contract).map(|entry| &entry.contract).filter(|one| one.proposal.preemptible);
        let since = preemptible.and_then(|contract| contract.permit.as_ref()).map(|permit| permit.issued);
        if let Some(since) = since {
            self.holds.preemptible.entry(vo).or_default().insert((since, job.id));
        }
        self.holds
            .by_job
            .insert(job.id, Hold { vo, group, held, contract, since: since.unwrap_or_default() });
        self.report_soon(cx, vo);
    }

    /// Holds quota for a job whose proposal is on its way. The VO's keeper is told of its hours as if they were spent, since it
    /// would otherwise move them to another site before the permit is signed.
    pub(crate) fn hold_proposed(
        &mut self,
        cx: &mut Context,
        contracts: &OpenContracts,
        job: &Job,
        proposal: &Signed<Proposal>,
    ) {
        self.hold(cx, contracts, job, proposal.id(), proposal.shape.total());
        self.holds.intended.insert(job.id, Tally::spending(proposal.billed(), proposal.duration));
    }

    /// The group and the hours of each such job of a VO.
    pub(super) fn intended(&self, vo: VoId) -> impl Iterator<Item = (&str, Tally)> {
        let holds = self.holds.intended.iter().map(|(job, time)| (&self.holds.by_job[job], *time));
        holds.filter(move |(hold, _)| hold.vo == vo).map(|(hold, time)| (hold.group.as_str(), time))
    }

    /// Holds the quota for a contract that has its permit. An amendment holds nothing while the contract before it still
    /// holds quota.
    pub(crate) fn hold_permitted(
        &mut self,
        cx: &mut Context,
        contracts: &OpenContracts,
        job: &Job,
        id: ContractId,
    ) {
        let proposal = contracts.proposal(id);
        let before = proposal.amends().and_then(|amendment| contracts.get(amendment.last));
        let is_held =
            before.is_some_and(|entry| self.holds.by_job.contains_key(&entry.contract.proposal.job));
        self.hold(cx, contracts, job, id, if is_held { Amount::ZERO } else { proposal.billed() });
    }

    pub(crate) fn let_go(&mut self, cx: &mut Context, job: JobId) {
        let Some(Hold { vo, group, held, since, .. }) = self.holds.by_job.remove(&job) else { return };
        self.holds.intended.remove(&job);
        self.vo_mut(vo).quotas.release(&group, held);
        if let Some(jobs) = self.holds.preemptible.get_mut(&vo) {
            jobs.remove(&(since, job));
        }
        cx.note(Fact::QuotaFreed(vo));
        self.report_soon(cx, vo);
    }

    /// What the VO's preemptible jobs hold, newest first.
    pub(crate) fn preemptible_holds(&self, vo: VoId) -> impl Iterator<Item = &Hold> {
        self.holds.preemptible.get(&vo).into_iter().flatten().rev().map(|(_, job)| &self.holds.by_job[job])
    }

    /// Charges all the time of a contract whose permit was signed `at` that time.
    pub(crate) fn charge(&mut self, cx: &mut Context, proposal: &Proposal, at: Time) {
        let time = Tally::spending(proposal.billed(), proposal.duration);
        self.vo_mut(proposal.vo).quotas.spend(&proposal.group, at, time);
        self.store_spent(cx, proposal, at);
    }

    /// Gives back what a contract with a receipt has not used. A job that was lost may have used all its time.
    pub(crate) fn refund(&mut self, cx: &mut Context, contract: &Contract) {
        let (proposal, Some(permit), Some(receipt)) =
            (&contract.proposal, &contract.permit, &contract.receipt)
        else {
            return;
        };
        if self.holds.by_job.get(&proposal.job).is_some_and(|hold| hold.contract == contract.id()) {
            self.let_go(cx, proposal.job);
        }
        let outcome = &receipt.outcome;
        let charged =
            if outcome.ending == Ending::Lost { proposal.duration } else { proposal.charged(outcome) };
        let time = Tally::spending(proposal.billed(), proposal.duration - charged);
        self.vo_mut(proposal.vo).quotas.refund(&proposal.group, permit.issued, time);
        self.store_spent(cx, proposal, permit.issued);
        cx.note(Fact::QuotaFreed(proposal.vo));
        self.report_soon(cx, proposal.vo);
    }

    fn store_spent(&self, cx: &mut Context, Proposal { vo, group, .. }: &Proposal, at: Time) {
        let (hour, time) = (Time(at.0 - at.0 % Span::hours(1).0), self.quotas(*vo).spent_in(group, at));
        cx.write(Record::Spent(Spent { vo: *vo, group: group.clone(), hour, time }));
    }

    /// Takes up a record of spent time at start-up, or deletes it if no quota's period can reach back to its hour any more.
    pub(crate) fn restore_spent(&mut self, cx: &mut Context, spent: Spent) {
        if spent.hour + Quota::LONGEST_PERIOD + Span::days(1) < cx.now {
            return cx.write(Record::Spent(Spent { time: Tally::ZERO, ..spent }));
        }
        self.vo_mut(spent.vo).quotas.spend(&spent.group, spent.hour, spent.time);
    }
}
