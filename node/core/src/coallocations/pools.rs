//! The pools at which a co-allocation could be booked, and the proposal that each would get.

use intertie_policy::{Demand, Spread, Traits, guest_share};
use intertie_protocol::{
    Amount, Appointment, Grade, Guests, Pool, Proposal, Protection, Rates, Refusal, RuleName, Shape, SiteId,
    Span, Time,
};

use super::spec_of;
use super::within::reserved_pools;
use crate::base::Base;
use crate::deadlines::{PRELUDE, time_for_permit};
use crate::eligibility::{Eligibility, draft_at_home, share_under};
use crate::ids::Refusals;
use crate::jobs::Jobs;
use crate::links::Links;
use crate::records::{Job, Request};

/// The smallest offset between two clocks, in milliseconds, that is corrected for. A smaller offset says more about the
/// measurement than about the clocks.
const SMALLEST_OFFSET: u64 = 250;
/// The time from the choice to the common start, for proposals and permits to go there and back.
const LEAD: Span = Span::seconds(3);

#[derive(Clone)]
pub(super) struct BookablePool {
    /// A proposal for the least that the pool could give. Only its size and times are still to be set.
    pub(super) model: Proposal,
    pub(super) pool: Pool,
    /// The most that one contract may have of the pool.
    pub(super) share: Amount,
    pub(super) most_nodes: u32,
    /// The first and the last time that the agreements or the reservation cover, by the host's clock.
    pub(super) term: (Time, Time),
    /// The milliseconds by which the host's clock is ahead of this site's. It is 0 where no correction is made.
    pub(super) offset: i64,
}

impl BookablePool {
    pub(super) fn host(&self) -> SiteId {
        self.model.host()
    }

    /// Says what limits one contract to `cpus`. The text is empty unless that limit is a share below the pool's size.
    pub(super) fn limit_in_words(&self, cpus: u64, duration: Span) -> String {
        match self.pool.guests {
            _ if cpus != self.share.cpus || cpus >= self.pool.total().cpus => String::new(),
            Guests::Welcome(Protection { lend, recall, .. }) if duration > recall && lend.cpus == cpus => {
                format!(": it lends no more for longer than {recall}")
            }
            _ => ": the agreement, the site's policy or the quota allows no more".into(),
        }
    }

    pub(super) fn by_host(&self, time: Time) -> Time {
        Time(time.0.saturating_add_signed(self.offset))
    }

    pub(super) fn by_home(&self, time: Time) -> Time {
        Time(time.0.saturating_add_signed(self.offset.saturating_neg()))
    }

    /// The refusal for a job that would not end within the pool's term.
    pub(super) fn too_short(&self, job: &Job) -> Refusal {
        let (rule, what) = match job.request.within() {
            Some(_) => (RuleName::ReservationEnds, "the reservation"),
            None => (RuleName::AgreementExpires, "the agreement"),
        };
        Refusal::never(rule, format!("needs {}; {what} ends at {:.0}", job.request.duration, self.term.1))
    }

    /// Returns the first and the last start that the pool could be asked for. Unless `is_wide` is set, the window has only
    /// starts that the request would accept. `lapses` says how many tries have failed for lack of time.
    pub(super) fn window(
        &self,
        base: &Base,
        links: &Links,
        job: &Job,
        lapses: u32,
        is_wide: bool,
    ) -> (Time, Time) {
        let (request, spec, cx) = (&job.request, spec_of(job), &base.cx);
        let needs = if spec.is_elastic { Span::seconds(1) } else { request.duration };
        let (opens, last) = (self.by_home(self.term.0), self.by_home(self.term.1) - needs);
        if let Some(reserve) = &spec.reserve {
            let first = if reserve.sublease.is_some() { opens } else { reserve.from.max(cx.now).max(opens) };
            let by = match reserve.by {
                Time::NEVER => first + cx.config.longest_wait,
                by if is_wide => by.max(first + cx.config.longest_wait),
                by => by.max(cx.now),
            };
            return (first, last.min(by));
        }
        let bytes = if self.host() == cx.me { 0 } else { request.input_bytes() };
        let staging =
            Span(bytes.saturating_mul(1500) / links.bandwidth(cx, cx.me, self.model.provider, bytes));
        let round_trip = base.peers.contact(self.model.provider).and_then(|contact| contact.round_trip);
        let lead =
            LEAD + Span(round_trip.unwrap_or(0) / 250) + self.pool.queue.map_or(Span::ZERO, |_| PRELUDE);
        let doubled = |lead: Span| lead * (1 << lapses.min(6));
        let lead =
            if spec.is_split { doubled(lead + staging) } else { Span(doubled(LEAD + staging).0 - LEAD.0) };
        let first = (cx.now + lead).max(opens);
        (first, last.min(first + cx.config.longest_wait))
    }

    /// Returns the proposal for a start that is given by this site's clock. If the part `has_fellows`, its permit must come
    /// before the start, since the other parts may be running after that.
    pub(super) fn proposal_at(
        &self,
        base: &Base,
        job: &Job,
        shape: Shape,
        start: Time,
        has_fellows: bool,
    ) -> Proposal {
        let (model, not_before) = (&self.model, self.by_host(start).max(self.term.0));
        let usual = base.cx.now + base.skew_of(model) + time_for_permit(job.request.input_bytes());
        let last = not_before + Appointment::LEEWAY;
        let (permit_by, start_by) = match model.is_reservation() {
            true => (usual, usual.max(last)),
            false => (usual.min(if has_fellows { not_before } else { last }), last),
        };
        let left =
            if spec_of(job).is_elastic { (self.term.1 - not_before).max(Span(1)) } else { Span::LONGEST };
        let rates = if model.is_prepaid() { Rates::default() } else { model.rates };
        Proposal {
            shape,
            not_before,
            permit_by,
            start_by,
            duration: job.request.duration.min(left),
            rates,
            ..model.clone()
        }
    }
}

/// What a pool must be able to serve in order to be of any use.
pub(super) fn least_demand(job: &Job) -> Demand {
    let (demand, spec) = (job.request.demand, spec_of(job));
    match spec.is_split {
        true if !spec.parts.is_empty() => Demand::new(1, 1, None, 0),
        true if demand.nodes > 1 => demand.part(demand.least_on(demand.nodes).cpus),
        true => demand.part(demand.spread.grain.max(1)),
        false if spec.reserve.is_none() || demand.nodes > 1 => demand,
        false => {
            let spread = Spread { most_nodes: Pool::MOST_NODES, ..demand.spread };
            Demand { spread, ..demand.part(spec.least_cpus.unwrap_or(demand.cpus)) }
        }
    }
}

/// The pools that could have a part of the job, and why the other sites could not.
pub(super) fn bookable_pools(base: &Base, jobs: &Jobs, job: &Job) -> (Vec<BookablePool>, Refusals) {
    let (spec, me) = (spec_of(job), base.cx.me);
    let (mut pools, mut refusals) = match reserved_pools(base, jobs, job) {
        None => open_pools(base, job),
        Some(Ok(pools)) => (pools, vec![]),
        Some(Err(refusal)) => (vec![], vec![(me, refusal)]),
    };
    let is_named =
        |site| spec.parts.is_empty() || spec.parts.iter().any(|(_, at)| at.is_none_or(|at| at == site));
    pools.retain(|pool| is_named(pool.host()) && job.request.at.is_none_or(|at| at == pool.host()));
    refusals.retain(|(site, _)| is_named(*site) || pools.is_empty() && *site == me);
    for pool in &mut pools {
        let offset = base.peers.contact(pool.host()).and_then(|contact| contact.offset).unwrap_or(0);
        let is_usable = (SMALLEST_OFFSET..=base.skew_of(&pool.model).0).contains(&offset.unsigned_abs());
        pool.offset = if spec.reserve.is_none() && is_usable { offset } else { 0 };
    }
    let is_cut_off = |one: &mut BookablePool| {
        let is_trusted = one.host() == me && !job.request.confined;
        spec.exchange > 0 && !one.pool.is_networked && !is_trusted
    };
    for one in pools.extract_if(.., is_cut_off) {
        let reason =
            format!("the job's parts exchange data, and pool {} gives them no network", one.pool.name);
        refusals.push((one.host(), Refusal::never(RuleName::PoolNetwork, reason)));
    }
    if pools.is_empty() && refusals.is_empty() {
        refusals.push((
            me,
            Refusal::never(RuleName::RequestSite, "it names a site that could have no part of it"),
        ));
    }
    (pools, refusals)
}

/// The most nodes of a pool that one part may have.
pub(super) fn most_nodes(base: &Base, request: &Request, pool: &Pool, host: SiteId) -> u32 {
    let needs_account = request.reserve().is_none()
        && (host != base.cx.me || request.confined && !base.vos.has_own_account(request));
    let spans = pool.queue.is_none_or(|queue| queue.spans && (queue.spans_confined || !needs_account));
    if spans { pool.nodes } else { 1 }
}

/// The pools of the open federation, for a request that goes into no reservation.
fn open_pools(base: &Base, job: &Job) -> (Vec<BookablePool>, Refusals) {
    let traits = Traits { firm: true, ..job.request.traits.clone() };
    let request = Request { demand: least_demand(job), traits, top_price: None, ..job.request.clone() };
    let (Eligibility { home, paused, away, mut refusals }, mut pools) =
        (Eligibility::of(base, &request), Vec::new());
    refusals.extend(paused.map(|(refusal, _)| (base.cx.me, refusal)));
    let mut add = |model: Proposal, pool: &Pool, share, expires| {
        let most_nodes = most_nodes(base, &request, pool, model.host());
        let (model, term) = (as_appointment(job, model), (Time(0), expires));
        pools.push(BookablePool { model, pool: pool.clone(), share, most_nodes, term, offset: 0 });
    };
    for fit in home {
        let (pool, rule) =
            (&base.cx.config.pools[fit.pool], base.vos.own_rule(&base.peers, request.vo, base.cx.me));
        add(draft_at_home(base, job, pool, fit.shape), pool, share_under(base, &request, &rule), Time::NEVER);
    }
    for remote in away {
        let path = remote.path(base);
        let (pool, rule) = (&path.card.pools[remote.pool], path.rule(base.vos.known_charter(request.vo)));
        let share = guest_share(pool, &path.terms(), request.duration)
            .zip(share_under(base, &request, rule), u64::min);
        match base
            .accounts
            .check_host(&request, remote.host, base.cx.now)
            .and_then(|()| remote.present_rates(base, &request))
        {
            Ok(rates) => {
                add(remote.draft(base, job, rates), pool, share, path.expires() - Appointment::LEEWAY)
            }
            Err(refusal) => refusals.push((remote.host, refusal)),
        }
    }
    (pools, refusals)
}

/// Turns a proposal for a start now into a proposal for a set start.
pub(super) fn as_appointment(job: &Job, model: Proposal) -> Proposal {
    let reserve = job.request.reserve();
    let appointment =
        Appointment { profile: reserve.and_then(|one| one.profile.clone()), ..Appointment::default() };
    Proposal {
        grade: Grade::Firm,
        preemptible: false,
        yields: false,
        work: model.work.filter(|_| reserve.is_none()),
        appointment: Some(appointment.into()),
        ..model
    }
}
