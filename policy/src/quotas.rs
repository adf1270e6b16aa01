//! One VO's quotas at one home site. Each group keeps sums over its children, so a check costs the tree's depth.

use std::collections::BTreeMap;

use intertie_protocol::{
    Charter, Group, Measure, Quota, Refusal, RuleName, Signed, SiteId, Span, Tally, Time,
};

use crate::fair::{Decaying, Rank};

const HOUR: u64 = Span::hours(1).0;

/// What a site's jobs of one VO hold and have spent, whatever groups its charter has now.
#[derive(Clone, Default)]
pub struct Account {
    held: BTreeMap<String, Tally>,
    /// By group and by the hour, since 1970, in which the permit was signed.
    spent: BTreeMap<String, BTreeMap<u64, Tally>>,
}

#[derive(Clone, Default)]
struct Node {
    parent: Option<usize>,
    /// This site's part of the quota.
    nominal: Tally,
    cap: Tally,
    /// What it does not lend.
    guaranteed: Tally,
    borrows: bool,
    /// What the keeper has not given to other sites. This site's cap grows into it as they release it.
    set_aside: Tally,
    /// The sum of the other sites' floors.
    floors: Tally,
    /// Whether the managers' split gives this site nothing.
    is_left_out: bool,
    /// When the period before began, when the present period began, and when it ends.
    before: Time,
    since: Time,
    until: Time,
    used: Tally,
    /// What was spent in the period before.
    earlier: Tally,
    recent: Decaying,
    /// Sums over the children, of those that limit each measure.
    children: Siblings,
}

#[derive(Clone, Copy, Default)]
struct Siblings {
    count: Tally,
    nominal: Tally,
    /// Of their nominal parts together.
    taken: Tally,
    /// Guaranteed, and not in use.
    reserved: Tally,
}

impl Node {
    fn limited(&self, value: impl Fn(Measure) -> u64) -> Tally {
        Tally::from_fn(|measure| if self.nominal[measure] == u64::MAX { 0 } else { value(measure) })
    }

    /// A group that is over a lowered limit has borrowed from nobody.
    fn taken(&self) -> Tally {
        self.limited(|measure| {
            self.used[measure].min(if self.borrows { u64::MAX } else { self.nominal[measure] })
        })
    }

    fn reserved(&self) -> Tally {
        self.guaranteed - self.used
    }
}

/// A quota's no.
#[derive(Clone, Debug)]
pub struct Denial {
    pub refusal: Refusal,
    /// Whether jobs that end will make room.
    pub crowded: bool,
}

pub struct Quotas {
    charter: Signed<Charter>,
    account: Account,
    nodes: Vec<Node>,
    half_life: Span,
    /// When this site's allowances do.
    expires: Time,
    stale_at: Time,
}

impl Quotas {
    pub fn new(charter: Signed<Charter>, site: SiteId, account: Account, half_life: Span, now: Time) -> Self {
        let place = charter.holders.iter().position(|holder| holder.site == site);
        let part = |group: &Group| match place.and_then(|place| group.allowances.get(place)) {
            Some(own) => {
                let others = group.allowances.iter().enumerate().filter(|(index, _)| Some(*index) != place);
                (own.nominal, own.cap, others.fold(group.quota.cap(), |left, (_, other)| left - other.cap))
            }
            None if group.allowances.is_empty() => (group.quota.nominal(), group.quota.cap(), Tally::ZERO),
            None => Default::default(),
        };
        let expires = place.map_or(Time::NEVER, |place| charter.holders[place].expires);
        let mut quotas = Self { expires, ..Self::idle(charter, part, half_life, now) };
        let floors = quotas.charter.floors();
        for ((node, group), floor) in quotas.nodes.iter_mut().zip(&quotas.charter.groups).zip(floors) {
            let all = quotas.charter.holders.iter().zip(&group.allowances);
            let weighted =
                all.filter(|(holder, one)| one.weight > 0 && quotas.charter.vouchers.contains(&holder.site));
            let others = weighted.filter(|(holder, _)| holder.site != site).count() as u64;
            node.floors = Tally::from_fn(|measure| floor[measure].saturating_mul(others));
            node.is_left_out = others > 0
                && place.and_then(|place| group.allowances.get(place)).is_some_and(|own| own.weight == 0);
        }
        account.held.iter().for_each(|(path, held)| quotas.hold(path, *held));
        for (path, hours) in &account.spent {
            let recent = hours.range((now - Quota::LONGEST_PERIOD - Span::hours(2)).0 / HOUR..);
            recent.for_each(|(hour, spent)| quotas.spend(path, Time(hour * HOUR), *spent));
        }
        quotas
    }

    /// The quotas as they would be if the VO had one home site. `used` has what each group holds.
    pub(crate) fn of_all_sites(
        charter: Signed<Charter>,
        used: impl Iterator<Item = Tally>,
        now: Time,
    ) -> Self {
        let whole = |group: &Group| (group.quota.nominal(), group.quota.cap(), Tally::ZERO);
        let mut quotas = Self::idle(charter, whole, Span::days(1), now);
        used.enumerate().for_each(|(index, used)| quotas.adjust_one(index, |node| node.used = used.held()));
        quotas
    }

    /// `part` gives the nominal part of a group, its cap, and what is set aside of it.
    fn idle(
        charter: Signed<Charter>,
        part: impl Fn(&Group) -> (Tally, Tally, Tally),
        half_life: Span,
        now: Time,
    ) -> Self {
        let node = |group: &Group| {
            let (quota, (nominal, cap, set_aside)) = (&group.quota, part(group));
            let period = quota.period_around(now);
            Node {
                parent: Group::lineage(&group.path).nth(1).and_then(|parent| charter.find(parent)),
                nominal,
                cap,
                set_aside,
                guaranteed: Tally::from_fn(|measure| quota.kept_of(measure, nominal[measure])),
                borrows: quota.borrows(),
                before: quota.period_around(period.start - Span(1)).start,
                since: period.start,
                until: period.end,
                ..Node::default()
            }
        };
        let mut nodes: Vec<_> = charter.groups.iter().map(node).collect();
        for index in 1..nodes.len() {
            let (child, Some(parent)) = (nodes[index].clone(), nodes[index].parent) else { continue };
            let sums = &mut nodes[parent].children;
            sums.count = sums.count + child.limited(|_| 1);
            sums.nominal = sums.nominal + child.limited(|measure| child.nominal[measure]);
            sums.reserved = sums.reserved + child.reserved();
        }
        let stale_at = nodes.iter().map(|node| node.until).min().unwrap_or(Time::NEVER);
        Self { charter, account: Account::default(), nodes, half_life, expires: Time::NEVER, stale_at }
    }

    pub fn into_account(self) -> Account {
        self.account
    }

    /// A copy on which to try what would be if jobs came and went.
    pub fn without_history(&self) -> Self {
        Self {
            charter: self.charter.clone(),
            account: Account::default(),
            nodes: self.nodes.clone(),
            ..*self
        }
    }

    pub fn charter(&self) -> &Signed<Charter> {
        &self.charter
    }

    /// When some period ends, and these must be made anew.
    pub fn stale_at(&self) -> Time {
        self.stale_at
    }

    /// A job whose group has been removed counts against the nearest that is left.
    fn lineage(&self, path: &str) -> impl Iterator<Item = usize> {
        let first = Group::lineage(path).find_map(|path| self.charter.find(path)).unwrap_or(0);
        std::iter::successors(Some(first), |index| self.nodes[*index].parent)
    }

    fn adjust(&mut self, path: &str, change: impl Fn(&mut Node)) {
        let mut next = self.lineage(path).next();
        while let Some(index) = next {
            self.adjust_one(index, &change);
            next = self.nodes[index].parent;
        }
    }

    fn adjust_one(&mut self, index: usize, change: impl Fn(&mut Node)) {
        let node = &mut self.nodes[index];
        let before = (node.taken(), node.reserved());
        change(node);
        let after = (node.taken(), node.reserved());
        if let Some(sums) = node.parent.map(|parent| &mut self.nodes[parent].children) {
            (sums.taken, sums.reserved) =
                (sums.taken - before.0 + after.0, sums.reserved - before.1 + after.1);
        }
    }

    pub fn hold(&mut self, path: &str, held: Tally) {
        self.account.held.entry(path.into()).and_modify(|sum| *sum = *sum + held).or_insert(held);
        self.adjust(path, |node| node.used = node.used + held);
    }

    pub fn release(&mut self, path: &str, held: Tally) {
        let left = self.account.held.remove(path).unwrap_or_default() - held;
        self.account.held.extend((left != Tally::ZERO).then(|| (path.into(), left)));
        self.adjust(path, |node| node.used = node.used - held);
    }

    pub fn spend(&mut self, path: &str, at: Time, time: Tally) {
        self.book(path, at, |sum| sum + time, time[Measure::CpuTime] as f64);
    }

    /// Gives back part of what was spent `at` that time.
    pub fn refund(&mut self, path: &str, at: Time, time: Tally) {
        self.book(path, at, |sum| sum - time, -(time[Measure::CpuTime] as f64));
    }

    fn book(&mut self, path: &str, at: Time, change: impl Fn(Tally) -> Tally, cpu_time: f64) {
        let (hour, half_life) = (at.0 / HOUR, self.half_life);
        let sum = self.account.spent.entry(path.into()).or_default().entry(hour).or_default();
        *sum = change(*sum);
        self.adjust(path, |node| {
            node.recent.add(cpu_time, Time(hour * HOUR), half_life);
            // A clock that was ahead may have spent in a later period; that counts too.
            if at >= node.since {
                node.used = change(node.used);
            } else if at >= node.before {
                node.earlier = change(node.earlier);
            }
        });
    }

    /// What a group spent in the hour of `at`.
    pub fn spent_in(&self, path: &str, at: Time) -> Tally {
        self.account.spent.get(path).and_then(|hours| hours.get(&(at.0 / HOUR))).copied().unwrap_or_default()
    }

    /// What the charter's group of that index holds, and has spent in its period.
    pub fn used(&self, index: usize) -> Tally {
        self.nodes[index].used
    }

    /// The same, for other sites, whose clocks may still be in the period before.
    pub fn reported(&self, index: usize, now: Time) -> Tally {
        let node = &self.nodes[index];
        let overlaps = now < node.since + Span::minutes(10);
        Tally::from_fn(|measure| node.used[measure].max(if overlaps { node.earlier[measure] } else { 0 }))
    }

    /// What each group's own jobs have spent in each hour, without the groups beneath it.
    pub fn history(&self) -> impl Iterator<Item = (&str, Time, Tally)> {
        let groups = self.account.spent.iter();
        groups.flat_map(|(path, hours)| {
            hours.iter().map(|(hour, spent)| (path.as_str(), Time(hour * HOUR), *spent))
        })
    }

    /// Whether this site's jobs must end within a lease.
    pub fn is_leased(&self) -> bool {
        self.expires != Time::NEVER
    }

    pub fn is_idle(&self) -> bool {
        self.account.held.is_empty()
    }

    /// The least cap on a group or above it.
    pub fn ceiling(&self, path: &str) -> Tally {
        let least = |least: Tally, index: usize| {
            Tally::from_fn(|measure| least[measure].min(self.charter.groups[index].quota.cap()[measure]))
        };
        self.lineage(path).fold(Tally::UNLIMITED, least)
    }

    /// From the VO's first level down, then the group's own jobs as if they were one more child.
    pub fn ranks(&self, path: &str, now: Time) -> Vec<Rank> {
        let rank = |index: usize| {
            let node = &self.nodes[index];
            // What is lent goes back to its owner before it is lent again.
            let full = |measure: &Measure| node.used[*measure] >= node.nominal[*measure].max(1);
            let priority = -i32::from(node.borrows && Measure::ALL.iter().any(full));
            Rank {
                key: index,
                priority,
                usage: node.recent.at(now, self.half_life),
                share: self.charter.groups[index].share.into(),
            }
        };
        let mut ranks: Vec<_> = self.lineage(path).map(rank).collect();
        ranks.reverse();
        let own = self.lineage(path).next().unwrap_or(0);
        let prefix = format!("{}/", self.charter.groups[own].path);
        let first = self.charter.groups.partition_point(|group| group.path < prefix);
        let beneath = (first..self.nodes.len())
            .take_while(|index| self.charter.groups[*index].path.starts_with(&prefix));
        let children: f64 = beneath
            .filter(|index| self.nodes[*index].parent == Some(own))
            .map(|index| rank(index).usage)
            .sum();
        ranks.push(Rank {
            usage: (rank(own).usage - children).max(0.0),
            share: 1.0,
            priority: 0,
            ..rank(own)
        });
        ranks
    }

    /// Whether the group or one above it is beyond its nominal part.
    pub fn is_borrowing(&self, path: &str, more: Tally) -> bool {
        let beyond = |node: &Node| {
            Measure::ALL.iter().any(|&measure| (node.used + more)[measure] > node.nominal[measure])
        };
        self.lineage(path).map(|index| &self.nodes[index]).any(|node| node.borrows && beyond(node))
    }

    /// Whether a job may hold and spend `ask`, ending by `until`.
    pub fn check(&self, path: &str, ask: Tally, until: Time) -> Result<(), Denial> {
        let asked = || Measure::ALL.into_iter().filter(|measure| ask[*measure] > 0);
        for index in self.lineage(path) {
            asked().try_for_each(|measure| self.check_size(index, measure, ask[measure], until))?;
        }
        let mut child = None;
        for index in self.lineage(path) {
            asked().try_for_each(|measure| self.check_room(index, child, measure, ask[measure]))?;
            child = Some(index);
        }
        Ok(())
    }

    /// What no end of another job changes.
    fn check_size(&self, index: usize, measure: Measure, ask: u64, until: Time) -> Result<(), Denial> {
        let (node, Group { path, quota, .. }) = (&self.nodes[index], &self.charter.groups[index]);
        let (whole, words) = (quota.cap()[measure], |value| measure.words(value));
        let floors = if whole == u64::MAX { 0 } else { node.floors[measure].min(whole) };
        let refusal = if ask > whole {
            let rule = if measure.is_spent() { RuleName::QuotaBudget } else { RuleName::QuotaLimit };
            Refusal::never(rule, format!("needs {}; the quota of {path} allows {}", words(ask), words(whole)))
        } else if ask > whole - floors {
            let (whole, floors) = (words(whole), words(floors));
            let reason = format!(
                "needs {}; of the {whole} in the quota of {path}, the other sites keep a floor of {floors}",
                words(ask)
            );
            Refusal::never(RuleName::QuotaLimit, reason)
        } else if node.is_left_out {
            let reason = format!(
                "the split of {path} gives this site nothing; a manager can change that with `intertie quota split`"
            );
            Refusal::later(RuleName::QuotaAllowance, reason, None)
        } else if ask > node.cap[measure] {
            let (part, whole) = (words(node.cap[measure]), words(whole));
            let reason = format!(
                "needs {}; of the {whole} in the quota of {path}, this site's allowance is {part} until the VO's keeper moves more here; `intertie quota show` tells which sites hold the rest, and which cannot be reached",
                words(ask)
            );
            // While the keeper gathers room for this job, smaller jobs must not use it up.
            let crowded = !measure.is_spent() && ask <= node.set_aside[measure];
            return Err(Denial { refusal: Refusal::later(RuleName::QuotaAllowance, reason, None), crowded });
        } else if until > self.expires {
            let reason = format!(
                "this site's lease from the VO of {path} ends at {:.0}, before the job would, unless the VO's keeper renews it",
                self.expires
            );
            Refusal::later(RuleName::QuotaLease, reason, None)
        } else {
            return Ok(());
        };
        Err(Denial { refusal, crowded: false })
    }

    fn check_room(
        &self,
        index: usize,
        child: Option<usize>,
        measure: Measure,
        ask: u64,
    ) -> Result<(), Denial> {
        let (node, Group { path, quota, .. }) = (&self.nodes[index], &self.charter.groups[index]);
        let (used, cap, words) = (node.used[measure], node.cap[measure], |value| measure.words(value));
        let deny = |rule, reason: String, earliest| {
            let reason = format!("needs {}; {reason}", words(ask));
            Err(Denial { refusal: Refusal::later(rule, reason, earliest), crowded: !measure.is_spent() })
        };
        if used.saturating_add(ask) > cap {
            let part = if cap == quota.cap()[measure] { "" } else { " at this site" };
            let allows = format!("the quota of {path} allows {}{part}", words(cap));
            return match measure.is_spent() {
                true => deny(
                    RuleName::QuotaBudget,
                    format!("{allows} every {}, with {} spent", quota.period_in_words(), words(used)),
                    Some(node.until),
                ),
                false => deny(RuleName::QuotaLimit, format!("{allows}, with {} in use", words(used)), None),
            };
        }
        // A group within its own part has first call on it; all else gives way to what siblings do not lend.
        let (sums, own) = (
            &node.children,
            child.map(|child| &self.nodes[child]).filter(|own| own.nominal[measure] != u64::MAX),
        );
        let within = own.is_some_and(|own| own.used[measure].saturating_add(ask) <= own.nominal[measure]);
        let kept = if within {
            0
        } else {
            sums.reserved[measure].saturating_sub(own.map_or(0, |own| own.reserved()[measure]))
        };
        let (pool, taken) = match node.nominal[measure] {
            u64::MAX if own.is_some() && sums.count[measure] > 1 => {
                (sums.nominal[measure], sums.taken[measure])
            }
            _ => (cap, used),
        };
        if taken.saturating_add(ask).saturating_add(kept) <= pool {
            return Ok(());
        }
        let kept = if kept > 0 { format!(", and {} that are not lent", words(kept)) } else { String::new() };
        deny(
            RuleName::QuotaBorrow,
            format!(
                "the groups of {path} share a quota of {}, with {} in use{kept}",
                words(pool),
                words(taken)
            ),
            None,
        )
    }
}
