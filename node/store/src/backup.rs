//! Writes a store as lines of JSON, and reads such a backup. `docs/guides/recovery.md` gives the format.

use std::io::{BufRead, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use intertie_core::Record;
use intertie_protocol::{Hash, SiteId, Time};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Store, format};

const FORMAT: &str = "intertie-backup/2";
/// The first format of backups, whose lines are records of format 1 as JSON. It is no longer written, but every
/// release must read it.
const FIRST_FORMAT: &str = "intertie-backup/1";
/// The most bytes that are read as one line, which is many times the size of the largest record.
const LONGEST_LINE: u64 = 64 << 20;

/// The first line of a backup. A later version may add fields to it, and is still recognised by `format`.
#[derive(Serialize, Deserialize)]
struct Beginning {
    format: String,
    site: SiteId,
    taken: Time,
}

#[derive(Serialize, Deserialize)]
struct Line {
    /// The letter of the record's kind, for people who look through a backup.
    kind: char,
    /// The record's bytes in base64. They say their own format, as they do in the store.
    record: String,
}

fn encode(record: &Record) -> Result<String> {
    let line = Line { kind: record.key().0.into(), record: BASE64_STANDARD.encode(format::encode(record)) };
    Ok(serde_json::to_string(&line)?)
}

fn decode(line: &str) -> Result<Record> {
    format::decode(&BASE64_STANDARD.decode(serde_json::from_str::<Line>(line)?.record)?)
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct End {
    records: u64,
    sha256: Hash,
}

#[derive(Serialize)]
pub struct Summary {
    pub taken: String,
    pub records: u64,
}

impl Store {
    /// Writes a backup of the store as it is when this call ends. Records that change in the meantime are written
    /// again at the end. Only one backup may run at a time.
    pub fn back_up(&self, site: SiteId, taken: Time, to: &mut impl Write) -> Result<()> {
        let (mut sum, mut lines) = (Sha256::new(), 0);
        let mut line = |text: String| {
            sum.update(&text);
            lines += 1;
            anyhow::Ok(writeln!(to, "{text}")?)
        };
        line(serde_json::to_string(&Beginning { format: FORMAT.into(), site, taken })?)?;
        self.write().changed = Some(Default::default());
        let copied = self.records().try_for_each(|record| line(encode(&record?)?));
        let changed = self.write().changed.take().unwrap_or_default();
        copied?;
        changed.values().try_for_each(|record| line(encode(record)?))?;
        self.sync()?;
        writeln!(
            to,
            "{}",
            serde_json::to_string(&End { records: lines - 1, sha256: Hash(sum.finalize().into()) })?
        )?;
        Ok(to.flush()?)
    }
}

/// Reads a backup and passes each record to `take`. The caller must discard the records if this fails.
pub fn read(
    mut from: impl BufRead,
    site: SiteId,
    mut take: impl FnMut(Record) -> Result<()>,
) -> Result<Summary> {
    let (mut sum, mut records, mut taken, mut is_ended) = (Sha256::new(), 0, None, false);
    let mut decode: fn(&str) -> Result<Record> = decode;
    for number in 1.. {
        let mut line = String::new();
        if from.by_ref().take(LONGEST_LINE).read_line(&mut line).with_context(|| format!("line {number}"))?
            == 0
        {
            break;
        }
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            continue;
        }
        ensure!(!is_ended, "line {number} comes after its end");
        if taken.is_none() {
            let first: Beginning =
                serde_json::from_str(line).context("it does not begin as a backup does")?;
            match first.format.as_str() {
                FORMAT => {}
                FIRST_FORMAT => decode = format::decode_json,
                other => bail!("its format is {other:?}, and this Intertie reads up to {FORMAT}; upgrade it"),
            }
            ensure!(
                first.site == site,
                "it is of the site {}, and the keys here are of {}",
                first.site.short(),
                site.short()
            );
            taken = Some(first.taken);
        } else if let Ok(end) = serde_json::from_str::<End>(line) {
            let is_whole = (end.records, end.sha256) == (records, Hash(sum.clone().finalize().into()));
            ensure!(is_whole, "its content differs from its checksum");
            is_ended = true;
        } else {
            take(decode(line).with_context(|| format!("line {number} is damaged or cut short"))?)?;
            records += 1;
        }
        sum.update(line);
    }
    let Some(taken) = taken.filter(|_| is_ended) else {
        bail!("it lacks its last line, so it was cut short")
    };
    Ok(Summary { taken: taken.to_string(), records })
}
