//! Waiting jobs and where each could go. Nothing here is stored: it follows from the jobs, cards and agreements.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Fit, check_guest, check_inputs, check_pool, guest_share};
use intertie_protocol::{Amount, Hash, JobId, Proposal, Refusal, Shape, Signed, SiteId, Time};

use super::{Request, Site};

/// A partner's pool that could serve a job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub(super) site: SiteId,
    pub(super) agreement: Hash,
    /// An index into the partner's card.
    pub(super) pool: usize,
    pub(super) shape: Shape,
}

/// Where a request could ever run, and why not elsewhere.
#[derive(Default)]
pub(super) struct Prospects {
    pub(super) home: Vec<Fit>,
    pub(super) routes: Vec<Route>,
    pub(super) refusals: Vec<(SiteId, Refusal)>,
}

impl Prospects {
    pub(super) fn is_hopeless(&self) -> bool {
        self.home.is_empty() && self.routes.is_empty()
    }
}

pub(super) struct Waiting {
    pub(super) order: u64,
    pub(super) at_home: bool,
    pub(super) routes: Vec<Route>,
    /// The one proposal that is being pursued.
    pub(super) offer: Option<Pursuit>,
    pub(super) rebuffs: BTreeMap<SiteId, Rebuff>,
    /// While no site could ever serve it: when it fails, and why.
    pub(super) stranded: Option<(Time, String)>,
}

#[derive(Clone, Copy)]
pub(super) struct Pursuit {
    pub(super) contract: Hash,
    pub(super) site: SiteId,
    pub(super) give_up: Time,
}

/// A partner's last no to a job.
pub(super) struct Rebuff {
    pub(super) refusal: Refusal,
    pub(super) count: u32,
    pub(super) until: Time,
}

impl Waiting {
    fn lane(&self) -> Vec<SiteId> {
        let mut sites: Vec<_> = self.routes.iter().map(|route| route.site).collect();
        sites.dedup();
        sites
    }
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) waiting: BTreeMap<JobId, Waiting>,
    /// Jobs by the partners that could take them, so that those for a silent one stand in nobody else's way.
    lanes: BTreeMap<Vec<SiteId>, BTreeSet<(u64, JobId)>>,
    pub(super) unanswered: BTreeMap<Hash, Signed<Proposal>>,
    /// The last contract for a later start that each partner was asked for.
    pub(super) ahead: BTreeMap<SiteId, Hash>,
    pub(super) worth_offering: bool,
    pub(super) last_order: u64,
}

impl Queue {
    pub(super) fn insert(&mut self, job: JobId, waiting: Waiting) {
        if !waiting.routes.is_empty() {
            self.lanes.entry(waiting.lane()).or_default().insert((waiting.order, job));
            self.worth_offering = true;
        }
        self.waiting.insert(job, waiting);
    }

    pub(super) fn remove(&mut self, job: JobId) -> Option<Waiting> {
        let waiting = self.waiting.remove(&job)?;
        let lane = waiting.lane();
        if let Some(jobs) = self.lanes.get_mut(&lane) {
            jobs.remove(&(waiting.order, job));
            if jobs.is_empty() {
                self.lanes.remove(&lane);
            }
        }
        Some(waiting)
    }

    /// The first `depth` jobs of each lane, oldest first.
    pub(super) fn front(&self, depth: usize) -> Vec<JobId> {
        let mut jobs: Vec<_> = self.lanes.values().flat_map(|lane| lane.iter().take(depth)).collect();
        jobs.sort_by_key(|(order, _)| order);
        jobs.into_iter().map(|(_, job)| *job).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.lanes.is_empty() && self.unanswered.is_empty()
    }
}

impl Site {
    pub(super) fn prospects(&self, request: &Request) -> Prospects {
        let mut prospects = Prospects::default();
        if let Some(at) = request.at.filter(|at| *at != self.me && !self.is_partner(*at)) {
            prospects.refusals.push((at, Refusal::never("agreement.none", "there is no agreement with it")));
        }
        let sites = [&self.me].into_iter().chain(self.peers.known.keys());
        for &site in sites.filter(|site| request.at.is_none_or(|at| at == **site)) {
            let found = if site == self.me {
                self.fits_at_home(request).map(|fits| prospects.home = fits)
            } else {
                self.routes_to(site, request).map(|routes| prospects.routes.extend(routes))
            };
            prospects.refusals.extend(found.err().into_iter().flatten().map(|refusal| (site, refusal)));
        }
        prospects
    }

    fn fits_at_home(&self, request: &Request) -> Result<Vec<Fit>, Vec<Refusal>> {
        any_of(self.policy.pools.iter().enumerate().map(|(index, pool)| {
            let shape = request.demand.shape(pool, Amount::UNLIMITED);
            check_pool(pool, shape, request.duration).map(|()| Fit { pool: index, shape, caps: vec![] })
        }))
    }

    fn routes_to(&self, site: SiteId, request: &Request) -> Result<Vec<Route>, Vec<Refusal>> {
        let card = &self.peers.known[&site].card;
        let input = request.inputs.map_or(0, |inputs| inputs.size);
        check_inputs(input, card.input_limit).map_err(|refusal| vec![refusal])?;
        let offers = self.peers.agreements_with(site).map(|agreement| &agreement.offer);
        let pairs = offers.flat_map(|offer| card.pools.iter().enumerate().map(move |pool| (offer, pool)));
        any_of(pairs.map(|(offer, (index, pool))| {
            let terms = offer.lent_by(site);
            let shape = request.demand.shape(pool, guest_share(pool, terms, request.duration));
            check_term(offer.expires, self.now + request.duration)?;
            check_guest(pool, terms, self.identity.charter.vo(), shape, request.duration)?;
            Ok(Route { site, agreement: offer.id(), pool: index, shape })
        }))
    }
}

pub(super) fn check_term(expires: Time, end: Time) -> Result<(), Refusal> {
    if end <= expires {
        return Ok(());
    }
    Err(Refusal::never(
        "agreement.expires",
        format!("the agreement ends at {expires:.0}, before the job would"),
    ))
}

/// The ways that work, or else why each does not.
fn any_of<T>(ways: impl Iterator<Item = Result<T, Refusal>>) -> Result<Vec<T>, Vec<Refusal>> {
    let (mut found, mut refusals) = (Vec::new(), Vec::new());
    for way in ways {
        match way {
            Ok(way) => found.push(way),
            Err(refusal) if !refusals.contains(&refusal) => refusals.push(refusal),
            Err(_) => {}
        }
    }
    if found.is_empty() && refusals.is_empty() {
        refusals.push(Refusal::never("pool.none", "the site has no pool"));
    }
    if found.is_empty() { Err(refusals) } else { Ok(found) }
}
