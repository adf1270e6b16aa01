//! `intertie vo export`, `diff` and `apply`.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use intertie_api_types::vos::{Applied, Applying, VoFile};

use crate::cli::client::Client;
use crate::config::parse_toml;
use crate::screen::{Screen, table};

const LARGEST: u64 = 1 << 20;

/// Reads a file, or standard input for `-`. A byte-order mark decides the encoding, which is otherwise UTF-8.
pub(super) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let from: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(std::io::stdin()),
        _ => Box::new(std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?),
    };
    from.take(LARGEST + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= LARGEST,
        "{} is larger than 1M, which is more than a VO can hold",
        path.display()
    );
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub(super) fn export(client: &Client, screen: Screen, vo: &str) -> Result<()> {
    let file: VoFile = client.get(&["vos", vo, "file"], &[])?;
    let text = toml::to_string_pretty(&file)?;
    screen.show(&file, |_| text.trim_end().into())
}

pub(super) fn apply(client: &Client, screen: Screen, path: &Path, dry_run: bool) -> Result<()> {
    let file: VoFile = parse_toml(&read_text(path)?, path)?;
    let people = file.group.iter().flat_map(|group| group.members.iter().chain(&group.managers));
    if let Some(garbled) = people.into_iter().find(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
        anyhow::bail!("{}: the name {garbled} is not UTF-8; save the file as UTF-8", path.display());
    }
    let applied = client.post(&["vo-files"], &Applying { file, dry_run });
    screen.show(&applied.with_context(|| path.display().to_string())?, |applied| in_words(applied, dry_run))
}

pub(super) fn in_words(Applied { vo, version, changes }: &Applied, dry_run: bool) -> String {
    let count = if changes.len() == 1 { "1 change".into() } else { format!("{} changes", changes.len()) };
    let rows =
        table(&["group", "change"], changes.iter().map(|one| vec![one.group.clone(), one.change.clone()]));
    match (changes.is_empty(), dry_run) {
        (true, _) => format!("Nothing to change: the VO {vo} has all that already."),
        (_, true) => format!("{rows}\n\n`intertie vo apply` would make {count} to the VO {vo}."),
        _ => format!("{rows}\n\nMade {count}. The VO {vo} is now at version {version}."),
    }
}
