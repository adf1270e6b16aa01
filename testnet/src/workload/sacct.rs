//! The output of `sacct --parsable2` with its header. sacct escapes nothing, so a column that users fill can hold
//! `|` and line ends. The columns with a fixed form show where such a one stops.

use anyhow::{Context, Result, ensure};
use intertie_protocol::Span;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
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
        "submit" | "start" | "end" | "eligible" => r"\d{4}-[\dT:\-+Z ]+|\d{9,}|Unknown|None",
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
    /// In which the times are that name no offset.
    zone: TimeZone,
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
        Ok(Self { columns, record, zone: TimeZone::system() })
    }

    /// `None` if the text is not one whole record.
    fn fields<'a>(&self, text: &'a str) -> Option<Vec<&'a str>> {
        let pieces: Vec<_> = text.split('|').map(str::trim).collect();
        if pieces.len() == self.columns.len() && self.job(&pieces, Span::ZERO).is_ok() {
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

    /// sacct prints local time with no zone, or seconds since 1970 under `SLURM_TIME_FORMAT=%s`. Where the clocks go back,
    /// a local time comes twice. The first is meant unless it lies before `earliest` and the second does not.
    fn instant(&self, text: &str, earliest: Span) -> Result<Option<Span>, String> {
        let span = |time: Timestamp| time.as_second().try_into().ok().map(Span::seconds);
        if let Ok(seconds) = text.parse() {
            return Ok(Some(Span::seconds(seconds)));
        } else if let Ok(time) = text.parse() {
            return Ok(span(time));
        }
        let Ok(civil) = text.parse::<DateTime>() else { return Ok(None) };
        if let Some(name) = std::env::var_os("TZ").filter(|_| self.zone.is_unknown()) {
            return Err(format!(
                "its times are local, and TZ={} names no time zone that this machine knows",
                name.display()
            ));
        }
        let both = self.zone.to_ambiguous_timestamp(civil);
        let [first, second] = [both.earlier(), both.later()].map(|time| time.ok().and_then(span));
        Ok(if first < Some(earliest) && second >= Some(earliest) { second } else { first })
    }

    /// `previous` is when the job in the line before was submitted. The error says why the line is unreadable.
    fn job(&self, fields: &[&str], previous: Span) -> Result<Logged, String> {
        let get = |names: &[&str]| self.get(fields, names);
        let wrong = |what: &str, text: &str, example: &str| {
            format!("its {what} is {text:?}, and must be like {example}")
        };
        let time = |name, earliest| get(&[name]).map_or(Ok(None), |text| self.instant(text, earliest));
        let submit = time("submit", previous)?
            .ok_or_else(|| wrong("Submit", get(&["submit"]).unwrap_or_default(), "2026-01-31T09:00:00"))?;
        let run = match (get(&["elapsedraw"]), get(&["elapsed"])) {
            (Some(seconds), _) => {
                Some(Span::seconds(seconds.parse().map_err(|_| wrong("ElapsedRaw", seconds, "600"))?))
            }
            (_, Some(clock)) => clock.parse().ok(),
            _ => {
                let start = time("start", submit)?;
                match start.zip(time("end", start.unwrap_or(submit))?) {
                    Some((start, end)) if end < start => {
                        return Err("it ends before it starts; set TZ to the cluster's time zone".into());
                    }
                    times => times.map(|(start, end)| Span(end.0 - start.0)),
                }
            }
        };
        // A job holds what was allocated, which on an exclusive node is more than it asked for.
        let cpus = get(&["alloccpus", "ncpus", "reqcpus"]).unwrap_or_default();
        let cpus = count(cpus).ok_or_else(|| wrong("count of CPUs", cpus, "8"))?;
        let estimate = match get(&["timelimitraw", "timelimit"]) {
            Some("UNLIMITED" | "Partition_Limit" | "INVALID") => run,
            Some(limit) => Some(limit.parse().map_err(|_| wrong("time limit", limit, "1-12:00:00"))?),
            None => None,
        };
        Ok(Logged {
            id: get(&["jobid", "jobidraw"]).unwrap_or_default().into(),
            submit: Some(submit),
            run: run.filter(|run| *run > Span::ZERO),
            cpus: Some(cpus).filter(|cpus| *cpus > 0),
            most_cpus: cpus,
            estimate: estimate.filter(|limit| *limit > Span::ZERO),
            group: get(&["account", "group"]).map(str::to_owned),
        })
    }

    /// Why the first line of this text is no record.
    fn fault(&self, text: &str) -> String {
        let pieces: Vec<_> = text.lines().next().unwrap_or_default().split('|').map(str::trim).collect();
        let (found, wanted) = (pieces.len(), self.columns.len());
        let cause = (found == wanted).then(|| self.job(&pieces, Span::ZERO).err()).flatten();
        cause.unwrap_or(format!("it has {found} fields, and the header has {wanted}"))
    }
}

/// Without `--noconvert`, sacct writes 2048 as 2K.
fn count(text: &str) -> Option<u64> {
    let scaled = |number: &str| number.parse().ok().map(|number: f64| (number * 1024.0).round() as u64);
    text.strip_suffix('K').map_or_else(|| text.parse().ok(), scaled)
}

/// Refuses the header of a table that `sacct` has printed in another of its formats.
pub(super) fn check_other_format(first: &str) -> Result<()> {
    let has = |name| first.split(|c: char| !c.is_alphabetic()).any(|word| word.eq_ignore_ascii_case(name));
    let how = if first.contains([',', ';', '\t']) {
        "set apart by another sign than `|`"
    } else {
        "of a fixed width, which cuts values short"
    };
    ensure!(
        first.starts_with([';', '#']) || !(has("jobid") || has("submit") && has("start")),
        "it is from sacct, with columns {how}; make it with `sacct --parsable2`, and without --delimiter"
    );
    Ok(())
}

pub(super) fn read(mut lines: impl Iterator<Item = Result<Line>>) -> Result<Log> {
    let (_, heading) = lines.next().context("it is empty")??;
    let header = Header::new(&heading)?;
    let (mut log, mut previous) = (Log::default(), Span::ZERO);
    // The record that has begun and is not whole yet: its first line's number, and its text.
    let mut open: Option<Line> = None;
    for line in lines.filter(|line| !matches!(line, Ok((_, text)) if *text == heading)) {
        let (number, mut text) = line?;
        let mut first = number;
        match open.take() {
            Some((begun, earlier)) if number - begun < MOST_LINES && header.fields(&text).is_none() => {
                (first, text) = (begun, format!("{earlier}\n{text}"));
            }
            Some((begun, earlier)) => log.unreadable(begun, &header.fault(&earlier)),
            None => {}
        }
        let Some(fields) = header.fields(&text) else {
            if text.split('|').count() == header.columns.len() && first == number && !header.has_free_text() {
                log.unreadable(number, &header.fault(&text));
            } else {
                open = Some((first, text));
            }
            continue;
        };
        let state = header.get(&fields, &["state"]).unwrap_or_default();
        match header.job(&fields, previous) {
            // A step is part of its job.
            Ok(job) if job.id.contains('.') => {}
            Ok(_) if ["PENDING", "RUNNING", "SUSPENDED"].contains(&state) => drop(log.skip("not finished")),
            Ok(job) => {
                previous = job.submit.unwrap_or(previous);
                log.add(job)?;
            }
            Err(cause) => log.unreadable(first, &cause),
        }
    }
    if let Some((begun, text)) = open {
        log.unreadable(begun, &header.fault(&text));
    }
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
            1|a|b|4|1970-01-01T00:00:10Z|sbatch --wrap=env | sort\nsleep 1 | cat|00:01:00|1-00:00:00|COMPLETED\r\n\
            1.batch|batch|4|1970-01-01T00:00:10Z||00:01:00||COMPLETED\n\
            2|cut short|4\n\
            3|c|2K|1970-01-01T00:00:20Z||02:30|UNLIMITED|CANCELLED by 7\n\
            4|d|1|1970-01-01T00:00:30Z||00:00:05|10:00|RUNNING\n";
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
