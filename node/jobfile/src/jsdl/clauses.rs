//! The smallest nodes and CPUs that satisfy a tree of resource clauses. A clause's totals are over all beneath it.

use std::collections::{BTreeMap, BTreeSet};

use intertie_api_types::component::{Component, Model};
use intertie_protocol::Pool;

use super::range::Set;

/// This many of the smallest layouts are tried for each clause that lies beneath another.
const MOST_LAYOUTS: usize = 64;
const MOST_SUMS: usize = 512;
const LARGEST_NODE: u64 = Pool::LARGEST_NODE.cpus;

/// What holds on each node, and over all of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Bounds {
    pub(super) each: Set,
    pub(super) total: Set,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Clause {
    pub(super) line: usize,
    pub(super) nodes: Set,
    pub(super) cpus: Bounds,
    pub(super) memory: Bounds,
    pub(super) gpus: Bounds,
    /// The CPUs of one process.
    pub(super) grain: Option<u64>,
    pub(super) model: Option<Model>,
    pub(super) children: Vec<Clause>,
}

/// A clause with its parts, or with a line and why it has none.
pub(super) type Solved = (Clause, Result<Vec<Component>, (usize, String)>);

/// Layouts by their total CPUs and nodes. Each layout lists the CPUs and nodes of every clause without children.
type Layouts = BTreeMap<(u64, u64), Vec<(u64, u64)>>;

impl Bounds {
    fn on(&self, nodes: u64) -> Set {
        self.each.and(&self.total.over(nodes))
    }

    fn is_open(&self) -> bool {
        self.each.is_open() && self.total.is_open()
    }

    /// Returns the amount on each node and the amount in all, of which a part names at most one.
    fn amounts(&self, nodes: u64, pick: fn(&Set) -> Option<u64>) -> (Option<u64>, Option<u64>) {
        if self.each.is_open() { (None, pick(&self.total)) } else { (pick(&self.on(nodes)), None) }
    }
}

fn fewest(set: &Set) -> Option<u64> {
    set.members().next().filter(|_| !set.is_open())
}

impl Clause {
    pub(super) fn solve(&self) -> Result<Vec<Component>, (usize, String)> {
        let (_, chosen) = self.layouts(1)?.pop_first().expect("there is one, or an error");
        let mut parts = Vec::new();
        self.parts(&mut chosen.into_iter(), &mut parts)?;
        if let ([part], true) = (&mut parts[..], self.children.is_empty()) {
            self.widen(part);
        }
        Ok(parts)
    }

    /// Returns the numbers of CPUs that each node may have if there are this many nodes.
    fn cpus_on(&self, nodes: u64) -> impl Iterator<Item = u64> {
        let (grain, is_possible) = (self.grain.unwrap_or(1), |bounds: &Bounds| {
            bounds.each.is_open() || !bounds.on(nodes).0.is_empty()
        });
        let tasks = self.cpus.on(nodes).and(&Set::between(1, LARGEST_NODE)).over(grain).members();
        let is_possible = self.nodes.has(nodes) && is_possible(&self.memory) && is_possible(&self.gpus);
        tasks.take(if is_possible { usize::MAX } else { 0 }).map(move |tasks| tasks * grain)
    }

    /// Returns the `wanted` smallest layouts of a clause without children.
    fn smallest(&self, wanted: usize) -> Layouts {
        let (mut best, least) = (BTreeSet::new(), self.cpus.total.members().next().unwrap_or(0));
        let most = self.cpus.total.0.last().map_or(0, |(_, most)| *most).min(Pool::MOST_NODES.into());
        for nodes in self.nodes.and(&Set::between(1, most)).members() {
            if best.len() == wanted && best.last().is_some_and(|(cpus, _)| *cpus <= least.max(nodes)) {
                break;
            }
            best.extend(self.cpus_on(nodes).take(wanted).map(|each| (each * nodes, nodes)));
            while best.len() > wanted && best.pop_last().is_some() {}
        }
        best.into_iter().map(|layout| (layout, vec![layout])).collect()
    }

    fn combined(&self, wanted: usize) -> Result<Layouts, (usize, String)> {
        let is_free = self.cpus.total.is_open() && self.nodes.is_open() && wanted == 1;
        let each = self.children.iter().map(|child| child.layouts(if is_free { 1 } else { MOST_LAYOUTS }));
        let each = each.collect::<Result<Vec<_>, _>>()?;
        let mut found = Layouts::from([((0, 0), vec![])]);
        for own in &each {
            let mut sums = BTreeMap::new();
            for (one, other) in found.iter().flat_map(|one| own.iter().map(move |other| (one, other))) {
                sums.entry((one.0.0 + other.0.0, one.0.1 + other.0.1)).or_insert((one.1, other.1));
            }
            found = sums
                .into_iter()
                .take(MOST_SUMS)
                .map(|(sum, (one, other))| (sum, [&one[..], other].concat()))
                .collect();
        }
        // A total far above those sums is met by giving the other clauses their smallest layouts, and one clause the rest.
        let least: Vec<_> = each.iter().filter_map(Layouts::first_key_value).collect();
        let all = least.iter().fold((0, 0), |sum, (own, _)| (sum.0 + own.0, sum.1 + own.1));
        for (index, child) in
            self.children.iter().enumerate().rev().filter(|(_, child)| child.children.is_empty())
        {
            let others = (all.0 - least[index].0.0, all.1 - least[index].0.1);
            let cpus =
                Bounds { total: child.cpus.total.and(&self.cpus.total.less(others.0)), ..child.cpus.clone() };
            let rest = Self { cpus, nodes: child.nodes.and(&self.nodes.less(others.1)), ..child.clone() };
            if let Some((own, layout)) = rest.smallest(1).pop_first() {
                let chosen = least
                    .iter()
                    .enumerate()
                    .flat_map(|(other, (_, usual))| if other == index { &layout } else { *usual });
                found.entry((others.0 + own.0, others.1 + own.1)).or_insert(chosen.copied().collect());
            }
        }
        Ok(found
            .into_iter()
            .filter(|((cpus, nodes), _)| self.cpus.total.has(*cpus) && self.nodes.has(*nodes))
            .take(wanted)
            .collect())
    }

    fn layouts(&self, wanted: usize) -> Result<Layouts, (usize, String)> {
        let found = if self.children.is_empty() { self.smallest(wanted) } else { self.combined(wanted)? };
        let named = [
            (&self.nodes, "TotalResourceCount"),
            (&self.cpus.each, "IndividualCPUCount"),
            (&self.cpus.total, "TotalCPUCount"),
            (&self.memory.each, "IndividualPhysicalMemory"),
            (&self.memory.total, "TotalPhysicalMemory"),
            (&self.gpus.each, "IndividualGPUCount"),
            (&self.gpus.total, "TotalGPUCount"),
        ];
        let names = || {
            named
                .iter()
                .filter(|(set, _)| !set.is_open())
                .map(|(_, name)| *name)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let with = if !self.children.is_empty() {
            " with the clauses beneath, of those tried; give each its own TotalCPUCount"
        } else if self.grain.is_some() {
            " with the processes"
        } else {
            ""
        };
        let why = || {
            (
                self.line,
                format!("{} cannot be honoured: no layout on alike nodes satisfies that{with}", names()),
            )
        };
        Some(found).filter(|found| !found.is_empty()).ok_or_else(why)
    }

    fn parts(
        &self,
        chosen: &mut impl Iterator<Item = (u64, u64)>,
        parts: &mut Vec<Component>,
    ) -> Result<(), (usize, String)> {
        if self.children.is_empty() {
            let (cpus, nodes) = chosen.next().expect("each such clause has a layout");
            let ((node_memory_bytes, memory_bytes), (node_gpus, gpus)) =
                (self.memory.amounts(nodes, Set::amount), self.gpus.amounts(nodes, fewest));
            parts.push(Component {
                cpus: (!self.cpus.is_open() || cpus > nodes).then_some(cpus),
                cpus_per_task: self.grain,
                nodes: (!self.nodes.is_open() || nodes > 1).then_some(nodes as u32),
                model: self.model,
                memory_bytes,
                node_memory_bytes,
                gpus,
                node_gpus,
                ..Component::default()
            });
            return Ok(());
        }
        let first = parts.len();
        self.children.iter().try_for_each(|child| child.parts(chosen, parts))?;
        let unmet =
            |name| (self.line, format!("{name} cannot be honoured: the clauses beneath do not add up to it"));
        share(&mut parts[first..], &self.memory.total, Component::total_memory, |part| {
            &mut part.memory_bytes
        })
        .ok_or_else(|| unmet("TotalPhysicalMemory"))?;
        share(&mut parts[first..], &self.gpus.total, Component::total_gpus, |part| &mut part.gpus)
            .ok_or_else(|| unmet("TotalGPUCount"))
    }

    /// Lets a pool with smaller nodes use more nodes, as far as every even split of the CPUs is allowed.
    fn widen(&self, part: &mut Component) {
        let (cpus, least) = (part.all_cpus(), u64::from(part.least_nodes()));
        let is_tied = |bounds: &Bounds| !bounds.each.is_open() && !bounds.total.is_open();
        let splits = (least..=cpus.min(Pool::MOST_NODES.into())).filter(|nodes| cpus.is_multiple_of(*nodes));
        let is_allowed = |nodes: &u64| {
            self.nodes.has(*nodes)
                && self.cpus.each.has(cpus / nodes)
                && (cpus / nodes).is_multiple_of(self.grain.unwrap_or(1))
        };
        if !is_tied(&self.memory) && !is_tied(&self.gpus) {
            (part.most_nodes, part.even) =
                (splits.take_while(is_allowed).last().map(|nodes| nodes as u32), true);
        }
    }
}

/// Divides what is left of a total among the parts that name no amount, in proportion to their CPUs.
fn share(
    parts: &mut [Component],
    total: &Set,
    named: fn(&Component) -> Option<u64>,
    field: fn(&mut Component) -> &mut Option<u64>,
) -> Option<()> {
    let known = parts.iter().filter_map(named).fold(0, u64::saturating_add);
    let mut silent: Vec<_> = parts.iter_mut().filter(|part| named(part).is_none()).collect();
    if total.is_open() || silent.is_empty() {
        return total.has(known).then_some(());
    }
    let goal = total.and(&Set::between(known, u64::MAX));
    let goal = total.amount().filter(|amount| goal.has(*amount)).or(goal.members().next())?;
    let (mut left, mut cpus) =
        (goal - known, silent.iter().map(|part| u128::from(part.all_cpus())).sum::<u128>());
    for part in &mut silent {
        let own = (u128::from(left) * u128::from(part.all_cpus()) / cpus) as u64;
        (left, cpus, *field(part)) =
            (left - own, cpus - u128::from(part.all_cpus()), Some(own).filter(|own| *own > 0));
    }
    Some(())
}
