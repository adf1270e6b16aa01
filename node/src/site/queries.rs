//! Questions to the site. None changes anything.

use intertie_protocol::{
    Agreement, Amount, Charter, Evidence, Hash, JobId, Part, Pool, Progress, Refusal, Signed, SiteId, Time,
};

use super::{Entry, Holder, Job, JobState, Peer, Policy, Site};

pub struct PeerState<'a> {
    pub peer: &'a Peer,
    pub connected: bool,
    /// What its advert offers now, over all pools.
    pub free: Option<Amount>,
}

/// Where a file that a partner may fetch is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Among the home jobs' inputs.
    Inputs(Hash),
    /// With the backend.
    Backend,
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

    pub fn live_jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(|job| job.is_live())
    }

    pub fn live_entries(&self) -> impl Iterator<Item = &Entry> {
        self.ledger.all().map(|live| &live.entry).filter(|entry| entry.is_live())
    }

    pub fn agreements(&self) -> impl Iterator<Item = &Agreement> {
        self.peers.agreements.values()
    }

    pub fn peers(&self) -> impl Iterator<Item = (SiteId, PeerState<'_>)> {
        self.peers.known.iter().map(|(&site, peer)| {
            let free = self.adverts.vacancies(site, self.now).map(|pools| {
                let now =
                    pools.iter().filter_map(|pool| pool.steps.iter().find(|step| step.until > self.now));
                now.fold(Amount::ZERO, |sum, step| sum + step.free)
            });
            (site, PeerState { peer, connected: self.peers.is_connected(site), free })
        })
    }

    pub fn is_partner(&self, site: SiteId) -> bool {
        self.peers.get(site).is_some()
    }

    /// Each pool with what running jobs hold of it.
    pub fn pools(&self) -> impl Iterator<Item = (&Pool, Amount)> {
        self.policy.pools.iter().enumerate().map(|(index, pool)| (pool, self.planner.calendar().held(index)))
    }

    /// Of every known VO, this site's own first.
    pub fn charters(&self) -> impl Iterator<Item = &Signed<Charter>> {
        [&self.identity.charter].into_iter().chain(self.peers.known.values().map(|peer| &peer.charter))
    }

    pub fn evidence(&self, id: Hash) -> Option<Evidence> {
        let contract = self.entry(id)?.contract;
        let mut sites = vec![contract.consumer(), contract.provider()];
        sites.dedup();
        Some(Evidence {
            certificates: sites
                .into_iter()
                .flat_map(|site| self.peers.keys.certificates(site))
                .cloned()
                .collect(),
            charter: self.charters().find(|charter| charter.id() == contract.proposal.charter)?.clone(),
            agreement: contract.proposal.agreement.and_then(|id| self.peers.agreements.get(&id)).cloned(),
            contract,
        })
    }

    /// A provider may fetch the inputs of a proposal or contract with it, and a consumer what its job wrote.
    pub fn file_for(&self, site: SiteId, contract: Hash, part: Part) -> Option<Source> {
        let entry = self.ledger.get(contract).map(|live| &live.entry).filter(|entry| entry.is_live());
        if part != Part::Inputs {
            let launched = |entry: &&Entry| entry.contract.consumer() == site && entry.slot.is_some();
            return entry.filter(launched).map(|_| Source::Backend);
        }
        let proposal =
            entry.map(|entry| &entry.contract.proposal).or(self.queue.unanswered.get(&contract))?;
        (proposal.provider == site && proposal.signer() == self.me)
            .then_some(Source::Inputs(proposal.work?.inputs?.hash))
    }

    /// When a waiting job is planned to start at home.
    pub fn place_at_home(&self, job: &Job) -> Option<Time> {
        self.planner.planned_start(Holder::Job(job.order, job.id))
    }

    /// Why a live job has not started or ended, and when it is expected to start.
    pub fn why_waiting(&self, job: &Job) -> (String, Option<Time>) {
        if let (JobState::Placed, Some(attempt)) = (job.state, &job.attempt) {
            let site = self.name_of(attempt.site);
            let Some(live) = self.ledger.get(attempt.contract) else { return Default::default() };
            let reason = match &live.progress {
                Some(Progress::Ended(_)) => format!("fetching its files from {site}"),
                _ if live.denied => format!("{site} has no record of its contract"),
                _ if attempt.site != self.me && !self.peers.is_connected(attempt.site) => {
                    let pending = if job.cancelled { "; the job is cancelled as soon as it can" } else { "" };
                    format!("{site} cannot be reached{pending}")
                }
                _ if job.cancelled => format!("being cancelled at {site}"),
                Some(Progress::Running(_)) => String::new(),
                _ => format!("booked at {site}"),
            };
            return (reason, live.planned_start());
        }
        let Some(waiting) = self.queue.waiting.get(&job.id) else { return Default::default() };
        if let Some((until, cause)) = &waiting.stranded {
            return (format!("{cause}; it fails at {until:.0} unless that changes"), None);
        }
        let home = self.planner.why_waiting(Holder::Job(job.order, job.id), self.now);
        let start = self.place_at_home(job);
        if let Some(offer) = waiting.offer {
            return (format!("offered to {}", self.name_of(offer.site)), start);
        }
        let mut sites: Vec<_> = waiting.routes.iter().map(|route| route.site).collect();
        sites.dedup();
        let away = sites.into_iter().map(|site| match waiting.rebuffs.get(&site) {
            _ if !self.peers.is_connected(site) => {
                (site, Refusal::later("site.unreachable", "cannot be reached", None))
            }
            Some(rebuff) => (site, rebuff.refusal.clone()),
            None => (site, Refusal::later("site.full", "advertises no room for it", None)),
        });
        let refusals: Vec<_> = home.map(|refusal| (self.me, refusal)).into_iter().chain(away).collect();
        (self.list_refusals(&refusals), start)
    }

    pub(super) fn list_refusals(&self, refusals: &[(SiteId, Refusal)]) -> String {
        const SHOWN: usize = 8;
        let line = |(site, refusal): &(SiteId, Refusal)| format!("{}: {refusal}", self.name_of(*site));
        let more = (refusals.len() > SHOWN).then(|| format!("and {} more", refusals.len() - SHOWN));
        refusals.iter().take(SHOWN).map(line).chain(more).collect::<Vec<_>>().join(" | ")
    }

    /// Whether nothing is left: no job, contract, booking, count or deadline.
    pub fn is_idle(&self) -> bool {
        self.live_jobs().next().is_none()
            && self.live_entries().next().is_none()
            && self.ledger.unstarted.values().chain(self.ledger.unsettled.values()).all(|count| *count == 0)
            && self.queue.is_empty()
            && self.planner.is_idle()
            && !self.timers.has_business()
    }
}
