//! Questions to the site. None changes anything.

use std::collections::BTreeSet;

use intertie_protocol::{Agreement, Amount, Card, Contract, Evidence, Hash, JobId, Part, Pool, SiteId, Time};

use super::{Contact, Entry, Job, Policy, Role, Site, Stage};

/// Which way a contract goes, as one of its sites sees it.
pub fn direction(contract: &Contract, me: SiteId) -> &'static str {
    match (contract.consumer() == me, contract.provider() == me) {
        (true, true) => "home",
        (true, false) => "borrowed",
        (false, _) => "lent",
    }
}

pub struct PeerState {
    pub connected: bool,
    /// The agreements with it that are in force.
    pub agreements: usize,
    pub contact: Option<Contact>,
    /// What its advert offers now, over all pools.
    pub free: Option<Amount>,
}

/// Where a file that a partner may fetch is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Among the home jobs' inputs.
    Inputs(Hash),
    /// What the user's command has streamed to this job.
    Stdin(JobId),
    /// With the backend.
    Backend,
    /// At this partner, under this contract.
    Onward(SiteId, Hash),
}

impl Site {
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn job(&self, id: JobId) -> Option<Job> {
        self.jobs.get(&id).cloned().or_else(|| self.archive.job(id))
    }

    pub fn entry(&self, id: Hash) -> Option<Entry> {
        self.ledger.get(id).map(|live| live.entry.clone()).or_else(|| self.archive.entry(id))
    }

    /// The live jobs, and those whose scripts are still in Slurm's queue.
    pub fn jobs_in_care(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(|job| job.needs_care())
    }

    pub fn live_jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(|job| job.is_live())
    }

    pub fn live_entries(&self) -> impl Iterator<Item = &Entry> {
        self.ledger.all().map(|live| &live.entry).filter(|entry| entry.is_live())
    }

    /// The home jobs that wait, and those that run.
    pub fn count_jobs(&self) -> (usize, usize) {
        let jobs = self
            .live_jobs()
            .filter(|job| !matches!(job.role, Role::Part(_)) && job.request.reserve().is_none());
        jobs.fold((0, 0), |(waiting, running), job| match job.is_running() {
            true => (waiting, running + 1),
            false => (waiting + 1, running),
        })
    }

    pub fn clusters_held_back(&self) -> usize {
        self.tenancies().filter(|one| matches!(one.stage, Stage::HeldBack(_))).count()
    }

    /// When the last of the agreements in force with a site expires.
    pub fn agreed_until(&self, site: SiteId) -> Option<Time> {
        self.peers.active_with(site, self.now).map(|offer| offer.expires).max()
    }

    /// A restored site may know that one has ended, and not yet sign for it.
    pub fn running_guests(&self) -> usize {
        let entries = self
            .ledger
            .all()
            .filter(|live| !live.entry.is_doubted || live.is_followed)
            .map(|live| &live.entry);
        entries.filter(|one| one.contract.consumer() != self.me && one.is_launched()).count()
    }

    /// The agreements in force under which this site lends something that it has without a limit.
    pub fn lending_without_limit(
        &self,
    ) -> impl Iterator<Item = &intertie_protocol::Signed<intertie_protocol::Offer>> {
        let has_gpus = self.policy.pools.iter().any(|pool| pool.node.gpus > 0);
        let all = self.peers.known.keys().flat_map(|site| self.peers.active_with(*site, self.now));
        all.filter(move |offer| {
            let lent = offer.lent_by(self.me).at_once;
            let is_open =
                lent.cpus == u64::MAX || lent.memory >= u64::MAX - 1 || has_gpus && lent.gpus == u64::MAX;
            is_open && lent.cpus > 0 && !self.policy.pools.is_empty()
        })
    }

    /// Every version that both sites have signed.
    pub fn agreements(&self) -> impl Iterator<Item = &Agreement> {
        self.peers.agreements.values()
    }

    /// The federation's other members, and former partners.
    pub fn peers(&self) -> impl Iterator<Item = (SiteId, PeerState)> {
        let former = self.peers.known.keys().copied().filter(|site| self.is_partner(*site));
        let sites: BTreeSet<_> = self.members().chain(former).collect();
        sites.into_iter().map(|site| {
            let free = self.adverts.vacancies((site, site), self.now).map(|pools| {
                let now =
                    pools.iter().filter_map(|pool| pool.steps.iter().find(|step| step.until > self.now));
                now.fold(Amount::ZERO, |sum, step| sum + step.free)
            });
            let state = PeerState {
                connected: self.peers.is_connected(site),
                agreements: self.peers.active_with(site, self.now).count(),
                contact: self.peers.contacts.get(&site).copied(),
                free,
            };
            (site, state)
        })
    }

    /// Of this site, a member, or a site beyond a partner.
    pub(super) fn card_beyond(&self, site: SiteId) -> Option<Card> {
        let mut beyond = self.peers.known.values().flat_map(|peer| &peer.about.reach);
        let signed = if site == self.me { Some(self.card.clone()) } else { self.card_of(site) };
        signed
            .as_deref()
            .or_else(|| beyond.find(|reach| reach.host() == Some(site)).map(|reach| &reach.card))
            .cloned()
    }

    /// Each pool with what running jobs hold of it.
    pub fn pools(&self) -> impl Iterator<Item = (&Pool, Amount)> {
        self.policy.pools.iter().enumerate().map(|(index, pool)| (pool, self.planner.calendar().held(index)))
    }

    pub fn evidence(&self, id: Hash) -> Option<Evidence> {
        let contract = self.entry(id)?.contract;
        let mut sites = vec![contract.proposal.path[0], contract.consumer(), contract.provider()];
        sites.extend(&contract.proposal.onward);
        sites.dedup();
        Some(Evidence {
            certificates: sites
                .into_iter()
                .flat_map(|site| self.peers.keys.certificates(site))
                .cloned()
                .collect(),
            charter: self.charter_version(contract.proposal.vo, contract.proposal.charter)?,
            agreement: contract.proposal.agreement.and_then(|id| self.peers.agreements.get(&id)).cloned(),
            contract,
        })
    }

    /// A provider may fetch the inputs of a proposal or contract with it, and a consumer what its job wrote.
    pub fn file_for(&self, site: SiteId, contract: Hash, part: Part) -> Option<Source> {
        let entry = self.ledger.get(contract).map(|live| &live.entry).filter(|entry| entry.is_live());
        if !matches!(part, Part::Inputs | Part::Stdin) {
            let Entry { contract, slot, .. } = entry.filter(|entry| entry.contract.consumer() == site)?;
            let onward =
                contract.onward.first().map(|leg| Source::Onward(leg.proposal.provider, leg.proposal.id()));
            return onward.or(slot.as_ref().map(|_| Source::Backend));
        }
        let pending = self.forwarding.pending.get(&contract);
        let proposal = entry.map(|entry| &entry.contract.proposal).or(self.queue.unanswered.get(&contract));
        let proposal = proposal.or(pending.map(|(_, proposal)| proposal));
        let proposal =
            proposal.filter(|proposal| proposal.provider == site && proposal.signer() == self.me)?;
        let upstream = entry.and_then(|entry| entry.upstream).or(pending.map(|(upstream, _)| upstream.id()));
        match proposal.path[..] {
            [.., earlier, _] => Some(Source::Onward(earlier, upstream?)),
            _ if part == Part::Stdin => {
                let job =
                    self.jobs.get(&proposal.job).filter(|_| self.placed_under(proposal.job, contract))?;
                Some(Source::Stdin(job.part_of().unwrap_or(job.id)))
            }
            _ => Some(Source::Inputs(proposal.work?.inputs?.hash)),
        }
    }

    /// Whether nothing is left: no job, contract, booking, count or deadline.
    pub fn is_idle(&self) -> bool {
        self.jobs.values().all(|job| !job.needs_care())
            && self.live_entries().next().is_none()
            && self.ledger.unstarted.values().chain(self.ledger.unsettled.values()).all(|count| *count == 0)
            && self.queue.is_empty()
            && self.batch.due.is_empty()
            && self.batch.scripts.is_empty()
            && self.tallies.is_empty()
            && self.tenancies().next().is_none()
            && self.bookings.wanted.is_empty()
            && self.inquiries.open.is_empty()
            && self.forwarding.pending.is_empty()
            && self.accounts.exposure.values().all(|sum| *sum == 0)
            && self.ledger.preemptible.is_empty()
            && self.vos.values().all(|vo| vo.quotas.is_idle())
            && self.planner.is_idle()
            && !self.timers.has_business()
    }
}
