//! What reaches the terminal. Text from users and peers passes through [`plain`], so it cannot steer it.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use comfy_table::{Table, presets};
pub use intertie_api_types::plain;
use intertie_api_types::site::{ErrorBody, Problem};
use serde::Serialize;

#[derive(Clone, Copy)]
pub struct Screen {
    pub json: bool,
}

impl Screen {
    /// Prints the value as JSON, or as `render` words it.
    pub fn show<T: Serialize>(self, value: &T, render: impl FnOnce(&T) -> String) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string_pretty(value)? } else { render(value) };
        if !text.is_empty() {
            writeln!(io::stdout(), "{text}")?;
        }
        Ok(())
    }
}

/// Progress, on standard error.
pub fn tell(text: &str) {
    writeln!(io::stderr(), "{}", plain(text)).ok();
}

pub(crate) fn complain(error: &anyhow::Error) {
    format!("error: {error:#}").lines().for_each(tell);
}

/// Reports the error that ends a command.
pub fn fail(error: &anyhow::Error, screen: Screen) -> ExitCode {
    if !reader_has_left(error) {
        complain(error);
        let other = || Problem { code: "failed".into(), message: format!("{error:#}"), refusals: vec![] };
        let body = ErrorBody { error: error.downcast_ref().cloned().unwrap_or_else(other) };
        screen.show(&body, |_| String::new()).ok();
    }
    ExitCode::FAILURE
}

/// As with `intertie jobs | head`, which deserves no message.
pub(crate) fn reader_has_left(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn align(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    table.trim_fmt()
}

/// Aligned columns under headings, which are bold on a terminal.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let text =
        align([headings.iter().map(|heading| heading.to_uppercase()).collect()].into_iter().chain(rows));
    match text.split_once('\n') {
        Some((headings, rows)) if io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none() => {
            format!("\x1b[1m{headings}\x1b[0m\n{rows}")
        }
        _ => text,
    }
}

/// A line for each label that has a value.
pub fn fields<'a>(pairs: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    align(pairs.into_iter().filter_map(|(label, value)| Some(vec![label.to_owned(), value?])))
}

/// The number of columns, if standard output is a terminal.
pub(crate) fn terminal_width() -> Option<usize> {
    console::Term::stdout().size_checked().map(|(_, columns)| columns.into())
}

pub fn short(id: &str) -> String {
    id.chars().take(12).collect()
}

/// As much of a command or a reason as a listing shows.
pub(crate) fn clipped(text: &str) -> String {
    text.char_indices().nth(80).map_or_else(|| text.into(), |(end, _)| format!("{}...", &text[..end]))
}

pub(crate) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// A time from the API, without its fraction of a second.
pub(crate) fn when(time: &str) -> String {
    time.split_once('.').map_or_else(|| time.into(), |(seconds, _)| format!("{seconds}Z"))
}

/// Passes a job's output on byte for byte, except that a terminal gets no control characters but for layout.
pub(crate) struct Relay<W> {
    to: W,
    terminal: bool,
    last: u8,
}

impl<W: Write + IsTerminal> Relay<W> {
    pub(crate) fn new(to: W) -> Self {
        Self { terminal: to.is_terminal(), to, last: 0 }
    }
}

impl<W: Write> Write for Relay<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.terminal {
            return self.to.write(bytes);
        }
        let mut shown = Vec::with_capacity(bytes.len());
        for &byte in bytes {
            match (std::mem::replace(&mut self.last, byte), byte) {
                (_, b'\t' | b'\n' | b'\r') => shown.push(byte),
                (_, ..0x20 | 0x7f) => shown.extend([b'^', byte ^ 0x40]),
                // U+0080 to U+009F are controls too; this makes them U+00BF, an inverted question mark.
                (0xc2, 0x80..0xa0) => shown.push(0xbf),
                _ => shown.push(byte),
            }
        }
        self.to.write_all(&shown).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_gets_text_but_no_escape_sequences() {
        let mut relay = Relay { to: Vec::new(), terminal: true, last: 0 };
        "é\t\x1b]0;x\x07\u{9b}\n".bytes().for_each(|byte| relay.write_all(&[byte]).unwrap());
        assert_eq!(String::from_utf8(relay.to).unwrap(), "é\t^[]0;x^G¿\n");
    }
}
