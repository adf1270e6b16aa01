//! What became of each job in one run, and the figures that follow from that.

use std::collections::BTreeMap;

use intertie_protocol::Span;
use serde::Serialize;

use super::Mode;
use super::setting::Setting;
use crate::workload::{Arrival, Workload};

/// Shorter jobs count as this long in the slowdown, which they would otherwise dominate.
const SHORTEST_RUN_S: f64 = 10.0;
const POINTS: u64 = 200;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Fate {
    Open,
    Done,
    Refused,
    Failed,
    Lost,
}

/// Where and when a job, or a part of one, ran.
#[derive(Clone, Copy)]
pub(super) struct Stay {
    pub(super) site: usize,
    pub(super) cpus: u64,
    pub(super) start: Span,
    pub(super) end: Span,
    /// Whether the run was evicted or lost. A replayed job keeps no checkpoint, so that work is gone.
    pub(super) is_wasted: bool,
}

pub(super) struct Traced {
    pub(super) home: usize,
    /// In its home's workload.
    place: usize,
    pub(super) fate: Fate,
    /// Lost ones too, by their start.
    pub(super) stays: Vec<Stay>,
}

impl Traced {
    fn stays(&self) -> impl Iterator<Item = Stay> {
        self.stays.iter().copied()
    }

    pub(super) fn stay(&self) -> Option<Stay> {
        self.stays.last().copied()
    }

    pub(super) fn arrival<'a>(&self, workloads: &'a [Workload]) -> &'a Arrival {
        &workloads[self.home].jobs[self.place]
    }
}

/// Every site's jobs, in the order of submission.
pub(super) fn arrivals(workloads: &[Workload]) -> Vec<Traced> {
    let of = |(home, workload): (usize, &Workload)| {
        (0..workload.jobs.len()).map(move |place| Traced { home, place, fate: Fate::Open, stays: vec![] })
    };
    let mut jobs: Vec<_> = workloads.iter().enumerate().flat_map(of).collect();
    jobs.sort_by_key(|job| job.arrival(workloads).submit);
    jobs
}

pub(super) struct Trace {
    pub(super) jobs: Vec<Traced>,
    /// Sent, by site.
    pub(super) messages: Vec<u64>,
    /// Received, by site and rule.
    pub(super) refusals: Vec<BTreeMap<String, u64>>,
    /// Why the first job that did not finish did not.
    pub(super) mishap: Option<String>,
}

impl Trace {
    pub(super) fn new(sites: usize, jobs: Vec<Traced>) -> Self {
        Self { jobs, messages: vec![0; sites], refusals: vec![BTreeMap::new(); sites], mishap: None }
    }
}

/// Of a set of jobs. Waits and slowdowns are of those that started.
#[derive(Clone, Default, Serialize)]
pub(super) struct Service {
    pub(super) jobs: u64,
    /// Refused at submission, failed or lost.
    pub(super) unfinished: u64,
    pub(super) mean_wait_s: f64,
    pub(super) median_wait_s: f64,
    pub(super) p95_wait_s: f64,
    pub(super) p99_wait_s: f64,
    /// The mean wait of the tenth of the jobs that have most CPUs, and of all others that are as wide as one of those.
    pub(super) widest_tenth_wait_s: f64,
    /// From the submission to the end of the last run.
    pub(super) mean_turnaround_s: f64,
    pub(super) mean_bounded_slowdown: f64,
    pub(super) cpu_hours: f64,
    pub(super) cpu_hours_borrowed: f64,
    /// Up to the last submission at any site. In the end all jobs run, whatever their share.
    pub(super) cpu_hours_in_window: f64,
    /// The wait in seconds at each of 201 evenly spaced ranks.
    #[serde(skip)]
    pub(super) waits: Vec<f64>,
}

/// Of one site, or of all together.
#[derive(Clone, Serialize)]
pub(super) struct Figures {
    #[serde(flatten)]
    pub(super) service: Service,
    pub(super) skipped: u64,
    pub(super) skipped_by_reason: BTreeMap<&'static str, u64>,
    pub(super) cpus: u64,
    /// From the first submission at any site to the last.
    pub(super) utilisation: f64,
    pub(super) cpu_hours_lent: f64,
    /// The part of the lent hours that went to runs which were evicted or lost.
    pub(super) cpu_hours_wasted: f64,
    /// Starts of other sites' jobs, lost ones too.
    pub(super) guests: u64,
    pub(super) refusals: u64,
    pub(super) refusals_by_rule: BTreeMap<String, u64>,
    pub(super) messages: u64,
}

#[derive(Clone, Serialize)]
pub(super) struct Named<T> {
    pub(super) name: String,
    #[serde(flatten)]
    pub(super) figures: T,
}

#[derive(Serialize)]
pub(super) struct Run {
    pub(super) mode: Mode,
    pub(super) seed: u64,
    pub(super) value: Option<String>,
    #[serde(flatten)]
    pub(super) all: Figures,
    pub(super) sites: Vec<Named<Figures>>,
    pub(super) vos: Vec<Named<Service>>,
    pub(super) notes: Vec<String>,
    /// Days since the beginning, and the mean number of waiting jobs around then.
    #[serde(skip)]
    pub(super) queue: Vec<(f64, f64)>,
}

pub(super) fn cpu_hours(cpus: u64, span: Span) -> f64 {
    cpus as f64 * span.as_seconds() / 3600.0
}

/// Unlike `Iterator::sum`, this gives no negative zero for nothing.
pub(super) fn total(parts: impl Iterator<Item = f64>) -> f64 {
    parts.fold(0.0, |sum, part| sum + part)
}

pub(super) fn overlap(one: (Span, Span), other: (Span, Span)) -> Span {
    Span(one.1.min(other.1).0.saturating_sub(one.0.max(other.0).0))
}

impl Service {
    fn of(jobs: &[&Traced], workloads: &[Workload], window: (Span, Span)) -> Self {
        let started = || jobs.iter().filter_map(|job| Some((job.home, job.arrival(workloads), job.stay()?)));
        let wait = |job: &Arrival, stay: Stay| Span(stay.start.0 - job.submit.0).as_seconds();
        let slowdown = |job: &Arrival, stay| {
            ((wait(job, stay) + job.run.as_seconds()) / job.run.as_seconds().max(SHORTEST_RUN_S)).max(1.0)
        };
        let hours = |(_, stay): (usize, Stay)| cpu_hours(stay.cpus, Span(stay.end.0 - stay.start.0));
        let stays = || jobs.iter().flat_map(|job| job.stays().map(|stay| (job.home, stay)));
        let mut waits: Vec<_> = started().map(|(_, job, stay)| wait(job, stay)).collect();
        waits.sort_by(f64::total_cmp);
        let count = waits.len().max(1);
        let rank = |part: f64| {
            waits.get(((part * count as f64).ceil() as usize).clamp(1, count) - 1).copied().unwrap_or(0.0)
        };
        let mut widths: Vec<_> = started().map(|(_, job, _)| job.cpus).collect();
        widths.sort_unstable();
        let wide = widths.get(widths.len() * 9 / 10).copied().unwrap_or(0);
        let widest = || started().filter(|(_, job, _)| job.cpus >= wide);
        Self {
            jobs: jobs.len() as u64,
            unfinished: jobs.iter().filter(|job| job.fate != Fate::Done).count() as u64,
            mean_wait_s: total(waits.iter().copied()) / count as f64,
            median_wait_s: rank(0.5),
            p95_wait_s: rank(0.95),
            p99_wait_s: rank(0.99),
            widest_tenth_wait_s: total(widest().map(|(_, job, stay)| wait(job, stay)))
                / widest().count().max(1) as f64,
            mean_turnaround_s: total(
                started().map(|(_, job, stay)| Span(stay.end.0 - job.submit.0).as_seconds()),
            ) / count as f64,
            mean_bounded_slowdown: total(started().map(|(_, job, stay)| slowdown(job, stay))) / count as f64,
            cpu_hours: total(stays().map(hours)),
            cpu_hours_borrowed: total(stays().filter(|(home, stay)| *home != stay.site).map(hours)),
            cpu_hours_in_window: total(
                stays().map(|(_, stay)| cpu_hours(stay.cpus, overlap((stay.start, stay.end), window))),
            ),
            waits: (0..=POINTS).map(|point| rank(point as f64 / POINTS as f64)).collect(),
        }
    }
}

fn merged<'a, K: Ord + Clone + 'a>(counts: impl Iterator<Item = &'a BTreeMap<K, u64>>) -> BTreeMap<K, u64> {
    let mut sums = BTreeMap::new();
    counts.flatten().for_each(|(key, count)| *sums.entry(key.clone()).or_default() += count);
    sums
}

impl Run {
    pub(super) fn of(setting: &Setting, mode: Mode, workloads: &[Workload], trace: &Trace) -> Self {
        let submit = |job: Option<&Traced>| job.map_or(Span::ZERO, |job| job.arrival(workloads).submit);
        let window = (submit(trace.jobs.first()), submit(trace.jobs.last()));
        let count = setting.sites.len();
        let (mut by_home, mut by_vo) = (vec![vec![]; count], BTreeMap::<_, Vec<_>>::new());
        let (mut used, mut lent, mut guests) = (vec![0.0; count], vec![0.0; count], vec![0; count]);
        let mut wasted = vec![0.0; count];
        for job in &trace.jobs {
            let arrival = job.arrival(workloads);
            by_home[job.home].push(job);
            by_vo.entry(setting.sites[job.home].vo(arrival)).or_default().push(job);
            for Stay { site, cpus, start, end, is_wasted } in job.stays() {
                used[site] += cpu_hours(cpus, overlap((start, end), window));
                if site != job.home {
                    guests[site] += 1;
                    let hours = cpu_hours(cpus, Span(end.0 - start.0));
                    lent[site] += hours;
                    wasted[site] += if is_wasted { hours } else { 0.0 };
                }
            }
        }
        let figures = |sites: std::ops::Range<usize>| {
            let skipped_by_reason = merged(workloads[sites.clone()].iter().map(|workload| &workload.skipped));
            let refusals_by_rule = merged(trace.refusals[sites.clone()].iter());
            let cpus = setting.sites[sites.clone()].iter().map(|site| site.cpus()).sum();
            let capacity = cpu_hours(cpus, overlap(window, window));
            Figures {
                service: Service::of(&by_home[sites.clone()].concat(), workloads, window),
                skipped: skipped_by_reason.values().sum(),
                skipped_by_reason,
                cpus,
                utilisation: if capacity > 0.0 {
                    total(used[sites.clone()].iter().copied()) / capacity
                } else {
                    0.0
                },
                cpu_hours_lent: total(lent[sites.clone()].iter().copied()),
                cpu_hours_wasted: total(wasted[sites.clone()].iter().copied()),
                guests: guests[sites.clone()].iter().sum(),
                refusals: refusals_by_rule.values().sum(),
                refusals_by_rule,
                messages: trace.messages[sites].iter().sum(),
            }
        };
        let site = |index: usize| Named {
            name: setting.sites[index].name.to_string(),
            figures: figures(index..index + 1),
        };
        Self {
            mode,
            seed: setting.seed,
            value: setting.value.clone(),
            all: figures(0..count),
            sites: (0..count).map(site).collect(),
            vos: by_vo
                .into_iter()
                .map(|(name, jobs)| Named { name, figures: Service::of(&jobs, workloads, window) })
                .collect(),
            notes: setting
                .sites
                .iter()
                .zip(workloads)
                .flat_map(|(site, workload)| notes(site.name.as_str(), workload, window.1))
                .chain(
                    trace
                        .mishap
                        .iter()
                        .map(|cause| format!("{}: the first unfinished job: {cause}", mode.name())),
                )
                .collect(),
            queue: queue(trace, workloads, window.1),
        }
    }
}

fn notes(site: &str, workload: &Workload, until: Span) -> Vec<String> {
    let reasons: Vec<_> =
        workload.skipped.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
    let skipped = (!reasons.is_empty()).then(|| format!("skipped {}", reasons.join(", ")));
    let days = |span: Span| span.0 / Span::days(1).0;
    let last =
        workload.jobs.last().map(|job| job.submit).filter(|last| days(until) > 1 && last.0 < until.0 / 4 * 3);
    let short = last.map(|last| {
        format!("its jobs stop on day {} of {}, and it is an idle lender after", days(last), days(until))
    });
    skipped.iter().chain(&short).chain(&workload.notes).map(|note| format!("{site}: {note}")).collect()
}

fn queue(trace: &Trace, workloads: &[Workload], until: Span) -> Vec<(f64, f64)> {
    let width = until.0.div_ceil(POINTS).max(1);
    let mut waited = vec![0; POINTS as usize];
    for (submit, stay) in
        trace.jobs.iter().filter_map(|job| Some((job.arrival(workloads).submit, job.stay()?)))
    {
        for bin in submit.0 / width..=(stay.start.0 / width).min(POINTS - 1) {
            waited[bin as usize] +=
                overlap((submit, stay.start), (Span(bin * width), Span((bin + 1) * width))).0;
        }
    }
    let point = |(waited, bin): (u64, u64)| {
        ((bin * width) as f64 / Span::days(1).0 as f64, waited as f64 / width as f64)
    };
    waited.into_iter().zip(0..).map(point).collect()
}
