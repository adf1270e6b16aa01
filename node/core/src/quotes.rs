//! Having the broker choose among the quotes for a whole.

use intertie_policy::{Allocation, Broker, Demand, Venue, Wanted};
use intertie_protocol::{
    Credits, Fellow, Outlook, Proposal, Quote, Refusal, Room, Shape, SiteId, Span, Time,
};

use super::inquiry::Inquiry;
use super::venues::{Lodging, Refusals};
use super::{Job, Site};

/// The broker's choice, as proposals that lack only their jobs.
#[derive(Clone, Debug)]
pub struct Plan {
    pub start: Time,
    /// As it is expected.
    pub finish: Time,
    pub parts: Vec<Proposal>,
}

impl Plan {
    pub fn price(&self) -> u64 {
        self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.price(part.duration)))
    }
}

/// An inquiry's answers, by home's clock.
pub(super) struct Quoted<'a> {
    site: &'a Site,
    job: &'a Job,
    lapses: u32,
    /// The request's, or less where that is a range.
    demand: Demand,
    pub(super) lodgings: Vec<(Lodging, Quote)>,
    pub(super) refusals: Refusals,
}

impl Site {
    pub(super) fn quoted<'a>(&'a self, job: &'a Job, inquiry: Inquiry) -> Quoted<'a> {
        let mut quoted = Quoted {
            site: self,
            job,
            lapses: inquiry.lapses,
            demand: job.request.demand,
            lodgings: vec![],
            refusals: inquiry.refusals,
        };
        for (mut lodging, quote) in inquiry.lodgings {
            match quote
                .unwrap_or_else(|| Err(Refusal::later("site.silent", "it did not answer in time", None)))
            {
                Ok(mut quote) => {
                    quote.rooms.iter_mut().for_each(|room| room.from = lodging.by_home(room.from));
                    let appointment =
                        lodging.model.appointment.iter_mut().filter(|one| one.profile.is_some());
                    appointment.for_each(|appointment| appointment.charges = quote.charges);
                    quoted.lodgings.push((lodging, quote));
                }
                Err(refusal) => quoted.refusals.push((lodging.host(), refusal)),
            }
        }
        quoted
    }

    fn quoted_as_idle<'a>(&'a self, job: &'a Job, lodgings: Vec<Lodging>, refusals: Refusals) -> Quoted<'a> {
        let idle = |lodging: Lodging| {
            let (first, last) = self.window(job, &lodging, 0, true);
            let (most, nodes) = (
                lodging.share.zip(lodging.pool.total(), u64::min),
                Shape { nodes: lodging.pool.nodes, each: lodging.pool.node },
            );
            let quote =
                Quote { rooms: vec![Room { from: Time(0), most, nodes: vec![nodes] }], ..Quote::default() };
            let quote = if first <= last { Ok(quote) } else { Err(self.too_short(job, &lodging)) };
            (lodging, Some(quote))
        };
        let lodgings = lodgings.into_iter().map(idle).collect();
        self.quoted(job, Inquiry { lodgings, refusals, give_up: self.now, lapses: 0 })
    }

    /// For a plain reservation that only one pool could have, at one time: no quote could offer a better.
    pub(super) fn only_plan(&self, job: &Job) -> Option<Plan> {
        let (joint, reserve) = (job.request.joint.as_deref()?, job.request.reserve()?);
        let is_plain = reserve.profile.is_none()
            && reserve.sublease.is_none()
            && joint.within.is_none()
            && !joint.is_split;
        let (lodgings, _) = (is_plain && reserve.from == reserve.by).then(|| self.lodgings(job))?;
        let [only] = &lodgings[..] else { return None };
        let is_reached = only.model.provider == self.me || self.unreachable(only.model.provider).is_none();
        // It may be ruled out here, and none left.
        let quoted = is_reached.then(|| self.quoted_as_idle(job, lodgings, vec![]))?;
        quoted.choose_among((0..quoted.lodgings.len()).collect(), false).ok()
    }

    /// Why no waiting could help a request: it would not fit if every pool were empty.
    pub(super) fn check_ever(&self, job: &Job) -> Result<(), Refusals> {
        let (lodgings, refusals) = self.lodgings(job);
        let may_change = refusals.iter().any(|(_, refusal)| refusal.outlook != Outlook::Never);
        let mut quoted = self.quoted_as_idle(job, lodgings, refusals);
        quoted.narrow_to(quoted.least_cpus());
        match quoted.choose_among((0..quoted.lodgings.len()).collect(), true) {
            Ok(plan) if plan.parts[0].is_prepaid() => Ok(()),
            Ok(plan) => {
                let size = plan
                    .parts
                    .iter()
                    .fold(Default::default(), |sum: intertie_protocol::Amount, part| sum + part.billed());

                self.check_quota_ever(&job.request, size).map_err(|refusal| vec![(self.me, refusal)])
            }
            Err(_) if may_change => Ok(()),
            Err(Some(refusal)) => Err(vec![(self.me, refusal)]),
            Err(None) => Err(quoted.shortfalls(|most| {
                Refusal::never("request.size", format!("could give {most} CPUs of it at most"))
            })),
        }
    }
}

impl Quoted<'_> {
    pub(super) fn with_broker<T>(&self, among: &[usize], is_wide: bool, ask: impl FnOnce(&Broker) -> T) -> T {
        let (site, request) = (self.site, &self.job.request);
        let joint = request.joint.as_deref().expect("it is a whole");
        let mut sites = vec![site.me];
        let mut number = |id: SiteId| {
            sites.iter().position(|known| *known == id).unwrap_or_else(|| {
                sites.push(id);
                sites.len() - 1
            })
        };
        let mut venues: Vec<_> = (among.iter().map(|index| &self.lodgings[*index]))
            .map(|(lodging, quote)| Venue {
                site: number(lodging.host()),
                pool: &lodging.pool,
                share: lodging.share,
                most_nodes: lodging.most_nodes,
                rooms: &quote.rooms,
                window: site.window(self.job, lodging, self.lapses, is_wide),
                pace: quote.pace,
                rates: lodging.model.rates.zip(quote.charges.rates, u64::saturating_add),
            })
            .collect();
        // In a reservation a job waits for room at home, since those before it seldom take all their time.
        if joint.within.is_some() && joint.reserve.is_none() && !is_wide {
            let soon = venues.iter().map(|venue| venue.window.0).max().unwrap_or_default();
            venues.iter_mut().for_each(|venue| venue.window.1 = venue.window.1.min(soon));
        }
        let (demand, least) = (self.demand, self.least_cpus());
        let wanted = match joint.is_split {
            true if joint.parts.is_empty() => Wanted::Total { demand, least, most_parts: Fellow::MOST },
            true => {
                Wanted::Parts(joint.parts.iter().map(|(demand, at)| (*demand, at.map(&mut number))).collect())
            }
            false if joint.reserve.is_some() => Wanted::Total { demand, least, most_parts: 1 },
            false => Wanted::Parts(vec![(demand, None)]),
        };
        ask(&Broker {
            venues: &venues,
            wanted: &wanted,
            run: if joint.reserve.is_some() { Span::ZERO } else { request.duration },
            exchange: joint.exchange,
            bandwidth: &|one, other| {
                site.bandwidth(sites[one], sites[other]).min(site.bandwidth(sites[other], sites[one]))
            },
            strategy: site.policy.federation.broker,
            seed: u64::from_le_bytes(*self.job.id.0.first_chunk().expect("it has 32")),
        })
    }

    /// The error is the price, if that is what stands in the way.
    pub(super) fn choose_among(&self, mut among: Vec<usize>, is_wide: bool) -> Result<Plan, Option<Refusal>> {
        let mut too_dear = None;
        loop {
            let sublease = among.first().and_then(|index| self.lodgings[*index].0.model.sublease());
            let given = sublease.map(|one| Allocation {
                start: one.start,
                finish: one.start,
                parts: vec![(0, one.shape)],
            });
            let chosen = given.or_else(|| self.with_broker(&among, is_wide, |broker| broker.choose()));
            let Allocation { start, finish, parts } = chosen.ok_or_else(|| too_dear.clone())?;
            let proposal = |(venue, shape): &(usize, Shape)| {
                self.site.proposal_at(
                    self.job,
                    &self.lodgings[among[*venue]].0,
                    *shape,
                    start,
                    parts.len() > 1,
                )
            };
            let plan = Plan { start, finish, parts: parts.iter().map(proposal).collect() };
            let Some(top) = self.job.request.top_price.filter(|top| plan.price() > *top) else {
                return Ok(plan);
            };
            let [price, top] = [plan.price(), top].map(|sum| Credits(sum.into()));
            too_dear = Some(Refusal::never(
                "job.price",
                format!("it could cost {price} credits; --max-price allows {top}"),
            ));
            let by_cpu = |part: &Proposal| part.price(part.duration) / part.shape.total().cpus;
            let dearest = parts.iter().zip(&plan.parts).max_by_key(|(_, part)| by_cpu(part));
            among.remove(dearest.expect("a plan has a part").0.0);
        }
    }

    fn least_cpus(&self) -> u64 {
        let request = &self.job.request;
        request.joint.as_ref().and_then(|joint| joint.least_cpus).unwrap_or(request.demand.cpus)
    }

    fn narrow_to(&mut self, cpus: u64) {
        let whole = self.job.request.demand;
        self.demand = Demand { nodes: whole.nodes, spread: whole.spread, ..whole.part(cpus) };
    }

    /// The plan that the quota allows too. A range gives up as few CPUs as the quota and the price need.
    pub(super) fn choose_allowed(&mut self) -> Result<Plan, Refusals> {
        let (mut enough, mut too_many) = (self.least_cpus(), self.demand.cpus);
        let mut plan_for = |cpus| {
            self.narrow_to(cpus);
            let plan = self.choose()?;
            let allowed = self.site.check_quota_of(&self.job.request, &plan.parts.iter().collect::<Vec<_>>());
            allowed.map(|()| plan).map_err(|refusal| vec![(self.site.me, refusal)])
        };
        let mut best = match plan_for(too_many) {
            Err(_) if enough < too_many => plan_for(enough)?,
            decided => return decided,
        };
        while enough + 1 < too_many {
            let cpus = enough.midpoint(too_many);
            match plan_for(cpus) {
                Ok(plan) => (best, enough) = (plan, cpus),
                Err(_) => too_many = cpus,
            }
        }
        Ok(best)
    }

    pub(super) fn choose(&self) -> Result<Plan, Refusals> {
        let all = || (0..self.lodgings.len()).collect();
        match self.choose_among(all(), false) {
            Ok(plan) => Ok(plan),
            Err(Some(Refusal { rule, reason, .. })) => {
                Err(vec![(self.site.me, Refusal::later(&rule, reason, None))])
            }
            Err(None) => {
                let earliest = self.choose_among(all(), true).ok().map(|plan| plan.start);
                let busy = |most| Refusal::later("pool.busy", format!("has room for {most} CPUs then"), None);
                let mut refusals = self.shortfalls(busy);
                for (_, refusal) in refusals.iter_mut().take(self.lodgings.len()) {
                    refusal.outlook = Outlook::Later(earliest);
                }
                Err(refusals)
            }
        }
    }

    /// One for each lodging, in its host's words where that has any; and then those of the other sites.
    fn shortfalls(&self, word: impl Fn(u64) -> Refusal) -> Refusals {
        let of = |(index, (lodging, quote)): (usize, &(Lodging, Quote))| {
            let steps = self.with_broker(&[index], false, |broker| broker.capacities(&broker.venues[0]));
            let most = steps.iter().map(|(_, cpus)| *cpus).max().unwrap_or(0);
            let mut own = word(most);
            own.reason += &lodging.limit_in_words(most, self.job.request.duration);
            (lodging.host(), quote.obstacle.clone().unwrap_or(own))
        };
        self.lodgings.iter().enumerate().map(of).chain(self.refusals.iter().cloned()).collect()
    }
}
