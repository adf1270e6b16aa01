//! Questions that a driver can ask the site. No question changes anything.

mod federation;
mod hosting;
mod ledger;

use std::collections::BTreeSet;

use intertie_protocol::{JobId, SiteId, Time, VoId};

pub use self::federation::PeerState;
pub use self::hosting::Booked;
pub use self::ledger::{Source, TreeSource, direction};
use crate::base::Base;
use crate::config::SiteConfig;
use crate::records::{Job, JobState, Recovery, SlurmId, TaskCounts};
use crate::state::State;

impl State {
    pub fn id(&self) -> SiteId {
        self.base.cx.me
    }

    /// The VO that holds the site's own users.
    pub fn own_vo(&self) -> VoId {
        self.base.cx.own_vo()
    }

    pub fn config(&self) -> &SiteConfig {
        &self.base.cx.config
    }

    pub fn key_serial(&self) -> u32 {
        self.base.cx.identity.key.certificate().serial
    }

    /// The serial number of the newest of this site's keys that has been revoked, or 0.
    pub fn revoked(&self) -> u32 {
        self.base.cx.revoked()
    }

    pub fn recovery(&self) -> Option<&Recovery> {
        self.base.restore.recovery()
    }

    /// A count that rises with each change to a contract.
    pub fn progress(&self) -> u64 {
        self.base.contracts.edits()
    }

    pub fn job(&self, id: JobId) -> Option<Job> {
        self.jobs.look_up(&self.base.cx, id)
    }

    /// The live jobs, and the jobs that are over but whose scripts are still in Slurm's queue.
    pub fn jobs_in_care(&self) -> impl Iterator<Item = &Job> {
        self.jobs.in_care()
    }

    pub fn live_jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.in_care().filter(|job| job.is_live())
    }

    /// How many home jobs wait, and how many run.
    pub fn count_jobs(&self) -> (usize, usize) {
        let is_counted = |job: &&Job| {
            job.part_of().is_none() && job.of_array().is_none() && job.request.reserve().is_none()
        };
        let (mut waiting, mut running) = (0, 0);
        for job in self.live_jobs().filter(is_counted) {
            let tasks = self.count_tasks(job);
            waiting += tasks.map_or(usize::from(!job.is_running()), |tasks| tasks.waiting as usize);
            running += tasks.map_or(usize::from(job.is_running()), |tasks| tasks.running as usize);
        }
        (waiting, running)
    }

    /// How many of an array's tasks are in each state.
    pub fn count_tasks(&self, array: &Job) -> Option<TaskCounts> {
        self.jobs.count_tasks(array)
    }

    /// The task at a position in an array, whether or not it has been made.
    pub fn task(&self, array: &Job, position: u32) -> Option<Job> {
        self.jobs.task(&self.base.cx, array, position)
    }

    /// The jobs that are not over and whose scripts Slurm has, in the order of Slurm's ids.
    pub fn scripts(&self) -> impl Iterator<Item = &Job> {
        self.jobs.scripts()
    }

    /// Returns the user's other scripts and arrays of this name that have no contract yet. `--dependency=singleton` waits
    /// for them.
    pub fn waiting_namesakes(
        &self,
        user: &str,
        name: &Option<String>,
        own: Option<SlurmId>,
    ) -> BTreeSet<SlurmId> {
        let is_alike = |job: &&Job| {
            job.state == JobState::Waiting && job.request.user == user && job.request.name == *name
        };
        let ids = self.scripts().filter(is_alike).filter_map(|job| job.request.slurm_id());
        ids.filter(|id| own.is_none_or(|own| own.job != id.job))
            .map(|id| SlurmId { index: None, ..id })
            .collect()
    }

    /// When a waiting job is planned to start at home.
    pub fn place_at_home(&self, job: &Job) -> Option<Time> {
        self.base.capacity.place_at_home(job)
    }

    /// Says briefly why a live job has not started or ended, and when it is expected to start. No other site is asked.
    pub fn why_waiting(&self, job: &Job) -> (String, Option<Time>) {
        if job.coallocation().is_some() && self.jobs.get(job.id).is_some() && !self.jobs.is_deferred(job.id) {
            return self.coallocations.why_waiting(&self.base.peers, job);
        }
        self.jobs.why_waiting(&self.base, &self.consumer, job)
    }

    /// Whether the site has no job, contract, booking, count or deadline left.
    pub fn is_idle(&self) -> bool {
        let Base { cx, contracts, vos, capacity, accounts, .. } = &self.base;
        contracts.live().next().is_none()
            && !cx.timers.has_business()
            && vos.is_idle()
            && capacity.is_idle()
            && accounts.is_idle()
            && self.consumer.is_idle()
            && self.provider.is_idle()
            && self.transit.is_idle()
            && self.jobs.is_idle()
            && self.coallocations.is_idle()
    }
}
