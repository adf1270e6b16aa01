//! Asking sites what they could book, and having the broker choose among their quotes. Nothing is held meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Allocation, Broker, Demand, Venue, Wanted};
use intertie_protocol::{
    Credits, Fellow, JobId, Message, Outlook, Proposal, Quote, Refusal, Room, Shape, SiteId, Span, Time,
};

use super::appointments::PRELUDE;
use super::timers::Timer;
use super::venues::{Lodging, Refusals};
use super::{Dropped, Job, Output, Rejection, Request, Site};

/// For each contract of a chain.
const QUOTE_WITHIN: Span = Span::seconds(5);
/// From the choice to the common start, for proposals and permits to go there and back.
const LEAD: Span = Span::seconds(3);
/// Of callers who only want to know.
const MOST_DRY_RUNS: usize = 256;

#[derive(Default)]
pub(super) struct Inquiries {
    pub(super) open: BTreeMap<JobId, Inquiry>,
    /// By the site that was asked and the number: the inquiry, and the index of the lodging.
    questions: BTreeMap<(SiteId, u64), (JobId, usize)>,
    /// Sites that have let a question go unanswered. They are still asked, and not waited for.
    quiet: BTreeSet<SiteId>,
    pub(super) dry_runs: BTreeMap<JobId, Job>,
}

pub(super) struct Inquiry {
    lodgings: Vec<(Lodging, Option<Result<Quote, Refusal>>)>,
    pub(super) refusals: Refusals,
    give_up: Time,
    /// How often the lead has been too short.
    lapses: u32,
}

/// The broker's choice, as proposals that lack only their jobs.
#[derive(Clone, Debug)]
pub struct Plan {
    pub start: Time,
    /// As it is expected.
    pub finish: Time,
    pub parts: Vec<Proposal>,
}

/// What one pool could do for a request.
#[derive(Clone, Debug)]
pub struct Vista {
    pub site: SiteId,
    pub pool: intertie_protocol::Name,
    /// The CPUs that it could book, for each start until the next.
    pub steps: Vec<(Time, u64)>,
    /// If it could serve all of the request.
    pub alone: Option<Plan>,
}

#[derive(Clone, Debug)]
pub struct Availability {
    /// What would be booked.
    pub plan: Option<Plan>,
    pub vistas: Vec<Vista>,
    pub refusals: Vec<(SiteId, Refusal)>,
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
    /// [`Output::Availability`] will bear the id that this returns.
    pub fn availability(&mut self, now: Time, request: Request) -> Result<JobId, Rejection> {
        self.set_time(now);
        super::jobs::check_request(&request)?;
        if self.inquiries.dry_runs.len() >= MOST_DRY_RUNS {
            let busy = Refusal::later("site.busy", format!("{MOST_DRY_RUNS} questions are open"), None);
            return Err(Rejection::Refused(vec![(self.me, busy)]));
        }
        let id = JobId(std::array::from_fn(|_| self.rng.u8(..)));
        let job = self.new_job(id, request, Default::default());
        self.inquire(&job, 0, &BTreeSet::new());
        self.inquiries.dry_runs.insert(id, job);
        Ok(id)
    }

    pub(super) fn review_dry_run(&mut self, id: JobId) {
        let Some(inquiry) = self.take_inquiry(id) else { return };
        let job = self.inquiries.dry_runs.remove(&id).expect("it is a dry run");
        let mut quoted = self.quoted(&job, inquiry);
        let vista = |(index, (lodging, _)): (usize, &(Lodging, Quote))| Vista {
            site: lodging.host(),
            pool: lodging.pool.name.clone(),
            steps: quoted.with_broker(&[index], true, |broker| broker.capacities(&broker.venues[0])),
            alone: quoted.choose_among(vec![index], false).ok(),
        };
        let vistas = quoted.lodgings.iter().enumerate().map(vista).collect();
        let (plan, refusals) = match quoted.choose_allowed() {
            Ok(plan) => (Some(plan), quoted.refusals.clone()),
            Err(refusals) => (None, refusals),
        };
        self.emit(Output::Availability(id, Availability { plan, vistas, refusals }.into()));
    }

    /// The pools that are `shunned` are left out.
    pub(super) fn inquire(
        &mut self,
        job: &Job,
        lapses: u32,
        shunned: &BTreeSet<(SiteId, intertie_protocol::Name)>,
    ) {
        let (mut lodgings, refusals) = self.lodgings(job);
        lodgings.retain(|lodging| !shunned.contains(&(lodging.host(), lodging.pool.name.clone())));
        let hops = lodgings.iter().map(|lodging| lodging.model.hops()).max().unwrap_or(1);
        let mut inquiry =
            Inquiry { lodgings: vec![], refusals, give_up: self.now + QUOTE_WITHIN * hops as u64, lapses };
        for lodging in lodgings {
            let (first, last) = self.window(job, &lodging, lapses, true);
            let proposal = self.proposal_at(job, &lodging, lodging.model.shape, first, false);
            let (provider, until) = (proposal.provider, lodging.by_host(last));
            let quote = if first > last {
                Some(Err(self.too_short(job, &lodging)))
            } else if proposal.sublease().is_some() {
                Some(self.unreachable(provider).map_or(Ok(Quote::default()), Err))
            } else if provider == self.me {
                Some(self.quote(&proposal, until))
            } else {
                self.unreachable(provider).map(Err)
            };
            if quote.is_none() {
                let id = self.rng.u64(..);
                self.inquiries.questions.insert((provider, id), (job.id, inquiry.lodgings.len()));
                self.send(provider, Message::Inquire { id, proposal: proposal.into(), until });
            }
            inquiry.lodgings.push((lodging, quote));
        }
        self.inquiries.open.insert(job.id, inquiry);
        self.stir(job.id);
    }

    fn too_short(&self, job: &Job, lodging: &Lodging) -> Refusal {
        let (rule, what) = match job.request.within() {
            Some(_) => ("reservation.ends", "the reservation"),
            None => ("agreement.expires", "the agreement"),
        };
        Refusal::never(rule, format!("needs {}; {what} ends at {:.0}", job.request.duration, lodging.term.1))
    }

    /// The starts that a lodging could be asked for. Unless it `is_wide`, only those that the request would take.
    fn window(&self, job: &Job, lodging: &Lodging, lapses: u32, is_wide: bool) -> (Time, Time) {
        let (request, joint) = (&job.request, job.request.joint.as_deref().expect("it is a whole"));
        let needs = if joint.is_elastic { Span::seconds(1) } else { request.duration };
        let (opens, last) = (lodging.by_home(lodging.term.0), lodging.by_home(lodging.term.1) - needs);
        if let Some(reserve) = &joint.reserve {
            let first = reserve.from.max(self.now).max(opens);
            let first = if reserve.sublease.is_some() { opens } else { first };
            let by = if is_wide || reserve.by == Time::NEVER {
                first + self.policy.longest_wait
            } else {
                reserve.by.max(self.now)
            };
            return (
                first,
                last.min(if is_wide && reserve.by != Time::NEVER { by.max(reserve.by) } else { by }),
            );
        }
        let bytes = request.inputs.filter(|_| lodging.host() != self.me).map_or(0, |inputs| inputs.size);
        let staging = Span(bytes.saturating_mul(1500) / self.bandwidth(self.me, lodging.model.provider));
        let round_trip =
            self.peers.contacts.get(&lodging.model.provider).and_then(|contact| contact.round_trip);
        let lead =
            LEAD + Span(round_trip.unwrap_or(0) / 250) + lodging.pool.queue.map_or(Span::ZERO, |_| PRELUDE);
        let doubled = |lead: Span| lead * (1 << lapses.min(6));
        let lead =
            if joint.is_split { doubled(lead + staging) } else { Span(doubled(LEAD + staging).0 - LEAD.0) };
        let first = (self.now + lead).max(opens);
        (first, last.min(first + self.policy.longest_wait))
    }

    pub(super) fn on_quote(
        &mut self,
        from: SiteId,
        id: u64,
        quote: Result<Quote, Refusal>,
    ) -> Result<(), Dropped> {
        quote.iter().try_for_each(Quote::check)?;
        let refusal = quote.as_ref().map_or_else(Some, |quote| quote.obstacle.as_ref());
        if refusal.is_some_and(|refusal| !refusal.is_brief()) {
            return Err(Dropped::Oversized("a refusal's text"));
        }
        self.inquiries.quiet.remove(&from);
        if let Some((asker, id)) = self.take_question(from, id) {
            let quote = quote.map_err(|refusal| refusal.at(&self.name_of(from)));
            self.send(asker, Message::Quote { id, quote });
        } else if let Some((job, index)) = self.inquiries.questions.remove(&(from, id))
            && let Some(inquiry) = self.inquiries.open.get_mut(&job)
        {
            let (vo, lacks_charter) = (
                inquiry.lodgings[index].0.model.vo,
                quote.as_ref().is_err_and(|one| one.rule == "vo.charter"),
            );
            inquiry.lodgings[index].1 = Some(quote);
            lacks_charter.then(|| self.send_charter(from, vo));
            self.stir(job);
        }
        Ok(())
    }

    pub(super) fn drop_inquiry(&mut self, id: JobId) -> Option<Inquiry> {
        let inquiry = self.inquiries.open.remove(&id)?;
        self.inquiries.questions.retain(|_, (job, _)| *job != id);
        Some(inquiry)
    }

    /// Once all have answered that are worth waiting for. Until then it sets the timer.
    pub(super) fn take_inquiry(&mut self, id: JobId) -> Option<Inquiry> {
        let inquiry = self.inquiries.open.get(&id)?;
        let silent = || {
            inquiry.lodgings.iter().filter(|(_, quote)| quote.is_none()).map(|(one, _)| one.model.provider)
        };
        let job = self.inquiries.dry_runs.get(&id).or(self.jobs.get(&id))?;
        let is_enough = || {
            silent().all(|site| self.inquiries.quiet.contains(&site))
                && self
                    .quoted(job, Inquiry { lodgings: inquiry.lodgings.clone(), refusals: vec![], ..*inquiry })
                    .choose()
                    .is_ok()
        };
        if silent().next().is_some() && self.now < inquiry.give_up && !is_enough() {
            self.timers.no_later_than(Timer::Whole(id), inquiry.give_up);
            return None;
        }
        let silent: Vec<_> = silent().collect();
        self.inquiries.quiet.extend(silent);
        self.drop_inquiry(id)
    }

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
        is_reached.then(|| self.quoted_as_idle(job, lodgings, vec![]).choose_among(vec![0], false).ok())?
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
    fn with_broker<T>(&self, among: &[usize], is_wide: bool, ask: impl FnOnce(&Broker) -> T) -> T {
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
    fn choose_among(&self, mut among: Vec<usize>, is_wide: bool) -> Result<Plan, Option<Refusal>> {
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
