//! `intertie verify`.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use intertie_protocol::Size;
use serde_json::{Value, json};

use super::{contract, ledger};
use crate::export;
use crate::screen::{Screen, complain, fields, when};

const VALID: &str = "Valid: every signature holds. Compare the site ids with those that you know.";

/// With its beginning, after any byte-order mark.
fn open(path: &Path) -> Result<(impl Read, Vec<u8>)> {
    let file: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut file = BufReader::new(file);
    if file.fill_buf()?.starts_with("\u{feff}".as_bytes()) {
        file.consume(3);
    }
    let beginning = file.fill_buf()?.to_vec();
    Ok((file, beginning))
}

fn one_contract(file: impl Read) -> Result<(Value, String)> {
    let text = std::io::read_to_string(file.take(export::LARGEST + 1))?;
    ensure!(
        text.len() as u64 <= export::LARGEST,
        "it is larger than {}, which no contract is",
        Size(export::LARGEST)
    );
    let contract = export::verify(&text)?;
    Ok((json!({ "valid": true, "contract": contract }), contract::details(&contract)))
}

fn whole_ledger(file: impl Read) -> Result<(Value, String)> {
    let found = export::ledger::verify(file)?;
    let head = fields([
        ("ledger of", Some(format!("{} ({})", found.site, found.site_id))),
        ("sealed", Some(when(&found.sealed))),
        ("papers", Some(found.papers.to_string())),
        ("contracts", Some(found.contracts.to_string())),
        (
            "archived",
            (found.archived > 0).then(|| format!("{} more, which count on the site's word", found.archived)),
        ),
    ]);
    let words = format!("{head}\n\n{}", ledger::balances(&found.balances));
    Ok((json!({ "valid": true, "ledger": serde_json::to_value(found)? }), words))
}

pub(super) fn verify(path: &Path, screen: Screen) -> Result<ExitCode> {
    let found = open(path).with_context(|| format!("cannot read {}", path.display())).and_then(
        |(file, beginning)| {
            let found = if beginning.trim_ascii_start().starts_with(b"[") {
                whole_ledger(file)
            } else {
                one_contract(file)
            };
            found.with_context(|| format!("{} is not valid", path.display()))
        },
    );
    match found {
        Ok((value, words)) => {
            screen.show(&value, |_| format!("{VALID}\n\n{words}")).map(|()| ExitCode::SUCCESS)
        }
        Err(error) => {
            complain(&error);
            screen.show(&json!({ "valid": false, "reason": format!("{error:#}") }), |_| String::new())?;
            Ok(ExitCode::FAILURE)
        }
    }
}
