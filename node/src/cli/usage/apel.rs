//! APEL's individual job records, version 0.3.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use intertie_api_types::ledger::JobRecord;
use intertie_api_types::site::Status;
use jiff::Timestamp;

use crate::screen::{plain, tell};

const HEADER: &str = "APEL-individual-job-message: v0.3\n";
/// The most records that APEL's own tools put in one message.
const MOST_RECORDS: usize = 5000;

#[derive(clap::Args)]
pub(super) struct Flags {
    /// For APEL: the site's name in GOCDB [default: its name here]
    #[arg(long, value_name = "NAME")]
    apel_site: Option<String>,
    /// For APEL: the HEPSPEC score of one CPU, without which jobs get no normalised time
    #[arg(long, value_name = "SCORE", value_parser = score)]
    hepspec: Option<f64>,
    /// For APEL: the HEPscore23 score of one CPU, in place of --hepspec
    #[arg(long, value_name = "SCORE", value_parser = score, conflicts_with = "hepspec")]
    hepscore23: Option<f64>,
    /// For APEL: write messages of at most 5,000 records each into this folder, such as the one from which SSM sends
    #[arg(long, value_name = "FOLDER")]
    apel_folder: Option<PathBuf>,
}

fn score(text: &str) -> Result<f64, &'static str> {
    let score = text.trim().parse().ok().filter(|score: &f64| score.is_finite() && *score > 0.0);
    score.ok_or("write a number above zero, such as 11.5")
}

impl Flags {
    pub(super) fn is_empty(&self) -> bool {
        self.apel_site.is_none() && self.hepspec.or(self.hepscore23).is_none() && self.apel_folder.is_none()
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
        let is_reported = |record: &Result<JobRecord>| {
            record.as_ref().map_or(true, |one| one.ran_here && one.kind == "job")
        };
        let mut texts = records.filter(is_reported).map(|record| self.text(status, &record?));
        if let Some(folder) = &self.apel_folder {
            return write_messages(texts, folder, to);
        }
        to.write_all(HEADER.as_bytes())?;
        let count = texts
            .try_fold(0, |count, text| anyhow::Ok(to.write_all(text?.as_bytes()).map(|()| count + 1)?))?;
        if count > MOST_RECORDS {
            tell(&format!(
                "warning: APEL expects at most {MOST_RECORDS} records in a message, and this has {count}; --apel-folder splits it"
            ));
        }
        Ok(())
    }

    fn text(&self, status: &Status, job: &JobRecord) -> Result<String> {
        let lines = self
            .fields(status, job)?
            .into_iter()
            .map(|(key, value)| format!("{key}: {}\n", one_line(&value)));
        Ok(lines.chain(["%%\n".into()]).collect())
    }

    fn fields(&self, status: &Status, job: &JobRecord) -> Result<Vec<(&'static str, String)>> {
        let [start, end] = [&job.started, &job.ended].map(|time| time.parse().map(Timestamp::as_second));
        let seconds = |millis: u64| (millis.saturating_add(500) / 1000).to_string();
        let level = self
            .hepspec
            .map(|score| ("HEPSPEC", score))
            .or(self.hepscore23.map(|score| ("HEPscore23", score)));
        let level = level
            .map(|(kind, score)| [("ServiceLevelType", kind.into()), ("ServiceLevel", score.to_string())]);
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

/// Lists the files that it makes. Each is named after its content, so a second run with the same records adds none.
fn write_messages(
    mut texts: impl Iterator<Item = Result<String>>,
    folder: &Path,
    listing: &mut impl Write,
) -> Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    loop {
        let records = texts.by_ref().take(MOST_RECORDS).collect::<Result<String>>()?;
        if records.is_empty() {
            return Ok(());
        }
        let path =
            folder.join(format!("intertie-{}", intertie_protocol::Hash::of(records.as_bytes()).short()));
        let write = || {
            let mut draft = tempfile::Builder::new()
                .prefix(".intertie-")
                .permissions(PermissionsExt::from_mode(0o666))
                .tempfile_in(folder)?;
            draft.write_all([HEADER, &records].concat().as_bytes())?;
            anyhow::Ok(draft.persist(&path)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        writeln!(listing, "{}", path.display())?;
    }
}

/// Two per cent signs end a record wherever they stand.
fn one_line(value: &str) -> String {
    plain(value).replace('%', "%25").replace(['\u{2028}', '\u{2029}'], " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_message_has_more_records_than_apel_expects() {
        let (folder, mut listing) = (tempfile::tempdir().unwrap(), Vec::new());
        let texts = (0..10_001).map(|number| Ok(format!("LocalJobId: {number}\n%%\n")));
        write_messages(texts, folder.path(), &mut listing).unwrap();
        let messages =
            str::from_utf8(&listing).unwrap().lines().map(|path| std::fs::read_to_string(path).unwrap());
        let shapes: Vec<_> =
            messages.map(|text| (text.starts_with(HEADER), text.matches("%%").count())).collect();
        assert_eq!(shapes, [(true, 5000), (true, 5000), (true, 1)]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 3);
    }
}
