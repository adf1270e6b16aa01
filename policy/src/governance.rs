//! A manager's change to a charter: who may make it, and what it does.

use intertie_protocol::{
    Change, Charter, Edit, Group, Heir, Measure, Mode, Person, Quota, Refusal, RuleName, SiteId, Span, Tally,
    Time,
};

use crate::allowances::{LEASE_MARGIN, align};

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
        // A floor takes room in every group above its own.
        Change::SetFloor(_)
        | Change::HandOver(_)
        | Change::NameHeir(..)
        | Change::DismissHeir
        | Change::Forget(_)
        | Change::Recover => &charter.groups[0].path,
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

/// Returns the next edition, whose allowances are still to be moved. If one edit is refused, none is made.
pub fn amend(before: &Charter, edits: &[Edit], now: Time) -> Result<Charter, Refusal> {
    let mut charter = Charter { edition: before.edition + 1, ..before.clone() };
    for Edit { group, change } in edits {
        make(&mut charter, before, group, change, now)?;
    }
    for Edit { group, change } in edits {
        if matches!(change, Change::SetQuota(_) | Change::RemoveGroup) {
            keep_borrower_capped(before, &mut charter, group, edits);
        }
    }
    let is_news = (charter.keeper, charter.lease) != (before.keeper, before.lease)
        || charter.vouchers.iter().any(|site| !before.vouchers.contains(site))
        || charter.heir != before.heir;
    if let Some(heir) = charter.heir.as_mut().filter(|_| is_news) {
        heir.must_see = before.version + 1;
        // The keeper cannot renew leases once the heir's time has run out, and the heir must be in time to do so.
        if !heir.is_dismissed && !(Span::minutes(15)..=Span(charter.lease.0 / 2)).contains(&heir.after) {
            let reason = format!(
                "the time after which an heir may take over must be from 15m to half of the lease, which is {}",
                charter.lease
            );
            return refuse(RuleName::VoLease, reason);
        }
    }
    Ok(charter)
}

fn make(
    charter: &mut Charter,
    before: &Charter,
    path: &str,
    change: &Change,
    now: Time,
) -> Result<(), Refusal> {
    if charter.is_dissolved() {
        return refuse(RuleName::VoDissolved, format!("the VO {} is dissolved", charter.name));
    }
    if matches!(change, Change::AddGroup | Change::SetQuota(_) | Change::SetShare(_)) {
        if Group::lineage(path).count() > Group::DEEPEST || path.len() > 255 {
            return refuse(
                RuleName::VoCharter,
                "groups are more than 8 deep, or a path is longer than 255 bytes".into(),
            );
        }
        for path in Group::lineage(path) {
            if let Err(place) = charter.groups.binary_search_by(|group| group.path.as_str().cmp(path)) {
                charter.groups.insert(place, Group::new(path.into()));
            }
        }
    }
    if matches!(change, Change::Split(_) | Change::Rebalance) && charter.vouchers.len() > 1 {
        align(charter, before, now);
    }
    let heir = charter.heir.map(|heir| heir.site);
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
        Change::AddMember(person) | Change::AddManager(person)
            if person.user.len() > Person::LONGEST_NAME =>
        {
            return refuse(
                RuleName::VoPerson,
                format!("a person's name may have {} bytes", Person::LONGEST_NAME),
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
        Change::RemoveSite(site) | Change::Forget(site) if *site == charter.keeper => {
            return refuse(
                RuleName::VoVoucher,
                "that site keeps the VO; first run `intertie vo handover`".into(),
            );
        }
        Change::RemoveSite(site) if !charter.vouchers.contains(site) => {
            return refuse(RuleName::VoVoucher, "that site does not vouch for the VO".into());
        }
        Change::RemoveSite(site) if heir == Some(*site) => {
            return refuse(
                RuleName::VoVoucher,
                "that site is the VO's heir; first run `intertie vo heir remove`".into(),
            );
        }
        Change::Dissolve if heir.is_some() => {
            return refuse(
                RuleName::VoVoucher,
                "the VO has an heir; first run `intertie vo heir remove`".into(),
            );
        }
        Change::RemoveSite(site) | Change::Forget(site) => {
            if matches!(change, Change::Forget(_)) {
                forget(charter, *site, now)?;
                charter.heir.take_if(|heir| heir.site == *site);
            }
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
        Change::Split(weights) if !weights.is_empty() && weights.iter().all(|(_, weight)| *weight == 0) => {
            return refuse(RuleName::QuotaSplit, "a split must give some site a weight above 0".into());
        }
        Change::Split(_) | Change::Rebalance => {
            let groups =
                charter.groups.iter_mut().filter(|group| beneath(group) && !group.allowances.is_empty());
            let groups: Vec<_> = groups.collect();
            if groups.is_empty() {
                let reason = format!(
                    "nothing is split: that takes a quota at or beneath {path}, and several vouching sites"
                );
                return refuse(RuleName::QuotaSplit, reason);
            }
            let weight = |site: SiteId| match change {
                Change::Split(weights) if !weights.is_empty() => {
                    weights.iter().find(|weight| weight.0 == site).map_or(0, |weight| weight.1)
                }
                _ => 1,
            };
            for (allowance, holder) in
                groups.into_iter().flat_map(|group| group.allowances.iter_mut().zip(&charter.holders))
            {
                allowance.weight = weight(holder.site);
            }
        }
        Change::SetFloor(floor) => group.floor = checked_floor(*floor, group, charter.vouchers.len() as u64)?,
        Change::HandOver(site) | Change::NameHeir(site, _) if *site == charter.keeper => {
            return refuse(RuleName::VoVoucher, "that site keeps the VO already".into());
        }
        Change::HandOver(site) | Change::NameHeir(site, _) if !charter.vouchers.contains(site) => {
            return refuse(
                RuleName::VoVoucher,
                "that site does not vouch for the VO; add it with `intertie vo site add`".into(),
            );
        }
        Change::HandOver(site) => {
            (charter.keeper, charter.handovers) = (*site, charter.handovers.saturating_add(1));
            charter.heir.take_if(|heir| heir.site == *site);
        }
        Change::NameHeir(site, _) if heir.is_some_and(|heir| heir != *site) => {
            return refuse(
                RuleName::VoVoucher,
                "the VO has another heir; first run `intertie vo heir remove`".into(),
            );
        }
        Change::NameHeir(site, after) => {
            charter.heir = Some(Heir { site: *site, after: *after, must_see: 0, is_dismissed: false });
        }
        Change::DismissHeir => match &mut charter.heir {
            Some(heir) => heir.is_dismissed = true,
            None => return refuse(RuleName::VoVoucher, "the VO has no heir".into()),
        },
        Change::Recover => return refuse(RuleName::VoVoucher, "only the VO's heir can take it over".into()),
    }
    Ok(())
}

/// Ends a site's lease now. Its hours stay set aside, since it may have spent them. Where an heir has taken them to be
/// unlimited, they become what the site was last known to have.
fn forget(charter: &mut Charter, site: SiteId, now: Time) -> Result<(), Refusal> {
    let Some(place) = charter.holders.iter().position(|holder| holder.site == site) else {
        return refuse(RuleName::VoVoucher, "that site holds nothing of the VO".into());
    };
    charter.holders[place].expires = charter.holders[place].expires.min(now - LEASE_MARGIN);
    for one in charter.groups.iter_mut().filter_map(|group| group.allowances.get_mut(place)) {
        let known = one.cap + one.excess;
        one.held =
            Tally::from_fn(
                |measure| if one.held[measure] == u64::MAX { known[measure] } else { one.held[measure] },
            );
    }
    Ok(())
}

/// A new floor must leave room for that of every vouching site. One that the group has may stay after its quota has changed.
fn checked_floor(floor: Tally, group: &Group, sites: u64) -> Result<Tally, Refusal> {
    for measure in
        Measure::ALL.into_iter().filter(|measure| ![0, group.floor[*measure]].contains(&floor[*measure]))
    {
        let (whole, each) = (group.quota.cap()[measure], measure.words(floor[measure]));
        if whole == u64::MAX {
            return refuse(
                RuleName::QuotaSplit,
                format!(
                    "a floor of {each} has no effect, since {} may hold or borrow any amount of that",
                    group.path
                ),
            );
        }
        if floor[measure].saturating_mul(sites) > whole {
            let reason = format!(
                "a floor of {each} at each of {sites} sites is more than the {} of {}",
                measure.words(whole),
                group.path
            );
            return refuse(RuleName::QuotaSplit, reason);
        }
    }
    Ok(floor)
}

/// A group whose siblings have no quota borrows from idle machines. One that has just lost its last lender must not gain
/// by that, so it is left with nothing to borrow until a manager says otherwise.
fn keep_borrower_capped(before: &Charter, charter: &mut Charter, changed: &str, edits: &[Edit]) {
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
            && charter.groups[last].quota.borrows()
            && !edits.iter().any(|edit| {
                edit.group == charter.groups[last].path && matches!(edit.change, Change::SetQuota(_))
            })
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
