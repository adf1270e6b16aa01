//! Slurm's `--constraint`, as the sets of attributes of which a pool must have one.

use intertie_protocol::Name;

use crate::features::attribute;
use crate::text::quoted;

const MOST_SETS: usize = 64;
const DEEPEST: usize = 8;

pub type Sets = Vec<Vec<Name>>;

/// Combines two conditions into a condition that requires both. An empty list of sets requires nothing.
pub fn both(one: &Sets, other: &Sets) -> Sets {
    if one.is_empty() || other.is_empty() {
        return [one.clone(), other.clone()].concat();
    }
    one.iter()
        .flat_map(|left| other.iter().map(move |right| [left.clone(), right.clone()].concat()))
        .collect()
}

/// Reads a constraint. A pool's nodes are alike, so a feature with a count such as `*2` is required of all nodes.
pub fn read(text: &str) -> Result<Sets, String> {
    let compact: String = text.split_whitespace().collect();
    if compact.is_empty() {
        return Ok(vec![]);
    }
    let mut rest = compact.as_str();
    let sets = Some(text)
        .filter(|text| text.len() <= 1024)
        .and_then(|_| expression(&mut rest, 0))
        .filter(|_| rest.is_empty());
    sets.ok_or_else(|| {
        format!(
            "{} is no constraint: write it like nvme, a&b or (a|b)&c, with at most {MOST_SETS} alternatives",
            quoted(text)
        )
    })
}

/// Reads terms and the operators between them from left to right, as Slurm does.
fn expression(rest: &mut &str, depth: usize) -> Option<Sets> {
    let mut sets = term(rest, depth)?;
    while let Some(more) = rest.strip_prefix(['&', ',', '|']) {
        let is_either = std::mem::replace(rest, more).starts_with('|');
        let next = term(rest, depth)?;
        sets = Some(if is_either { [sets, next].concat() } else { both(&sets, &next) })
            .filter(|sets| sets.len() <= MOST_SETS)?;
    }
    Some(sets)
}

fn term(rest: &mut &str, depth: usize) -> Option<Sets> {
    let sets = if let Some(inner) = rest.strip_prefix(['(', '[']).filter(|_| depth < DEEPEST) {
        *rest = inner;
        let sets = expression(rest, depth + 1)?;
        *rest = rest.strip_prefix([')', ']'])?;
        sets
    } else {
        let (feature, more) =
            rest.split_at(rest.find(['&', ',', '|', '*', '(', ')', '[', ']']).unwrap_or(rest.len()));
        *rest = more;
        vec![vec![attribute(feature)?]]
    };
    *rest =
        rest.strip_prefix('*').map_or(rest, |count| count.trim_start_matches(|c: char| c.is_ascii_digit()));
    Some(sets)
}
