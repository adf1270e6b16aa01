//! JSDL's range values, as sets of whole numbers. A value is the union of its parts.

use super::Reading;
use super::xml::Node;
use crate::{Fault, fault};

const MOST_PARTS: usize = 64;

/// A set of numbers, as closed intervals that rise and do not touch.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Set(pub(super) Vec<(u64, u64)>);

impl Default for Set {
    fn default() -> Self {
        Self::between(0, u64::MAX)
    }
}

impl Set {
    pub(super) fn between(least: u64, most: u64) -> Self {
        Self::union(vec![(least, most)])
    }

    fn union(mut parts: Vec<(u64, u64)>) -> Self {
        parts.retain(|(low, high)| low <= high);
        parts.sort_unstable();
        parts.dedup_by(|next, kept| {
            (next.0 <= kept.1.saturating_add(1)).then(|| kept.1 = kept.1.max(next.1)).is_some()
        });
        Self(parts)
    }

    pub(super) fn is_open(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn has(&self, number: u64) -> bool {
        self.0.iter().any(|(low, high)| (*low..=*high).contains(&number))
    }

    pub(super) fn and(&self, other: &Self) -> Self {
        let overlaps = |one: &(u64, u64)| {
            other.0.iter().map(|two| (one.0.max(two.0), one.1.min(two.1))).collect::<Vec<_>>()
        };
        Self::union(self.0.iter().flat_map(overlaps).collect())
    }

    /// Returns the numbers that are in this set when multiplied by `factor`.
    pub(super) fn over(&self, factor: u64) -> Self {
        let part = |(low, high): &(u64, u64)| {
            (low.div_ceil(factor), if *high == u64::MAX { *high } else { high / factor })
        };
        Self::union(self.0.iter().map(part).collect())
    }

    pub(super) fn members(&self) -> impl Iterator<Item = u64> + use<> {
        self.0.clone().into_iter().flat_map(|(low, high)| low..=high)
    }

    /// Returns the numbers that are in this set when `less` is added to them.
    pub(super) fn less(&self, less: u64) -> Self {
        let part = |(low, high): &(u64, u64)| Some((low.saturating_sub(less), high.checked_sub(less)?));
        if self.is_open() { self.clone() } else { Self::union(self.0.iter().filter_map(part).collect()) }
    }

    /// Returns how many bytes to ask for: the least that the set names, unless no job could live in that. Returns
    /// `None` if any amount will do.
    pub(super) fn amount(&self) -> Option<u64> {
        let ends = || self.0.iter().flat_map(|(low, high)| [*low, *high]);
        ends().find(|end| *end >= 1 << 20).or(ends().next_back()).filter(|end| (1..u64::MAX).contains(end))
    }

    /// Returns how many seconds to ask for, which is the set's upper bound. Without an upper bound it is the lower
    /// bound, but at least an hour.
    pub(super) fn longest(&self) -> Option<u64> {
        self.0
            .last()
            .filter(|_| !self.is_open())
            .map(|(low, high)| if *high == u64::MAX { *low.max(&3600) } else { *high })
    }
}

impl Reading<'_> {
    /// The value of `parent`'s child of this name, in units of `unit`. With no such child, every number.
    pub(super) fn range<'a>(&mut self, parent: Node<'a>, name: &'a str, unit: f64) -> Result<Set, Fault> {
        let Some(node) = parent.only(name)? else { return Ok(Set::default()) };
        let value = |bound: Node| bound.number(bound.text()).map(|number| number / unit);
        let from = |bound: Node| {
            value(bound)
                .map(|low| if bound.is_set("exclusiveBound") { low.floor() + 1.0 } else { low.ceil() })
        };
        let to = |bound: Node| {
            value(bound)
                .map(|high| if bound.is_set("exclusiveBound") { high.ceil() - 1.0 } else { high.floor() })
        };
        let mut parts = Vec::new();
        if let Some(part) = node.children().find(|part| part.is_foreign()) {
            self.refuse(part, "it is in a namespace that is not JSDL's; mend its prefix");
        }
        for part in node.children().filter(|part| !part.is_foreign()) {
            parts.push(match part.name() {
                _ if parts.len() == MOST_PARTS => {
                    return fault(part.line(), "a range value has at most 64 parts");
                }
                "LowerBoundedRange" => (from(part)?, f64::INFINITY),
                "UpperBoundedRange" => (0.0, to(part)?),
                "Exact" => {
                    let (exact, near) =
                        (value(part)?, part.number(part.attribute("epsilon").unwrap_or("0"))? / unit);
                    ((exact - near).ceil(), (exact + near).floor())
                }
                "Range" => match (part.only("LowerBound")?, part.only("UpperBound")?) {
                    (Some(low), Some(high)) => (from(low)?, to(high)?),
                    _ => return fault(part.line(), "<Range> needs a <LowerBound> and an <UpperBound>"),
                },
                other => {
                    return fault(
                        part.line(),
                        format!(
                            "<{other}> is no part of a range: write <Exact>, <Range>, \
                     <LowerBoundedRange> or <UpperBoundedRange>"
                        ),
                    );
                }
            });
        }
        if parts.is_empty() && node.text().is_empty() {
            return Ok(Set::default());
        } else if parts.is_empty() {
            self.warn(node, "holds a bare number, which is read as <Exact>");
            parts.push((value(node)?.ceil(), value(node)?.floor()));
        }
        let set = Set::union(
            parts
                .into_iter()
                .filter(|(_, high)| *high >= 0.0)
                .map(|(low, high)| (low as u64, high as u64))
                .collect(),
        );
        if set.is_open()
            && node.all("LowerBoundedRange").next().is_some()
            && node.all("UpperBoundedRange").next().is_some()
        {
            self.warn(node, "matches every number, since a lower and an upper bounded range are alternatives; for both at once write <Range>");
        } else if set.0.is_empty() {
            self.refuse(node, "it matches no whole number");
            return Ok(Set::default());
        }
        Ok(set)
    }
}
