//! Choosing where a waiting job goes. Binding is late: the job keeps its place at home, and is proposed to a partner whose
//! advert says that it can start now.

use intertie_policy::{Candidate, Need, room_after};
use intertie_protocol::{Contract, JobId, Outlook, Rates, Size, Span, Time, Wish};

use super::Jobs;
use super::batch::HEAD_START;
use super::queue::{Tries, Waiting};
use crate::base::Base;
use crate::consumer::Consumer;
use crate::deadlines::time_for_permit;
use crate::eligibility::{Eligibility, RemotePool};
use crate::ids::ContractId;
use crate::links::Links;
use crate::records::{Entry, Job};
use crate::timers::Timer;

const OFFER_EVERY: Span = Span::minutes(1);
/// The time that a job stays in a queue before it is moved again doubles at most so often.
const MOST_DOUBLINGS: u32 = 10;
/// This is added to the start that a partner has named, so that a little drift does not cost the place.
pub(super) const SLACK: Span = Span::minutes(10);

/// The pools whose adverts have room for the job now, and that are best by the site's rule of choice. `staging` says how long
/// the job's files would take to reach a pool.
fn best_vacant<'a>(
    base: &Base,
    job: &Job,
    (tries, staging): (&Tries, impl Fn(&RemotePool) -> Span),
    pools: impl Iterator<Item = &'a RemotePool>,
) -> Vec<RemotePool> {
    let vacant: Vec<_> =
        pools.filter_map(|pool| Some((candidate(base, job, pool, &staging)?, *pool))).collect();
    let slowest = vacant.iter().map(|(candidate, _)| candidate.pace).min().unwrap_or_default();
    let rank = |(candidate, pool): &(Candidate, RemotePool)| {
        let end = (job.request.input_bytes() > Size::SMALL_FILE)
            .then(|| candidate.end(job.request.duration, slowest));
        (tries.rounds(pool), base.cx.config.federation.choice.rank(*candidate, end))
    };
    let best = vacant.iter().map(rank).min();
    vacant.iter().filter(|one| Some(rank(one)) == best).map(|(_, pool)| *pool).collect()
}

/// What the rule of choice weighs of a pool, if its advert has room for the job now.
fn candidate(
    base: &Base,
    job: &Job,
    remote: &RemotePool,
    staging: impl Fn(&RemotePool) -> Span,
) -> Option<Candidate> {
    let (request, now, size) = (&job.request, base.cx.now, remote.shape.total());
    let vacancies = base.routes.vacancies(remote.ends(), now)?;
    vacancies.iter().find(|vacancy| !vacancy.steps.is_empty())?;
    let path = remote.path(base);
    let pool = &path.card.pools[remote.pool];
    let vacancy = vacancies.iter().find(|vacancy| vacancy.pool == pool.name)?;
    let until = now + path.skew() + time_for_permit(request.input_bytes()) + request.duration;
    let room = room_after(vacancy, pool, remote.shape, request.duration, until)?.cpus;
    let hours = path.rule(base.vos.known_charter(request.vo)).hours;
    let is_capped = path.hops() == 1 && !size.within(base.routes.left_for(remote.site, request.vo));
    if is_capped || hours.earliest(now, until - now) != Some(now) {
        return None;
    }
    let (lent, borrowed) = base.accounts.cpu_ms(remote.site);
    Some(Candidate {
        hops: path.hops(),
        room,
        cpus: pool.total().cpus,
        pace: vacancy.pace,
        staging: staging(remote),
        price: remote.present_rates(base, request).ok()?.price(size, request.duration),
        round_trip: base.peers.contact(remote.site).and_then(|contact| contact.round_trip),
        owes: i128::from(lent) - i128::from(borrowed),
    })
}

/// Whether the job would start at home before its files could reach a partner, which takes `staging`.
fn is_sooner_at_home(base: &Base, job: &Job, staging: Span) -> bool {
    base.capacity.place_at_home(job).is_some_and(|start| start <= base.cx.now + staging)
}

impl Jobs {
    /// Proposes the jobs at the front of the queue to partners, if anything has changed that makes that worth while.
    pub(crate) fn place_waiting_jobs(&mut self, base: &mut Base, links: &Links, consumer: &mut Consumer) {
        if !self.queue.take_worth_offering() {
            return;
        }
        self.withdraw_from_slow_queues(base, links, consumer);
        let front =
            self.queue.in_turn_for_partners(base, |id, waiting| self.rank_for_offers(base, id, waiting));
        if !front.is_empty() || !self.batch.movable().is_empty() {
            base.cx.timers.no_later_than(Timer::Offers, base.cx.now + OFFER_EVERY);
        }
        for id in front {
            self.place(base, links, consumer, id);
        }
    }

    /// Shorter jobs may pass only a job that can run at home, since its place there bounds its wait. A job that was
    /// taken out of a queue for the sake of a partner's room must not lose that room either.
    fn rank_for_offers(&self, base: &Base, id: JobId, waiting: &Waiting) -> Time {
        if waiting.home.is_empty() || self.vain_moves.contains_key(&id) {
            return Time(0);
        }
        base.cx.config.order.rank(Job::time_of(waiting.order), self.job(id).request.duration)
    }

    fn place(&mut self, base: &mut Base, links: &Links, consumer: &mut Consumer, id: JobId) {
        let Some(waiting) = self.queue.get(id).filter(|waiting| waiting.proposal.is_none()) else { return };
        let (job, now) = (self.job(id), base.cx.now);
        let backoff =
            |pool: &RemotePool| waiting.backoffs.get(&pool.ends()).filter(|backoff| backoff.until > now);
        let open = waiting.away.iter().filter(|pool| {
            backoff(pool).is_none_or(|backoff| backoff.is_about_later)
                && base.accounts.check_host(&job.request, pool.host, now).is_ok()
                && base.check_footing(pool.site).is_ok()
        });
        let staging = |pool: &RemotePool| self.holdings.staging(base, links, &job.request, pool);
        let vacant = best_vacant(base, job, (&waiting.tries, staging), open.clone());
        let choice = if let Some(first) = vacant.first() {
            let is_staying = is_sooner_at_home(base, job, staging(first));
            (!is_staying).then(|| (vacant[base.cx.rng.usize(..vacant.len())], None))
        } else {
            self.place_ahead(base, consumer, job, open.filter(|pool| backoff(pool).is_none()))
                .map(|(pool, start)| (pool, Some(start + SLACK)))
        };
        if let Some((pool, start_by)) = choice {
            self.propose(base, consumer, id, pool, start_by);
        }
    }

    /// Chooses a partner in whose calendar the job is to take a place, and returns the pool and the expected start. A job
    /// that its home can never run would otherwise starve behind a busy partner's own jobs. Only one job has such a place at
    /// each host, so that the other jobs stay free to go wherever room comes first.
    fn place_ahead<'a>(
        &self,
        base: &Base,
        consumer: &Consumer,
        job: &Job,
        pools: impl Iterator<Item = &'a RemotePool>,
    ) -> Option<(RemotePool, Time)> {
        let (waiting, now) = (self.queue.of(job.id), base.cx.now);
        if !waiting.home.is_empty() {
            return None;
        }
        let is_free = |pool: &&RemotePool| {
            !self.ahead.get(&pool.host).is_some_and(|contract| consumer.is_yet_to_start(*contract))
                && base.routes.vacancies(pool.ends(), now).is_some_and(|pools| !pools.is_empty())
                && pool.present_rates(base, &job.request).is_ok()
                && !pool.is_opportunistic(base)
        };
        let start = |pool: &RemotePool| match waiting
            .backoffs
            .get(&pool.ends())
            .map(|backoff| backoff.refusal.outlook)
        {
            Some(Outlook::Later(Some(start))) => (*pool, start.clamp(now, now + base.cx.config.longest_wait)),
            _ => (*pool, now),
        };
        pools.filter(is_free).map(start).min_by_key(|(pool, start)| (waiting.tries.rounds(pool), *start))
    }

    /// At start-up, notes a contract by which a job has a place in a partner's calendar.
    pub(crate) fn restore_place_ahead(&mut self, contract: &Contract) {
        let proposal = &contract.proposal;
        let is_ahead = proposal.start_by > proposal.permit_by && proposal.appointment.is_none();
        if is_ahead
            && contract.receipt.is_none()
            && !proposal.is_forwarded()
            && contract.provider() != contract.consumer()
        {
            self.ahead.insert(proposal.host(), contract.id());
        }
    }

    /// Takes back a job that waits at one site, or in this site's batch system, when another site or another pool at home
    /// could start it now.
    fn withdraw_from_slow_queues(&mut self, base: &mut Base, links: &Links, consumer: &mut Consumer) {
        let job_of = |base: &Base, contract: ContractId| {
            self.all.get(&base.contracts.get(contract)?.contract.proposal.job)
        };
        let mut queued: Vec<_> = self.ahead.values().chain(self.batch.movable()).copied().collect();
        queued.sort_by_cached_key(|contract| job_of(base, *contract).map(|job| job.order));
        // Only one job moves at home at a time, since the calendar does not show its new room as taken until it is back.
        let mut moves_at_home =
            self.batch.movable().iter().any(|id| base.contracts.entry(*id).wish == Wish::Withdraw);
        for contract in queued {
            let is_worth_moving = |job: &&Job| {
                // Another task of the same array takes free room sooner.
                !job.is_doubted
                    && job.of_array().is_none_or(|array| self.unplaced_child(array).is_none())
                    && is_slow(base, consumer, contract, self.vain_moves.get(&job.id).copied().unwrap_or(0))
            };
            let Some(job) = job_of(base, contract).filter(is_worth_moving) else { continue };
            let (proposal, now) = (base.contracts.proposal(contract), base.cx.now);
            let Eligibility { away, mut home, .. } = self.eligibility_of(base, job);
            home.retain(|fit| {
                proposal.provider == base.cx.me && base.cx.config.pools[fit.pool].name != proposal.pool
            });
            let need = Need { fits: home, duration: job.request.duration, not_before: now };
            if !moves_at_home && !need.fits.is_empty() && base.capacity.planner().forecast(&need, now).is_ok()
            {
                moves_at_home = true;
                consumer.wish(base, contract, Wish::Withdraw);
                continue;
            }
            let is_other = |pool: &&RemotePool| {
                pool.host != proposal.host()
                    && base.accounts.check_host(&job.request, pool.host, now).is_ok()
                    && base.check_footing(pool.site).is_ok()
            };
            let staging = |pool: &RemotePool| self.holdings.staging(base, links, &job.request, pool);
            if let Some(pool) =
                best_vacant(base, job, (&Tries::default(), staging), away.iter().filter(is_other)).first()
            {
                // Subtracting the job from the advert keeps younger jobs out of that room until this job is back in the
                // queue.
                let draft = pool.draft(base, job, Rates::default());
                base.routes.keep_room(&base.peers, contract, draft);
                self.vain_moves.entry(job.id).or_default();
                consumer.wish(base, contract, Wish::Withdraw);
            }
        }
    }
}

/// Whether a job has waited under this contract for long enough to be moved.
fn is_slow(base: &Base, consumer: &Consumer, id: ContractId, vain_moves: u32) -> bool {
    let (Entry { contract, wish, .. }, now) = (base.contracts.entry(id), base.cx.now);
    let is_home = contract.provider() == base.cx.me;
    // A partner may refuse what its advert promises, so a job stays longer each time that it has moved in vain.
    let stay = if is_home || vain_moves > 0 {
        HEAD_START * (1 << vain_moves.min(MOST_DOUBLINGS))
    } else {
        Span::ZERO
    };
    let has_stayed = contract.permit.as_ref().is_none_or(|permit| permit.issued + stay <= now);
    *wish == Wish::Run
        && has_stayed
        && (is_home || consumer.planned_start(id).is_some_and(|start| start > now + SLACK))
}
