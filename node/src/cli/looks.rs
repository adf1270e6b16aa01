//! `intertie job ls` and `intertie job cat`.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use intertie_api_types::jobs::{EntryView, SIZE_HEADER};

use super::client::Client;
use crate::screen::{Relay, Screen, table, when};

const MOST_ENTRIES: usize = 100_000;

pub(super) fn list(client: &Client, id: &str, path: String, screen: Screen) -> Result<()> {
    let (route, query) = (["jobs", id, "entries"], [("path", path)]);
    let mut entries =
        client.items::<EntryView>(&route, &query).take(MOST_ENTRIES + 1).collect::<Result<Vec<_>>>()?;
    ensure!(
        entries.len() <= MOST_ENTRIES,
        "the folder has more than {MOST_ENTRIES} entries; name one of them"
    );
    entries.sort_by(|one, other| one.name.cmp(&other.name));
    let row = |entry: &EntryView| {
        vec![entry.name.clone(), entry.kind.clone(), entry.bytes.to_string(), when(&entry.modified)]
    };
    screen.show(&entries, |entries| match entries.is_empty() {
        true => "The folder is empty.".into(),
        false => table(&["name", "kind", "bytes", "modified"], entries.iter().map(row)),
    })
}

/// Prints as much as the file had when it was first asked for, so that a log which grows does not keep it going.
pub(super) fn print(client: &Client, id: &str, path: &str, screen: Screen) -> Result<()> {
    ensure!(!screen.json, "`job cat` prints the file as it is; leave out --json");
    let (mut to, mut offset, mut end) = (Relay::new(io::stdout()), 0, u64::MAX);
    while offset < end {
        let mut piece = client
            .open(&["jobs", id, "content"], &[("path", path.into()), ("offset", offset.to_string())])?;
        let size = piece.headers().get(SIZE_HEADER).and_then(|size| size.to_str().ok()?.parse().ok());
        end = end.min(size.context("the site has not said how large the file is")?);
        match io::copy(&mut piece, &mut to)? {
            0 => break,
            count => offset += count,
        }
    }
    Ok(to.flush()?)
}
