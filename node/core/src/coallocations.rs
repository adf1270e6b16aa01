//! Booking reservations and split jobs from their home site.
//!
//! Every part is proposed for the same start. The permits are signed only when all parts are ready, and in one batch. A
//! co-allocation never waits for room while it holds other room. At the first refusal it lets go of every part and tries
//! again after a random pause, so two sites that race for the same nodes cannot deadlock.

mod availability;
mod booked;
mod drafts;
mod holding;
mod inquiries;
mod pools;
mod quotes;
mod turns;
mod within;

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Ending, JobId, Name, Outlook, Refusal, SiteId, Time};

use self::drafts::Draft;
pub(crate) use self::holding::sign_sublease;
pub use self::holding::{Resizing, Sublet};
use self::inquiries::Inquiries;
pub(crate) use self::quotes::check_ever_bookable;
use crate::base::Base;
use crate::consumer::Consumer;
use crate::ids::Refusals;
use crate::jobs::Jobs;
use crate::links::Links;
use crate::peers::Peers;
use crate::provider::Provider;
use crate::records::{CoallocationSpec, Job, JobState, Role, SubJob};
use crate::timers::Timer;

/// The machines that booking works with.
pub(crate) struct Booker<'a> {
    pub(crate) base: &'a mut Base,
    pub(crate) links: &'a Links,
    pub(crate) consumer: &'a mut Consumer,
    /// The provider is asked only for quotes. Proposals to this site itself reach it through the consumer, as they would
    /// reach another site's provider.
    pub(crate) provider: &'a Provider,
    pub(crate) jobs: &'a mut Jobs,
}

/// The line in which a co-allocation waits. Each reservation has a line for what goes into it, and `None` is the line for
/// all other requests. A line books one co-allocation at a time, so that they do not get in each other's way.
type Line = Option<JobId>;

#[derive(Default)]
pub(crate) struct Coallocations {
    waiting: BTreeMap<JobId, Pending>,
    /// The co-allocations whose turn can come. Reservations come first, since their users are waiting, and then the oldest.
    turns: BTreeSet<(Line, bool, u64, JobId)>,
    /// The co-allocation that each line is booking.
    busy: BTreeMap<Line, JobId>,
    inquiries: Inquiries,
    drafts: BTreeMap<JobId, Draft>,
    /// When each split job that is booked ahead next looks for an earlier start.
    looks: BTreeMap<JobId, Time>,
    /// The requests of callers who only want to know what could be booked.
    dry_runs: BTreeMap<JobId, Job>,
}

/// A co-allocation that is not booked yet.
#[derive(Default)]
struct Pending {
    /// The time of its next try.
    due: Time,
    has_begun: bool,
    tries: u32,
    /// How often a proposal has failed, and how many of its tries have failed for lack of time.
    collisions: u32,
    lapses: u32,
    /// The pools that are left out of the next tries, and their refusals. A pool is shunned if it refuses for another reason
    /// than room or time, or for lack of room after many tries.
    shunned: BTreeSet<(SiteId, Name)>,
    grudges: Refusals,
    /// The refusals of the last try.
    refusals: Refusals,
}

impl Coallocations {
    pub(crate) fn count_waiting(&self) -> usize {
        self.waiting.len()
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.inquiries.is_idle() && self.drafts.is_empty()
    }

    /// Takes a co-allocation one step further.
    pub(crate) fn review(&mut self, with: &mut Booker, id: JobId) {
        if self.dry_runs.contains_key(&id) {
            return self.review_dry_run(with, id);
        }
        match with.jobs.get(id).map(|job| job.state) {
            Some(JobState::Waiting) if !with.jobs.is_deferred(id) => self.review_waiting(with, id),
            Some(JobState::Placed) => self.review_booked(with, id),
            _ => {}
        }
    }

    /// Cancels any job. Cancelling a sub-job cancels its co-allocation.
    pub(crate) fn cancel(&mut self, with: &mut Booker, id: JobId) {
        let id = with.jobs.get(id).and_then(Job::part_of).unwrap_or(id);
        if with.jobs.get(id).is_some_and(|job| job.coallocation().is_some() && job.state == JobState::Placed)
        {
            with.jobs.edit(id).cancelled = true;
            self.cancel_parts(with, id);
        } else {
            with.jobs.cancel(with.base, with.consumer, id);
        }
    }

    pub(crate) fn on_job_ended(&mut self, with: &mut Booker, id: JobId) {
        match with.jobs.job(id).role {
            Role::Single => {}
            Role::SubJob(_) => self.on_part_changed(with, id),
            Role::Coallocation(_) => {
                self.let_go(with, id);
                self.wake_line(&mut with.base.cx, id);
                with.base.cx.timers.set(Timer::Coallocation(id), Time::NEVER);
            }
        }
    }

    /// Says in short why a co-allocation has not started or ended, and when it starts.
    pub(crate) fn why_waiting(&self, peers: &Peers, job: &Job) -> (String, Option<Time>) {
        if let Some(pending) = self.waiting.get(&job.id) {
            if pending.refusals.is_empty() || self.drafts.contains_key(&job.id) {
                return ("it is being booked, or waits for its turn to be".into(), None);
            }
            let start = |(_, refusal): &(SiteId, Refusal)| {
                if let Outlook::Later(start) = refusal.outlook { start } else { None }
            };
            return (peers.list_refusals(&pending.refusals), pending.refusals.iter().find_map(start));
        }
        let live = job.parts().filter(|part| part.is_live()).map(|part| peers.name_of(part.site));
        let live = live.collect::<Vec<_>>().join(", ");
        let reason =
            match job.parts().find(|part| !part.is_live() && !matches!(part.state, JobState::Done(_))) {
                _ if job.cancelled => format!("being cancelled at {live}"),
                _ if job.coallocation().is_some_and(|coallocation| coallocation.is_called_off) => {
                    format!("being called off at {live}: {}", job.note)
                }
                Some(part) => words_on(peers, part),
                None if job.is_running() => String::new(),
                None if job.is_confirmed() => format!("booked at {live}"),
                None => format!("waiting for {live} to acknowledge"),
            };
        (reason, job.parts().map(|part| part.start).min().filter(|_| !job.is_running()))
    }

    /// Returns the refusals that a waiting co-allocation met in its last try.
    pub(crate) fn refusals_of(&self, id: JobId) -> &[(SiteId, Refusal)] {
        self.waiting.get(&id).map_or(&[], |pending| &pending.refusals)
    }
}

/// Says what has become of a part that has ended badly.
fn words_on(peers: &Peers, part: &SubJob) -> String {
    let what = match part.ending {
        Some(Ending::NotStarted) => "did not start".into(),
        Some(Ending::Exited(status)) => format!("exited with status {status}"),
        _ => "was cut short".into(),
    };
    let note = if part.note.is_empty() { String::new() } else { format!(": {}", part.note) };
    format!("its part at {} {what}{note}", peers.name_of(part.site))
}

fn spec_of(job: &Job) -> &CoallocationSpec {
    job.request.coallocation.as_deref().expect("it is a co-allocation")
}
