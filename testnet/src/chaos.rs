//! `intertie-testnet chaos`: real daemons and jobs under random faults, judged from outside.

mod client;
mod daemons;
mod disks;
mod evidence;
mod judge;
mod network;
mod plan;
mod sweeps;
mod trial;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use intertie::screen::{Screen, fields, plain, tell};
use intertie_protocol::{Size, Span};
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::evidence::Evidence;
use self::judge::Violation;
use self::network::Network;
use self::plan::{Load, Plan};
use self::trial::Tally;

/// The plan and the evidence are held in memory.
const LONGEST: Span = Span::hours(6);
/// More would only bury the first.
const MOST_SHOWN: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Chaos {
    /// How many sites, from 2 to 16
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u8).range(2..=16))]
    sites: u8,
    /// How long the faults go on, such as 30s or 10m; healing and judging come after
    #[arg(long = "for", value_name = "DURATION", default_value = "30s")]
    length: Span,
    /// Picks the jobs and the faults, but not how they interleave [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Put each site on a disk of this size, from 200M to 10G, and add greedy guests and large files; needs root
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// A new or empty folder for the sites and the evidence, which is then kept
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    seed: u64,
    namespaces: bool,
    #[serde(flatten)]
    tally: Tally,
    submitted: usize,
    /// Those that started, by their own trace.
    jobs: usize,
    jobs_at_partners: usize,
    jobs_rerun: usize,
    /// The tasks of arrays, and those of them that have run in a bundle.
    tasks: usize,
    tasks_in_bundles: usize,
    /// With `--disk`: the guests that set out to fill a disk, and the jobs with large files that ran at home.
    greedy_guests: usize,
    large_home_jobs: usize,
    /// How the submissions ended.
    states: BTreeMap<String, usize>,
    violations: Vec<Violation>,
    /// If it is kept.
    dir: Option<PathBuf>,
}

impl Chaos {
    pub(crate) fn run(self, screen: Screen) -> Result<ExitCode> {
        ensure!((Span::seconds(1)..=LONGEST).contains(&self.length), "--for takes from 1s to {LONGEST}");
        ensure!(
            self.disk.is_none_or(|size| (200 << 20..=10 << 30).contains(&size.0)),
            "--disk takes from 200M to 10G"
        );
        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, interrupted.clone())?;
        }
        let (dir, scratch) = self.folder()?;
        let (sites, seed) = (
            self.sites.into(),
            self.seed.unwrap_or_else(|| jiff::Timestamp::now().subsec_nanosecond() as u64),
        );
        let network = Network::build(sites)
            .inspect_err(|why| {
                tell(&format!("No network namespaces, so no partitions or packet loss: {why:#}."))
            })
            .ok();
        tell(&format!("Seed {seed}: {sites} sites under faults for {}.", self.length));
        let plan = Plan::new(seed, sites, self.length).on_disks(seed, self.disk);
        let outcome = trial::run(&dir, plan, network.as_ref(), &interrupted);
        ensure!(!interrupted.load(Ordering::Relaxed), "interrupted; the sites and their jobs are stopped");
        let (evidence, tally) = outcome?;

        let violations = judge::judge(&evidence);
        let is_kept = scratch.is_none() || !violations.is_empty();
        if is_kept {
            let _ = scratch.map(tempfile::TempDir::keep);
            std::fs::write(dir.join("evidence.json"), serde_json::to_string_pretty(&evidence)?)?;
        }
        let Evidence { stories, runs, .. } = &evidence;
        let runs = evidence::by_job(runs);
        let ran = || stories.iter().filter_map(|story| Some((story, runs.get(story.order.name.as_str())?)));
        let mut states = BTreeMap::new();
        stories.iter().for_each(|story| *states.entry(story.state().into()).or_default() += 1);
        let report = Report {
            seed,
            namespaces: network.is_some(),
            tally,
            submitted: stories.len(),
            jobs: ran().count(),
            jobs_at_partners: ran()
                .filter(|(job, runs)| runs.iter().any(|run| run.site != job.order.home))
                .count(),
            jobs_rerun: ran().filter(|(_, runs)| runs.len() > 1).count(),
            tasks: evidence.sweeps.iter().map(|sweep| sweep.tasks.len()).sum(),
            tasks_in_bundles: evidence.sweeps.iter().map(sweeps::Sweep::bundled).sum(),
            greedy_guests: ran().filter(|(job, _)| job.order.load.is_greedy()).count(),
            large_home_jobs: ran()
                .filter(|(job, runs)| {
                    job.order.load == Load::Large && runs.iter().any(|run| run.site == job.order.home)
                })
                .count(),
            states,
            violations,
            dir: is_kept.then_some(dir),
        };
        screen.show(&report, Report::words)?;
        Ok(if report.violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// With the guard that removes it, unless the user has named it.
    fn folder(&self) -> Result<(PathBuf, Option<tempfile::TempDir>)> {
        let Some(dir) = &self.dir else {
            let scratch = tempfile::Builder::new().prefix("intertie-chaos-").tempdir()?;
            return Ok((scratch.path().into(), Some(scratch)));
        };
        std::fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display()))?;
        ensure!(dir.read_dir()?.next().is_none(), "{} is not empty; name a new folder", dir.display());
        Ok((std::path::absolute(dir)?, None))
    }
}

impl Report {
    fn words(&self) -> String {
        let Tally { kills, wrapper_kills, pauses, partitions, losses, dropped_packets, healing_ms } =
            self.tally;
        let Self { jobs, jobs_at_partners, jobs_rerun, greedy_guests, large_home_jobs, .. } = self;
        let states: Vec<_> = self.states.iter().map(|(state, count)| format!("{count} {state}")).collect();
        let network =
            format!("{partitions} partitions, {losses} spells of loss, {dropped_packets} packets dropped");
        let mut lines = vec![
            fields([
                ("kills", Some(format!("{kills} of daemons, {wrapper_kills} of wrappers"))),
                ("pauses", Some(pauses.to_string())),
                ("network", self.namespaces.then_some(network)),
                ("submitted", Some(format!("{}: {}", self.submitted, states.join(", ")))),
                (
                    "jobs run",
                    Some(format!("{jobs}: {jobs_at_partners} at partners, {jobs_rerun} more than once")),
                ),
                ("tasks of arrays", Some(format!("{}: {} in bundles", self.tasks, self.tasks_in_bundles))),
                (
                    "on small disks",
                    (*greedy_guests > 0).then(|| {
                        format!("{greedy_guests} greedy guests, {large_home_jobs} home jobs with large files")
                    }),
                ),
                ("healing", Some(format!("{:.1}s", Span(healing_ms).as_seconds()))),
                ("kept in", self.dir.as_ref().map(|dir| dir.display().to_string())),
            ]) + "\n",
        ];
        let shown = self.violations.iter().take(MOST_SHOWN);
        lines.extend(shown.map(|Violation { check, what }| plain(&format!("{check}: {what}"))));
        lines.push(format!("Seed {}. Violations: {}.", self.seed, self.violations.len()));
        lines.join("\n")
    }
}
