//! APEL's individual job records, version 0.3.

use std::io::Write;

use anyhow::Result;
use jiff::Timestamp;

use crate::api::ledger_types::JobRecord;
use crate::api::types::Status;
use crate::cli::screen::plain;

#[derive(clap::Args)]
pub(super) struct Flags {
    /// For APEL: the site's name in GOCDB [default: its name here]
    #[arg(long, value_name = "NAME")]
    apel_site: Option<String>,
    /// For APEL: the HEPSPEC score of one CPU, without which jobs get no normalised time
    #[arg(long, value_name = "SCORE", value_parser = score)]
    hepspec: Option<f64>,
}

fn score(text: &str) -> Result<f64, &'static str> {
    let score = text.trim().parse().ok().filter(|score: &f64| score.is_finite() && *score > 0.0);
    score.ok_or("write a number above zero, such as 11.5")
}

impl Flags {
    pub(super) fn is_empty(&self) -> bool {
        self.apel_site.is_none() && self.hepspec.is_none()
    }

    /// Only the site that ran a job reports it, so none is counted twice.
    pub(super) fn write(
        &self,
        status: &Status,
        records: impl Iterator<Item = Result<JobRecord>>,
        to: &mut impl Write,
    ) -> Result<()> {
        let mut records = records.peekable();
        records.next_if(Result::is_err).transpose()?;
        writeln!(to, "APEL-individual-job-message: v0.3")?;
        for record in records {
            let record = record?;
            if record.ran_here && record.kind == "job" {
                self.fields(status, &record)?
                    .iter()
                    .try_for_each(|(key, value)| writeln!(to, "{key}: {}", one_line(value)))?;
                writeln!(to, "%%")?;
            }
        }
        Ok(())
    }

    fn fields(&self, status: &Status, job: &JobRecord) -> Result<Vec<(&'static str, String)>> {
        let [start, end] = [&job.started, &job.ended].map(|time| time.parse().map(Timestamp::as_second));
        let seconds = |millis: u64| (millis.saturating_add(500) / 1000).to_string();
        let level = self
            .hepspec
            .map(|score| [("ServiceLevelType", "HEPSPEC".into()), ("ServiceLevel", score.to_string())]);
        let fields = [
            ("Site", self.apel_site.clone().unwrap_or_else(|| status.name.clone())),
            ("SubmitHost", format!("{}/{}", status.name, job.pool)),
            ("Queue", job.pool.clone()),
            ("LocalJobId", job.contract.clone()),
            ("GlobalUserName", format!("{}@{}", job.user, job.home)),
            ("VO", job.group.split('/').nth(1).unwrap_or(&job.vo).into()),
            ("VOGroup", job.group.clone()),
            ("WallDuration", seconds(job.held_ms)),
            ("CpuDuration", seconds(job.cpu_ms)),
            ("Processors", job.cpus.to_string()),
            ("NodeCount", job.nodes.to_string()),
            ("StartTime", start?.to_string()),
            ("EndTime", end?.to_string()),
            ("InfrastructureDescription", format!("INTERTIE-INTERTIE-{}", status.backend.to_uppercase())),
            ("InfrastructureType", if job.direction == "home" { "local" } else { "grid" }.into()),
            ("MemoryReal", (job.peak_memory_bytes >> 10).to_string()),
        ];
        Ok(fields.into_iter().chain(level.into_iter().flatten()).collect())
    }
}

/// Two per cent signs end a record wherever they stand.
fn one_line(value: &str) -> String {
    plain(value).replace('%', "%25").replace(['\u{2028}', '\u{2029}'], " ")
}
