//! Slurm. Its nodes share the spool with the daemon, so the wrapper's claim keeps a job from starting twice.

mod load;
pub(super) mod queries;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use intertie_protocol::{Ending, Hash, Ranks, Span};

use super::spool::LOG;
use super::system::{Booking, Fate, Followed, Found, Job, Manner, Record, Report, Stage, System, Territory};
use super::{User, hostlist};
use crate::daemon::now;
use crate::site::SlurmId;
use crate::wrapper::{IN_BATCH, Starter};

/// Added to a job's time, for the wrapper to unpack before it and pack after it.
const MARGIN: Span = Span::minutes(1);
/// A time limit is in whole minutes, and must fit before a reservation or within one.
const SLACK: Span = crate::site::TAIL;
/// In mebibytes. The wrapper counts against the job's memory.
const LEAST_MEMORY: u64 = 64;

pub(super) struct Slurm(pub(super) Manner);

impl Slurm {
    fn run(&self, line: &[&str]) -> Result<String> {
        self.0.tools.run(None, line, "")
    }

    fn reservation(&self, contract: Hash) -> Result<Option<queries::Reservation>> {
        Ok(queries::reservations(self)?.into_iter().find(|one| one.name == self.0.name_of(contract)))
    }

    /// The flags for one component, which has `hosts` unless Slurm chooses.
    fn component(&self, job: &Job, ranks: Ranks, hosts: &[String]) -> Vec<String> {
        let (Booking { pool, shape, .. }, billing) = (&job.placement.booking, &job.placement.billing);
        let minutes = |span: Span| span.0.div_ceil(60_000);
        let (each, per_node) = (shape.each, ranks.count.div_ceil(ranks.nodes));
        let memory = each.memory.div_ceil(1 << 20).max(LEAST_MEMORY).min(pool.node.memory >> 20);
        let mut flags = vec![
            format!("--job-name={}", self.0.name_of(job.contract)),
            format!("--nodes={}", ranks.nodes),
            format!("--ntasks={}", ranks.count.max(ranks.nodes)),
            format!("--cpus-per-task={}", ranks.cpus),
            format!("--mem={memory}M"),
            format!(
                "--time={}",
                minutes(job.order.duration + MARGIN).min(minutes(pool.longest.max(job.order.duration)))
            ),
        ];
        flags
            .extend(ranks.count.is_multiple_of(ranks.nodes).then(|| format!("--ntasks-per-node={per_node}")));
        flags.extend((job.order.parts.len() <= 1).then(|| format!("--mincpus={}", each.cpus)));
        flags.extend((each.gpus > 0).then(|| format!("--gres=gpu:{}", each.gpus)));
        let partition = billing.partition.as_ref().or(pool.partition.as_ref());
        let named =
            [("partition", partition), ("account", billing.account.as_ref()), ("qos", billing.qos.as_ref())];
        flags.extend(named.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))));
        // What the site's rule names comes before what the user does.
        let is_ruled =
            |option: &String| flags.iter().any(|flag| flag.split('=').next() == option.split('=').next());
        flags.extend(
            job.placement.options.iter().filter(|option| !is_ruled(option)).cloned().collect::<Vec<_>>(),
        );
        flags.extend((each == pool.node).then(|| "--exclusive".into()));
        flags.extend(
            job.placement.reservation.map(|contract| format!("--reservation={}", self.0.name_of(contract))),
        );
        flags.extend((!hosts.is_empty()).then(|| format!("--nodelist={}", hostlist::compress(hosts))));
        flags
    }

    /// The partition's nodes that are not the pool's, for a job that Slurm places.
    fn others(&self, job: &Job) -> Result<Option<String>> {
        let (pool, billing) = (&job.placement.booking.pool, &job.placement.billing);
        let partition = billing.partition.as_ref().or(pool.partition.as_ref());
        let own: std::collections::BTreeSet<_> = pool.hosts.iter().collect();
        let nodes = queries::nodes(self)?;
        let others = nodes
            .iter()
            .filter(|node| partition.is_none_or(|name| node.partition == *name) && !own.contains(&node.host));
        let list = hostlist::compress(others.map(|node| &node.host));
        Ok((!list.is_empty()).then(|| format!("--exclude={list}")))
    }
}

/// Gives the means to look up a user's own script among these jobs.
fn finder(jobs: &[queries::Job]) -> impl Fn(u32, SlurmId) -> Option<Record> {
    let mut families = BTreeMap::<_, Vec<_>>::new();
    jobs.iter().for_each(|job| families.entry((job.uid, job.family)).or_default().push(job));
    move |uid, id| Some(families.get(&(uid, id.job))?.iter().find(|job| job.stands_for(id))?.record.clone())
}

/// Finds the users' own scripts that the site follows.
fn scripts(followed: &BTreeMap<Hash, Followed>, jobs: &[queries::Job]) -> BTreeMap<Hash, Record> {
    let find = finder(jobs);
    let record =
        |(contract, one): (&Hash, &Followed)| Some((*contract, find(one.user.as_ref()?.uid, one.id?)?));
    followed.iter().filter_map(record).collect()
}

impl System for Slurm {
    fn name(&self) -> &'static str {
        "Slurm"
    }

    fn starter(&self) -> Starter {
        Starter::Slurm
    }

    fn discover(&self) -> Result<(Vec<Found>, bool)> {
        let mut nodes = queries::nodes(self)?;
        nodes.sort_by_key(|node| !node.is_default);
        let found = nodes.into_iter().map(|node| Found {
            host: node.host,
            partition: Some(node.partition),
            size: node.size,
            attributes: node.attributes,
            longest: node.longest,
        });
        let (user, slurms) = (User::own(), queries::setting(self, "SlurmUser")?);
        Ok((found.collect(), user.uid == 0 || slurms.ends_with(&format!("({})", user.uid))))
    }

    fn secrets(&self) -> Vec<PathBuf> {
        let named = queries::setting(self, "AuthInfo").unwrap_or_default();
        let socket = named
            .split(',')
            .find_map(|one| one.strip_prefix("socket=").or(one.starts_with('/').then_some(one)));
        // `slurmdbd.conf`, which holds the database's password, lies beside `slurm.conf`.
        let config = queries::setting(self, "SLURM_CONF").unwrap_or_default();
        [socket.unwrap_or("/run/munge/socket"), &config]
            .into_iter()
            .filter_map(|file| Path::new(file).parent())
            .flat_map(Path::canonicalize)
            .collect()
    }

    fn survey(&self, pools: &[Territory], booked: &BTreeMap<Hash, Followed>) -> Result<Report> {
        let (nodes, mut jobs, reservations) =
            (queries::nodes(self)?, queries::jobs(self, None)?, queries::reservations(self)?);
        for job in &mut jobs {
            // The daemon's own user may have submitted jobs before the admin named another.
            let is_sites = job.uid == rustix::process::geteuid().as_raw()
                || self.0.accounts.iter().chain([&self.0.tools.user]).any(|user| user.uid == job.uid);
            let is_users = |contract: &Hash| {
                booked
                    .get(contract)
                    .and_then(|followed| followed.user.as_ref())
                    .is_some_and(|user| user.uid == job.uid)
            };
            job.contract = job.contract.filter(|contract| is_sites || is_users(contract));
        }
        let mut report = Report {
            load: load::of(&self.0, pools, booked, &nodes, &jobs, &reservations),
            scripts: scripts(booked, &jobs),
            ..Report::default()
        };
        report.reservations.extend(reservations.iter().filter_map(|one| self.0.contract_of(&one.name)));
        for job in jobs {
            let is_leased =
                self.0.accounts.iter().any(|account| account.uid == job.uid) && job.record.is_live();
            report.busy_accounts.extend(is_leased.then_some(job.uid));
            match job.contract {
                Some(contract) => report.jobs.entry(contract).or_default().push(job.record),
                None => report.trespassers.extend(is_leased.then_some(job.record.id)),
            }
        }
        Ok(report)
    }

    fn admit(&self, job: &Job) -> Result<Option<String>> {
        let Some(contract) = job.placement.reservation else { return Ok(None) };
        let (name, found) = (self.0.name_of(contract), self.reservation(contract)?);
        if found.is_none() && contract == job.contract {
            self.reserve(contract, &job.placement.booking)?;
        }
        let is_listed = |user: &&User| found.as_ref().is_some_and(|one| one.users.contains(&user.name));
        if let Some(user) = job.placement.user.as_ref().filter(|user| !is_listed(user)) {
            self.run(&[
                "scontrol",
                "update",
                &format!("ReservationName={name}"),
                &format!("Users+={}", user.name),
            ])?;
        }
        Ok(Some(name))
    }

    fn find(&self, job: &Job) -> Result<Vec<Record>> {
        let is_it = |one: &queries::Job| one.contract == Some(job.contract);
        Ok(queries::jobs(self, Some(&job.user))?.into_iter().filter(is_it).map(|one| one.record).collect())
    }

    fn find_scripts(&self, user: &User, ids: &[SlurmId]) -> Result<Vec<Option<Record>>> {
        let jobs = queries::jobs(self, Some(user))?;
        let find = finder(&jobs);
        Ok(ids.iter().map(|id| find(user.uid, *id)).collect())
    }

    /// The script holds nothing that the job's user chose. The flags do only when they go in under that user's name.
    fn submit(&self, job: &Job) -> Result<()> {
        let booking = &job.placement.booking;
        self.admit(job)?;
        let (nodes, cpus) = (booking.shape.nodes, booking.shape.each.cpus as u32);
        let fits = |part: &Ranks| {
            part.count >= part.nodes
                && u64::from(part.count.div_ceil(part.nodes)) * u64::from(part.cpus) <= cpus.into()
        };
        // The parts come from the job's home, and may not ask for more than the contract gives.
        let is_sound = job.order.parts.iter().all(fits)
            && job.order.parts.iter().map(|part| u64::from(part.nodes)).sum::<u64>() == u64::from(nodes);
        let parts =
            if is_sound { job.order.parts.clone() } else { vec![Ranks { count: nodes, cpus, nodes }] };
        let mut line = Vec::from(
            ["sbatch", "--parsable", "--no-requeue", "--export=ALL", "--open-mode=append"].map(String::from),
        );
        line.extend([format!("--chdir={}", job.spool.0.display()), format!("--output={LOG}")]);
        let (others, mut hosts) =
            (if booking.hosts.is_empty() { self.others(job)? } else { None }, &booking.hosts[..]);
        for (index, part) in parts.into_iter().enumerate() {
            let (own, rest) = hosts.split_at(hosts.len().min(part.nodes as usize));
            line.extend((index > 0).then(|| ":".into()));
            line.extend(self.component(job, part, own).into_iter().chain(others.clone()));
            hosts = rest;
        }
        let script = format!("#!/bin/sh\nexec ../{} {IN_BATCH}\n", job.program);
        self.0.tools.run(Some(&job.user), &line, &script).map(drop)
    }

    /// Whoever has held a job may release it, until its start window closes.
    fn tend(&self, _: &Job, _: &[Record]) -> Result<()> {
        Ok(())
    }

    fn withdraw(&self, job: &Job, why: &str) -> Result<()> {
        Ok(job.spool.withdraw(why).map(drop)?)
    }

    fn cancel(&self, user: Option<&User>, ids: &[String]) -> Result<()> {
        self.0.tools.run(user, &[&["scancel".into(), "--quiet".into()], ids].concat(), "").map(drop)
    }

    /// A plain cancel would have Slurm kill the wrapper too, just as the job's time for a checkpoint ends.
    fn terminate(&self, user: &User, ids: &[String]) -> Result<()> {
        let line = ["scancel", "--quiet", "--batch", "--signal=TERM"].map(String::from);
        self.0.tools.run(Some(user), &[&line, &ids[..1]].concat(), "").map(drop)
    }

    fn inquest(&self, job: &Job, records: &[Record]) -> Result<Fate> {
        let Some(last) = records.last() else {
            return Ok(if job.spool.is_claimed() {
                Fate::Vanished("Slurm has forgotten the job".into())
            } else {
                Fate::Unsubmitted
            });
        };
        let note = format!("Slurm ended it as {} {}", last.words, job.spool.text(LOG).unwrap_or_default());
        Ok(match last.stage {
            _ if job.spool.withdraw(note.trim())? => Fate::Ended(Ending::NotStarted, note),
            Stage::Over(Some(ending)) => Fate::Ended(ending, note.trim().into()),
            _ => Fate::Vanished(note.trim().into()),
        })
    }

    /// It names cores and never a count of nodes, with both of which Slurm can book a core twice.
    fn reserve(
        &self,
        contract: Hash,
        Booking { pool, shape, hosts, start, end, .. }: &Booking,
    ) -> Result<()> {
        let earlier = self.reservation(contract)?;
        let users = self.0.accounts.iter().chain([&self.0.tools.user]).map(|user| user.name.as_str());
        // Those who have been admitted since stay in it.
        let users = users.chain(earlier.iter().flat_map(|earlier| &earlier.users).map(String::as_str));
        let start = if *start <= now() { "now".into() } else { format!("uts{}", start.0 / 1000) };
        let mut line = vec![
            format!("ReservationName={}", self.0.name_of(contract)),
            format!("StartTime={start}"),
            format!("EndTime=uts{}", (*end + SLACK).0 / 1000),
            format!("Nodes={}", hostlist::compress(hosts)),
            format!("Users={}", Vec::from_iter(users.collect::<std::collections::BTreeSet<_>>()).join(",")),
        ];
        if shape.each.cpus < pool.node.cpus {
            let threads = queries::nodes(self)?
                .iter()
                .find(|node| Some(&node.host) == hosts.first())
                .map_or(1, |node| node.threads);
            line.push(format!(
                "CoreCnt={}",
                vec![shape.each.cpus.div_ceil(threads).to_string(); hosts.len()].join(",")
            ));
        }
        let verb = match earlier {
            None => ["scontrol", "create", "reservation"].as_slice(),
            // Slurm takes no new start for one that has begun, and would choose its cores afresh.
            Some(earlier) => {
                let is_alike = earlier.hosts.len() == hosts.len() && earlier.cpus <= shape.total().cpus;
                line.retain(|field| {
                    !field.starts_with("StartTime")
                        && (!is_alike || ["Reservation", "EndTime"].iter().any(|key| field.starts_with(key)))
                });
                &["scontrol", "update"]
            }
        };
        self.run(&verb.iter().copied().chain(line.iter().map(String::as_str)).collect::<Vec<_>>()).map(drop)
    }

    fn unreserve(&self, contract: Hash) -> Result<()> {
        self.run(&["scontrol", "delete", &format!("ReservationName={}", self.0.name_of(contract))]).map(drop)
    }
}
