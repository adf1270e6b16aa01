//! The requests and answers of a site's HTTP API, which its server, the `intertie` command and the testnet share.
//! The doc comments on these types are published in `docs/openapi.json`.
//!
//! This crate is internal to Intertie, and its items may change in any release.

pub mod agreements;
pub mod cache;
pub mod component;
pub mod guests;
pub mod jobs;
pub mod ledger;
pub mod maintenance;
pub mod modules;
pub mod preamble;
pub mod report;
pub mod reservations;
pub mod site;
pub mod states;
pub mod tokens;
pub mod trials;
pub mod vos;

/// Returns the text as one line, with control characters and those that reorder text spelled out.
pub fn plain(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if steers(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}
