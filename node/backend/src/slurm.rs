//! Slurm. Its nodes share the spool with the daemon, so the wrapper's claim keeps a job from starting twice.

mod cluster;
mod jobs;
mod limits;
mod load;
mod obstacles;
mod preemption;
mod queued;
mod reservations;
mod submission;
mod text;
mod view;
mod wishes;
pub mod words;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use intertie_core::SlurmId;
use intertie_protocol::{Ending, Hash, Refusal, RuleName, Span};
use intertie_runner::wrapper::{Abilities, Starter};

use super::User;
use super::spool::LOG;
use super::system::{
    Booking, Fate, Followed, Found, Job, Manner, Placement, Record, Report, Stage, System, Territory,
};
use crate::capabilities::{Access, Capabilities};

/// A time limit is in whole minutes, and must fit before a reservation or within one.
const SLACK: Span = intertie_core::TAIL;
/// The most calls of the controller that one survey makes.
const CALLS_IN_SURVEY: u32 = 6;

pub(super) struct Slurm {
    manner: Manner,
    memory: view::Memory,
}

impl Slurm {
    fn run(&self, line: &[&str]) -> Result<String> {
        self.manner.tools.run(None, line, "")
    }

    /// One user's jobs, as that user sees them.
    fn jobs_of(&self, user: &User) -> Result<Vec<jobs::Job>> {
        let mut jobs = jobs::list(self, Some(user))?;
        self.weigh(jobs.iter_mut(), &*self.view()?);
        Ok(jobs)
    }
}

/// Gives the means to look up a user's own script among these jobs.
fn finder(jobs: &[jobs::Job]) -> impl Fn(u32, SlurmId) -> Option<Record> {
    let mut families = BTreeMap::<_, Vec<_>>::new();
    jobs.iter().for_each(|job| families.entry((job.uid, job.family)).or_default().push(job));
    move |uid, id| Some(families.get(&(uid, id.job))?.iter().find(|job| job.stands_for(id))?.record.clone())
}

/// Finds the users' own scripts that the site follows.
fn scripts(followed: &BTreeMap<Hash, Followed>, jobs: &[jobs::Job]) -> BTreeMap<Hash, Record> {
    let find = finder(jobs);
    let record =
        |(contract, one): (&Hash, &Followed)| Some((*contract, find(one.user.as_ref()?.uid, one.id?)?));
    followed.iter().filter_map(record).collect()
}

const CAPABILITIES: Capabilities = Capabilities {
    batch_system: Some(Access { name: "Slurm", config_variable: "SLURM_CONF", status_command: "sinfo" }),
    spans_nodes: true,
    reserves: true,
    leases_accounts: true,
    has_partitions: true,
    takes_scripts: true,
    explains_endings: true,
    cpu_limit_remedy: Some(
        "set `TaskPlugin=task/cgroup` in slurm.conf, and `ConstrainCores=yes` in cgroup.conf",
    ),
    ..Capabilities::none("slurm")
};

impl System for Slurm {
    fn capabilities() -> &'static Capabilities {
        &CAPABILITIES
    }

    fn new(manner: Manner) -> Self {
        Self { manner, memory: Default::default() }
    }

    fn starter(&self) -> Starter {
        Starter::Slurm
    }

    fn manner(&self) -> &Manner {
        &self.manner
    }

    fn accounted(&self, user: &User, id: SlurmId) -> Result<Option<(Record, Span)>> {
        jobs::accounted(&self.manner.tools, user, id)
    }

    fn blames_account(&self, refusal: &Refusal) -> bool {
        words::is_about_association(&refusal.reason)
    }

    fn discover(&self) -> Result<(Vec<Found>, bool)> {
        let view = self.look()?;
        Ok((cluster::offered(&view.nodes, &view.partitions, &view.settings), view.settings.is_privileged()))
    }

    fn enforces(&self, own: Abilities) -> Abilities {
        let settings = self.settings().unwrap_or_default();
        let has_plugin = |name| {
            ["", "task/"].into_iter().any(|start| settings.has("TaskPlugin", &format!("{start}{name}")))
        };
        let by_cgroup = |key| has_plugin("cgroup") && settings.has(key, "yes");
        let cpu = [("cgroup", by_cgroup("ConstrainCores")), ("affinity", has_plugin("affinity"))];
        Abilities {
            memory: if by_cgroup("ConstrainRAMSpace") {
                Some("Slurm's task/cgroup".into())
            } else {
                own.memory
            },
            cpu: cpu.into_iter().find(|(_, is_on)| *is_on).map(|(name, _)| format!("Slurm's task/{name}")),
            ..own
        }
    }

    fn secrets(&self) -> Vec<PathBuf> {
        let settings = self.settings().unwrap_or_default();
        let socket = settings
            .get("AuthInfo")
            .split(',')
            .find_map(|one| one.strip_prefix("socket=").or(one.starts_with('/').then_some(one)));
        // `slurmdbd.conf`, which holds the database's password, lies beside `slurm.conf`.
        [socket.unwrap_or("/run/munge/socket"), settings.get("SLURM_CONF")]
            .into_iter()
            .filter_map(|file| Path::new(file).parent())
            .flat_map(Path::canonicalize)
            .collect()
    }

    fn survey(&self, pools: &[Territory], booked: &BTreeMap<Hash, Followed>) -> Result<Report> {
        let (view, mut jobs) = (self.look()?, jobs::list(self, None)?);
        for job in &mut jobs {
            // The daemon's own user may have submitted jobs before the admin named another.
            let is_sites = job.uid == rustix::process::geteuid().as_raw()
                || self
                    .manner
                    .accounts
                    .iter()
                    .chain([&self.manner.tools.user])
                    .any(|user| user.uid == job.uid);
            let is_users = |contract: &Hash| {
                booked
                    .get(contract)
                    .and_then(|followed| followed.user.as_ref())
                    .is_some_and(|user| user.uid == job.uid)
            };
            job.contract = job.contract.filter(|contract| is_sites || is_users(contract));
        }
        let mut load = load::of(&self.manner, pools, booked, &view, &jobs);
        queued::fill(&mut load.queue, self, pools, booked, &view, &jobs)?;
        let families: std::collections::BTreeSet<_> =
            booked.values().filter_map(|one| Some(one.id?.job)).collect();
        self.weigh(
            jobs.iter_mut().filter(|job| job.contract.is_some() || families.contains(&job.family)),
            &view,
        );
        let mut report = Report {
            load,
            nodes: cluster::offered(&view.nodes, &view.partitions, &view.settings),
            // Half of what the controller allows is left for submitting jobs.
            rest: view.settings.time_for_a_call().unwrap_or_default() * CALLS_IN_SURVEY * 2,
            scripts: scripts(booked, &jobs),
            reservations: view
                .reservations
                .iter()
                .filter_map(|one| self.manner.contract_of(&one.name))
                .collect(),
            ..Report::default()
        };
        for job in jobs {
            let is_leased =
                self.manner.accounts.iter().any(|account| account.uid == job.uid) && job.record.is_live();
            report.busy_accounts.extend(is_leased.then_some(job.uid));
            match job.contract {
                Some(contract) => report.jobs.entry(contract).or_default().push(job.record),
                None => report.trespassers.extend(is_leased.then_some(job.record.id)),
            }
        }
        Ok(report)
    }

    fn admit(&self, job: &Job) -> Result<Option<String>> {
        let admit = |contract| {
            self.admit_to(contract, &job.user, (contract == job.contract).then_some(&job.placement.booking))
        };
        job.placement.reservation.map(admit).transpose()
    }

    fn find(&self, job: &Job) -> Result<Vec<Record>> {
        let is_it = |one: &jobs::Job| one.contract == Some(job.contract);
        Ok(self.jobs_of(&job.user)?.into_iter().filter(is_it).map(|one| one.record).collect())
    }

    fn find_scripts(&self, user: &User, ids: &[SlurmId]) -> Result<Vec<Option<Record>>> {
        let jobs = self.jobs_of(user)?;
        let find = finder(&jobs);
        Ok(ids.iter().map(|id| find(user.uid, *id)).collect())
    }

    fn judge(&self, user: &User, placement: &Placement, is_sandboxed: bool) -> Result<Option<Refusal>> {
        self.test(user, placement, is_sandboxed)
    }

    fn submit(&self, job: &Job) -> Result<()> {
        self.admit(job)?;
        self.sbatch(job, true)
    }

    fn refusal_in(&self, error: &anyhow::Error) -> Option<Refusal> {
        words::of_failure(&error.to_string())
    }

    /// A job that asks for just the longest time that Slurm allows is replaced by one without the wrapper's margin.
    fn rescue(&self, job: &Job, records: &[Record], refusal: &Refusal) -> Result<bool> {
        let has_margin = |record: &Record| {
            record.limit.is_some_and(|limit| limit >= job.order.duration + Span::minutes(1))
        };
        if !words::is_about_time(&refusal.reason) || !records.iter().any(has_margin) {
            return Ok(false);
        }
        if records.iter().all(has_margin) {
            self.sbatch(job, false)?;
        }
        let ids: Vec<_> =
            records.iter().filter(|record| has_margin(record)).map(|record| record.id.clone()).collect();
        self.cancel(Some(&job.user), &ids).map(|()| true)
    }

    fn counts_cpu_time(&self) -> bool {
        self.settings().is_ok_and(|settings| settings.accounts_cpu_time())
    }

    /// Whoever has held a job may release it, until its start window closes.
    fn tend(&self, _: &Job, _: &[Record]) -> Result<()> {
        Ok(())
    }

    fn withdraw(&self, job: &Job, why: &str) -> Result<()> {
        Ok(job.spool.withdraw(why).map(drop)?)
    }

    fn cancel(&self, user: Option<&User>, ids: &[String]) -> Result<()> {
        self.manner.tools.run(user, &[&["scancel".into(), "--quiet".into()], ids].concat(), "").map(drop)
    }

    /// A plain cancel would have Slurm kill the wrapper too, just as the job's time for a checkpoint ends.
    fn terminate(&self, user: &User, ids: &[String]) -> Result<()> {
        let line = ["scancel", "--quiet", "--batch", "--signal=TERM"].map(String::from);
        self.manner.tools.run(Some(user), &[&line, &ids[..1]].concat(), "").map(drop)
    }

    fn inquest(&self, job: &Job, records: &[Record]) -> Result<Fate> {
        let Some(last) = records.iter().max_by_key(|record| record.run.is_some()) else {
            return Ok(if job.spool.is_claimed() {
                Fate::Vanished("Slurm has forgotten the job".into())
            } else {
                Fate::Unsubmitted
            });
        };
        let note = format!("Slurm ended it as {} {}", last.words, job.spool.text(LOG).unwrap_or_default());
        // The wrapper takes the claim first of all, so a job that has failed without one has not reached it.
        if last.words.starts_with("FAILED") && !job.spool.is_claimed() && last.run.is_some() {
            let spool = job.spool.0.parent().unwrap_or(&job.spool.0).display();
            let cause = job.spool.text(LOG).map_or(
                format!("cannot open the spool {spool}; mount it there, or set `spool` under [backend]"),
                |said| format!("cannot run the wrapper in the spool {spool}: {}", said.trim()),
            );
            let is_closed = |folder: &Path| folder.metadata().is_ok_and(|about| about.mode() & 1 == 0);
            if job.placement.user.is_some() && job.spool.0.ancestors().skip(1).any(is_closed) {
                let reason = format!(
                    "the user {} cannot open the spool {spool}, which is closed to some users",
                    job.user.name
                );
                job.spool.withdraw(&reason)?;
                return Ok(Fate::Refused(Refusal::never(RuleName::BatchRefused, reason)));
            }
            // Only the first of its nodes runs the script.
            self.manner.unfit.mark(last.hosts.first(), &cause, false);
        }
        Ok(match last.stage {
            _ if job.spool.withdraw(note.trim())? => Fate::Ended(Ending::NotStarted, note),
            Stage::Over(Some(ending)) => Fate::Ended(ending, note.trim().into()),
            _ => Fate::Vanished(note.trim().into()),
        })
    }

    fn reserve(&self, contract: Hash, booking: &Booking) -> Result<()> {
        self.make_reservation(contract, booking)
    }

    fn unreserve(&self, contract: Hash) -> Result<()> {
        self.delete_reservation(contract)
    }
}
