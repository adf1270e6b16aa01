//! Playing several scenarios to see how the first site of each fares.

use anyhow::Result;
use intertie_protocol::Span;
use rayon::prelude::*;
use serde::Serialize;
use toml::Table;

use super::results::{Run, Stay, Trace, cpu_hours, overlap, total};
use super::scenario::Draft;
use super::setting::{Logs, Setting};
use super::{Mode, progress_bar};

/// What became of the first site's own jobs, and what the site lent.
#[derive(Clone, Default, Serialize)]
pub(crate) struct FirstSite {
    pub(crate) cpus: u64,
    pub(crate) jobs: u64,
    pub(crate) unfinished: u64,
    pub(crate) mean_wait_s: f64,
    pub(crate) p95_wait_s: f64,
    pub(crate) p99_wait_s: f64,
    /// This and the next count only the time that the site's log covers, since the site would seem idle outside it.
    pub(crate) cpu_hours_lent: f64,
    pub(crate) cpu_hours_wasted: f64,
    pub(crate) cpu_hours_borrowed: f64,
    /// When its first and its last job were submitted.
    #[serde(skip)]
    pub(crate) submissions: (Span, Span),
    /// The longest time in which none of its jobs was submitted.
    #[serde(skip)]
    pub(crate) longest_gap: Span,
    /// What there is to say about the logs of all sites.
    #[serde(skip)]
    pub(crate) notes: Vec<String>,
}

/// The CPU-hours that the first site has lent to the runs that `counts` selects, from `first` until its own last job has ended.
fn lent(trace: &Trace, first: Span, counts: impl Fn(&Stay) -> bool) -> f64 {
    let stays =
        |is_own| trace.jobs.iter().filter(move |job| (job.home == 0) == is_own).flat_map(|job| &job.stays);
    let window = (first, stays(true).map(|stay| stay.end).max().unwrap_or(first));
    let guests = stays(false).filter(|stay| stay.site == 0 && counts(stay));
    total(guests.map(|stay| cpu_hours(stay.cpus, overlap((stay.start, stay.end), window))))
}

/// Plays each scenario with its agreements. A scenario is given as the table that its file would hold.
pub(crate) fn play_trials(scenarios: impl IntoIterator<Item = Table>) -> Result<Vec<FirstSite>> {
    let mut logs = Logs::default();
    let setting = |table| {
        let scenario = Draft::of(table).scenario()?;
        Setting::new(&scenario, None, scenario.seed, &mut logs)
    };
    let settings: Vec<_> = scenarios.into_iter().map(setting).collect::<Result<_>>()?;
    let progress = progress_bar(settings.len() as u64 * 1000);
    let play = |setting: &Setting| {
        let workloads = setting.workloads();
        let trace = Mode::Federated.play(setting, &workloads, &progress)?;
        let run = Run::of(setting, Mode::Federated, &workloads, &trace);
        let (site, jobs) = (&run.sites[0].figures, &workloads[0].jobs);
        let submissions = jobs.first().zip(jobs.last()).map(|(first, last)| (first.submit, last.submit));
        let submissions = submissions.unwrap_or_default();
        Ok(FirstSite {
            cpus: site.cpus,
            jobs: site.service.jobs,
            unfinished: site.service.unfinished,
            mean_wait_s: site.service.mean_wait_s,
            p95_wait_s: site.service.p95_wait_s,
            p99_wait_s: site.service.p99_wait_s,
            cpu_hours_lent: lent(&trace, submissions.0, |_| true),
            cpu_hours_wasted: lent(&trace, submissions.0, |stay| stay.is_wasted),
            cpu_hours_borrowed: site.service.cpu_hours_borrowed,
            submissions,
            longest_gap: jobs
                .windows(2)
                .map(|two| Span(two[1].submit.0.saturating_sub(two[0].submit.0)))
                .max()
                .unwrap_or_default(),
            notes: run.notes,
        })
    };
    let played = settings.par_iter().with_max_len(1).map(play).collect();
    progress.finish_and_clear();
    played
}
