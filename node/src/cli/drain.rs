//! `intertie drain` and `resume`.

use anyhow::Result;
use intertie_api_types::site::{DrainView, Status};
use jiff::Timestamp;

use super::client::Client;
use super::moment::Moment;
use crate::screen::{Screen, tell};

#[derive(clap::Args)]
pub(super) struct Drain {
    /// Only in this pool
    #[arg(long)]
    pool: Option<String>,
    /// Still start this site's own jobs
    #[arg(long)]
    guests: bool,
    /// Plan maintenance from then, such as "2027-03-01 08:00"; only jobs that are over by then still start [default: now]
    #[arg(long, value_name = "TIME", requires = "until")]
    from: Option<Moment>,
    /// End the drain by itself then, and tell partners so
    #[arg(long, value_name = "TIME")]
    until: Option<Moment>,
}

#[derive(clap::Args)]
pub(super) struct Resume {
    /// Only the drain of this pool
    #[arg(long)]
    pool: Option<String>,
    /// Take back the maintenance that has not begun, and leave what is in force
    #[arg(long)]
    planned: bool,
    /// Take back only the maintenance that begins then
    #[arg(long, value_name = "TIME", requires = "planned")]
    from: Option<Moment>,
}

/// Lists the drains that are in force, or with `ahead` the maintenance that has not begun.
pub(super) fn in_words(drains: &[DrainView], ahead: bool) -> Option<String> {
    let chosen =
        drains.iter().filter(|drain| drain.from.is_some_and(|from| from > Timestamp::now()) == ahead);
    chosen.map(DrainView::to_string).reduce(|all, more| format!("{all}; {more}"))
}

fn show(drains: Vec<DrainView>, screen: Screen) -> Result<()> {
    screen.show(&drains, |drains| {
        let present =
            in_words(drains, false).map_or("Nothing is drained.".into(), |what| format!("Drained: {what}."));
        let ahead = in_words(drains, true).map(|what| {
            format!("\nMaintenance is planned for {what}. `intertie resume --planned` takes that back.")
        });
        present + &ahead.unwrap_or_default()
    })
}

impl Drain {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let [from, until] = [self.from, self.until].map(|moment| moment.map(|moment| moment.0));
        show(
            client.post(&["drain"], &DrainView { pool: self.pool, guests_only: self.guests, from, until })?,
            screen,
        )?;
        let status: Status = client.get(&["status"], &[])?;
        for warning in status.warnings.iter().filter(|warning| warning.contains("maintenance")) {
            tell(&format!("warning: {warning}"));
        }
        Ok(())
    }
}

impl Resume {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let from = self.from.map(|moment| moment.0);
        let asked = serde_json::json!({ "pool": self.pool, "planned": self.planned, "from": from });
        show(client.post(&["resume"], &asked)?, screen)
    }
}
