//! `intertie usage`.

mod apel;
pub(super) mod sheet;

use std::io::{self, BufWriter, Write};

use anyhow::{Result, ensure};
use intertie_api_types::ledger::{JobRecord, UsageView};
use intertie_protocol::{Credits, Span};

use super::client::Client;
use crate::screen::{Screen, clipped, or_dash, short, table, when};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Csv,
    Json,
    /// An APEL message with a record for each job that ran at this site
    Apel,
}

#[derive(clap::Args)]
pub(super) struct Usage {
    /// Only what was lent to or borrowed from this site
    #[arg(long, value_name = "SITE")]
    partner: Option<String>,
    /// Only this VO's jobs
    #[arg(long, value_name = "VO")]
    vo: Option<String>,
    /// Only jobs that ended then or later: 2026-12-01 (UTC), 2026-12-01T08:00+01:00, or 30d for 30 days ago
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only jobs that ended before then
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// A row for each period
    #[arg(long, value_name = "PERIOD", value_parser = ["day", "week", "month", "year"], ignore_case = true)]
    per: Option<String>,
    /// A row for each job and reservation: your own, or for an admin all
    #[arg(long, conflicts_with = "per")]
    jobs: bool,
    /// How to print it [default: table]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    #[command(flatten)]
    apel: apel::Flags,
}

impl Usage {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let Self { partner, vo, since, until, per, jobs, format, apel } = self;
        let format = format.unwrap_or(if screen.json { Format::Json } else { Format::Table });
        ensure!(format == Format::Json || !screen.json, "--json does not go with another --format");
        ensure!(format == Format::Apel || apel.is_empty(), "the flags for APEL need --format apel");
        ensure!(format != Format::Apel || per.is_none(), "APEL has a record for each job; leave out --per");
        let (screen, has_periods) = (Screen { json: format == Format::Json }, per.is_some());
        let query = [("partner", partner), ("vo", vo), ("since", since), ("until", until), ("per", per)];
        let query: Vec<_> = query.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        let records = || client.items::<JobRecord>(&["usage", "jobs"], &query);
        let sums = || client.get::<Vec<UsageView>>(&["usage"], &query);
        let mut out = BufWriter::new(io::stdout());
        match (format, jobs) {
            (Format::Apel, _) => apel.write(&client.get(&["status"], &[])?, records(), &mut out)?,
            (Format::Csv, true) => sheet::write(records(), &mut out)?,
            (Format::Csv, false) => {
                sheet::write(sums()?.into_iter().map(|row| Ok(sheet::Sum::from(row))), &mut out)?
            }
            (_, true) => screen.show(&records().collect::<Result<Vec<_>>>()?, |all| job_table(all))?,
            (_, false) => screen.show(&sums()?, |all| sum_table(all, has_periods))?,
        }
        Ok(out.flush()?)
    }
}

const NONE: &str = "No job that has ended matches.";

fn sum_table(rows: &[UsageView], has_periods: bool) -> String {
    let skip = usize::from(!has_periods);
    let row = |UsageView { period, partner, vo, direction, totals }: &UsageView| {
        let names = [or_dash(period.as_ref()), partner.clone(), vo.clone(), direction.clone()];
        let hours = [totals.cpu_hours, totals.gpu_hours].map(|hours| format!("{hours:.2}"));
        let sums = [totals.contracts.to_string()].into_iter().chain(hours);
        names.into_iter().chain(sums).chain([Credits(totals.cost.into()).to_string()]).skip(skip).collect()
    };
    let headings = ["period", "partner", "vo", "direction", "contracts", "cpu-hours", "gpu-hours", "credits"];
    if rows.is_empty() { NONE.into() } else { table(&headings[skip..], rows.iter().map(row)) }
}

fn job_table(records: &[JobRecord]) -> String {
    let row = |one: &JobRecord| {
        let who = [&one.user, &one.group, &one.home, &one.site].map(|text| clipped(text));
        let sums =
            [one.cpus.to_string(), Span(one.held_ms).to_string(), Credits(one.cost.into()).to_string()];
        [short(&one.contract), when(&one.ended)].into_iter().chain(who).chain(sums).collect()
    };
    let headings = ["contract", "ended", "user", "group", "home", "ran at", "cpus", "time", "credits"];
    if records.is_empty() { NONE.into() } else { table(&headings, records.iter().map(row)) }
}
