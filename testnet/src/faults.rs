//! `intertie-testnet faults`: break the network, the disks and the clocks, and hold the sites to their promises.

use std::ops::Range;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use intertie::screen::{Screen, fields};
use intertie_sim::faults::{self, Counts, Verdict};
use rayon::prelude::*;
use serde::Serialize;

const MOST_SEEDS: u64 = 10_000_000;
/// More would only bury the first.
const MOST_HISTORIES: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Faults {
    /// One seed, or a range such as 0..200 for two hundred
    #[arg(long, visible_alias = "seed", value_name = "A..B", default_value = "0..200", value_parser = crate::seeds)]
    seeds: Range<u64>,
    /// Print all that happens under one seed, not only what bears on a violation
    #[arg(long)]
    history: bool,
}

#[derive(Serialize)]
struct Report {
    seeds: u64,
    violations: Vec<Violation>,
    /// What happened over all seeds, to show that the faults bit.
    counts: Counts,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    history: Vec<String>,
}

#[derive(Serialize)]
struct Violation {
    seed: u64,
    promise: &'static str,
    what: String,
    history: Vec<String>,
}

impl Faults {
    pub(crate) fn run(self, screen: Screen) -> Result<ExitCode> {
        let seeds = self.seeds.end - self.seeds.start;
        ensure!(seeds <= MOST_SEEDS, "one run takes at most {MOST_SEEDS} seeds");
        ensure!(seeds == 1 || !self.history, "--history shows one seed; name it like --seeds 7");
        // A panic is reported with its seed.
        std::panic::set_hook(Box::new(|_| {}));
        let progress = crate::replay::progress_bar(seeds);
        let try_seed = |seed| {
            let Verdict { broken, counts, .. } = faults::run(seed, false);
            progress.inc(1);
            let violation = broken.map(|(promise, what)| Violation { seed, promise, what, history: vec![] });
            (Vec::from_iter(violation), counts)
        };
        let join = |(mut violations, mut counts): (Vec<_>, Counts), (more, others): (Vec<_>, Counts)| {
            violations.extend(more);
            others.into_iter().for_each(|(kind, count)| *counts.entry(kind).or_default() += count);
            (violations, counts)
        };
        let (mut violations, counts) =
            self.seeds.clone().into_par_iter().map(try_seed).reduce(Default::default, join);
        progress.finish_and_clear();
        for violation in violations.iter_mut().take(MOST_HISTORIES) {
            violation.history =
                faults::bearing_on(&violation.what, faults::run(violation.seed, true).history);
        }
        let history = if self.history { faults::run(self.seeds.start, true).history } else { vec![] };
        let report = Report { seeds, violations, counts, history };
        screen.show(&report, Report::words)?;
        Ok(if report.violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

impl Report {
    fn words(&self) -> String {
        let mut lines = self.history.clone();
        for Violation { seed, promise, what, history } in self.violations.iter().take(20) {
            lines.push(format!("Seed {seed} breaks \"{promise}\": {what}"));
            if self.history.is_empty() && !history.is_empty() {
                lines.extend(history.iter().map(|line| format!("  {line}")));
                lines.push(format!("  See it all with: intertie-testnet faults --seeds {seed} --history\n"));
            }
        }
        lines.push(fields(self.counts.iter().map(|(kind, count)| (*kind, Some(count.to_string())))));
        lines.push(match self.violations.len() {
            0 => format!("\nSeeds: {}. No promise was broken.", self.seeds),
            broken => format!("\nSeeds: {}. A promise was broken under {broken}.", self.seeds),
        });
        lines.join("\n")
    }
}
