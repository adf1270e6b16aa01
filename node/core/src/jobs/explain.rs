//! Why a request does not run, site by site, from the code that would admit it.

use intertie_policy::Need;
use intertie_protocol::{Amount, JobId, Message, Outlook, Progress, Rates, Refusal, RuleName, SiteId, Time};

use super::Jobs;
use super::queue::Waiting;
use crate::base::Base;
use crate::capacity::Holder;
use crate::consumer::Consumer;
use crate::eligibility::{Eligibility, RemotePool};
use crate::ids::Refusals;
use crate::records::{Attempt, Job, JobState};

/// The most questions that one host is asked for one explanation.
const MOST_QUESTIONS: usize = 8;

/// What one site, or one of its pools, says of a request.
pub enum Verdict {
    /// The answer is known already. `None` means that the request could start now.
    Known(Option<Refusal>),
    /// This partner has been asked, and [`Output::Answered`] will carry this number.
    Asked(SiteId, u64),
}

/// The rates that a job would be proposed at, or why this site would not propose it now.
fn open_rates(base: &Base, job: &Job, pool: &RemotePool) -> Result<Rates, Refusal> {
    let nested = |refusal: Refusal| {
        if pool.site == pool.host { refusal } else { refusal.at(&base.peers.name_of(pool.site)) }
    };
    base.check_reachable(pool.site).map_err(nested)?;
    base.accounts.check_host(&job.request, pool.host, base.cx.now)?;
    pool.present_rates(base, &job.request)
}

/// Asks the hosts of these pools about a job, unless `held_back` says why it cannot start anywhere.
fn ask_hosts(
    base: &mut Base,
    job: &Job,
    pools: &[RemotePool],
    held_back: Option<Refusal>,
) -> Vec<(SiteId, Verdict)> {
    let mut verdicts = Vec::new();
    let by_host = pools.chunk_by(|one, other| one.host == other.host);
    for pool in by_host.flat_map(|pools| pools.iter().take(MOST_QUESTIONS)) {
        let verdict = match held_back.clone().map_or_else(|| open_rates(base, job, pool), Err) {
            Err(refusal) => Verdict::Known(Some(refusal)),
            Ok(rates) => {
                let (id, proposal) = (base.cx.rng.u64(..), pool.draft(base, job, rates).into_question());
                base.cx.send(pool.site, Message::Ask { id, proposal });
                Verdict::Asked(pool.site, id)
            }
        };
        verdicts.push((pool.host, verdict));
    }
    verdicts
}

impl Jobs {
    /// Gives a verdict for each way in which a site could serve a job that is not placed. Nothing is booked.
    pub(crate) fn verdicts(&self, base: &mut Base, job: &Job) -> Vec<(SiteId, Verdict)> {
        let (eligible, me, now) = (self.eligibility_of(base, job), base.cx.me, base.cx.now);
        // A task that has not been made waits for whatever its array does.
        let array = job.of_array().filter(|_| self.get(job.id).is_none()).and_then(|array| self.get(array));
        let deferral = || self.deferral(&base.cx, job).or_else(|| self.deferral(&base.cx, array?));
        let held_back = || deferral().or_else(|| self.quota_in_the_way(base, job, eligible.size()));
        let held_back = (!eligible.is_hopeless()).then(held_back).flatten();
        let refusals = eligible.refusals.into_iter().chain(eligible.paused.map(|(refusal, _)| (me, refusal)));
        let mut verdicts: Vec<_> =
            refusals.map(|(site, refusal)| (site, Verdict::Known(Some(refusal)))).collect();
        if !eligible.home.is_empty() {
            let need = Need { fits: eligible.home, duration: job.request.duration, not_before: Time(0) };
            let planner = base.capacity.planner();
            let planned =
                || planner.why_waiting(Holder::of(job), now).or_else(|| planner.forecast(&need, now).err());
            verdicts.push((me, Verdict::Known(held_back.clone().or_else(planned))));
        }
        verdicts.extend(ask_hosts(base, job, &eligible.away, held_back));
        verdicts
    }

    /// Gives a verdict for the other sites to which a placed job could still move.
    pub(crate) fn verdicts_elsewhere(&self, base: &mut Base, job: &Job) -> Vec<(SiteId, Verdict)> {
        let Eligibility { mut away, refusals, .. } = self.eligibility_of(base, job);
        let is_other = |site: SiteId| job.attempt.as_ref().is_none_or(|attempt| attempt.site != site);
        away.retain(|pool| is_other(pool.host));
        let refused = refusals.into_iter().filter(|(site, _)| is_other(*site));
        refused
            .map(|(site, refusal)| (site, Verdict::Known(Some(refusal))))
            .chain(ask_hosts(base, job, &away, None))
            .collect()
    }

    /// The quota that keeps a job waiting, wherever it might run.
    fn quota_in_the_way(&self, base: &Base, job: &Job, size: Amount) -> Option<Refusal> {
        let waiting = self.queue.get(job.id);
        if waiting.is_some_and(|waiting| waiting.proposal.is_some()) {
            return None;
        }
        if let Err(denial) =
            base.vos.check_quota_now(&job.request, waiting.map_or(size, |waiting| waiting.size), base.cx.now)
        {
            return Some(denial.refusal);
        }
        let behind = || {
            Refusal::later(
                RuleName::QuotaTurn,
                format!("earlier jobs of {} wait for its quota", job.request.group),
                None,
            )
        };
        waiting.is_some_and(|waiting| waiting.is_quota_blocked).then(behind)
    }

    /// The reason of an array, or of a task that has not been made.
    fn why_in_array(&self, base: &Base, consumer: &Consumer, job: &Job) -> Option<String> {
        let why = |id: JobId| self.why_waiting(base, consumer, self.job(id)).0;
        if let Some(array) = job.array() {
            let waits = self.arrays.children_of(job.id).find(|child| !self.job(*child).is_running());
            let limit = array.spec.at_once.filter(|_| !array.unmade.is_empty() && array.rest.is_none());
            let limited = || limit.map(|most| format!("it runs at most {most} tasks at once"));
            return Some(waits.map(why).or_else(limited).unwrap_or_default());
        }
        let place = job.place().filter(|_| self.get(job.id).is_none())?;
        Some(match self.bundle_with(place.array, place.position).map(|bundle| self.job(bundle)) {
            Some(bundle) if bundle.is_running() => {
                let site = bundle.attempt.as_ref().map(|attempt| base.peers.name_of(attempt.site));
                format!("it is one of several tasks that {} runs in turn", site.unwrap_or_default())
            }
            Some(bundle) => why(bundle.id),
            None if self.is_deferred(place.array) => why(place.array),
            None => "earlier tasks of its array come first".into(),
        })
    }

    fn why_placed(&self, base: &Base, consumer: &Consumer, job: &Job, attempt: &Attempt) -> String {
        let (site, id, now) = (base.peers.name_of(attempt.site), attempt.contract, base.cx.now);
        let (Some(entry), said) = (base.contracts.get(id), base.capacity.survey().reasons.get(&id)) else {
            return String::new();
        };
        if let Some(why) = consumer.why_stalled(id, now) {
            return format!(
                "its results wait for room at this site: {why}; `intertie job delete` makes room, \
                 and `intertie job cancel` gives them up"
            );
        }
        match consumer.progress(id) {
            _ if entry.contract.receipt.is_some() => format!("fetching its files from {site}"),
            _ if consumer.is_denied(id) => format!("{site} has no record of its contract"),
            _ if attempt.site != base.cx.me && !base.cx.is_connected(attempt.provider) => {
                let pending = if job.cancelled { "; the job is cancelled as soon as it can" } else { "" };
                format!("{} cannot be reached{pending}", base.peers.name_of(attempt.provider))
            }
            _ if job.cancelled => format!("being cancelled at {site}"),
            Some(Progress::Noticed(_, at)) => format!("it has had its notice, and is preempted at {at:.0}"),
            Some(Progress::Running(_)) => said.cloned().unwrap_or_default(),
            _ => match (self.deferral(&base.cx, job), base.capacity.check_batch_system(), said) {
                (Some(refusal), ..) => refusal.to_string(),
                _ if !self.batch.is_queued(id) => format!("booked at {site}"),
                (_, Err(refusal), _) => format!("{site}: {refusal}"),
                (_, Ok(()), Some(why)) => format!("in the queue of the batch system at {site}: {why}"),
                (_, Ok(()), None) => format!("in the queue of the batch system at {site}"),
            },
        }
    }

    /// Says briefly why a live job has not started or ended, and when it is expected to start. No other site is asked. For a
    /// co-allocation, this can only say whether it is deferred.
    pub(crate) fn why_waiting(&self, base: &Base, consumer: &Consumer, job: &Job) -> (String, Option<Time>) {
        let deferral = || self.deferral(&base.cx, job).map(|why| why.to_string());
        if self.is_deferred(job.id) {
            return (
                deferral().unwrap_or("it is about to be queued".into()),
                job.request.begin.filter(|_| !job.is_held),
            );
        }
        if let Some(reason) = self.why_in_array(base, consumer, job) {
            return (reason, None);
        }
        if let (JobState::Placed, Some(attempt)) = (job.state, &job.attempt) {
            return (self.why_placed(base, consumer, job, attempt), consumer.planned_start(attempt.contract));
        }
        let Some(waiting) = self.queue.get(job.id) else { return Default::default() };
        if let Some((until, cause)) = &waiting.unschedulable {
            return (format!("{cause}; it fails at {until:.0} unless that changes"), None);
        }
        if let Some(refusal) = self.quota_in_the_way(base, job, waiting.size) {
            return (
                refusal.to_string(),
                if let Outlook::Later(start) = refusal.outlook { start } else { None },
            );
        }
        if self.batch.is_due(job) {
            let reason = match job.attempt {
                Some(_) => "it waits to return to the batch system's queue",
                None => "it waits to be handed to Slurm",
            };
            return (deferral().unwrap_or(reason.into()), None);
        }
        let reason = match waiting.proposal {
            Some(open) => format!("offered to {}", base.peers.name_of(open.ends.1)),
            None => base.peers.list_refusals(&obstacles(base, job, waiting)),
        };
        (reason, base.capacity.place_at_home(job))
    }
}

/// What keeps a waiting job from starting at each site that could serve it.
fn obstacles(base: &Base, job: &Job, waiting: &Waiting) -> Refusals {
    let away = waiting.away.chunk_by(|one, other| one.host == other.host).map(|pools| {
        let refused =
            || pools.iter().find_map(|pool| Some(waiting.backoffs.get(&pool.ends())?.refusal.clone()));
        let known = open_rates(base, job, &pools[0]).err().or_else(refused);
        (
            pools[0].host,
            known.unwrap_or_else(|| Refusal::later(RuleName::SiteFull, "advertises no room for it", None)),
        )
    });
    let disk = base.capacity.check_room_at_home(&job.request).err().filter(|_| !waiting.home.is_empty());
    let home = disk
        .or_else(|| base.capacity.planner().why_waiting(Holder::of(job), base.cx.now))
        .or(waiting.paused.clone());
    home.map(|refusal| (base.cx.me, refusal)).into_iter().chain(away).collect()
}
