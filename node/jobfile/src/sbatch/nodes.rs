//! The numbers of nodes that `--nodes` allows.

use intertie_protocol::Pool;
use intertie_slurm_syntax::indices;

use super::amounts::count;

/// The allowed numbers of nodes, in rising order. There is at least one.
pub(super) struct Counts(Vec<u32>);

impl Counts {
    /// Reads a count, a range such as `2-4`, or a list such as `1,2,4` or `1-15:4`.
    pub(super) fn read(text: &str) -> Result<Self, String> {
        let number = |text: &str| match text.strip_suffix(['k', 'K']) {
            Some(thousands) => count(thousands).map(|number| number << 10),
            None => count(text),
        };
        let all = if text.contains([',', ':']) {
            indices::read(text).unwrap_or_default()
        } else {
            let (least, most) = text.split_once('-').unwrap_or((text, text));
            let (least, most) = (number(least)?, number(most)?.min(Pool::MOST_NODES.into()));
            (least..=most).map(|nodes| nodes as u32).collect()
        };
        match all.first() {
            Some(1..=Pool::MOST_NODES) => Ok(Self(all)),
            _ => {
                Err("write a count up to 100000, a rising range such as 2-4, or a list such as 1,2,4".into())
            }
        }
    }

    pub(super) fn exactly(nodes: u32) -> Self {
        Self(vec![nodes])
    }

    pub(super) fn at_least(nodes: u32) -> Self {
        Self((nodes..=nodes.max(Pool::MOST_NODES)).collect())
    }

    pub(super) fn least(&self) -> u64 {
        self.0[0].into()
    }

    pub(super) fn most(&self) -> u64 {
        self.0[self.0.len() - 1].into()
    }

    pub(super) fn has_gaps(&self) -> bool {
        self.most() - self.least() >= self.0.len() as u64
    }

    /// The allowed numbers from `least` to `most`.
    pub(super) fn within(&self, least: u64, most: u64) -> impl Iterator<Item = u64> {
        self.0.iter().map(|nodes| u64::from(*nodes)).filter(move |nodes| (least..=most).contains(nodes))
    }

    /// A job names a range of nodes, and may keep to the numbers in it that divide its CPUs. This finds the
    /// widest such range from `least` that has only allowed numbers. It gives the end, and whether they must divide.
    pub(super) fn widest(&self, least: u64, most: u64, cpus: u64) -> (u64, bool) {
        let is_allowed = |nodes: &u64| self.0.binary_search(&(*nodes as u32)).is_ok();
        let range = least..=most.min(Pool::MOST_NODES.into());
        let plain = range.clone().take_while(is_allowed).last().unwrap_or(least);
        let dividing = range.filter(|nodes| cpus.is_multiple_of(*nodes)).take_while(is_allowed).last();
        match dividing {
            Some(end) if end > plain && cpus.is_multiple_of(least) => (end, true),
            _ => (plain, false),
        }
    }
}

/// How many nodes a list such as `n[1-4],m7` names. A list that is kept in a file gives no answer.
pub(super) fn in_list(list: &str) -> Option<u32> {
    let (mut sum, mut names, mut rest) = (0u64, 1u64, list.trim_matches(','));
    if rest.is_empty() || rest.contains(['/', '{']) {
        return None;
    }
    while let Some(at) = rest.find(['[', ',']) {
        if let Some(inner) = rest[at..].strip_prefix('[') {
            let (numbers, more) = inner.split_once(']')?;
            (names, rest) = (names.checked_mul(indices::Indices::parse(numbers).ok()?.count())?, more);
        } else {
            (sum, names, rest) = (sum.checked_add(names)?, 1, &rest[at + 1..]);
        }
    }
    u32::try_from(sum.checked_add(names)?).ok().filter(|nodes| *nodes <= Pool::MOST_NODES)
}
