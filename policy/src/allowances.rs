//! How a VO's keeper splits each quota between home sites, so that it holds even when they cannot talk.
//!
//! An allowance shrinks at once. It grows only into what no other site may still be using: that site has released it,
//! or its lease is over.

use intertie_protocol::{Allowance, Charter, Group, Holder, Measure, Release, SiteId, Span, Tally, Time};

use crate::planted::{Bug, is_planted};

/// After a lease's end: the clocks' skew, and the time to end a job.
const MARGIN: Span = Span::minutes(10);

/// `whole` in proportion to the weights, or evenly if they are all zero; `None` gets nothing. The parts sum to it.
fn split(whole: u64, weights: &[Option<u32>]) -> Vec<u64> {
    let even = weights.iter().flatten().all(|weight| *weight == 0);
    let weights: Vec<u128> = weights
        .iter()
        .map(|weight| weight.map_or(0, |weight| if even { 1 } else { weight.into() }))
        .collect();
    let total = weights.iter().sum::<u128>().max(1);
    let upto =
        |count: usize| (u128::from(whole) * weights[..count].iter().sum::<u128>()).div_ceil(total) as u64;
    (0..weights.len()).map(|index| upto(index + 1) - upto(index)).collect()
}

/// Brings the holders and allowances of `charter`, which follows `before`, into line with its quotas.
/// `releases` are those for the version of `before`, the keeper's own among them.
pub fn reallocate(charter: &mut Charter, before: &Charter, releases: &[(SiteId, &Release)], now: Time) {
    let release = |site: SiteId| releases.iter().find(|release| release.0 == site).map(|release| release.1);
    let mut holders = before.holders.clone();
    for &site in &charter.vouchers {
        if !holders.iter().any(|holder| holder.site == site) {
            holders.push(Holder {
                site,
                expires: if site == charter.keeper { Time::NEVER } else { now + charter.lease },
            });
        }
    }
    let heard = holders.iter_mut().filter(|holder| {
        charter.vouchers.contains(&holder.site)
            && release(holder.site).is_some_and(|release| release.issued + MARGIN > now)
    });
    heard
        .filter(|holder| holder.expires - now < Span(charter.lease.0 / 3 * 2))
        .for_each(|holder| holder.expires = now + charter.lease);

    for group in &mut charter.groups {
        let earlier = before.find(&group.path).map(|index| &before.groups[index]);
        let start = |(index, holder): (usize, &Holder)| {
            // A site that could use the group until now may go on doing so until it hears.
            let had = if index < before.holders.len() || before.vouchers.contains(&holder.site) {
                earlier.map_or(Tally::UNLIMITED, |group| group.quota.cap())
            } else {
                Tally::ZERO
            };
            let weight = group
                .allowances
                .iter()
                .map(|allowance| allowance.weight)
                .filter(|weight| *weight > 0)
                .min()
                .unwrap_or(1);
            let fresh = Allowance { weight, nominal: had, cap: had, held: had, excess: Tally::ZERO };
            group.allowances.get(index).copied().unwrap_or(fresh)
        };
        group.allowances = holders.iter().enumerate().map(start).filter(|_| group.quota.limits()).collect();
        // A release says nothing of a group or a period that its site has not seen.
        let seen = earlier.is_some_and(|earlier| earlier.quota.period == group.quota.period);
        let used = |holder: &Holder| {
            let release = release(holder.site).filter(|_| seen)?;
            Some(release.usage(&group.path).map_or(Tally::ZERO, |usage| usage.used))
        };
        let sites: Vec<_> = holders
            .iter()
            .map(|holder| Standing {
                entitled: charter.vouchers.contains(&holder.site) && holder.expires > now,
                is_keeper: holder.site == charter.keeper,
                over_at: holder.expires + MARGIN,
                used: used(holder),
            })
            .collect();
        Measure::ALL.into_iter().for_each(|measure| divide(group, &sites, measure, now));
    }

    // A site that has been removed stays until it says that its jobs are over, or its lease is.
    let needed = |(index, holder): (usize, &Holder)| {
        let holds = |group: &Group| {
            group.allowances.get(index).is_some_and(|allowance| allowance.held != Tally::ZERO)
        };
        let idle = |release: &Release| release.groups.iter().all(|usage| usage.used[Measure::Jobs] == 0);
        let gone = !before.vouchers.contains(&holder.site) && release(holder.site).is_some_and(idle);
        charter.vouchers.contains(&holder.site)
            || charter.groups.iter().any(holds)
            || !(gone || now >= holder.expires + MARGIN)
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
    entitled: bool,
    is_keeper: bool,
    /// When all that it started under its lease has ended.
    over_at: Time,
    /// From its release.
    used: Option<Tally>,
}

fn divide(group: &mut Group, sites: &[Standing], measure: Measure, now: Time) {
    let (quota, allowances) = (&group.quota, &mut group.allowances);
    let weights: Vec<_> = allowances
        .iter()
        .zip(sites)
        .map(|(allowance, site)| site.entitled.then_some(allowance.weight))
        .collect();
    let parts = |whole| match whole {
        u64::MAX => weights.iter().map(|weight| weight.map_or(0, |_| u64::MAX)).collect(),
        _ => split(whole, &weights),
    };
    let (whole, nominals) = (quota.cap()[measure], parts(quota.nominal()[measure]));
    let mut targets = parts(whole);
    for ((allowance, site), target) in allowances.iter_mut().zip(sites).zip(&targets) {
        // What was spent counts until its period is over.
        let period_end = Time(site.over_at.0 - site.over_at.0 % quota.period.0) + quota.period + MARGIN;
        let lapsed = now >= if measure.is_spent() { period_end } else { site.over_at };
        let cap = allowance.cap[measure];
        allowance.cap[measure] = cap.min(*target);
        if let Some(used) = site.used.map(|used| used[measure]).or(lapsed.then_some(0)) {
            // The keeper obeys this charter from the moment it signs it; the others, the one before.
            allowance.held[measure] = used.max(if site.is_keeper || lapsed { cap.min(*target) } else { cap });
            allowance.excess[measure] = if whole == u64::MAX { 0 } else { used.saturating_sub(*target) };
        }
        if whole == u64::MAX {
            (allowance.held[measure], allowance.excess[measure]) = (*target, 0);
        }
    }
    // What one site still has beyond its part comes off the parts of the others.
    let mut excess =
        allowances.iter().fold(0, |sum: u64, allowance| sum.saturating_add(allowance.excess[measure]));
    for (_, target) in
        allowances.iter().zip(&mut targets).filter(|(allowance, _)| allowance.excess[measure] == 0)
    {
        let cut = excess.min(*target);
        (*target, excess) = (*target - cut, excess - cut);
    }
    for index in 0..allowances.len() {
        let others = allowances.iter().enumerate().filter(|(other, _)| *other != index);
        let free = others.fold(whole, |free, (_, other)| {
            if whole == u64::MAX { free } else { free.saturating_sub(other.held[measure]) }
        });
        let allowance = &mut allowances[index];
        let free = if is_planted(Bug::AllowanceUnreleased) { targets[index] } else { free };
        allowance.cap[measure] = targets[index].min(allowance.cap[measure].max(free));
        allowance.held[measure] = allowance.held[measure].max(allowance.cap[measure]);
        allowance.nominal[measure] = if quota.nominal()[measure] == u64::MAX {
            u64::MAX
        } else {
            nominals[index].min(allowance.cap[measure])
        };
    }
}
