//! `intertie explain`.

use anyhow::Result;
use intertie_api_types::site::VerdictView;

use super::asked::Asked;
use super::client::{Client, Id};
use super::submit::Jobs;
use crate::screen::{Screen, or_dash, table, when};

#[derive(clap::Args)]
pub(super) struct Explain {
    /// A job; without one, the flags describe a request, and nothing is submitted
    #[arg(conflicts_with = "Asked")]
    id: Option<Id>,
    #[command(flatten)]
    asked: Asked,
    /// As for `submit`; it makes no difference here
    #[arg(last = true, conflicts_with = "id")]
    command: Vec<String>,
}

impl Explain {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let verdicts: Vec<VerdictView> = match &self.id {
            Some(id) => client.get(&["jobs", &super::job::whole(client, &id.0)?.id, "explain"], &[])?,
            None => Jobs::of_command(self.asked, self.command)?.explain(client)?,
        };
        let ended =
            self.id.filter(|_| verdicts.is_empty()).map(|id| super::job::whole(client, &id.0)).transpose()?;
        screen.show(&verdicts, |verdicts| {
            let row = |one: &VerdictView| {
                let fits = if one.fits == "later" { "not yet" } else { &one.fits };
                let start = one.earliest_start.as_deref().filter(|_| one.fits == "later").map(when);
                vec![
                    one.site.clone(),
                    fits.into(),
                    or_dash(start),
                    or_dash(one.rule.as_ref()),
                    one.reason.clone(),
                ]
            };
            ended.map_or_else(
                || table(&["site", "fits", "earliest start", "rule", "reason"], verdicts.iter().map(row)),
                |job| super::job::outcome(&job),
            )
        })
    }
}
