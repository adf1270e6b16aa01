//! A manager's change to a charter: who may make it, and what it does.

use intertie_protocol::{
    Allowance, Change, Charter, Group, Measure, Mode, Person, Quota, Refusal, Release, RuleName, SiteId,
    Span, Tally,
};

fn refuse<T>(rule: RuleName, reason: String) -> Result<T, Refusal> {
    Err(Refusal::never(rule, reason))
}

/// Whether a person may make a change. A group's own quota and share are what it is given from above, so they
/// belong to the managers of its parent.
pub fn check_manager(charter: &Charter, person: &Person, path: &str, change: &Change) -> Result<(), Refusal> {
    let over = match change {
        Change::AddSite(_) | Change::RemoveSite(_) | Change::SetLease(_) | Change::Dissolve => {
            &charter.groups[0].path
        }
        Change::SetQuota(_) | Change::SetShare(_) | Change::AddGroup | Change::RemoveGroup => {
            Group::lineage(path).nth(1).unwrap_or(path)
        }
        _ => path,
    };
    if charter.manages(person, over) {
        return Ok(());
    }
    refuse(RuleName::VoManager, format!("only a manager of {over}, or of a group above it, may do that"))
}

/// Gives the next edition, whose allowances are still to be moved. `demand` has each site's last release.
pub fn amend(
    before: &Charter,
    path: &str,
    change: &Change,
    demand: &[(SiteId, &Release)],
) -> Result<Charter, Refusal> {
    let mut charter = Charter { edition: before.edition + 1, ..before.clone() };
    if charter.is_dissolved() {
        return refuse(RuleName::VoDissolved, format!("the VO {} is dissolved", charter.name));
    }
    if matches!(change, Change::AddGroup | Change::SetQuota(_) | Change::SetShare(_)) {
        for missing in
            Group::lineage(path).take(Group::DEEPEST + 1).filter(|path| before.find(path).is_none())
        {
            charter.groups.push(Group::new(missing.into()));
        }
        charter.groups.sort_by(|one, other| one.path.cmp(&other.path));
    }
    let Some(index) = charter.find(path) else {
        return refuse(
            RuleName::VoGroup,
            format!("there is no group {path}; add it with `intertie vo group add`"),
        );
    };
    let beneath = |group: &Group| Group::lineage(&group.path).any(|above| above == path);
    let group = &mut charter.groups[index];
    match change {
        Change::AddGroup => {}
        Change::RemoveGroup if index == 0 => {
            return refuse(RuleName::VoGroup, format!("{path} is the whole VO; see `intertie vo dissolve`"));
        }
        Change::RemoveGroup => charter.groups.retain(|group| !beneath(group)),
        Change::AddMember(person) | Change::AddManager(person)
            if !charter.vouchers.contains(&person.site) =>
        {
            return refuse(
                RuleName::VoVoucher,
                "that site does not vouch for the VO; add it with `intertie vo site add`".into(),
            );
        }
        Change::AddManager(person) if person.user == "*" => {
            return refuse(RuleName::VoPerson, "managers are named one by one".into());
        }
        Change::AddMember(person) => add(&mut group.members, person),
        Change::AddManager(person) => add(&mut group.managers, person),
        Change::RemoveMember(person) => remove(&mut group.members, person, "member", path)?,
        Change::RemoveManager(person) => remove(&mut group.managers, person, "manager", path)?,
        Change::AddSite(site) => add(&mut charter.vouchers, site),
        Change::RemoveSite(site) if *site == charter.keeper || !charter.vouchers.contains(site) => {
            return refuse(
                RuleName::VoVoucher,
                "only a vouching site other than the VO's keeper can be removed".into(),
            );
        }
        Change::RemoveSite(site) => {
            charter.vouchers.retain(|voucher| voucher != site);
            let lists = charter.groups.iter_mut().flat_map(|group| [&mut group.members, &mut group.managers]);
            lists.for_each(|people| people.retain(|person| person.site != *site));
        }
        Change::SetQuota(quota) => group.quota = checked(quota, &group.quota)?,
        Change::SetShare(share) => group.share = *share,
        Change::SetLease(lease) if !(Span::minutes(15)..=Span::LONGEST).contains(lease) => {
            return refuse(RuleName::VoLease, "a lease is from 15m to 3650d".into());
        }
        Change::SetLease(lease) => charter.lease = *lease,
        Change::Dissolve => charter.vouchers.clear(),
        Change::Split(weights) if weights.iter().any(|(site, _)| !charter.vouchers.contains(site)) => {
            return refuse(RuleName::VoVoucher, "a site in the split does not vouch for the VO".into());
        }
        Change::Split(_) | Change::Rebalance => {
            let groups: Vec<_> = charter
                .groups
                .iter_mut()
                .filter(|group| beneath(group) && !group.allowances.is_empty())
                .collect();
            if groups.is_empty() {
                return refuse(
                    RuleName::QuotaSplit,
                    format!(
                        "nothing is split: that takes a quota at or beneath {path}, and several vouching sites"
                    ),
                );
            }
            groups.into_iter().for_each(|group| weigh(before, group, change, demand));
        }
    }
    if matches!(change, Change::SetQuota(_) | Change::RemoveGroup) {
        keep_borrower_capped(before, &mut charter, path);
    }
    Ok(charter)
}

/// A group whose siblings have no quota borrows from idle machines. One that has just lost its last lender must not gain
/// by that, so it is left with nothing to borrow until a manager says otherwise.
fn keep_borrower_capped(before: &Charter, charter: &mut Charter, changed: &str) {
    let Some(parent) = Group::lineage(changed).nth(1).and_then(|parent| charter.find(parent)) else { return };
    let Group { path: parent, quota: above, .. } = charter.groups[parent].clone();
    for measure in Measure::ALL.into_iter().filter(|measure| above.nominal()[*measure] == u64::MAX) {
        let limited = |charter: &Charter| -> Vec<usize> {
            let is_limited = |group: &Group| {
                Group::lineage(&group.path).nth(1) == Some(&parent)
                    && group.quota.nominal()[measure] != u64::MAX
            };
            (0..charter.groups.len()).filter(|index| is_limited(&charter.groups[*index])).collect()
        };
        if let [last] = limited(charter)[..]
            && limited(before).len() > 1
            && matches!(charter.groups[last].quota.mode, Mode::Extensible | Mode::Commitment)
        {
            charter.groups[last].quota.borrow[measure] = 0;
        }
    }
}

fn add<T: Clone + PartialEq>(list: &mut Vec<T>, one: &T) {
    if !list.contains(one) {
        list.push(one.clone());
    }
}

fn remove(people: &mut Vec<Person>, person: &Person, role: &str, path: &str) -> Result<(), Refusal> {
    let Some(index) = people.iter().position(|known| known == person) else {
        return refuse(
            RuleName::VoPerson,
            format!("{} is no {role} of {path}; see `intertie vo show`", person.user),
        );
    };
    people.remove(index);
    Ok(())
}

/// A new cap on borrowing or lending must have an effect. One that the `old` quota has may stay without any, so that it
/// holds again when a lifted limit or an earlier mode comes back.
fn checked(asked: &Quota, old: &Quota) -> Result<Quota, Refusal> {
    asked.check().or_else(|invalid| refuse(RuleName::QuotaPeriod, invalid.to_string()))?;
    let new = |asked: Tally, old: Tally| {
        Tally::from_fn(|measure| if asked[measure] == old[measure] { u64::MAX } else { asked[measure] })
    };
    let quota = Quota { borrow: new(asked.borrow, old.borrow), lend: new(asked.lend, old.lend), ..*asked };
    let names = |tally: Tally, spent| {
        Measure::ALL.iter().any(|measure| measure.is_spent() == spent && tally[*measure] != u64::MAX)
    };
    let cause = match quota.mode {
        _ if Measure::ALL.iter().any(|measure| {
            quota.limit[*measure] == u64::MAX && quota.borrow[*measure].min(quota.lend[*measure]) != u64::MAX
        }) =>
        {
            "only what the quota limits can be borrowed or lent"
        }
        _ if names(quota.borrow, true) || names(quota.lend, true) => "hours are neither borrowed nor lent",
        Mode::None if names(quota.limit, false) || names(quota.lend, false) => {
            "mode none limits only cpu-hours and gpu-hours"
        }
        Mode::None | Mode::Fixed if names(quota.borrow, false) => {
            "only modes extensible and commitment borrow"
        }
        _ => return Ok(*asked),
    };
    refuse(RuleName::QuotaMode, cause.into())
}

/// By demand, each site gets what it holds and waits for, and an even part of what is left over.
fn weigh(charter: &Charter, group: &mut Group, change: &Change, releases: &[(SiteId, &Release)]) {
    let demand = |site: SiteId| {
        let usage = releases
            .iter()
            .find(|release| release.0 == site)
            .and_then(|release| release.1.usage(&group.path));
        usage.map_or(0, |usage| usage.used[Measure::Cpus].saturating_add(usage.waiting)).min(1 << 22)
    };
    let count = charter.vouchers.len() as u64;
    let cpus =
        Some(group.quota.limit[Measure::Cpus]).filter(|cpus| *cpus != u64::MAX).unwrap_or(0).min(1 << 22);
    let spare = cpus.saturating_sub(charter.vouchers.iter().map(|site| demand(*site)).sum());
    let weight = |site: SiteId| match change {
        Change::Split(weights) => weights
            .iter()
            .find(|weight| weight.0 == site)
            .map_or(weights.is_empty().into(), |weight| weight.1),
        _ => (demand(site) * count + spare) as u32,
    };
    let weights: Vec<_> = charter.holders.iter().map(|holder| weight(holder.site)).collect();
    group
        .allowances
        .iter_mut()
        .zip(weights)
        .for_each(|(allowance, weight): (&mut Allowance, _)| allowance.weight = weight);
}
