//! The output of `sacct --parsable2` with its header. sacct escapes nothing, so a column that users fill can hold
//! `|` and line ends. The columns with a fixed form show where such a one stops.

use anyhow::{Context, Result};
use intertie_protocol::Span;
use regex_lite::Regex;

use super::{Line, Log, Logged};

/// How many lines one record may run over.
const MOST_LINES: usize = 256;
const FREE_TEXT: [&str; 9] = [
    "admincomment",
    "comment",
    "constraints",
    "container",
    "extra",
    "jobname",
    "submitline",
    "systemcomment",
    "workdir",
];

fn form(column: &str) -> &'static str {
    match column {
        "submit" | "start" | "end" | "eligible" => r"\d{4}-[\dT:\- ]+|\d{9,}|Unknown|None",
        "elapsed" | "suspended" | "cputime" => r"[\d:\-]*|INVALID",
        "timelimit" | "timelimitraw" => r"[\d:\-]*|UNLIMITED|Partition_Limit|INVALID",
        "elapsedraw" | "alloccpus" | "ncpus" | "reqcpus" | "nnodes" | "allocnodes" => r"[\d.]+[KMG]?",
        "jobid" | "jobidraw" => r"\d[^|\n]*",
        column if FREE_TEXT.contains(&column) => r"(?s:.*?)",
        _ => r"[^|\n]*",
    }
}

struct Header {
    columns: Vec<String>,
    record: Regex,
}

impl Header {
    fn new(line: &str) -> Result<Self> {
        let columns: Vec<_> = line.split('|').map(|column| column.trim().to_ascii_lowercase()).collect();
        let ends: &[_] = if columns.iter().any(|column| column == "start") {
            &["elapsedraw", "elapsed", "end"]
        } else {
            &["elapsedraw", "elapsed"]
        };
        for wanted in [&["submit"][..], ends, &["alloccpus", "ncpus", "reqcpus"]] {
            let example = "sacct -aX --parsable2 -o JobID,Submit,Elapsed,AllocCPUS,Timelimit,State,Account";
            let found = wanted.iter().find(|name| columns.iter().any(|column| column == *name));
            found.with_context(|| {
                format!("its first line names no column {}; make it with `{example}`", wanted.join(" or "))
            })?;
        }
        let forms: Vec<_> = columns.iter().map(|column| format!("({})", form(column))).collect();
        let record = Regex::new(&format!("^{}$", forms.join(r"\|"))).context("it has too many columns")?;
        Ok(Self { columns, record })
    }

    /// `None` if the text is not one whole record.
    fn fields<'a>(&self, text: &'a str) -> Option<Vec<&'a str>> {
        let pieces: Vec<_> = text.split('|').map(str::trim).collect();
        if pieces.len() == self.columns.len() && self.job(&pieces).is_some() {
            return Some(pieces);
        }
        let found = Some(text)
            .filter(|_| pieces.len() > self.columns.len())
            .and_then(|text| self.record.captures(text))?;
        found.iter().skip(1).map(|field| Some(field?.as_str())).collect()
    }

    /// The first of these columns that is there and not empty.
    fn get<'a>(&self, fields: &[&'a str], names: &[&str]) -> Option<&'a str> {
        let places = names.iter().filter_map(|name| self.columns.iter().position(|column| column == name));
        places.map(|place| fields[place]).find(|field| !field.is_empty())
    }

    fn job(&self, fields: &[&str]) -> Option<Logged> {
        let get = |names: &[&str]| self.get(fields, names);
        let run = match (get(&["elapsedraw"]), get(&["elapsed"])) {
            (Some(seconds), _) => Some(Span::seconds(seconds.parse().ok()?)),
            (_, Some(clock)) => clock.parse().ok(),
            _ => get(&["end"])
                .and_then(instant)
                .zip(get(&["start"]).and_then(instant))
                .map(|(end, start)| Span(end.0.saturating_sub(start.0))),
        };
        // A job holds what was allocated, which on an exclusive node is more than it asked for.
        let cpus = count(get(&["alloccpus", "ncpus", "reqcpus"])?)?;
        let estimate = match get(&["timelimitraw", "timelimit"]) {
            Some("UNLIMITED" | "Partition_Limit" | "INVALID") => run,
            Some(limit) => Some(limit.parse().ok()?),
            None => None,
        };
        Some(Logged {
            id: get(&["jobid", "jobidraw"]).unwrap_or_default().into(),
            submit: Some(instant(get(&["submit"])?)?),
            run: run.filter(|run| *run > Span::ZERO),
            cpus: Some(cpus).filter(|cpus| *cpus > 0),
            most_cpus: cpus,
            estimate: estimate.filter(|limit| *limit > Span::ZERO),
            group: get(&["account", "group"]).map(str::to_owned),
        })
    }
}

/// Without `--noconvert`, sacct writes 2048 as 2K.
fn count(text: &str) -> Option<u64> {
    let scaled = |number: &str| number.parse().ok().map(|number: f64| (number * 1024.0).round() as u64);
    text.strip_suffix('K').map_or_else(|| text.parse().ok(), scaled)
}

/// sacct prints local time with no zone, or seconds since 1970 under `SLURM_TIME_FORMAT=%s`.
fn instant(text: &str) -> Option<Span> {
    let civil = || text.parse::<jiff::civil::DateTime>().ok()?.to_zoned(jiff::tz::TimeZone::UTC).ok();
    let seconds = text.parse().ok().or_else(|| civil()?.timestamp().as_second().try_into().ok());
    seconds.map(Span::seconds)
}

pub(super) fn read(mut lines: impl Iterator<Item = Result<Line>>) -> Result<Log> {
    let (_, heading) = lines.next().context("it is empty")??;
    let header = Header::new(&heading)?;
    let cause = "it does not fit the header, whose times must be like 2026-01-31T09:00:00";
    let mut log = Log::default();
    // The record that has begun and is not whole yet: its first line's number, and its text.
    let mut open: Option<Line> = None;
    for line in lines.filter(|line| !matches!(line, Ok((_, text)) if *text == heading)) {
        let (number, mut text) = line?;
        let mut first = number;
        match open.take() {
            Some((begun, earlier)) if number - begun < MOST_LINES && header.fields(&text).is_none() => {
                (first, text) = (begun, format!("{earlier}\n{text}"));
            }
            Some((begun, _)) => log.unreadable(begun, cause),
            None => {}
        }
        let Some(fields) = header.fields(&text) else {
            if text.split('|').count() == header.columns.len() && first == number && !header.has_free_text() {
                log.unreadable(number, cause);
            } else {
                open = Some((first, text));
            }
            continue;
        };
        let state = header.get(&fields, &["state"]).unwrap_or_default();
        match header.job(&fields) {
            // A step is part of its job.
            Some(job) if job.id.contains('.') => {}
            Some(_) if ["PENDING", "RUNNING", "SUSPENDED"].contains(&state) => drop(log.skip("not finished")),
            Some(job) => log.add(job)?,
            None => log.unreadable(first, cause),
        }
    }
    open.into_iter().for_each(|(begun, _)| log.unreadable(begun, cause));
    Ok(log)
}

impl Header {
    fn has_free_text(&self) -> bool {
        self.columns.iter().any(|column| FREE_TEXT.contains(&column.as_str()))
    }
}

#[cfg(test)]
mod tests {
    use crate::workload::tests::cleaned;

    #[test]
    fn bars_and_line_ends_in_free_text_do_not_shift_columns() {
        let text = "JobID|JobName|AllocCPUS|Submit|SubmitLine|Elapsed|Timelimit|State\r\n\
            1|a|b|4|1970-01-01T00:00:10|sbatch --wrap=env | sort\nsleep 1 | cat|00:01:00|1-00:00:00|COMPLETED\r\n\
            1.batch|batch|4|1970-01-01T00:00:10||00:01:00||COMPLETED\n\
            2|cut short|4\n\
            3|c|2K|1970-01-01T00:00:20||02:30|UNLIMITED|CANCELLED by 7\n\
            4|d|1|1970-01-01T00:00:30||00:00:05|10:00|RUNNING\n";
        let (jobs, workload) = cleaned(text, 4096);
        assert_eq!(jobs, [[10, 60, 86_400, 4], [20, 150, 150, 2048]]);
        assert_eq!(
            workload.skipped.into_iter().collect::<Vec<_>>(),
            [("not finished", 1), ("unreadable", 1)]
        );
        assert!(workload.notes[0].starts_with("line 5 "));
    }

    #[test]
    fn a_missing_column_is_named_with_the_command_that_gives_it() {
        let error =
            crate::workload::Log::parse("JobID|Elapsed|NCPUS\n1|01:00|2".as_bytes()).unwrap_err().to_string();
        assert!(error.contains("no column submit") && error.contains("sacct -aX"), "{error}");
    }
}
