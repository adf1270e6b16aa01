//! `intertie vo usage`.

use anyhow::{Result, ensure};
use intertie_api_types::vos::{VoUsage, VoUsageRow};

use crate::cli::client::Client;
use crate::cli::usage::sheet::defuse;
use crate::screen::{Screen, table, tell};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Csv,
    Json,
}

const COLUMNS: [&str; 4] = VoUsageRow::COLUMNS;

#[derive(clap::Args)]
pub(in crate::cli) struct Usage {
    vo: String,
    /// What gets a row of its own; a job's site is where it was submitted, and its host is where it ran
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',', default_value = "group", value_parser = COLUMNS, ignore_case = true)]
    by: Vec<String>,
    /// Only the time from then on: 2026-12-01 (UTC), 2026-12-01T08:00+01:00, or 30d for the last 30 days
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only the time before then
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// How to print it [default: table]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
}

impl Usage {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let format = self.format.unwrap_or(if screen.json { Format::Json } else { Format::Table });
        ensure!(format == Format::Json || !screen.json, "--json does not go with another --format");
        let query = [("by", Some(self.by.join(","))), ("since", self.since), ("until", self.until)];
        let query: Vec<_> = query.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        let usage: VoUsage = client.get(&["vos", &super::whole(self.vo)?, "usage"], &query)?;
        let named =
            COLUMNS.into_iter().filter(|column| self.by.iter().any(|by| by.eq_ignore_ascii_case(column)));
        let cells = |row: &VoUsageRow, decimals: usize| -> Vec<String> {
            let names = [&row.group, &row.user, &row.site, &row.host].into_iter().flatten().cloned();
            names
                .chain([
                    row.jobs.to_string(),
                    format!("{:.decimals$}", row.cpu_hours),
                    format!("{:.decimals$}", row.gpu_hours),
                ])
                .collect()
        };
        if format == Format::Csv {
            let mut sheet = csv::Writer::from_writer(std::io::stdout());
            sheet.write_record(named.chain(["jobs", "cpu_hours", "gpu_hours"]))?;
            for row in &usage.rows {
                sheet.write_record(cells(row, 6).iter().map(|cell| defuse(cell)))?;
            }
            sheet.flush()?;
        } else {
            let headings: Vec<_> = named.chain(["jobs", "cpu-hours", "gpu-hours"]).collect();
            let render = |usage: &VoUsage| match usage.rows.is_empty() {
                true => "No job of the VO has run in that time.".into(),
                false => table(&headings, usage.rows.iter().map(|row| cells(row, 2))),
            };
            Screen { json: format == Format::Json }.show(&usage, render)?;
        }
        if !usage.missing.is_empty() {
            tell(&format!(
                "warning: these sums lack jobs that were submitted at {}, whose figures could not be had in full",
                usage.missing.join(", ")
            ));
        }
        Ok(())
    }
}
