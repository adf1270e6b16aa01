//! What home jobs hold and spend of their VO's quotas. All the time is charged with the permit, and the receipt
//! refunds what was not used.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Denial, Quotas};
use intertie_protocol::{
    Amount, Ending, Group, Hash, JobId, Outlook, Refusal, Release, Span, Tally, Time, Usage, VoId,
};

use super::timers::Timer;
use super::waiting::START_WITHIN;
use super::{Record, Request, Site, Spent};

/// Bounds how often a VO's keeper hears of a change.
pub const REPORT_GAP: Span = Span::seconds(1);

/// For a job with an open permit, or with a proposal on its way.
pub(super) struct Hold {
    pub(super) vo: VoId,
    pub(super) group: String,
    pub(super) held: Tally,
    pub(super) contract: Hash,
    since: Time,
}

#[derive(Default)]
pub(super) struct Holds {
    pub(super) by_job: BTreeMap<JobId, Hold>,
    /// Those whose permits are preemptible, oldest first.
    pub(super) preemptible: BTreeMap<VoId, BTreeSet<(Time, JobId)>>,
}

pub(super) fn ask(amount: Amount, duration: Span) -> Tally {
    Tally::holding(amount) + Tally::spending(amount, duration)
}

impl Site {
    pub fn quotas(&self, vo: VoId) -> Option<&Quotas> {
        self.vos.get(&vo).map(|vo| &vo.quotas)
    }

    /// Whether this site may vouch for the user in the group.
    pub(super) fn check_member(&self, request: &Request) -> Result<(), Refusal> {
        let Request { vo, group, user, .. } = request;
        let charter = self.charter(*vo).filter(|charter| charter.vouchers.contains(&self.me));
        let charter = charter
            .ok_or_else(|| Refusal::never("vo.voucher", format!("this site does not vouch for {group}")))?;
        if charter.find(group).is_none() {
            return Err(Refusal::never(
                "vo.group",
                format!("there is no group {group}; see `intertie vo show`"),
            ));
        }
        if !request.by_token
            && !self.spellings(charter.vo(), self.me, user).iter().any(|one| charter.admits(one, group))
        {
            return Err(Refusal::never(
                "vo.member",
                format!("{user} is no member of {group}; a manager can run `intertie vo member add`"),
            ));
        }
        Ok(())
    }

    /// Whether the quotas allow it now, for a job that ends by `until`.
    pub(super) fn check_quota(&self, request: &Request, amount: Amount, until: Time) -> Result<(), Denial> {
        self.vos[&request.vo].quotas.check(&request.group, ask(amount, request.duration), until)
    }

    pub(super) fn check_quota_ever(&self, request: &Request, amount: Amount) -> Result<(), Refusal> {
        let charter = self.vos[&request.vo].charter();
        if charter.keeper != self.me && request.duration + START_WITHIN >= charter.lease {
            let reason = format!(
                "needs {}; the VO's lease to this site is {}, which `intertie vo lease` can lengthen",
                request.duration, charter.lease
            );
            return Err(Refusal::never("quota.lease", reason));
        }
        let denial = self.check_quota(request, amount, self.now).err();
        denial
            .map(|denial| denial.refusal)
            .filter(|refusal| refusal.outlook == Outlook::Never)
            .map_or(Ok(()), Err)
    }

    pub(super) fn hold(&mut self, job: JobId, contract: Hash, amount: Amount) {
        self.let_go(job);
        let Request { vo, group, .. } = self.jobs[&job].request.clone();
        let held = Tally::holding(amount);
        self.vo_mut(vo).quotas.hold(&group, held);
        let permit = self
            .ledger
            .get(contract)
            .map(|live| &live.entry.contract)
            .filter(|contract| contract.proposal.preemptible);
        let since = permit.and_then(|contract| contract.permit.as_ref()).map(|permit| permit.issued);
        if let Some(since) = since {
            self.holds.preemptible.entry(vo).or_default().insert((since, job));
        }
        self.holds.by_job.insert(job, Hold { vo, group, held, contract, since: since.unwrap_or_default() });
        self.report_soon(vo);
    }

    pub(super) fn let_go(&mut self, job: JobId) {
        let Some(Hold { vo, group, held, since, .. }) = self.holds.by_job.remove(&job) else { return };
        self.vo_mut(vo).quotas.release(&group, held);
        self.holds.preemptible.get_mut(&vo).map(|jobs| jobs.remove(&(since, job)));
        self.queue.gates.insert(vo);
        self.report_soon(vo);
    }

    /// An amendment holds nothing for as long as the contract before it does.
    pub(super) fn held_under(&self, proposal: &intertie_protocol::Proposal) -> Amount {
        let before = proposal.amends().and_then(|amendment| self.ledger.get(amendment.last));
        let is_held =
            before.is_some_and(|live| self.holds.by_job.contains_key(&live.entry.contract.proposal.job));
        if is_held { Amount::ZERO } else { proposal.billed() }
    }

    /// For a permit that has just been signed.
    pub(super) fn charge(&mut self, id: Hash) {
        let (proposal, now) = (self.ledger.entry(id).contract.proposal.clone(), self.now);
        let amount = proposal.billed();
        self.hold(proposal.job, id, self.held_under(&proposal));
        self.vo_mut(proposal.vo).quotas.spend(
            &proposal.group,
            now,
            Tally::spending(amount, proposal.duration),
        );
        self.store_spent(proposal.vo, &proposal.group, now);
    }

    /// For a receipt that has just come. A job that was lost may have used all its time.
    pub(super) fn refund(&mut self, id: Hash) {
        let contract = self.ledger.entry(id).contract.clone();
        let (proposal, Some(permit), Some(receipt)) =
            (&contract.proposal, &contract.permit, &contract.receipt)
        else {
            return;
        };
        if self.holds.by_job.get(&proposal.job).is_some_and(|hold| hold.contract == id) {
            self.let_go(proposal.job);
        }
        let outcome = &receipt.outcome;
        let ran = outcome.started.map_or(Span::ZERO, |started| outcome.ended - started);
        let unused = if outcome.ending == Ending::Lost {
            Span::ZERO
        } else {
            Span(proposal.duration.0.saturating_sub(ran.0))
        };
        self.vo_mut(proposal.vo).quotas.refund(
            &proposal.group,
            permit.issued,
            Tally::spending(proposal.billed(), unused),
        );
        self.store_spent(proposal.vo, &proposal.group, permit.issued);
        self.queue.gates.insert(proposal.vo);
        self.report_soon(proposal.vo);
    }

    pub(super) fn store_spent(&mut self, vo: VoId, group: &str, at: Time) {
        let (hour, time) = (Time(at.0 - at.0 % Span::hours(1).0), self.vos[&vo].quotas.spent_in(group, at));
        self.effects.records.push(Record::Spent(Spent { vo, group: group.into(), hour, time }));
    }

    pub(super) fn restore_spent(&mut self, spent: Spent) {
        if spent.hour + intertie_protocol::Quota::LONGEST_PERIOD + Span::days(1) < self.now {
            return self.effects.records.push(Record::Spent(Spent { time: Tally::ZERO, ..spent }));
        }
        self.vo_mut(spent.vo).quotas.spend(&spent.group, spent.hour, spent.time);
    }

    pub(super) fn report_soon(&mut self, id: VoId) {
        let vo = &self.vos[&id];
        if vo.is_watched {
            self.timers.no_later_than(Timer::Vo(id), vo.last_report + REPORT_GAP);
        }
    }

    /// What each group holds, has spent and waits for at this site.
    pub fn release_of(&self, vo: VoId) -> Release {
        let quotas = &self.vos[&vo].quotas;
        let charter = quotas.charter();
        let mut waiting = vec![0u64; charter.groups.len()];
        for ((_, group), cpus) in self.queue.demand.iter().filter(|((of, _), _)| *of == vo) {
            Group::lineage(group)
                .filter_map(|path| charter.find(path))
                .for_each(|index| waiting[index] += cpus);
        }
        let usage = |(index, group): (usize, &Group)| Usage {
            path: group.path.clone(),
            used: quotas.reported(index, self.now),
            waiting: waiting[index],
        };
        let groups = charter
            .groups
            .iter()
            .enumerate()
            .map(usage)
            .filter(|usage| usage.used != Tally::ZERO || usage.waiting > 0);
        Release { vo, version: charter.version, issued: self.now, groups: groups.collect() }
    }

    /// At a VO's keeper: what the other home sites last said.
    pub fn releases(&self, vo: VoId) -> impl Iterator<Item = (intertie_protocol::SiteId, &Release)> {
        self.vos.get(&vo).into_iter().flat_map(|vo| &vo.releases).map(|(site, release)| (*site, &**release))
    }
}
