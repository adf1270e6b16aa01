//! `intertie contract`.

use anyhow::Result;
use intertie_protocol::{Credits, Size, Span};

use super::client::{Client, Id};
use crate::export::{ReceiptSummary, Summary, WholeSummary};
use crate::screen::{Screen, fields, or_dash, short, table, when};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List every contract, as consumer and as provider
    List,
    /// Show a contract and its receipt
    Show { id: Id },
    /// Print a contract with all that is needed to verify it
    Export { id: Id },
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        match self {
            Self::List => screen.show(&client.list("contracts")?, |contracts: &Vec<_>| listing(contracts)),
            Self::Show { id } => screen.show(&client.get(&["contracts", &id.0], &[])?, details),
            Self::Export { id } => {
                std::io::copy(
                    &mut client.open(&["contracts", &id.0, "export"], &[])?,
                    &mut std::io::stdout(),
                )?;
                Ok(())
            }
        }
    }
}

fn ending(receipt: &ReceiptSummary) -> String {
    receipt.exit_code.map_or(receipt.ending.clone(), |code| format!("{} ({code})", receipt.ending))
}

fn listing(contracts: &[Summary]) -> String {
    if contracts.is_empty() {
        return "No contracts yet. Each job that starts has one.".into();
    }
    let row = |one: &Summary| {
        let parties = [&one.consumer, &one.provider, &one.vo, &one.state].map(String::clone);
        let facts = [one.cpus.to_string(), or_dash(one.receipt.as_ref().map(ending)), when(&one.granted)];
        [short(&one.id), short(&one.job)].into_iter().chain(parties).chain(facts).collect()
    };
    table(
        &["id", "job", "consumer", "provider", "vo", "state", "cpus", "ending", "granted"],
        contracts.iter().map(row),
    )
}

pub(super) fn details(contract: &Summary) -> String {
    let receipt = contract.receipt.as_ref();
    let whole = |one: &WholeSummary| format!("{} ({} CPUs of {})", short(&one.id), one.cpus, one.holder);
    let Summary { cpus, gpus, nodes, pool, .. } = contract;
    let (memory, time) = (Size(contract.memory_bytes), Span::seconds(contract.time_s));
    fields([
        ("contract", Some(contract.id.clone())),
        ("state", Some(contract.state.clone())),
        ("consumer", Some(format!("{} ({})", contract.consumer, contract.consumer_id))),
        ("provider", Some(format!("{} ({})", contract.provider, contract.provider_id))),
        ("chain", (contract.path.len() > 2).then(|| contract.path.join(" > "))),
        ("agreement", contract.agreement.clone()),
        (&contract.kind, Some(format!("{}, attempt {}", short(&contract.job), contract.attempt))),
        ("amends", contract.amends.clone()),
        (
            "within",
            contract.within.iter().map(whole).reduce(|inner, outer| format!("{inner}, within {outer}")),
        ),
        ("profile", contract.profile.as_ref().map(ToString::to_string)),
        ("start", contract.start.as_deref().map(when)),
        ("user", Some(format!("{} of the VO {}", contract.user, contract.vo))),
        (
            "booked",
            Some(format!("cpus={cpus},memory={memory},gpus={gpus} for {time}, nodes={nodes} of pool {pool}")),
        ),
        ("granted", Some(when(&contract.granted))),
        ("permit", contract.permit.clone()),
        ("receipt", receipt.map(|receipt| receipt.id.clone())),
        ("started", receipt.and_then(|receipt| receipt.started.as_deref()).map(when)),
        ("ended", receipt.map(|receipt| format!("{}, {}", when(&receipt.ended), ending(receipt)))),
        (
            "cost",
            receipt
                .filter(|receipt| receipt.cost > 0)
                .map(|receipt| format!("{} credits", Credits(receipt.cost.into()))),
        ),
        (
            "used",
            receipt.map(|used| {
                format!("{} of CPU time, {} of memory", Span(used.cpu_ms), Size(used.peak_memory_bytes))
            }),
        ),
    ])
}
