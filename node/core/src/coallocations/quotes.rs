//! Having the broker choose among the quotes for a co-allocation.

use intertie_policy::{Allocation, Broker, Demand, Venue, Wanted};
use intertie_protocol::{
    Amount, Credits, Fellow, Outlook, Proposal, Quote, Refusal, Room, RuleName, Shape, SiteId, Span, Tally,
    Time,
};

use super::inquiries::Inquiry;
use super::pools::{BookablePool, bookable_pools};
use super::{Booker, spec_of};
use crate::base::Base;
use crate::ids::Refusals;
use crate::interface::{Availability, Plan, Vista};
use crate::jobs::Jobs;
use crate::links::Links;
use crate::records::Job;
use crate::vos::quota_needed_by;

/// The answers to an inquiry, with their times converted to this site's clock.
pub(super) struct Quoted<'a> {
    base: &'a Base,
    links: &'a Links,
    job: &'a Job,
    lapses: u32,
    /// The request's demand. It may be narrowed if the request accepts a range of CPUs.
    demand: Demand,
    pools: Vec<(BookablePool, Quote)>,
    refusals: Refusals,
}

/// Returns the plan for a plain reservation that only one pool could have, at only one time. No quote could lead to a better
/// plan.
pub(super) fn only_plan(with: &Booker, job: &Job) -> Option<Plan> {
    let (spec, reserve, base) = (spec_of(job), job.request.reserve()?, &*with.base);
    let is_plain =
        reserve.profile.is_none() && reserve.sublease.is_none() && spec.within.is_none() && !spec.is_split;
    let (pools, _) =
        (is_plain && reserve.from == reserve.by).then(|| bookable_pools(base, with.jobs, job))?;
    let [only] = &pools[..] else { return None };
    if only.model.provider != base.cx.me {
        base.check_reachable(only.model.provider).ok()?;
    }
    Quoted::as_if_idle(base, with.links, job, pools, vec![]).choose_among_all(false).ok()
}

/// Refuses a co-allocation that no waiting could help, because it would not fit if every pool were empty.
pub(crate) fn check_ever_bookable(
    base: &Base,
    links: &Links,
    jobs: &Jobs,
    job: &Job,
) -> Result<(), Refusals> {
    let (pools, refusals) = bookable_pools(base, jobs, job);
    let may_change = refusals.iter().any(|(_, refusal)| refusal.outlook != Outlook::Never);
    let mut quoted = Quoted::as_if_idle(base, links, job, pools, refusals);
    quoted.narrow_to(quoted.least_cpus());
    match quoted.choose_among_all(true) {
        Ok(plan) if plan.parts[0].is_prepaid() => Ok(()),
        Ok(plan) => {
            let size = plan.parts.iter().fold(Amount::ZERO, |sum, part| sum + part.billed());
            base.vos
                .check_quota_ever(&job.request, size, base.cx.now)
                .map_err(|refusal| vec![(base.cx.me, refusal)])
        }
        Err(_) if may_change => Ok(()),
        Err(Some(refusal)) => Err(vec![(base.cx.me, refusal)]),
        Err(None) => Err(quoted.shortfalls(|most| {
            Refusal::never(RuleName::RequestSize, format!("could give {most} CPUs of it at most"))
        })),
    }
}

impl<'a> Quoted<'a> {
    pub(super) fn new(base: &'a Base, links: &'a Links, job: &'a Job, inquiry: Inquiry) -> Self {
        let Inquiry { pools: answers, mut refusals, lapses, .. } = inquiry;
        let mut pools = Vec::new();
        for (mut pool, quote) in answers {
            match quote.unwrap_or_else(|| {
                Err(Refusal::later(RuleName::SiteSilent, "it did not answer in time", None))
            }) {
                Ok(mut quote) => {
                    quote.rooms.iter_mut().for_each(|room| room.from = pool.by_home(room.from));
                    if let Some(appointment) =
                        pool.model.appointment.as_mut().filter(|one| one.profile.is_some())
                    {
                        appointment.charges = quote.charges;
                    }
                    pools.push((pool, quote));
                }
                Err(refusal) => refusals.push((pool.host(), refusal)),
            }
        }
        Self { base, links, job, lapses, demand: job.request.demand, pools, refusals }
    }

    /// The quotes that these pools would give if they were empty.
    fn as_if_idle(
        base: &'a Base,
        links: &'a Links,
        job: &'a Job,
        pools: Vec<BookablePool>,
        refusals: Refusals,
    ) -> Self {
        let idle = |one: BookablePool| {
            let (first, last) = one.window(base, links, job, 0, true);
            let (most, nodes) = (
                one.share.zip(one.pool.total(), u64::min),
                Shape { nodes: one.pool.nodes, each: one.pool.node },
            );
            let quote =
                Quote { rooms: vec![Room { from: Time(0), most, nodes: vec![nodes] }], ..Quote::default() };
            let quote = if first <= last { Ok(quote) } else { Err(one.too_short(job)) };
            (one, Some(quote))
        };
        let pools = pools.into_iter().map(idle).collect();
        Self::new(base, links, job, Inquiry { pools, refusals, give_up: base.cx.now, lapses: 0 })
    }

    /// Asks a broker that knows the pools with these indices.
    fn with_broker<T>(&self, among: &[usize], is_wide: bool, ask: impl FnOnce(&Broker) -> T) -> T {
        let (cx, spec) = (&self.base.cx, spec_of(self.job));
        let mut sites = vec![cx.me];
        let mut number = |id: SiteId| {
            sites.iter().position(|known| *known == id).unwrap_or_else(|| {
                sites.push(id);
                sites.len() - 1
            })
        };
        let mut venues = Vec::new();
        for (one, quote) in among.iter().map(|index| &self.pools[*index]) {
            venues.push(Venue {
                site: number(one.host()),
                pool: &one.pool,
                share: one.share,
                most_nodes: one.most_nodes,
                rooms: &quote.rooms,
                window: one.window(self.base, self.links, self.job, self.lapses, is_wide),
                pace: quote.pace,
                rates: one.model.rates.zip(quote.charges.rates, u64::saturating_add),
            });
        }
        // In a reservation a job waits for room at home, since those before it seldom take all their time.
        if spec.within.is_some() && spec.reserve.is_none() && !is_wide {
            let soon = venues.iter().map(|venue| venue.window.0).max().unwrap_or_default();
            venues.iter_mut().for_each(|venue| venue.window.1 = venue.window.1.min(soon));
        }
        let (demand, least) = (self.demand, self.least_cpus());
        let wanted = match spec.is_split {
            true if spec.parts.is_empty() => Wanted::Total { demand, least, most_parts: Fellow::MOST },
            true => {
                Wanted::Parts(spec.parts.iter().map(|(demand, at)| (*demand, at.map(&mut number))).collect())
            }
            false if spec.reserve.is_some() => Wanted::Total { demand, least, most_parts: 1 },
            false => Wanted::Parts(vec![(demand, None)]),
        };
        let bandwidth =
            |from: usize, to: usize| self.links.bandwidth(cx, sites[from], sites[to], spec.exchange);
        ask(&Broker {
            venues: &venues,
            wanted: &wanted,
            run: if spec.reserve.is_some() { Span::ZERO } else { self.job.request.duration },
            exchange: spec.exchange,
            bandwidth: &|one, other| bandwidth(one, other).min(bandwidth(other, one)),
            strategy: cx.config.federation.broker,
            seed: u64::from_le_bytes(*self.job.id.0.first_chunk().expect("an id has 32 bytes")),
        })
    }

    /// Returns how many CPUs one pool could book, as steps. Each step holds for the starts from its time until the next
    /// step.
    fn capacities(&self, index: usize, is_wide: bool) -> Vec<(Time, u64)> {
        self.with_broker(&[index], is_wide, |broker| broker.capacities(&broker.venues[0]))
    }

    fn choose_among_all(&self, is_wide: bool) -> Result<Plan, Option<Refusal>> {
        self.choose_among((0..self.pools.len()).collect(), is_wide)
    }

    /// Has the broker choose a plan from the pools with these indices. The error holds a refusal if the price stands in the
    /// way.
    fn choose_among(&self, mut among: Vec<usize>, is_wide: bool) -> Result<Plan, Option<Refusal>> {
        let mut too_dear = None;
        loop {
            let sublease = among.first().and_then(|index| self.pools[*index].0.model.sublease());
            let given = sublease.map(|one| Allocation {
                start: one.start,
                finish: one.start,
                parts: vec![(0, one.shape)],
            });
            let chosen = given.or_else(|| self.with_broker(&among, is_wide, |broker| broker.choose()));
            let Allocation { start, finish, parts } = chosen.ok_or_else(|| too_dear.clone())?;
            let proposal = |(venue, shape): &(usize, Shape)| {
                self.pools[among[*venue]].0.proposal_at(self.base, self.job, *shape, start, parts.len() > 1)
            };
            let plan = Plan { start, finish, parts: parts.iter().map(proposal).collect() };
            let Some(top) = self.job.request.top_price.filter(|top| plan.price() > *top) else {
                return Ok(plan);
            };
            let [price, top] = [plan.price(), top].map(|sum| Credits(sum.into()));
            too_dear = Some(Refusal::never(
                RuleName::JobPrice,
                format!("it could cost {price} credits; --max-price allows {top}"),
            ));
            let by_cpu = |part: &Proposal| part.price(part.duration) / part.shape.total().cpus;
            let dearest = parts.iter().zip(&plan.parts).max_by_key(|(_, part)| by_cpu(part));
            among.remove(dearest.expect("a plan has a part").0.0);
        }
    }

    fn least_cpus(&self) -> u64 {
        spec_of(self.job).least_cpus.unwrap_or(self.job.request.demand.cpus)
    }

    fn narrow_to(&mut self, cpus: u64) {
        let all = self.job.request.demand;
        self.demand = Demand { nodes: all.nodes, spread: all.spread, ..all.part(cpus) };
    }

    /// Chooses a plan that the quota allows too. A request for a range of CPUs gets the most CPUs for which there is such a
    /// plan. `lacking` gets what the last plan needed that the quota has refused.
    pub(super) fn choose_allowed(&mut self, lacking: &mut Option<Tally>) -> Result<Plan, Refusals> {
        let (mut enough, mut too_many, base) = (self.least_cpus(), self.demand.cpus, self.base);
        let mut plan_for = |cpus| {
            self.narrow_to(cpus);
            let plan = self.choose()?;
            let allowed = base.vos.check_quota_of(
                &self.job.request,
                &plan.parts.iter().collect::<Vec<_>>(),
                base.cx.now,
            );
            *lacking = allowed.is_err().then(|| quota_needed_by(&plan.parts));
            allowed.map(|()| plan).map_err(|refusal| vec![(base.cx.me, refusal)])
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
        match self.choose_among_all(false) {
            Ok(plan) => Ok(plan),
            Err(Some(refusal)) => {
                Err(vec![(self.base.cx.me, Refusal { outlook: Outlook::Later(None), ..refusal })])
            }
            Err(None) => {
                let earliest = self.choose_among_all(true).ok().map(|plan| plan.start);
                let mut refusals = self.shortfalls(|most| {
                    Refusal::later(RuleName::PoolBusy, format!("has room for {most} CPUs then"), None)
                });
                for (_, refusal) in refusals.iter_mut().take(self.pools.len()) {
                    refusal.outlook = Outlook::Later(earliest);
                }
                Err(refusals)
            }
        }
    }

    /// Returns a refusal for each pool that gave a quote, followed by the refusals of the other sites. A pool's refusal is
    /// the obstacle that its host has named, or else is made by `word`.
    fn shortfalls(&self, word: impl Fn(u64) -> Refusal) -> Refusals {
        let of = |(index, (pool, quote)): (usize, &(BookablePool, Quote))| {
            let most = self.capacities(index, false).iter().map(|(_, cpus)| *cpus).max().unwrap_or(0);
            let mut own = word(most);
            own.reason += &pool.limit_in_words(most, self.job.request.duration);
            (pool.host(), quote.obstacle.clone().unwrap_or(own))
        };
        self.pools.iter().enumerate().map(of).chain(self.refusals.iter().cloned()).collect()
    }

    /// What each pool could do for the request, and what would be booked.
    pub(super) fn into_availability(mut self) -> Availability {
        let vista = |(index, (one, _)): (usize, &(BookablePool, Quote))| Vista {
            site: one.host(),
            pool: one.pool.name.clone(),
            steps: self.capacities(index, true),
            alone: self.choose_among(vec![index], false).ok(),
        };
        let vistas = self.pools.iter().enumerate().map(vista).collect();
        match self.choose_allowed(&mut None) {
            Ok(plan) => Availability { plan: Some(plan), vistas, refusals: self.refusals },
            Err(refusals) => Availability { plan: None, vistas, refusals },
        }
    }
}
