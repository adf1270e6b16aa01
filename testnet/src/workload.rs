//! Jobs to replay: read from a log, or made up.

mod sacct;
mod swf;
pub(crate) mod synthetic;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use intertie_protocol::{Size, Span};

pub(crate) const MOST_JOBS: usize = 10_000_000;
const LONGEST_LINE: u64 = 16 << 20;
const WEEK: Span = Span::days(7);

/// A job as its log has it. `None` is unknown.
#[derive(Clone, Debug, Default)]
pub(crate) struct Logged {
    pub(crate) id: String,
    pub(crate) submit: Option<Span>,
    pub(crate) run: Option<Span>,
    pub(crate) cpus: Option<u64>,
    /// The larger of the CPUs asked for and used.
    pub(crate) most_cpus: u64,
    pub(crate) estimate: Option<Span>,
    pub(crate) group: Option<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Log {
    pub(crate) jobs: Vec<Logged>,
    /// The size of the machine, if the log says.
    pub(crate) cpus: Option<u64>,
    pub(crate) skipped: BTreeMap<&'static str, u64>,
    pub(crate) notes: Vec<String>,
}

/// A job that can be replayed.
#[derive(Clone, Debug)]
pub(crate) struct Arrival {
    pub(crate) id: String,
    pub(crate) submit: Span,
    pub(crate) run: Span,
    pub(crate) estimate: Span,
    pub(crate) cpus: u64,
    pub(crate) group: Option<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Workload {
    /// In the order of submission.
    pub(crate) jobs: Vec<Arrival>,
    pub(crate) skipped: BTreeMap<&'static str, u64>,
    pub(crate) notes: Vec<String>,
}

/// A line with its number.
type Line = (usize, String);

fn lines(mut reader: impl BufRead) -> impl Iterator<Item = Result<Line>> {
    let mut read = move |number: usize| {
        let mut bytes = Vec::new();
        let length = (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut bytes)?;
        ensure!((length as u64) < LONGEST_LINE, "line {number} is longer than {}", Size(LONGEST_LINE));
        Ok((length > 0).then(|| {
            (number, String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim().to_owned())
        }))
    };
    (1..)
        .map_while(move |number| read(number).transpose())
        .filter(|line| !matches!(line, Ok((_, text)) if text.is_empty()))
}

impl Log {
    /// Reads the Standard Workload Format or the output of `sacct --parsable2`, either plain or gzip.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut file = BufReader::new(File::open(path)?);
            if file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
                return Self::parse(BufReader::new(flate2::bufread::MultiGzDecoder::new(file)));
            }
            Self::parse(file)
        };
        read().with_context(|| format!("cannot read the log {}", path.display()))
    }

    pub(crate) fn parse(reader: impl BufRead) -> Result<Self> {
        let mut lines = lines(reader).peekable();
        let has_zeros = matches!(lines.peek(), Some(Ok((_, first))) if first.contains('\0'));
        ensure!(!has_zeros, "it is UTF-16, or no text at all; save it as UTF-8");
        let is_sacct =
            matches!(lines.peek(), Some(Ok((_, first))) if first.contains('|') && !first.starts_with(';'));
        if !is_sacct && let Some(Ok((_, first))) = lines.peek() {
            sacct::check_other_format(first)?;
        }
        let log = if is_sacct { sacct::read(lines)? } else { swf::read(lines)? };
        if log.jobs.is_empty() {
            let cause =
                log.notes.first().map_or("it holds no job, or its lines end in CR alone", String::as_str);
            bail!(
                "{cause}; a log is in the Standard Workload Format, or from `sacct --parsable2` with its header"
            );
        }
        Ok(log)
    }

    fn add(&mut self, job: Logged) -> Result<()> {
        ensure!(self.jobs.len() < MOST_JOBS, "it has more than {MOST_JOBS} jobs; split it");
        self.jobs.push(job);
        Ok(())
    }

    fn skip(&mut self, reason: &'static str) -> u64 {
        *self.skipped.entry(reason).and_modify(|count| *count += 1).or_insert(1)
    }

    fn unreadable(&mut self, line: usize, cause: &str) {
        if self.skip("unreadable") == 1 {
            self.notes.insert(0, format!("line {line} is unreadable: {cause}"));
        }
    }

    /// The usual cleaning, for a site whose widest job has `cpus`. The log is moved back by whole weeks, so that it
    /// begins in the first and keeps its weekdays; then only `from..until` is kept, and counted from `from`.
    pub(crate) fn clean(&self, cpus: u64, from: Span, until: Span) -> Workload {
        let mut workload =
            Workload { jobs: vec![], skipped: self.skipped.clone(), notes: self.notes.clone() };
        let estimated = self.jobs.iter().any(|job| job.estimate.is_some());
        if !estimated && !self.jobs.is_empty() {
            workload.notes.push("the log has no time limits, so run times stand in for them".into());
        }
        let first = self.jobs.iter().filter_map(|job| job.submit).min().unwrap_or_default();
        let origin = first.0 - first.0 % WEEK.0;
        let within =
            |job: &&Logged| job.submit.is_none_or(|submit| (from.0..until.0).contains(&(submit.0 - origin)));
        for job in self.jobs.iter().filter(within) {
            let arrival = || {
                let submit = Span(job.submit.ok_or("no submit time")?.0 - origin - from.0);
                let width = job.cpus.ok_or("no CPUs")?;
                let run = job.run.ok_or("no run time")?;
                let estimate = job.estimate.or(Some(run).filter(|_| !estimated)).ok_or("no time limit")?;
                let estimate = estimate.clamp(Span::seconds(1), Span::LONGEST);
                if job.most_cpus > cpus {
                    return Err("wider than its site");
                }
                if submit > Span::LONGEST {
                    return Err("over ten years after the first");
                }
                Ok(Arrival {
                    id: job.id.clone(),
                    submit,
                    run: run.min(estimate),
                    estimate,
                    cpus: width,
                    group: job.group.clone(),
                })
            };
            match arrival() {
                Ok(arrival) => workload.jobs.push(arrival),
                Err(reason) => *workload.skipped.entry(reason).or_default() += 1,
            }
        }
        if !self.jobs.iter().any(|job| within(&job)) {
            let begins = Span(first.0 - origin);
            workload.notes.push(format!("no job is in the window; the log begins {begins} after its origin"));
        }
        workload.jobs.sort_by_key(|job| job.submit);
        workload
    }
}

impl Workload {
    /// Stretches or squeezes the time between submissions until the jobs ask for this part of `cpus`.
    pub(crate) fn scale_to(&mut self, load: f64, cpus: u64) {
        let (Some(first), Some(last)) = (self.jobs.first(), self.jobs.last()) else { return };
        let (first, span) = (first.submit.0, (last.submit.0 - first.submit.0).max(1));
        let work: f64 = self.jobs.iter().map(|job| job.cpus as f64 * job.run.0 as f64).sum();
        let factor = (work / cpus as f64 / load).min(Span::LONGEST.0 as f64) / span as f64;
        for job in &mut self.jobs {
            job.submit =
                Span(first) + Span::seconds(((job.submit.0 - first) as f64 * factor / 1000.0) as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Submit, run, limit and CPUs of each job.
    pub(super) fn cleaned(text: &str, cpus: u64) -> (Vec<[u64; 4]>, Workload) {
        let workload = Log::parse(text.as_bytes()).unwrap().clean(cpus, Span::ZERO, Span(u64::MAX));
        let row = |job: &Arrival| [job.submit.0 / 1000, job.run.0 / 1000, job.estimate.0 / 1000, job.cpus];
        (workload.jobs.iter().map(row).collect(), workload)
    }

    #[test]
    fn a_window_and_a_load_change_only_submit_times() {
        let text: String = (0..10)
            .map(|n| format!("{n} {} 0 50 2 -1 -1 2 60 -1 1 1 1 -1 -1 -1 -1 -1\n", 604_800 + n * 100))
            .collect();
        let mut workload =
            Log::parse(text.as_bytes()).unwrap().clean(4, Span::seconds(200), Span::seconds(500));
        let submits =
            |workload: &Workload| workload.jobs.iter().map(|job| job.submit.0 / 1000).collect::<Vec<_>>();
        assert_eq!(submits(&workload), [0, 100, 200]);
        workload.scale_to(0.75, 4);
        assert_eq!(submits(&workload), [0, 50, 100]);
    }

    #[test]
    fn a_file_that_is_no_log_says_what_one_is() {
        let error = Log::parse("id,submit\n1,2\n".as_bytes()).unwrap_err().to_string();
        assert!(error.contains("line 1 is unreadable") && error.contains("sacct --parsable2"), "{error}");
    }
}
