//! The variables that `--export` gives a job.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use intertie_slurm_syntax::export::Export;

use super::component::ComponentOptions;
use super::notes::Notes;
use crate::{Way, text};

pub(super) fn read(
    given: &ComponentOptions,
    environment: &[(OsString, OsString)],
    notes: &mut Notes,
) -> Export {
    let Some(list) = given.text("export") else {
        return Export { all: true, is_explicit: false, named: Vec::new() };
    };
    let (items, mut named) = (items(list), BTreeMap::new());
    let own: BTreeMap<_, _> =
        environment.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())).collect();
    let all_at = items.iter().rposition(|item| item.eq_ignore_ascii_case("all"));
    for (at, item) in items.iter().enumerate() {
        if ["all", "none", "nil"].iter().any(|word| item.eq_ignore_ascii_case(word)) {
            continue;
        }
        let (name, written) = item.split_once('=').map_or((*item, None), |(name, value)| (name, Some(value)));
        let (name, written) = (text::encode(name), written.map(text::encode));
        let inherited = own.get(&name[..]).map(|value| value.to_vec());
        // sbatch goes through the list in order, so an ALL overrides the values that are written before it.
        let value = if Some(at) < all_at { inherited.or(written) } else { written.or(inherited) };
        named.extend(value.filter(|_| !name.is_empty()).map(|value| (name, value)));
    }
    if all_at.is_some() {
        let text = "--export=ALL sends nothing with a portable job, because variables may hold secrets; name each variable";
        notes.warn(given.place("export"), &[Way::Portable], text);
    }
    Export { all: all_at.is_some(), is_explicit: true, named: named.into_iter().collect() }
}

/// A comma within quotes does not end an item. Only quotes around a whole item are removed, as in sbatch.
fn items(list: &str) -> Vec<&str> {
    let (mut in_single, mut in_double) = (false, false);
    let items = list.split(|c| {
        in_single ^= c == '\'';
        in_double ^= c == '"';
        c == ',' && !in_single && !in_double
    });
    items
        .map(|item| {
            ['\'', '"']
                .into_iter()
                .find_map(|quote| item.strip_prefix(quote)?.strip_suffix(quote))
                .unwrap_or(item)
        })
        .collect()
}
