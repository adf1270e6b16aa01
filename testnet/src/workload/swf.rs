//! The Standard Workload Format: 18 numbers a job, with -1 for unknown, and `;` before a comment.

use anyhow::Result;
use intertie_protocol::Span;

use super::{Line, Log, Logged};

pub(super) fn read(lines: impl Iterator<Item = Result<Line>>) -> Result<Log> {
    let mut log = Log::default();
    for line in lines {
        let (number, line) = line?;
        if let Some(comment) = line.strip_prefix(';') {
            log.cpus = log.cpus.or_else(|| machine_size(comment));
            continue;
        }
        match job(&line) {
            Ok(job) => log.add(job)?,
            Err(cause) => log.unreadable(number, &cause),
        }
    }
    Ok(log)
}

/// From a header such as `MaxProcs: 1664 (72, 1368, 224)`.
fn machine_size(comment: &str) -> Option<u64> {
    let (_, value) =
        comment.split_once(':').filter(|(key, _)| key.trim().eq_ignore_ascii_case("MaxProcs"))?;
    value.split_whitespace().next()?.parse().ok().filter(|cpus| *cpus > 0)
}

fn job(line: &str) -> Result<Logged, String> {
    let fields: Vec<_> = line.split_whitespace().take(18).collect();
    if fields.len() < 18 {
        return Err(format!("a job has 18 fields separated by blanks, and it has {}", fields.len()));
    }
    let number = |field: usize| {
        let value = fields[field - 1].parse().ok().filter(|value: &f64| value.is_finite());
        value.ok_or_else(|| {
            format!(
                "field {field}, {:?}, is no number",
                fields[field - 1].chars().take(40).collect::<String>()
            )
        })
    };
    let span = |field| {
        number(field).map(|seconds| (seconds >= 0.0).then_some(Span((seconds * 1000.0).round() as u64)))
    };
    let length = |field| span(field).map(|span| span.filter(|span| *span > Span::ZERO));
    let count = |field| number(field).map(|count| (count > 0.0).then_some(count.ceil() as u64));
    let (used, asked) = (count(5)?, count(8)?);
    Ok(Logged {
        id: fields[0].into(),
        submit: span(2)?,
        run: length(4)?,
        cpus: asked.or(used),
        most_cpus: asked.max(used).unwrap_or(0),
        estimate: length(9)?,
        group: Some(fields[12].to_owned()).filter(|group| !group.starts_with('-')),
    })
}

#[cfg(test)]
mod tests {
    use crate::workload::tests::cleaned;

    #[test]
    fn quirks_of_real_logs_are_read_and_skipped_jobs_counted() {
        let text = "\u{feff};   MaxProcs: 8 (4, 4)\r\n\r\n\
            1\t20.0 0 100.00 3 1.5 -1 4 60 -1 1 1 7 -1 -1 -1 -1 -1 {extra} q\r\n\
            2 10 0 30 2 -1 -1 -1 60 -1 1 1 -1 -1 -1 -1 -1 -1\n\
            3 10 0 0 2 -1 -1 2 60 -1 1 1 1 -1 -1 -1 -1 -1\n\
            4 10 0 30 9 -1 -1 2 60 -1 1 1 1 -1 -1 -1 -1 -1\n\
            5 10 0 30 2 -1 -1 2 -1 -1 1 1 1 -1 -1 -1 -1 -1\n\
            6 10 0 30 -1 -1 -1 -1 60 -1 1 1 1 -1 -1 -1 -1 -1\n\
            7 10 0 30 2";
        let (jobs, workload) = cleaned(text, 8);
        assert_eq!(jobs, [[10, 30, 60, 2], [20, 60, 60, 4]]);
        let reasons: Vec<_> = workload.skipped.into_keys().collect();
        assert_eq!(reasons, ["no CPUs", "no run time", "no time limit", "unreadable", "wider than its site"]);
        assert!(workload.notes[0].starts_with("line 9 is unreadable"));
    }

    #[test]
    fn a_log_without_limits_uses_run_times_and_says_so() {
        let (jobs, workload) = cleaned("1 0 -1 45 2 -1 -1 -1 -1 -1 1 1 1 -1 -1 -1 -1 -1", 8);
        assert_eq!(jobs, [[0, 45, 45, 2]]);
        assert!(workload.notes[0].contains("no time limits"));
    }
}
