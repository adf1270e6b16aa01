//! Late binding: a waiting job keeps its place at home and is offered to a partner that can start it now.

use intertie_policy::{Candidate, Fit, Need, room_after};
use intertie_protocol::{
    Grade, Hash, JobId, Message, Offer, Outlook, Pool, Proposal, Rates, Refusal, Shape, SiteId, Span, Tally,
    Time, Wish, Work,
};

use super::batch::HEAD_START;
use super::interface::authorise;
use super::ledger::{RETENTION, time_for_permit};
use super::prospects::{Lead, Prospects, Route, check_term};
use super::queue::{Pursuit, Rebuff, Waiting};
use super::timers::{Timer, back_off};
use super::{Dropped, Job, Site};

/// For each contract of a chain.
pub(super) const ANSWER_WITHIN: Span = Span::seconds(10);
const OFFER_EVERY: Span = Span::minutes(1);
/// Added to the start that a partner has named, so that a little drift does not cost the place.
const SLACK: Span = Span::minutes(10);

impl Site {
    pub(super) fn offer_waiting_jobs(&mut self) {
        if !std::mem::take(&mut self.queue.worth_offering) {
            return;
        }
        self.withdraw_from_slow_queues();
        let front = self.in_turn_for_partners();
        if !front.is_empty() || !self.batch.queued.is_empty() {
            self.timers.no_later_than(Timer::Offers, self.now + OFFER_EVERY);
        }
        for id in front {
            let bound_for = self.queue.waiting.get_mut(&id).and_then(|waiting| waiting.bound_for.take());
            let Some(waiting) = self.queue.waiting.get(&id).filter(|waiting| waiting.offer.is_none()) else {
                continue;
            };
            let job = &self.jobs[&id];
            let open = waiting.routes.iter().filter(|route| self.may_ask(job, waiting, route));
            let vacant = self.vacant_routes(job, open.clone());
            let awaited =
                open.clone().find(|route| Some(route.lead()) == bound_for).filter(|_| vacant.is_empty());
            if let Some(&route) = awaited {
                self.offer_job(id, route, None);
            } else if vacant.is_empty() {
                if let Some((route, start)) = self.place_ahead(job, waiting, open) {
                    self.offer_job(id, route, Some(start + SLACK));
                }
            } else if !self.is_sooner_at_home(job) {
                let route = vacant[self.rng.usize(..vacant.len())];
                self.offer_job(id, route, None);
            }
        }
    }

    fn may_ask(&self, job: &Job, waiting: &Waiting, route: &Route) -> bool {
        waiting.rebuffs.get(&route.lead()).is_none_or(|rebuff| rebuff.until <= self.now)
            && self.backed_off(&job.request, route.host).is_none()
            && self.check_footing(route.site).is_ok()
    }

    /// Of the routes whose adverts have room now, the best by the site's rule of choice.
    fn vacant_routes<'a>(&self, job: &Job, routes: impl Iterator<Item = &'a Route>) -> Vec<Route> {
        let ranked =
            |route: &Route| Some((self.policy.federation.choice.rank(self.candidate(job, route)?), *route));
        let vacant: Vec<_> = routes.filter_map(ranked).collect();
        let best = vacant.iter().map(|(rank, _)| *rank).min();
        vacant.into_iter().filter(|(rank, _)| Some(*rank) == best).map(|(_, route)| route).collect()
    }

    fn candidate(&self, job: &Job, route: &Route) -> Option<Candidate> {
        let vacancies = self.adverts.vacancies(route.lead(), self.now)?;
        vacancies.iter().find(|vacancy| !vacancy.steps.is_empty())?;
        let (request, way, size) = (&job.request, self.way(route), route.shape.total());
        let pool = &way.card.pools[route.pool];
        let vacancy = vacancies.iter().find(|vacancy| vacancy.pool == pool.name)?;
        let until = self.now + way.skew() + time_for_permit(request.inputs) + request.duration;
        let room = room_after(vacancy, pool, route.shape, request.duration, until)?.cpus;
        let hours = way.rule(self.vos[&request.vo].charter()).hours;
        let is_capped = way.hops() == 1 && !size.within(self.adverts.left_for(route.site, request.vo));
        if is_capped || hours.earliest(self.now, until - self.now) != Some(self.now) {
            return None;
        }
        let account = self.accounts.all.get(&route.site);
        Some(Candidate {
            hops: way.hops(),
            room,
            pace: vacancy.pace,
            price: self.present_rates(request, route).ok()?.price(size, request.duration),
            round_trip: self.peers.contacts.get(&route.site).and_then(|contact| contact.round_trip),
            owes: account.map_or(0, |one| i128::from(one.lent.cpu_ms) - i128::from(one.borrowed.cpu_ms)),
        })
    }

    fn is_sooner_at_home(&self, job: &Job) -> bool {
        let bytes = job.request.inputs.map_or(0, |inputs| inputs.size);
        let staging = Span(bytes.saturating_mul(1000) / self.policy.transfer_rate);
        self.place_at_home(job).is_some_and(|start| start <= self.now + staging)
    }

    /// A job that home can never run would starve behind a busy partner's own, so the oldest takes a place in that
    /// partner's calendar. One at a time, so that the others stay free to go wherever room comes first.
    fn place_ahead<'a>(
        &self,
        job: &Job,
        waiting: &Waiting,
        routes: impl Iterator<Item = &'a Route>,
    ) -> Option<(Route, Time)> {
        let free = |route: &&Route| {
            let taken = self.queue.ahead.get(&route.host).is_some_and(|id| self.is_yet_to_start(*id));
            !taken
                && self.adverts.vacancies(route.lead(), self.now).is_some_and(|pools| !pools.is_empty())
                && self.present_rates(&job.request, route).is_ok()
        };
        let start =
            |route: &Route| match waiting.rebuffs.get(&route.lead()).map(|rebuff| rebuff.refusal.outlook) {
                Some(Outlook::Later(Some(start))) => {
                    (*route, start.clamp(self.now, self.now + self.policy.longest_wait))
                }
                _ => (*route, self.now),
            };
        routes.filter(|_| waiting.home.is_empty()).filter(free).map(start).min_by_key(|(_, start)| *start)
    }

    fn is_yet_to_start(&self, contract: Hash) -> bool {
        self.queue.unanswered.contains_key(&contract)
            || self.ledger.get(contract).is_some_and(|live| live.is_open())
    }

    /// Takes back a job that waits at one site, this one's batch system included, when another site or
    /// another pool at home could start it now.
    fn withdraw_from_slow_queues(&mut self) {
        let mut queued: Vec<_> = self.queue.ahead.values().chain(&self.batch.queued).copied().collect();
        let job_of =
            |contract: &Hash| self.jobs.get(&self.ledger.get(*contract)?.entry.contract.proposal.job);
        queued.sort_by_cached_key(|contract| job_of(contract).map(|job| job.order));
        let mut moves_at_home =
            self.batch.queued.iter().any(|id| self.ledger.entry(*id).wish == Wish::Withdraw);
        for contract in queued {
            let Some(live) = self.ledger.get(contract).filter(|live| live.entry.wish == Wish::Run) else {
                continue;
            };
            let proposal = &live.entry.contract.proposal;
            // The other site may refuse what its advert promises, so a job that has moved before stays ever longer.
            let stay = OFFER_EVERY * ((1 << proposal.attempt.min(20)) / 4);
            let is_home = proposal.provider == self.me;
            let stay = if is_home { stay + HEAD_START } else { stay };
            let has_stayed =
                live.entry.contract.permit.as_ref().is_none_or(|one| one.issued + stay <= self.now);
            let slow =
                has_stayed && (is_home || live.planned_start().is_some_and(|start| start > self.now + SLACK));
            let Some(job) = self.jobs.get(&proposal.job).filter(|job| slow && !job.is_doubted) else {
                continue;
            };
            let Prospects { routes, home, .. } = self.prospects_of(job);
            let is_other = |fit: &Fit| self.policy.pools[fit.pool].name != proposal.pool;
            let fits: Vec<_> = home.into_iter().filter(|fit| is_home && is_other(fit)).collect();
            let need = Need { fits, duration: job.request.duration, not_before: self.now };
            // One at a time, since the calendar does not show that room as taken until the job is back.
            if !moves_at_home && !need.fits.is_empty() && self.planner.forecast(&need, self.now).is_ok() {
                moves_at_home = true;
                self.wish(contract, Wish::Withdraw);
                continue;
            }
            let others = routes.iter().filter(|route| {
                route.host != proposal.host() && self.backed_off(&job.request, route.host).is_none()
            });
            if let Some(route) = self.vacant_routes(job, others).first() {
                // Keeps younger jobs out of that room until this one is back.
                self.subtract_from_advert(&self.draft_for(job, route, Rates::default()));
                self.ledger.annotate(contract).bound_for = Some(route.lead());
                self.wish(contract, Wish::Withdraw);
            }
        }
    }

    /// A proposal to this site itself, for a start now.
    pub(super) fn draft(&self, job: &Job, pool: &Pool, shape: Shape) -> Proposal {
        let charter = self.vos[&job.request.vo].charter();
        let start_by = self.now + Offer::DEFAULT_SKEW + time_for_permit(job.request.inputs);
        Proposal {
            provider: self.me,
            agreement: None,
            job: job.id,
            attempt: job.next_attempt(),
            nonce: 0,
            vo: charter.vo(),
            charter: charter.id(),
            group: job.request.group.clone(),
            user: job.request.user.clone(),
            path: vec![self.me],
            onward: vec![],
            pool: pool.name.clone(),
            shape,
            grade: if pool.queue.is_none() || job.request.traits.firm {
                Grade::Firm
            } else {
                Grade::BestEffort
            },
            not_before: self.now,
            start_by,
            duration: job.request.duration,
            permit_by: start_by,
            rates: Default::default(),
            preemptible: false,
            appointment: None,
            disk: job.request.disk,
            gpu_kind: job.request.gpu_kind(pool, shape),
            work: Some(Work {
                task: job.task.hash(),
                inputs: job.request.inputs,
                output_limit: self.policy.output_limit,
                retention: RETENTION,
            }),
        }
    }

    pub(super) fn draft_for(&self, job: &Job, route: &Route, rates: Rates) -> Proposal {
        let way = self.way(route);
        let (card, terms, quotas) = (way.card, way.terms(), &self.vos[&job.request.vo].quotas);
        let draft = self.draft(job, &card.pools[route.pool], route.shape);
        let permit_by = self.now + way.skew() + time_for_permit(job.request.inputs);
        Proposal {
            provider: route.site,
            onward: way.onward(),
            agreement: Some(route.agreement),
            not_before: self.now - way.skew(),
            start_by: permit_by,
            permit_by,
            rates,
            preemptible: terms.preemptible
                && quotas.is_borrowing(&job.request.group, Tally::holding(route.shape.total())),
            work: draft
                .work
                .map(|work| Work { output_limit: work.output_limit.min(card.output_limit), ..work }),
            ..draft
        }
    }

    /// Asks for a start now, or with `start_by` for a place in the calendar.
    fn offer_job(&mut self, id: JobId, route: Route, start_by: Option<Time>) {
        let Ok(rates) = self.present_rates(&self.jobs[&id].request, &route) else { return };
        let mut proposal = self.draft_for(&self.jobs[&id], &route, rates);
        proposal.nonce = self.rng.u64(..);
        let expires = self.way(&route).expires();
        if let Some(start_by) = start_by {
            let last = (expires - proposal.duration).max(proposal.permit_by);
            proposal.start_by = start_by.max(proposal.permit_by + SLACK).min(last);
        }
        if let Err(refusal) = check_term(expires, proposal.end_by()) {
            return self.drop_route(id, &proposal, refusal);
        }
        let size = route.shape.total();
        if self.check_quota(&self.jobs[&id].request, size, proposal.end_by()).is_err() {
            return self.park(id, size);
        }
        self.archive_charter(proposal.vo);
        let proposal = self.identity.key.sign(proposal);
        match start_by {
            Some(_) => drop(self.queue.ahead.insert(route.host, proposal.id())),
            None => self.subtract_from_advert(&proposal),
        }
        self.pursue(
            id,
            Pursuit {
                contract: proposal.id(),
                lead: route.lead(),
                give_up: self.now + ANSWER_WITHIN * proposal.hops() as u64,
            },
            size,
        );
        self.queue.unanswered.insert(proposal.id(), proposal.clone());
        self.send(route.site, Message::Propose { proposal, certificate: None });
    }

    /// The quota is held meanwhile, so that one free place does not draw many proposals.
    pub(super) fn pursue(&mut self, id: JobId, pursuit: Pursuit, size: intertie_protocol::Amount) {
        if let Some(waiting) = self.queue.waiting.get_mut(&id) {
            waiting.offer = Some(pursuit);
            self.hold(id, pursuit.contract, size);
            self.timers.set(Timer::Job(id), pursuit.give_up.min(self.jobs[&id].wait_until));
        }
    }

    /// Ends a pursuit that needs no cancel, since it was refused or has become the job's attempt.
    pub(super) fn stop_pursuing(&mut self, id: JobId) -> Option<Pursuit> {
        let pursuit = self.queue.waiting.get_mut(&id)?.offer.take()?;
        self.queue.unanswered.remove(&pursuit.contract);
        self.let_go(id);
        self.queue.worth_offering = true;
        self.timers.set(Timer::Job(id), self.jobs[&id].wait_until);
        Some(pursuit)
    }

    pub(super) fn walk_away(&mut self, id: JobId) {
        if let Some(pursuit) = self.stop_pursuing(id) {
            self.disown(pursuit.lead.0, pursuit.contract);
        }
    }

    pub(super) fn on_refuse(
        &mut self,
        from: SiteId,
        contract: Hash,
        refusal: Refusal,
    ) -> Result<(), Dropped> {
        if !refusal.is_brief() {
            return Err(Dropped::Oversized("a refusal's text"));
        }
        if self.forwarding.pending.get(&contract).is_some_and(|(_, proposal)| proposal.provider == from) {
            self.on_refused_onward(contract, refusal);
            return Ok(());
        }
        let Some(proposal) = self.queue.unanswered.get(&contract).cloned() else { return Ok(()) };
        authorise(proposal.provider == from, "a refusal of another site's proposal")?;
        self.stop_pursuing(proposal.job);
        if refusal.rule == "vo.charter" {
            self.send_charter(from, proposal.vo);
        }
        let refusal = if proposal.onward.is_empty() { refusal } else { refusal.at(&self.name_of(from)) };
        if let Some(&whole) = self.bookings.wanted.get(&contract) {
            self.refuse_part(whole, contract, refusal);
            return Ok(());
        }
        if refusal.rule == Refusal::BY_BATCH_SYSTEM && self.queue.waiting.contains_key(&proposal.job) {
            self.stay_away(&proposal, refusal.clone());
        }
        match refusal.outlook {
            Outlook::Never => self.drop_route(proposal.job, &proposal, refusal),
            Outlook::Later(_) => self.rebuff(proposal.job, (from, proposal.host()), refusal),
        }
        Ok(())
    }

    fn drop_route(&mut self, id: JobId, proposal: &Proposal, refusal: Refusal) {
        let Some(mut waiting) = self.queue.remove(id) else { return };
        let refused = |route: &Route| {
            (Some(route.agreement), route.host) == (proposal.agreement, proposal.host())
                && self.way(route).card.pools[route.pool].name == proposal.pool
        };
        waiting.routes.retain(|route| !refused(route));
        let hopeless = waiting.routes.is_empty() && waiting.home.is_empty() && waiting.paused.is_none();
        self.queue.insert(id, waiting);
        if hopeless {
            self.strand(id, &[(proposal.host(), refusal)]);
        }
    }

    /// Leaves a partner alone for longer with each no, in case its advert keeps promising what it refuses.
    pub(super) fn rebuff(&mut self, id: JobId, lead: Lead, refusal: Refusal) {
        self.walk_away(id);
        let earlier = self.queue.waiting.get(&id).and_then(|waiting| waiting.rebuffs.get(&lead));
        self.avoid(id, lead, refusal, earlier.map_or(Span::ZERO, |rebuff| back_off(rebuff.count - 1)));
    }

    pub(super) fn avoid(&mut self, id: JobId, lead: Lead, refusal: Refusal, pause: Span) {
        let Some(waiting) = self.queue.waiting.get_mut(&id) else { return };
        let count = waiting.rebuffs.get(&lead).map_or(1, |rebuff| rebuff.count + 1);
        waiting.rebuffs.insert(lead, Rebuff { refusal, count, until: self.now + pause });
        self.timers.no_later_than(Timer::Offers, self.now + pause);
    }
}
