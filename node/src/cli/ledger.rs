//! `intertie ledger`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use intertie_api_types::ledger::{BalanceView, ComparisonView, NewStatement, NewWriteOff};
use intertie_protocol::{Credits, Name};

use super::client::Client;
use crate::screen::{Screen, fields, or_dash, short, table, when};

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
    /// Stop waiting for a partner that is gone for good to settle its contracts; its return undoes this
    WriteOff { site: Name },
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
            Self::WriteOff { site } => {
                let asked = NewWriteOff { partner: site.to_string() };
                screen.show(&client.post(&["ledger", "write-offs"], &asked)?, write_off)?;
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
        let statement =
            one.statement.as_ref().map(|last| format!("{} at {}", short(&last.id), when(&last.issued)));
        vec![
            one.partner.clone(),
            format!("{:.2}", one.lent.cpu_hours),
            format!("{:.2}", one.borrowed.cpu_hours),
            Credits(one.lent.cost.into()).to_string(),
            Credits(one.borrowed.cost.into()).to_string(),
            Credits(one.paid).to_string(),
            one.in_words(),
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

fn write_off(one: &BalanceView) -> String {
    let Some(done) = &one.written_off else { return String::new() };
    let open = "their jobs may still run, only pass through, or have results that are kept for 7 days; run this again after that";
    fields([
        ("partner", Some(one.partner.clone())),
        ("contracts written off", Some(done.contracts.to_string())),
        ("credits that they charge", Some(Credits(done.cost.into()).to_string())),
        ("balance of the settled ones", Some(one.in_words())),
        ("still open", (done.still_open > 0).then(|| format!("{}: {open}", done.still_open))),
    ])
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
