//! `intertie-testnet replay`: what would sites gain, and lose, by federating?

mod central;
mod gate;
mod html;
mod layout;
mod plots;
mod results;
mod scenario;
mod setting;
mod simulated;
mod tables;
mod trials;
mod vos;

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use intertie::screen::{Screen, tell};
use intertie_policy::Order;
use rayon::prelude::*;
use serde::Serialize;

pub(crate) use self::layout::layout_of;
use self::results::{Run, Trace};
use self::scenario::Draft;
pub(crate) use self::scenario::{Movable, SiteFlag, Topology};
use self::setting::Setting;
pub(crate) use self::tables::duration;
pub(crate) use self::trials::{FirstSite, play_trials};
use crate::workload::Workload;

const MOST_RUNS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum Mode {
    /// Each site alone
    Isolated,
    /// The sites with their agreements, exchanging real messages
    Federated,
    /// One all-seeing queue over every pool, with no latency, failure or host protection
    Central,
    /// The same queue, in which short jobs move up first
    CentralShortest,
}

impl Mode {
    const ALL: [Self; 4] = [Self::Isolated, Self::Federated, Self::Central, Self::CentralShortest];

    fn name(self) -> &'static str {
        ["isolated", "federated", "central", "central-shortest"][self as usize]
    }

    /// Plays the workloads to their end, and moves the progress bar on by a thousand steps.
    fn play(self, setting: &Setting, workloads: &[Workload], progress: &ProgressBar) -> Result<Trace> {
        let total = workloads.iter().map(|workload| workload.jobs.len() as u64).sum::<u64>().max(1);
        let mut submitted = 0;
        let tick = || {
            submitted += 1;
            progress.inc(submitted * 1000 / total - (submitted - 1) * 1000 / total);
        };
        match self {
            Self::Isolated | Self::Federated => {
                simulated::play(setting, workloads, self == Self::Federated, tick)
            }
            Self::Central => Ok(central::play(setting, workloads, Order::Arrival, tick)),
            Self::CentralShortest => Ok(central::play(setting, workloads, Order::Shortest, tick)),
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Replay {
    /// A scenario file [default: three sites with made-up workloads]
    #[arg(conflicts_with = "site")]
    scenario: Option<PathBuf>,
    /// A site of so many CPUs, with an SWF or sacct log, or without one for a made-up workload; may be repeated
    #[arg(long, value_name = "NAME=CPUS[:LOG]")]
    site: Vec<SiteFlag>,
    /// Which to run; may be repeated [default: all four]
    #[arg(long, ignore_case = true, value_delimiter = ',')]
    mode: Vec<Mode>,
    /// Change a key of the scenario, such as pool.lend=25% or site.north.load=0.8; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Run once for each value of one key, such as pool.recall=1h,4h,1d
    #[arg(long, value_name = "KEY=VALUE,..", value_parser = assignment)]
    sweep: Option<(String, String)>,
    /// Seeds for made-up workloads and for ties: 7, or 0..5 for five [default: the scenario's]
    #[arg(long, visible_alias = "seed", value_name = "A..B", value_parser = crate::seeds)]
    seeds: Option<Range<u64>>,
    /// Write a row for each job of each run
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Write a self-contained report with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write a key, `=` and a value")?;
    Ok((key.trim().into(), value.trim().into()))
}

/// The first federated run, or else the first, stands at the top level.
#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    headline: &'a Run,
    swept: Option<&'a str>,
    runs: &'a [Run],
}

impl Replay {
    /// One for each value of the sweep and each seed.
    fn settings(&self) -> Result<Vec<Setting>> {
        let mut draft = Draft::new(self.scenario.as_deref(), &self.site)?;
        self.set.iter().try_for_each(|(key, value)| draft.set(key, value))?;
        let mut drafts = vec![(None, draft.clone())];
        if let Some((key, values)) = &self.sweep {
            let with = |value: &str| {
                let mut draft = draft.clone();
                draft.set(key, value.trim()).map(|()| (Some(value.trim().to_owned()), draft))
            };
            drafts = values.split(',').map(with).collect::<Result<_>>()?;
        }
        let sweeps_seed = self.sweep.as_ref().is_some_and(|(key, _)| key == "seed");
        ensure!(!sweeps_seed, "seeds are swept with --seeds, such as --seeds 0..5");
        let seeds = self.seeds.as_ref().map_or(1, |seeds| seeds.end - seeds.start);
        ensure!(
            seeds.saturating_mul(drafts.len() as u64) <= MOST_RUNS as u64,
            "a sweep has at most {MOST_RUNS} values times seeds"
        );
        let mut logs = setting::Logs::default();
        let mut settings = Vec::new();
        for (value, draft) in drafts {
            let scenario = draft.scenario()?;
            let inputs =
                scenario.sites.iter().flat_map(|site| [&site.log, &site.config]).chain([&self.scenario]);
            for input in inputs.flatten().filter_map(|path| path.canonicalize().ok()) {
                let overwrites = |path: &PathBuf| path.canonicalize().is_ok_and(|path| path == input);
                ensure!(
                    !self.csv.iter().chain(&self.html).any(overwrites),
                    "{} is an input; write to another file",
                    input.display()
                );
            }
            for seed in self.seeds.clone().unwrap_or(scenario.seed..scenario.seed.saturating_add(1)) {
                settings.push(Setting::new(&scenario, value.clone(), seed, &mut logs)?);
            }
        }
        Ok(settings)
    }

    pub(crate) fn run(self, screen: Screen) -> Result<()> {
        let modes: Vec<_> =
            Mode::ALL.into_iter().filter(|mode| self.mode.is_empty() || self.mode.contains(mode)).collect();
        let settings = self.settings()?;
        ensure!(self.csv.is_none() || self.csv != self.html, "--csv and --html name the same file");
        // Made first, so that a wrong path does not cost a long run.
        let create = |path: &PathBuf| {
            std::fs::File::create(path).with_context(|| format!("cannot write {}", path.display()))
        };
        let (csv, html) =
            (self.csv.as_ref().map(create).transpose()?, self.html.as_ref().map(create).transpose()?);

        let cases: Vec<_> =
            settings.iter().flat_map(|setting| modes.iter().map(move |mode| (setting, *mode))).collect();
        let progress = progress_bar(cases.len() as u64 * 1000);
        let play = |&(setting, mode): &(&Setting, Mode)| {
            let sites = setting.workloads();
            let trace = mode.play(setting, &sites, &progress)?;
            let rows = csv.is_some().then(|| tables::csv_rows(setting, mode, &sites, &trace)).transpose()?;
            Ok((Run::of(setting, mode, &sites, &trace), rows.unwrap_or_default()))
        };
        let played: Result<(Vec<Run>, Vec<Vec<u8>>)> = cases.par_iter().with_max_len(1).map(play).collect();
        progress.finish_and_clear();
        let (runs, rows) = played?;

        let swept = self.sweep.as_ref().map(|(key, _)| key.as_str());
        csv.map(|file| tables::write_csv(file, &rows)).transpose().context("cannot write the CSV file")?;
        let page = |mut file| std::io::Write::write_all(&mut file, html::page(&runs, swept).as_bytes());
        html.map(page).transpose().context("cannot write the report")?;
        let headline = runs.iter().find(|run| run.mode == Mode::Federated).unwrap_or(&runs[0]);
        let notes: std::collections::BTreeSet<_> = runs.iter().flat_map(|run| &run.notes).collect();
        notes.into_iter().take(20).for_each(|note| tell(note));
        ensure!(runs.iter().any(|run| run.all.service.jobs > 0), "no job is left to replay");
        screen.show(&Report { headline, swept, runs: &runs }, |_| tables::terminal(&runs, swept))
    }
}

/// Drawn only on a terminal.
pub(crate) fn progress_bar(length: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {percent}%, {eta} left").expect("the template is sound");
    ProgressBar::new(length).with_style(style)
}
