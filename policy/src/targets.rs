//! The allowance that each home site should have of each quota. Getting there safely is a matter for `allowances`.

use intertie_protocol::{Allowance, Charter, Group, Line, Measure, Quota, Signed, Tally, Time};

use crate::needs::{Movable, add_demand};
use crate::quotas::Quotas;

/// What the keeper knows of one holder.
pub(crate) struct Known<'a> {
    /// Whether it vouches, and has a lease.
    pub(crate) is_entitled: bool,
    /// What it uses of each group, if it can be reached and has said so.
    pub(crate) used: Option<Vec<Tally>>,
    /// Its waiting jobs. A site of the first release does not list them.
    pub(crate) lines: Option<&'a [Line]>,
}

/// For each holder of one group, its cap and its part without borrowing.
#[derive(Clone, Default)]
pub(crate) struct Targets {
    pub(crate) caps: Vec<Tally>,
    pub(crate) nominals: Vec<Tally>,
}

/// Splits `whole` in proportion to the weights, so that the parts sum to it. If all weights are zero, so are all parts.
fn split(whole: u64, weights: &[u64]) -> Vec<u64> {
    if whole == u64::MAX {
        return weights.iter().map(|weight| if *weight > 0 { u64::MAX } else { 0 }).collect();
    }
    let (mut left, mut total) =
        (u128::from(whole), weights.iter().map(|weight| u128::from(*weight)).sum::<u128>());
    let part = |weight: &u64| {
        let part = (left * u128::from(*weight)).div_ceil(total.max(1));
        (left, total) = (left - part, total - u128::from(*weight));
        part as u64
    };
    weights.iter().map(part).collect()
}

pub(crate) fn sum(parts: impl IntoIterator<Item = u64>) -> u64 {
    parts.into_iter().fold(0, u64::saturating_add)
}

fn column(tallies: &[Tally], measure: Measure) -> Vec<u64> {
    tallies.iter().map(|tally| tally[measure]).collect()
}

fn set_column(tallies: &mut [Tally], measure: Measure, values: Vec<u64>) {
    tallies.iter_mut().zip(values).for_each(|(tally, value)| tally[measure] = value);
}

/// The managers' weights of the holders that are entitled to anything. If those are all zero, the split is even.
fn weights(group: &Group, sites: &[Known]) -> Vec<u64> {
    let pairs = || group.allowances.iter().zip(sites);
    let is_even = pairs().all(|(allowance, site)| !site.is_entitled || allowance.weight == 0);
    pairs()
        .map(
            |(allowance, site)| {
                if site.is_entitled { allowance.weight.max(is_even.into()).into() } else { 0 }
            },
        )
        .collect()
}

/// The children of a group that limit a measure, if they borrow from each other for lack of a quota above them.
pub(crate) fn pool_of(charter: &Charter, parent: usize, children: &[usize], measure: Measure) -> Vec<usize> {
    let quota = |index: &usize| &charter.groups[*index].quota;
    let pool: Vec<_> =
        children.iter().copied().filter(|child| quota(child).nominal()[measure] != u64::MAX).collect();
    let is_pool = quota(&parent).nominal()[measure] == u64::MAX
        && pool.len() > 1
        && pool.iter().any(|child| quota(child).borrows());
    if is_pool { pool } else { vec![] }
}

/// The indices of each group's children.
pub(crate) fn children_of(charter: &Charter) -> Vec<Vec<usize>> {
    let mut children = vec![vec![]; charter.groups.len()];
    for (index, group) in charter.groups.iter().enumerate() {
        if let Some(parent) = Group::lineage(&group.path).nth(1).and_then(|parent| charter.find(parent)) {
            children[parent].push(index);
        }
    }
    children
}

/// One group's quota while its targets are worked out.
struct Division<'a> {
    group: &'a Group,
    /// Zero for a holder whose allowance does not follow its demand.
    weights: Vec<u64>,
    /// The targets of those holders.
    fixed: Targets,
    /// The measures that a site which cannot be reached may use so much of that no other site's allowance could grow.
    is_stuck: [bool; 6],
}

impl<'a> Division<'a> {
    /// Sets aside what belongs to the holders that do not report their demand. One that cannot be reached keeps what it
    /// has, unless the managers have reshaped the quota.
    fn new(
        group: &'a Group,
        index: usize,
        sites: &[Known],
        is_reshaped: bool,
        floor: Tally,
    ) -> (Self, Movable) {
        let (all, count) = (weights(group, sites), group.allowances.len());
        let follows =
            |site: usize| all[site] > 0 && sites[site].used.is_some() && sites[site].lines.is_some();
        let weights: Vec<_> = (0..count).map(|site| if follows(site) { all[site] } else { 0 }).collect();
        let used = |site: usize| sites[site].used.as_ref().map(|used| used[index]);
        let mut fixed = Targets { caps: vec![Tally::ZERO; count], nominals: vec![Tally::ZERO; count] };
        let needs: Vec<_> = (0..count).map(|site| used(site).unwrap_or_default()).collect();
        let (mut movable, mut parts) = (
            Movable { used: needs.clone(), needs, pending: vec![Tally::ZERO; count], ..Movable::default() },
            vec![Tally::ZERO; count],
        );
        let mut is_stuck = [false; 6];
        for measure in Measure::ALL {
            let (whole, nominal) = (group.quota.cap()[measure], group.quota.nominal()[measure]);
            let (shares, nominals) = (split(whole, &all), split(nominal, &all));
            let (mut promised, mut possible, mut own) = (0u64, 0u64, 0u64);
            for (site, Allowance { cap, held, nominal, .. }) in group.allowances.iter().enumerate() {
                if follows(site) {
                    own = own.saturating_add(cap[measure]);
                    continue;
                }
                let stays = all[site] > 0 && used(site).is_none() && !is_reshaped && whole != u64::MAX;
                let target =
                    if stays { cap[measure].max(floor[measure].min(shares[site])) } else { shares[site] };
                fixed.caps[site][measure] = target;
                fixed.nominals[site][measure] = if stays { nominal[measure] } else { nominals[site] };
                promised =
                    promised.saturating_add(used(site).map_or(target, |used| used[measure].max(target)));
                possible = possible.saturating_add(used(site).unwrap_or(*held)[measure].max(target));
            }
            let (most, sure) = (whole.saturating_sub(promised), whole.saturating_sub(possible));
            is_stuck[measure as usize] = whole != u64::MAX && sure < own.min(most);
            movable.whole[measure] = if whole == u64::MAX { whole } else { sure.max(own.min(most)) };
            let even =
                movable.whole[measure] / weights.iter().filter(|weight| **weight > 0).count().max(1) as u64;
            movable.floor[measure] = if whole == u64::MAX { 0 } else { floor[measure].min(even) };
            set_column(&mut parts, measure, split(movable.whole[measure], &weights));
        }
        movable.parts =
            parts.into_iter().enumerate().map(|(site, part)| follows(site).then_some(part)).collect();
        (Self { group, weights, fixed, is_stuck }, movable)
    }

    /// Divides `whole` between the sites that follow their demand, which have `present` and want `wants`.
    fn divide(
        &self,
        movable: &Movable,
        measure: Measure,
        whole: u64,
        present: &[u64],
        mut wants: Vec<u64>,
    ) -> Vec<u64> {
        let (parts, sites) = (split(whole, &self.weights), 0..wants.len());
        if self.is_stuck[measure as usize] {
            return if sum(present.iter().copied()) <= whole { present.into() } else { parts };
        }
        let next = movable.next[measure as usize];
        if whole == u64::MAX || next.is_none() && sites.clone().all(|site| wants[site] <= parts[site]) {
            return parts;
        }
        // If they want too much, those beyond their parts give way first, and the claimant last.
        let floor = movable.floor[measure];
        for round in 0..4 {
            let least = |site: usize| match round {
                0 | 1 if movable.claimant == Some(site) => u64::MAX,
                0 => parts[site].max(floor),
                1 | 2 => floor,
                _ => 0,
            };
            let beyond: Vec<_> = sites.clone().map(|site| wants[site].saturating_sub(least(site))).collect();
            let over = sum(wants.iter().copied())
                .saturating_sub(whole)
                .min(sum(beyond.iter().copied()))
                .min(u64::MAX - 1);
            wants.iter_mut().zip(split(over, &beyond)).for_each(|(want, cut)| *want -= cut);
        }
        let spare = whole.saturating_sub(sum(wants.iter().copied()));
        let extras = match next {
            Some(next) => sites.clone().map(|site| if site == next { spare } else { 0 }).collect(),
            None => split(spare, &self.weights),
        };
        // Every move is a new version of the charter, so nothing moves while each site has half of its extra or more.
        let is_near = sites.clone().all(|site| present[site] >= wants[site] + extras[site].div_ceil(2));
        if is_near && sum(present.iter().copied()) == whole {
            return present.into();
        }
        sites.map(|site| wants[site] + extras[site]).collect()
    }

    /// What the sites that follow their demand have now.
    fn present(&self, measure: Measure, of: fn(&Allowance) -> Tally) -> Vec<u64> {
        let own =
            |(allowance, weight): (&Allowance, &u64)| if *weight > 0 { of(allowance)[measure] } else { 0 };
        self.group.allowances.iter().zip(&self.weights).map(own).collect()
    }

    /// How much of the quota without borrowing can be moved.
    fn nominal(&self, measure: Measure) -> u64 {
        match self.group.quota.nominal()[measure] {
            u64::MAX => u64::MAX,
            whole => whole.saturating_sub(sum(column(&self.fixed.nominals, measure))),
        }
    }
}

/// While some site still uses more than it should have, the others cannot all have their caps. What is free then goes to the jobs
/// that can start, and after them to the first job that waits. If it were spread, it might be enough for none.
fn gather(movable: &Movable, measure: Measure, caps: &mut [u64]) {
    let mut sites: Vec<_> = (0..caps.len()).filter(|site| movable.parts[*site].is_some()).collect();
    sites.sort_by_key(|site| movable.next[measure as usize] == Some(*site));
    let taken = sum(sites.iter().map(|site| caps[*site].max(movable.used[*site][measure])));
    let mut over = taken.saturating_sub(movable.whole[measure]);
    for site in sites {
        let due = (movable.needs[site] - movable.pending[site])[measure].max(movable.floor[measure]);
        let cut = caps[site].saturating_sub(due).min(over);
        (caps[site], over) = (caps[site] - cut, over - cut);
    }
}

/// How much of a site's `part` of a quota its sibling groups may use.
fn lendable(quota: &Quota, measure: Measure, part: u64) -> u64 {
    part - quota.kept_of(measure, part)
}

/// Where groups borrow from each other, has the idle part of a lender's quota follow the borrower to its site. Returns what
/// each site wants of each group without borrowing.
fn lend(pool: &[usize], divisions: &[Division], wants: &[Vec<u64>], measure: Measure) -> Vec<Vec<u64>> {
    let within = |index: &usize| {
        let whole = divisions[*index].nominal(measure);
        if sum(wants[*index].iter().copied()) <= whole {
            wants[*index].clone()
        } else {
            split(whole, &wants[*index])
        }
    };
    let mut own: Vec<_> = pool.iter().map(within).collect();
    for site in 0..own.first().map_or(0, Vec::len) {
        let mut lacking = sum(pool.iter().zip(&own).map(|(index, own)| wants[*index][site] - own[site]));
        for (index, own) in
            pool.iter().zip(&mut own).filter(|(index, _)| divisions[**index].weights[site] > 0)
        {
            let quota = &divisions[*index].group.quota;
            let idle = divisions[*index].nominal(measure).saturating_sub(sum(own.iter().copied()));
            let offered = lendable(quota, measure, idle);
            let lent = lacking.min(offered);
            own[site] += (u128::from(idle) * u128::from(lent)).div_ceil(offered.max(1).into()) as u64;
            lacking -= lent;
        }
    }
    own
}

/// Returns the targets for each group of `charter`, which follows `before`.
pub(crate) fn targets(
    charter: &Charter,
    before: &Signed<Charter>,
    sites: &[Known],
    now: Time,
) -> Vec<Targets> {
    let (children, count) = (children_of(charter), charter.groups.len());
    let floors = charter.floors();
    let begin = |(index, group): (usize, &'_ Group)| {
        let shape =
            |group: &Group| (group.quota, Vec::from_iter(group.allowances.iter().map(|one| one.weight)));
        let earlier = before.find(&group.path).map(|index| shape(&before.groups[index]));
        (index, earlier != Some(shape(group)) || before.vouchers != charter.vouchers)
    };
    let shapes = charter.groups.iter().enumerate().map(begin);
    let (divisions, mut movables): (Vec<_>, Vec<_>) = shapes
        .map(|(index, is_reshaped)| {
            Division::new(&charter.groups[index], index, sites, is_reshaped, floors[index])
        })
        .unzip();

    let lines: Vec<_> = sites.iter().map(|site| site.lines.unwrap_or_default()).collect();
    if lines.iter().any(|lines| !lines.is_empty()) {
        let total = |group: &Group| {
            let used = sites.iter().filter_map(|site| Some(site.used.as_ref()?[charter.find(&group.path)?]));
            used.fold(Tally::ZERO, |sum, used| sum + used)
        };
        let central = Quotas::of_all_sites(before.clone(), before.groups.iter().map(total), now);
        add_demand(charter, central, &mut movables, &lines);
    }

    let mut all: Vec<_> = divisions.iter().map(|division| division.fixed.clone()).collect();
    for measure in Measure::ALL {
        let want = |movable: &Movable, site: usize| {
            movable.parts[site].map_or(0, |_| movable.need_or_floor(site)[measure])
        };
        let mut wants: Vec<Vec<_>> = movables
            .iter()
            .map(|movable| (0..movable.parts.len()).map(|site| want(movable, site)).collect())
            .collect();
        let mut own = wants.clone();
        for (parent, children) in children.iter().enumerate() {
            let pool = pool_of(charter, parent, children, measure);
            pool.iter()
                .zip(lend(&pool, &divisions, &wants, measure))
                .for_each(|(index, lent)| own[*index] = lent);
        }
        for index in (0..count).rev() {
            let (division, movable) = (&divisions[index], &movables[index]);
            // What a child does not lend takes up room in its parent's allowance, whether it is used or not.
            for (child, site) in children[index]
                .iter()
                .flat_map(|child| (0..all[*child].caps.len()).map(move |site| (*child, site)))
            {
                let kept = charter.groups[child].quota.kept_of(measure, all[child].nominals[site][measure]);
                let idle = kept.saturating_sub(wants[child][site]);
                if division.weights.get(site).is_some_and(|weight| *weight > 0) {
                    wants[index][site] = wants[index][site].saturating_add(idle);
                }
            }
            let most = wants[index].iter().zip(&own[index]).map(|(want, own)| *want.max(own)).collect();
            let mut caps = division.divide(
                movable,
                measure,
                movable.whole[measure],
                &division.present(measure, |one| one.cap),
                most,
            );
            gather(movable, measure, &mut caps);
            let nominals = match division.nominal(measure) {
                whole if whole != u64::MAX && !division.group.quota.borrows() => caps.clone(),
                whole => division.divide(
                    movable,
                    measure,
                    whole,
                    &division.present(measure, |one| one.nominal),
                    own[index].clone(),
                ),
            };
            for site in (0..caps.len()).filter(|site| division.weights[*site] > 0) {
                (all[index].caps[site][measure], all[index].nominals[site][measure]) =
                    (caps[site], nominals[site]);
            }
        }
    }
    all
}
