//! `intertie report`.

mod page;

use std::path::PathBuf;

use anyhow::{Context, Result};
use intertie_api_types::report::ReportView;

use super::client::Client;
use crate::screen::{Screen, tell};

#[derive(clap::Args)]
pub(super) struct Report {
    /// A month such as 2026-12 in the site's time zone, or `last` [default: the present month so far]
    #[arg(long, value_name = "MONTH", num_args = 0..=1)]
    month: Option<Option<String>>,
    /// Write the page into this file, in place of standard output
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Report {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let query = Vec::from_iter(self.month.flatten().map(|month| ("month", month)));
        let report: ReportView = client.get(&["report"], &query)?;
        let Some(file) = self.output else { return screen.show(&report, page::write) };
        std::fs::write(&file, page::write(&report) + "\n")
            .with_context(|| format!("cannot write {}", file.display()))?;
        tell(&format!("The report for {} is in {}.", report.month, file.display()));
        screen.show(&report, |_| String::new())
    }
}
