//! HTCondor. Its machines share no folder with the daemon, so its own record is the claim: a job is submitted on hold,
//! its number is stored, and only that job is ever released.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Context, Result, bail};
use intertie_policy::{Portions, Taken};
use intertie_protocol::{Amount, Ending, Hash, Part, Span, Time};
use intertie_runner::wrapper::folder::{Claim, ORDER, name_of};
use intertie_runner::wrapper::{IN_BATCH, Starter};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::system::{Booking, Fate, Followed, Found, Job, Manner, Record, Report, Stage, System, Territory};
use super::{PACKING, User};
use crate::capabilities::{Access, Capabilities};

/// The hold code of a job that was submitted on hold.
const SUBMITTED_ON_HOLD: u32 = 15;
const NEVER_MATCHED: &str = "(NumShadowStarts ?: 0) == 0";
const JOB: &str =
    "ClusterId,JobStatus,IntertieJob,HoldReasonCode,HoldReason,NumShadowStarts,JobCurrentStartExecutingDate";
const SLOT: &str = "Name,Machine,SlotID,SlotType,State,Activity,OpSys,Arch,Start,Cpus,Memory,GPUs,TotalSlotCpus,TotalSlotMemory,TotalSlotGPUs,GlobalJobId";

/// By default a slot rounds each job's memory up to a multiple of so many mebibytes.
const MEMORY_STEP: u64 = 128;

pub(super) struct Condor {
    manner: Manner,
    /// By its name, the machine and the number of each slot, as of the last survey. A slot's name need not show them.
    slots: Mutex<BTreeMap<String, (String, u32)>>,
}

/// An attribute that is undefined is left out, or null.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct JobAd {
    cluster_id: u64,
    job_status: u32,
    intertie_job: String,
    owner: String,
    global_job_id: String,
    hold_reason_code: u32,
    hold_reason: String,
    last_hold_reason: String,
    remove_reason: String,
    num_shadow_starts: u32,
    job_current_start_executing_date: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct SlotAd {
    name: String,
    machine: String,
    #[serde(rename = "SlotID")]
    slot_id: u32,
    slot_type: String,
    state: String,
    activity: String,
    op_sys: String,
    arch: String,
    start: serde_json::Value,
    total_slot_cpus: f64,
    total_slot_memory: f64,
    #[serde(rename = "TotalSlotGPUs")]
    total_slot_gpus: f64,
    global_job_id: String,
}

impl SlotAd {
    fn size(&self) -> Amount {
        Amount {
            cpus: self.total_slot_cpus as u64,
            memory: (self.total_slot_memory as u64) << 20,
            gpus: self.total_slot_gpus as u64,
        }
    }

    /// The wrapper is this binary, so only slots of its kind will do.
    fn offered(&self) -> Option<Found> {
        let is_usable = self.slot_type != "Dynamic"
            && self.op_sys == "LINUX"
            && self.arch.eq_ignore_ascii_case(std::env::consts::ARCH);
        let (size, step) = (self.size(), if self.slot_type == "Partitionable" { MEMORY_STEP } else { 1 });
        let memory =
            Some(size.memory - size.memory % (step << 20)).filter(|bytes| *bytes > 0).unwrap_or(size.memory);
        is_usable.then(|| Found {
            host: self.name.clone(),
            size: Amount { memory, ..size },
            portions: Portions { mebibytes: step, ..Portions::default() }.attributes(),
            ..Found::default()
        })
    }
}

impl JobAd {
    fn record(&self) -> Record {
        let since = self.job_current_start_executing_date.map(|seconds| Time(0) + Span::seconds(seconds));
        let (stage, words) = match self.job_status {
            1 => (Stage::Waiting, "it found no matching slot".into()),
            5 if self.hold_reason_code == SUBMITTED_ON_HOLD => (Stage::Held, String::new()),
            5 => (Stage::Held, format!("it was put on hold: {}", self.hold_reason)),
            // One that is removed or completed leaves the queue once its processes are gone and its files are back.
            _ => (Stage::Active(since), String::new()),
        };
        Record::new(self.cluster_id.to_string(), stage, words)
    }
}

impl Condor {
    fn slots(&self) -> std::sync::MutexGuard<'_, BTreeMap<String, (String, u32)>> {
        self.slots.lock().expect("a panic ends the process")
    }

    fn run(&self, line: &[&str], input: &str) -> Result<String> {
        self.manner.tools.run(Some(&self.manner.tools.user), line, input)
    }

    fn run_for(&self, job: &Job, line: &[&str], input: &str) -> Result<String> {
        self.manner.tools.run(Some(&job.user), line, input)
    }

    /// An empty result is printed as nothing at all.
    fn ads<T: DeserializeOwned>(&self, line: &[&str], attributes: &str) -> Result<Vec<T>> {
        let text = self.run(&[line, &["-json", "-attributes", attributes]].concat(), "")?;
        let defined = |mut ad: serde_json::Map<String, serde_json::Value>| {
            ad.retain(|_, value| !value.is_null());
            serde_json::from_value(ad.into())
        };
        let ads = if text.trim().is_empty() { Ok(vec![]) } else { serde_json::from_str(&text) };
        ads.and_then(|ads: Vec<_>| ads.into_iter().map(defined).collect())
            .with_context(|| format!("{} printed something unexpected", line[0]))
    }

    fn description(&self, job: &Job) -> String {
        let Booking { pool, shape, hosts, .. } = &job.placement.booking;
        let slots = if hosts.is_empty() { &pool.hosts } else { hosts };
        let slot = |name: &String| {
            let (machine, id) = self.slots().get(name)?.clone();
            Some(format!("(Machine == \"{machine}\" && SlotID == {id})"))
        };
        let slots: Vec<_> = slots.iter().filter_map(slot).chain(["false".into()]).collect();
        // A job under its user's own name is accounted to that user, unless the site's rule says otherwise.
        let usual = job.placement.user.is_none().then(|| format!("intertie.{}", job.placement.vo));
        let group = job.placement.billing.account.clone().or(usual).map(|group| ("accounting_group", group));
        let trees = (0..job.order.trees.len() + job.order.input_tree.iter().len())
            .map(|index| super::spool::name_of_tree(index, true));
        let inputs = job.order.inputs.iter().map(|_| name_of(Part::Inputs).into()).chain(trees);
        let inputs: String = inputs.map(|name| format!(",{name}")).collect();
        let folder = job.spool.0.display().to_string().replace('$', "$(DOLLAR)");
        let lines = [
            ("initialdir", folder.clone()),
            ("executable", format!("{folder}/../{}", job.program)),
            ("arguments", IN_BATCH.into()),
            ("should_transfer_files", "YES".into()),
            ("transfer_input_files", format!("{ORDER}{inputs}")),
            ("output", name_of(Part::Stdout).into()),
            ("error", name_of(Part::Stderr).into()),
            ("stream_output", "true".into()),
            ("stream_error", "true".into()),
            ("request_cpus", shape.each.cpus.to_string()),
            ("request_memory", job.placement.booking.mebibytes_a_node().to_string()),
            ("request_gpus", shape.each.gpus.to_string()),
            // In kibibytes. The inputs are there as an archive and unpacked.
            (
                "request_disk",
                job.order
                    .disk
                    .booked
                    .map_or("DiskUsage".into(), |bytes| format!("2 * DiskUsage + {}", bytes.div_ceil(1024))),
            ),
            ("want_io_proxy", "true".into()),
            ("job_max_vacate_time", ((job.order.grace + PACKING).0 / 1000).to_string()),
            // By itself HTCondor starts an evicted job again.
            ("requirements", format!("{NEVER_MATCHED} && ({})", slots.join(" || "))),
            ("periodic_remove", format!("JobStatus == 1 && !({NEVER_MATCHED})")),
            ("MY.IntertieJob", format!("\"{}\"", self.manner.name_of(job.contract))),
            ("hold", "true".into()),
        ];
        lines.into_iter().chain(group).map(|(key, value)| format!("{key} = {value}\n")).collect::<String>()
            + "queue\n"
    }

    fn number(job: &Job) -> Result<Option<String>> {
        Ok(if let Some(Claim::Batch(number)) = job.private.claimant()? { Some(number) } else { None })
    }
}

const CAPABILITIES: Capabilities = Capabilities {
    batch_system: Some(Access {
        name: "HTCondor",
        config_variable: "CONDOR_CONFIG",
        status_command: "condor_status",
    }),
    refuses_root: true,
    chooses_account: true,
    transfers_files: true,
    ..Capabilities::none("htcondor")
};

impl System for Condor {
    fn capabilities() -> &'static Capabilities {
        &CAPABILITIES
    }

    fn new(manner: Manner) -> Self {
        Self { manner, slots: Mutex::default() }
    }

    fn starter(&self) -> Starter {
        Starter::Condor
    }

    fn manner(&self) -> &Manner {
        &self.manner
    }

    fn discover(&self) -> Result<(Vec<Found>, bool)> {
        Ok((self.ads(&["condor_status"], SLOT)?.iter().filter_map(SlotAd::offered).collect(), false))
    }

    fn secrets(&self) -> Vec<PathBuf> {
        // Their sockets, passwords and tokens are outside the folders that a sandbox shows, or closed to its user.
        vec![]
    }

    fn survey(&self, pools: &[Territory], followed: &BTreeMap<Hash, Followed>) -> Result<Report> {
        let slots = self.ads::<SlotAd>(&["condor_status"], SLOT)?;
        let query = ["condor_q", "-allusers", "-constraint", "IntertieJob isnt undefined"];
        let jobs = self.ads::<JobAd>(&query, &format!("{JOB},GlobalJobId,Owner"))?;
        *self.slots() =
            slots.iter().map(|slot| (slot.name.clone(), (slot.machine.clone(), slot.slot_id))).collect();
        let nodes = slots.iter().filter_map(SlotAd::offered).collect();
        let (mut report, mut ours) = (Report { nodes, ..Report::default() }, BTreeMap::new());
        for job in &jobs {
            let Some(contract) = self.manner.contract_of(&job.intertie_job) else { continue };
            let known = followed.get(&contract);
            if job.owner
                != known.and_then(|known| known.user.as_ref()).unwrap_or(&self.manner.tools.user).name
            {
                continue;
            }
            ours.insert(&job.global_job_id, known);
            report.jobs.entry(contract).or_default().push(job.record());
        }
        let mut by_parent = BTreeMap::<_, Vec<_>>::new();
        slots.iter().for_each(|slot| by_parent.entry((&slot.machine, slot.slot_id)).or_default().push(slot));
        let by_name: BTreeMap<_, _> = slots.iter().map(|slot| (&slot.name, slot)).collect();
        for pool in pools {
            for (node, host) in (0..).zip(&pool.hosts) {
                let is_open = |slot: &&&SlotAd| {
                    slot.start != false && !["Owner", "Drained"].contains(&slot.state.as_str())
                };
                let Some(parent) = by_name.get(host).filter(is_open) else {
                    report.load.unusable.insert((pool.name.clone(), node));
                    continue;
                };
                let is_in_calendar = |known: Option<&Followed>| {
                    known.is_none_or(|known| known.booked_on(&pool.name, node).is_some())
                };
                let is_foreign = |slot: &&&SlotAd| {
                    slot.activity != "Idle"
                        && slot.state != "Unclaimed"
                        && !ours.get(&slot.global_job_id).is_some_and(|known| is_in_calendar(*known))
                };
                let used = by_parent[&(&parent.machine, parent.slot_id)]
                    .iter()
                    .filter(is_foreign)
                    .fold(Amount::ZERO, |sum, slot| sum + slot.size());
                let amount = used - (parent.size() - pool.node);
                let taken = Taken { pool: pool.name.clone(), node, amount, from: None, until: None };
                report.load.taken.extend((amount != Amount::ZERO).then_some(taken));
            }
        }
        Ok(report)
    }

    fn submit(&self, job: &Job) -> Result<()> {
        let said = self.run_for(job, &["condor_submit", "-terse", "-"], &self.description(job))?;
        let number = said.trim().split('.').next().and_then(|number| number.parse::<u64>().ok());
        let number = number.with_context(|| format!("condor_submit printed {said:?}"))?.to_string();
        match job.private.take_claim(&Claim::Batch(number.clone()))? {
            true => self.run_for(job, &["condor_release", &number], "").map(drop),
            false => self.cancel(Some(&job.user), &[number]),
        }
    }

    /// Releases the job that was stored, and removes one that a crash kept from being, or that cannot run.
    fn tend(&self, job: &Job, records: &[Record]) -> Result<()> {
        let stored = Self::number(job)?;
        for record in records.iter().filter(|record| record.stage == Stage::Held) {
            let is_due = Some(&record.id) == stored.as_ref() && record.words.is_empty();
            self.run_for(job, &[if is_due { "condor_release" } else { "condor_rm" }, &record.id], "")?;
        }
        Ok(())
    }

    fn withdraw(&self, job: &Job, why: &str) -> Result<()> {
        job.private.withdraw(why)?;
        if let Some(number) = Self::number(job)? {
            // It fails if the job has been matched, which the next survey shows.
            let unmatched = format!("ClusterId == {number} && {NEVER_MATCHED}");
            if self.run_for(job, &["condor_rm", "-constraint", &unmatched], "").is_ok() {
                job.spool.withdraw(why)?;
            }
        }
        Ok(())
    }

    fn cancel(&self, user: Option<&User>, ids: &[String]) -> Result<()> {
        let which = format!("JobStatus != 3 && member(ClusterId, {{{}}})", ids.join(","));
        // It fails if they have all gone meanwhile. Any that have not are in the next survey.
        self.manner
            .tools
            .run(user.or(Some(&self.manner.tools.user)), &["condor_rm", "-constraint", &which], "")
            .ok();
        Ok(())
    }

    fn terminate(&self, user: &User, ids: &[String]) -> Result<()> {
        self.cancel(Some(user), ids)
    }

    /// The schedd shows every job to whoever may read it.
    fn find(&self, _: &Job) -> Result<Vec<Record>> {
        Ok(vec![])
    }

    fn admit(&self, _: &Job) -> Result<Option<String>> {
        Ok(None)
    }

    fn inquest(&self, job: &Job, _: &[Record]) -> Result<Fate> {
        let number = match job.private.claimant()? {
            None => return Ok(Fate::Unsubmitted),
            Some(Claim::Batch(number)) => number,
            Some(Claim::Withdrawn(outcome)) => return Ok(Fate::Ended(outcome.ending, outcome.note)),
            Some(Claim::Wrapper { .. }) => {
                return Ok(Fate::Vanished("another backend has started it".into()));
            }
        };
        let past = self.ads::<JobAd>(
            &["condor_history", &number, "-limit", "1"],
            &format!("{JOB},RemoveReason,LastHoldReason"),
        );
        let past = past
            .unwrap_or_default()
            .into_iter()
            .find(|ad| ad.intertie_job == self.manner.name_of(job.contract));
        let Some(past) = past else { return Ok(Fate::Vanished("HTCondor has forgotten the job".into())) };
        let cause = [&past.hold_reason, &past.last_hold_reason, &past.remove_reason]
            .into_iter()
            .find(|text| !text.is_empty() && !text.starts_with("submitted on hold"));
        let note = format!("HTCondor ended it: {}", cause.map_or("it left no record", String::as_str));
        Ok(match past.num_shadow_starts {
            0 => Fate::Ended(Ending::NotStarted, note),
            // It was taken for evicted, which a machine that has only lost contact does not know.
            _ if past.remove_reason.contains("PeriodicRemove") => {
                Fate::Vanished("HTCondor evicted it, or lost its machine".into())
            }
            _ => Fate::Ended(Ending::Lost, note),
        })
    }

    fn reserve(&self, _: Hash, _: &Booking) -> Result<()> {
        bail!("HTCondor makes no reservations")
    }

    fn unreserve(&self, _: Hash) -> Result<()> {
        Ok(())
    }
}
