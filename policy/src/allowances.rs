//! How a VO's keeper moves each quota between home sites, so that it holds even when they cannot talk.
//!
//! An allowance shrinks at once. It grows only into what no other site may still be using: that site has released it,
//! or its lease is over.

use intertie_protocol::{
    Allowance, Charter, Group, Holder, Line, Measure, Release, Signed, SiteId, Span, Tally, Time,
};

use crate::planted::{Bug, is_planted};
use crate::targets::{Known, Targets, children_of, pool_of, sum, targets};

/// How long after a lease's end its site may still use it. That covers the clocks' skew, and the time to end a job.
pub const LEASE_MARGIN: Span = Span::minutes(10);

/// What one holder has last told the keeper.
#[derive(Clone, Copy)]
pub struct Heard<'a> {
    pub site: SiteId,
    /// It may be for an earlier version of the charter. It then tells of the site's demand, but frees nothing.
    pub release: &'a Release,
    /// The site's waiting jobs, if it lists them.
    pub lines: Option<&'a [Line]>,
    pub is_reachable: bool,
}

/// Gives every voucher of `charter` a place among the holders, and an allowance of every quota.
pub(crate) fn align(charter: &mut Charter, before: &Charter, now: Time) {
    for &site in &charter.vouchers {
        if !charter.holders.iter().any(|holder| holder.site == site) {
            let expires = if site == before.keeper { Time::NEVER } else { now + charter.lease };
            charter.holders.push(Holder { site, expires });
        }
    }
    for group in &mut charter.groups {
        let earlier = before.find(&group.path).map(|index| &before.groups[index]);
        let weights = group.allowances.iter().map(|allowance| allowance.weight);
        let weight = weights.filter(|weight| *weight > 0).min().unwrap_or(1);
        let start = |(index, holder): (usize, &Holder)| {
            // A site that could use the group until now may go on doing so until it hears.
            let had = if index < before.holders.len() || before.vouchers.contains(&holder.site) {
                earlier.map_or(Tally::UNLIMITED, |group| group.quota.cap())
            } else {
                Tally::ZERO
            };
            let fresh = Allowance { weight, nominal: had, cap: had, held: had, excess: Tally::ZERO };
            let known = group.allowances.get(index).or(earlier.and_then(|group| group.allowances.get(index)));
            known.copied().unwrap_or(fresh)
        };
        group.allowances =
            charter.holders.iter().enumerate().map(start).filter(|_| group.quota.limits()).collect();
    }
}

/// Brings the holders and allowances of `charter`, which follows `before`, into line with its quotas and with the sites'
/// demand. `heard` includes the keeper itself, all of whose permits end by `busy_until`.
pub fn reallocate(
    charter: &mut Charter,
    before: &Signed<Charter>,
    heard: &[Heard],
    busy_until: Time,
    now: Time,
) {
    let last = |site: SiteId| heard.iter().find(|heard| heard.site == site);
    let release =
        |site| last(site).map(|heard| heard.release).filter(|release| release.version == before.version);
    align(charter, before, now);
    // An heir must have heard of a longer lease, or of a new site, before either counts.
    let has_heir = before.heir.is_some();
    let lease = if has_heir { charter.lease.min(before.lease) } else { charter.lease };
    for holder in &mut charter.holders {
        let is_heard = release(holder.site).is_some_and(|release| release.issued + LEASE_MARGIN > now);
        if holder.site == charter.keeper && charter.keeper == before.keeper && charter.heir.is_none() {
            holder.expires = Time::NEVER;
        } else if holder.expires == Time::NEVER {
            holder.expires = busy_until.max(now + lease);
        } else if is_heard
            && charter.vouchers.contains(&holder.site)
            && holder.expires - now < Span(lease.0 / 3 * 2)
        {
            holder.expires = now + lease;
        }
    }
    let holders = charter.holders.clone();
    let used =
        |release: &Release, group: &Group| release.usage(&group.path).map_or(Tally::ZERO, |usage| usage.used);

    let standings = |group: &Group| -> Vec<Standing> {
        // A release says nothing of a group or a period that its site has not seen.
        let earlier = before.find(&group.path).map(|index| before.groups[index].quota.period);
        let is_seen = earlier == Some(group.quota.period);
        let standing = |holder: &Holder| Standing {
            is_keeper: holder.site == before.keeper,
            over_at: holder.expires + LEASE_MARGIN,
            used: release(holder.site).filter(|_| is_seen).map(|release| used(release, group)),
        };
        holders.iter().map(standing).collect()
    };
    let standings: Vec<_> = charter.groups.iter().map(standings).collect();
    for (group, sites) in charter.groups.iter_mut().zip(&standings) {
        forget_lapsed(group, sites, now);
    }
    let known = |holder: &Holder| {
        let heard = last(holder.site).filter(|heard| heard.is_reachable);
        Known {
            is_entitled: charter.vouchers.contains(&holder.site)
                && holder.expires > now
                && (!has_heir || before.vouchers.contains(&holder.site)),
            used: heard.map(|heard| charter.groups.iter().map(|group| used(heard.release, group)).collect()),
            lines: heard.and_then(|heard| heard.lines),
        }
    };
    let targets = targets(charter, before, &Vec::from_iter(holders.iter().map(known)), now);
    for ((group, sites), targets) in charter.groups.iter_mut().zip(&standings).zip(&targets) {
        Measure::ALL.into_iter().for_each(|measure| move_caps(group, sites, targets, measure));
    }
    move_nominals(charter, charter.edition != before.edition, &standings, &targets, now);

    // A site that has been removed stays until it says that its jobs are over, or its lease is.
    let needed = |(index, holder): (usize, &Holder)| {
        let holds = |group: &Group| {
            group.allowances.get(index).is_some_and(|allowance| allowance.held != Tally::ZERO)
        };
        let idle = |release: &Release| release.groups.iter().all(|usage| usage.used[Measure::Jobs] == 0);
        let gone = !before.vouchers.contains(&holder.site) && release(holder.site).is_some_and(idle);
        charter.vouchers.contains(&holder.site)
            || charter.groups.iter().any(holds)
            || !(gone || now >= holder.expires + LEASE_MARGIN)
    };
    let mut kept: Vec<_> = holders.iter().enumerate().map(needed).collect();
    let shared = holders.iter().zip(&kept).any(|(holder, kept)| *kept && holder.site != charter.keeper);
    if !shared || charter.is_dissolved() {
        kept.fill(false);
    }
    charter.holders = only(&holders, &kept);
    charter.groups.iter_mut().for_each(|group| group.allowances = only(&group.allowances, &kept));
}

fn only<T: Copy>(all: &[T], kept: &[bool]) -> Vec<T> {
    all.iter().zip(kept).filter(|(_, kept)| **kept).map(|(one, _)| *one).collect()
}

struct Standing {
    /// Whether it signs the new version, and so obeys it from that moment.
    is_keeper: bool,
    /// When all that it started under its lease has ended.
    over_at: Time,
    /// What it has released the version before with.
    used: Option<Tally>,
}

/// Frees what the sites held whose leases are over. What they have spent counts until its period is over too.
fn forget_lapsed(group: &mut Group, sites: &[Standing], now: Time) {
    for (allowance, site) in group.allowances.iter_mut().zip(sites).filter(|(_, site)| now >= site.over_at) {
        let period_end = group.quota.period_around(site.over_at).end + LEASE_MARGIN;
        for measure in Measure::ALL.into_iter().filter(|measure| !measure.is_spent() || now >= period_end) {
            (allowance.cap[measure], allowance.held[measure], allowance.excess[measure]) = (0, 0, 0);
        }
    }
}

/// Moves the caps as far towards their targets as is safe.
fn move_caps(group: &mut Group, sites: &[Standing], targets: &Targets, measure: Measure) {
    let (whole, allowances) = (group.quota.cap()[measure], &mut group.allowances);
    let mut targets: Vec<_> = targets.caps.iter().map(|cap| cap[measure]).collect();
    for ((allowance, site), target) in allowances.iter_mut().zip(sites).zip(&targets) {
        let cap = allowance.cap[measure];
        allowance.cap[measure] = cap.min(*target);
        if whole == u64::MAX {
            (allowance.cap[measure], allowance.held[measure], allowance.excess[measure]) =
                (*target, *target, 0);
        } else if let Some(used) = site.used.map(|used| used[measure]) {
            allowance.held[measure] = used.max(if site.is_keeper { cap.min(*target) } else { cap });
            allowance.excess[measure] = used.saturating_sub(*target);
        }
    }
    if whole == u64::MAX {
        return;
    }
    // After a quota is lowered, what one site still has beyond its part comes off the parts of the others.
    let taken = |one: &Allowance| one.cap[measure].saturating_add(one.excess[measure]).min(one.held[measure]);
    let mut over = sum(allowances.iter().map(taken)).saturating_sub(whole);
    for (allowance, target) in allowances.iter_mut().zip(&mut targets) {
        let cut = if allowance.excess[measure] == 0 { over.min(allowance.cap[measure]) } else { 0 };
        if cut > 0 {
            allowance.cap[measure] -= cut;
            (*target, over) = (allowance.cap[measure], over - cut);
        }
    }
    for index in 0..allowances.len() {
        let others = allowances.iter().enumerate().filter(|(other, _)| *other != index);
        let free = whole.saturating_sub(sum(others.map(|(_, other)| other.held[measure])));
        let allowance = &mut allowances[index];
        let free = if is_planted(Bug::AllowanceUnreleased) { targets[index] } else { free };
        allowance.cap[measure] = targets[index].min(allowance.cap[measure].max(free));
        allowance.held[measure] = allowance.held[measure].max(allowance.cap[measure]);
    }
}

/// Moves each site's part without borrowing. Where groups borrow from each other, the sum of those parts is a site's limit.
/// They then move only while every holder keeps up, and grow only into what no other site has or uses.
fn move_nominals(
    charter: &mut Charter,
    is_new_edition: bool,
    standings: &[Vec<Standing>],
    targets: &[Targets],
    now: Time,
) {
    let children = children_of(charter);
    for measure in Measure::ALL {
        let pools =
            children.iter().enumerate().map(|(parent, children)| pool_of(charter, parent, children, measure));
        let pools: Vec<_> = pools.filter(|pool| !pool.is_empty() && !is_new_edition).collect();
        let mut is_pooled = vec![false; charter.groups.len()];
        pools.iter().flatten().for_each(|index| is_pooled[*index] = true);
        for (index, group) in charter.groups.iter_mut().enumerate().filter(|(index, _)| !is_pooled[*index]) {
            let is_unlimited = group.quota.nominal()[measure] == u64::MAX;
            for (allowance, target) in group.allowances.iter_mut().zip(&targets[index].nominals) {
                allowance.nominal[measure] =
                    if is_unlimited { u64::MAX } else { target[measure].min(allowance.cap[measure]) };
            }
        }
        for pool in pools {
            let mut sites = pool.iter().flat_map(|index| &standings[*index]);
            if !sites.all(|site| site.used.is_some() || now >= site.over_at) {
                continue;
            }
            let groups = &mut charter.groups;
            let at_site = |site: usize| {
                let used =
                    pool.iter().map(|index| standings[*index][site].used.map_or(0, |used| used[measure]));
                sum(used).max(sum(pool.iter().map(|index| groups[*index].allowances[site].nominal[measure])))
            };
            let taken: Vec<_> = (0..charter.holders.len()).map(at_site).collect();
            let whole = sum(pool.iter().map(|index| groups[*index].quota.limit[measure]));
            let mut free = whole.saturating_sub(sum(taken.iter().copied()));
            for (site, taken) in taken.into_iter().enumerate() {
                let target = |index: usize, allowance: &Allowance| {
                    targets[index].nominals[site][measure].min(allowance.cap[measure])
                };
                let stays = |index: &usize| {
                    let allowance = &groups[*index].allowances[site];
                    target(*index, allowance).min(allowance.nominal[measure])
                };
                let mut room = (taken + free) - sum(pool.iter().map(stays));
                for &index in &pool {
                    let allowance = &mut groups[index].allowances[site];
                    let (target, nominal) = (target(index, allowance), allowance.nominal[measure]);
                    let growth = target.saturating_sub(nominal).min(room);
                    (allowance.nominal[measure], room) = (target.min(nominal) + growth, room - growth);
                }
                free = free.min(room);
            }
        }
    }
}
