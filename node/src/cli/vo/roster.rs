//! `intertie vo member import`, which reads a list of people as a spreadsheet has saved it.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::StringRecord;
use intertie_api_types::vos::{Amendment, Batch, ChangeView};

use super::file::{in_words, read_text};
use crate::cli::client::Client;
use crate::config::UserAt;
use crate::screen::Screen;

/// The headings that each column may have.
const USER: &[&str] = &["user", "username", "user name", "user_name", "login"];
const OTHERS: [&str; 3] = ["site", "group", "role"];

fn cell(row: &StringRecord, column: Option<usize>) -> &str {
    column
        .and_then(|column| row.get(column))
        .unwrap_or_default()
        .trim_matches(|one: char| one.is_whitespace() || one == '\u{feff}')
}

fn columns<'a>(row: &'a StringRecord, headings: &'a [&str]) -> impl Iterator<Item = usize> {
    (0..row.len()).filter(|column| {
        headings.iter().any(|heading| cell(row, Some(*column)).eq_ignore_ascii_case(heading))
    })
}

/// Returns the rows from the headings on. Spreadsheets part cells by a comma, a semicolon or a tab, as their language has it.
fn rows_of(text: &str) -> Result<Vec<StringRecord>> {
    let read = |delimiter| {
        let mut reader = csv::ReaderBuilder::new();
        let reader =
            reader.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
        let rows = reader.into_records().map_while(Result::ok);
        rows.skip_while(|row| columns(row, USER).next().is_none()).collect::<Vec<_>>()
    };
    let widest =
        [b'\t', b';', b','].map(read).into_iter().max_by_key(|rows| rows.first().map(StringRecord::len));
    widest.filter(|rows| !rows.is_empty()).context("no column has the heading `user`; save the sheet as CSV, with the headings user, and if you like site, group and role")
}

/// A group in the sheet is a whole path, or else lies beneath `top`.
fn group_in(top: &str, typed: &str) -> String {
    let first = |path: &str| {
        path.trim_start_matches('/').split(['/', '@']).next().unwrap_or_default().to_ascii_lowercase()
    };
    match typed.trim_start_matches('/').split_once('/') {
        _ if first(typed) != first(top) && typed.starts_with('/') => typed.into(),
        _ if first(typed) != first(top) => format!("{top}/{typed}"),
        // The label in `top` may tell the VO from another of its name.
        rest => format!(
            "{}/{}",
            top.trim_start_matches('/').split('/').next().unwrap_or(top),
            rest.map_or("", |rest| rest.1)
        ),
    }
}

fn amendments(text: &str, top: &str) -> Result<Vec<Amendment>> {
    let rows = rows_of(text)?;
    let only = |headings: &[&str]| {
        let found: Vec<_> = columns(&rows[0], headings).collect();
        ensure!(found.len() < 2, "several columns have the heading `{}`; rename all but one", headings[0]);
        Ok(found.first().copied())
    };
    let (user, [site, group, role]) = (only(USER)?, OTHERS.map(|heading| only(&[heading])));
    let (site, group, role) = (site?, group?, role?);
    let read = |row: &StringRecord| {
        let [user, site, group, role] = [user, site, group, role].map(|column| cell(row, column));
        ensure!(!user.is_empty(), "it names no user");
        ensure!(
            !user.contains(char::REPLACEMENT_CHARACTER),
            "the user's name is not UTF-8; save the sheet as \"CSV UTF-8\""
        );
        ensure!(
            !user.contains(char::is_control),
            "the user's cell has several lines, or a quote is not closed"
        );
        ensure!(
            site.is_empty() || !user.contains('@') || user.contains('#'),
            "both {user} and the column `site` name a site; leave one out"
        );
        let person = if site.is_empty() { user.to_owned() } else { format!("{user}@{site}") };
        person.parse::<UserAt>().map_err(|error| anyhow!("{error}"))?;
        match role.to_ascii_lowercase().as_str() {
            "" | "member" => Ok((group_in(top, group), false, person)),
            "manager" => Ok((group_in(top, group), true, person)),
            _ => bail!("{role:?} is no role: write member or manager"),
        }
    };
    let mut people = BTreeSet::new();
    for row in rows[1..].iter().filter(|row| (0..row.len()).any(|column| !cell(row, Some(column)).is_empty()))
    {
        // The reader's own count of lines is wrong after an empty line, or where lines end in a carriage return alone.
        let start = row.position().map_or(0, |position| position.byte() as usize);
        let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
        let line = || text[..start].replace("\r\n", "\n").matches(['\r', '\n']).count() + 1;
        people.insert(read(row).with_context(|| format!("line {}", line()))?);
    }
    ensure!(!people.is_empty(), "it has headings, but names nobody");
    let amendment = |(group, is_manager, person)| Amendment {
        group,
        change: if is_manager { ChangeView::AddManager(person) } else { ChangeView::AddMember(person) },
    };
    Ok(people.into_iter().map(amendment).collect())
}

pub(super) fn import(client: &Client, screen: Screen, group: &str, path: &Path) -> Result<()> {
    let amendments =
        amendments(&read_text(path)?, group.trim()).with_context(|| path.display().to_string())?;
    screen.show(&client.post(&["amendment-batches"], &Batch { amendments })?, |applied| {
        in_words(applied, false)
    })
}
