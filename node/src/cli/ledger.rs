//! `intertie ledger` and `intertie usage`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use intertie_protocol::{Credits, Name};

use super::client::Client;
use super::screen::{Screen, fields, or_dash, short, table, when};
use crate::api::ledger_types::{BalanceView, ComparisonView, NewStatement, UsageView};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show what each partner has borrowed, lent and paid, and who owes whom
    Balance,
    /// Sign a statement of the balance together with a partner
    Statement {
        site: Name,
        /// Credits that the partner has paid this site since the last statement
        #[arg(long, value_name = "CREDITS", default_value = "0")]
        paid: Credits,
    },
    /// Compare the contracts with a partner with its copy of them; fails if they differ
    Compare { site: Name },
    /// Print the whole ledger, sealed, for `intertie verify`
    Export,
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<ExitCode> {
        match self {
            Self::Balance => {
                screen.show(&client.get(&["ledger", "balances"], &[])?, |all: &Vec<_>| balances(all))?
            }
            Self::Statement { site, paid } => {
                let asked = NewStatement { partner: site.to_string(), paid: paid.0 as u64 };
                screen.show(&client.post(&["ledger", "statements"], &asked)?, |one| {
                    balances(std::slice::from_ref(one))
                })?;
            }
            Self::Compare { site } => {
                let found: ComparisonView = client.get(&["ledger", "compare", site.as_str()], &[])?;
                screen.show(&found, comparison)?;
                return Ok(if found.agree { ExitCode::SUCCESS } else { ExitCode::FAILURE });
            }
            Self::Export => {
                let copied =
                    std::io::copy(&mut client.open(&["ledger", "export"], &[])?, &mut std::io::stdout());
                copied.context("the export was cut short; see the daemon's log")?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub(super) fn balances(all: &[BalanceView]) -> String {
    if all.is_empty() {
        return "No balances yet.".into();
    }
    let row = |one: &BalanceView| {
        let owes = match one.balance {
            0 => "even".into(),
            1.. => format!("it owes {}", Credits(one.balance)),
            _ => format!("it is owed {}", Credits(-one.balance)),
        };
        let statement =
            one.statement.as_ref().map(|last| format!("{} at {}", short(&last.id), when(&last.issued)));
        vec![
            one.partner.clone(),
            format!("{:.2}", one.lent.cpu_hours),
            format!("{:.2}", one.borrowed.cpu_hours),
            Credits(one.lent.cost.into()).to_string(),
            Credits(one.borrowed.cost.into()).to_string(),
            Credits(one.paid).to_string(),
            owes,
            or_dash(statement),
        ]
    };
    let headings = [
        "partner",
        "cpu-h lent",
        "cpu-h borrowed",
        "earned",
        "spent",
        "it paid",
        "balance",
        "last statement",
    ];
    table(&headings, all.iter().map(row))
}

fn comparison(found: &ComparisonView) -> String {
    let remedy = "differs; a site that was restored needs `intertie store import` with the other's archive";
    let head = fields([
        ("ledgers", Some(if found.agree { "agree" } else { "differ" }.into())),
        ("the same at both", Some(found.same.to_string())),
        ("in flight", Some(found.in_flight.to_string())),
        ("differing", Some(found.differing.to_string())),
        ("archived time", found.archives_differ.then(|| remedy.into())),
    ]);
    let rows = found.differences.iter().map(|one| vec![short(&one.contract), one.problem.clone()]);
    if found.differences.is_empty() {
        head
    } else {
        format!("{head}\n\n{}", table(&["contract", "problem"], rows))
    }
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
}

impl Usage {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let Self { partner, vo, since, until, per } = self;
        let skip = usize::from(per.is_none());
        let query = [("partner", partner), ("vo", vo), ("since", since), ("until", until), ("per", per)];
        let query: Vec<_> = query.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        screen.show(&client.get(&["usage"], &query)?, |rows: &Vec<UsageView>| {
            if rows.is_empty() {
                return "No job that has ended matches.".into();
            }
            let row = |UsageView { period, partner, vo, direction, totals }: &UsageView| {
                let names = [or_dash(period.as_ref()), partner.clone(), vo.clone(), direction.clone()];
                let hours = [totals.cpu_hours, totals.gpu_hours].map(|hours| format!("{hours:.2}"));
                let sums = [totals.contracts.to_string()].into_iter().chain(hours);
                names
                    .into_iter()
                    .chain(sums)
                    .chain([Credits(totals.cost.into()).to_string()])
                    .skip(skip)
                    .collect()
            };
            let headings =
                ["period", "partner", "vo", "direction", "jobs", "cpu-hours", "gpu-hours", "credits"];
            table(&headings[skip..], rows.iter().map(row))
        })
    }
}
