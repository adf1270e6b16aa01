//! The environment modules that a site shares with portable jobs.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::Name;

/// The modules of one pool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Modules {
    pub pool: Name,
    /// All that `module load` takes there, such as `gcc/12.2` and `gcc`.
    pub names: Vec<String>,
}

impl Modules {
    /// The most that one job loads.
    pub const MOST_LOADED: usize = 256;
    /// The most bytes that the lists of all a site's pools have together.
    pub const LARGEST: usize = 256 << 10;

    pub fn is_name(text: &str) -> bool {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-+@~".contains(&byte);
        text.len() <= 255
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(is_plain)
    }

    /// The first of the `wanted` modules that a pool does not share, by the lists of its site.
    pub fn first_lacking<'a>(lists: &[Self], pool: &Name, wanted: &'a [String]) -> Option<&'a String> {
        let list = lists.iter().find(|list| list.pool == *pool);
        wanted.iter().find(|name| list.is_none_or(|list| list.names.binary_search(name).is_err()))
    }

    pub fn new(pool: Name, names: BTreeSet<String>) -> Self {
        Self { pool, names: names.into_iter().collect() }
    }

    pub fn are_sound(lists: &[Self]) -> bool {
        let is_sound =
            |list: &Self| list.names.is_sorted() && list.names.iter().all(|name| Self::is_name(name));
        lists.iter().all(is_sound) && crate::codec::encode(&lists).len() <= Self::LARGEST
    }
}
