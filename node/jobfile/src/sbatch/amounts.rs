//! Counts and sizes, as the values of sbatch's options write them.

use intertie_protocol::{ParseError, Size};
use intertie_slurm_syntax::text::quoted;

/// The largest count that is accepted. It keeps every product of two counts far from overflowing.
pub(super) const LARGEST_COUNT: u64 = 1 << 24;

pub(super) fn whole(text: &str) -> Result<u64, String> {
    let number = text.trim().parse().ok().filter(|number| *number <= LARGEST_COUNT);
    number.ok_or_else(|| format!("{} is no whole number up to {LARGEST_COUNT}", quoted(text)))
}

pub(super) fn count(text: &str) -> Result<u64, String> {
    whole(text).and_then(|number| if number == 0 { Err("it must be at least 1".into()) } else { Ok(number) })
}

/// Gives bytes, rounded up to whole mebibytes as in Slurm.
pub(super) fn memory(text: &str) -> Result<u64, ParseError> {
    text.parse().map(|Size(bytes)| bytes.next_multiple_of(1 << 20))
}

/// The least number of sockets, cores or threads, which may be written as a range. A `*` allows any number.
pub(super) fn least(text: &str) -> Result<Option<u64>, String> {
    match text {
        "" | "*" => Ok(None),
        _ => count(text.split('-').next().unwrap_or(text)).map(Some),
    }
}
