//! A VO as one document, and the changes that would make a VO match such a document.

use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use axum::extract::Path;
use intertie_api_types::vos::{Applied, Applying, GroupEntry, NewQuota, VoFile, VoView};
use intertie_core::Site;
use intertie_host::clock::now;
use intertie_protocol::{
    Change, Charter, Edit, Group, Mode, Name, Person, Quota, Signed, SiteId, Span, Tally,
};

use super::changes::{applied, check_token, floor_of, govern, person_in, quota, site_in};
use super::{found, in_words, look, opened_for, refused};
use crate::api::access::{Caller, Who};
use crate::api::naming::{group_named, path_in};
use crate::api::{Answer, Failure, Given, State, audit};

/// The weights of a split. It is empty if the split is even.
type Weights = BTreeMap<SiteId, u32>;

/// A site that is not yet among the holders gets the least weight that any other has.
fn weights_of(charter: &Charter, group: &Group, sites: &[SiteId]) -> Weights {
    let known: Weights = charter
        .holders
        .iter()
        .zip(&group.allowances)
        .map(|(holder, one)| (holder.site, one.weight))
        .collect();
    let least = known.values().copied().filter(|weight| *weight > 0).min().unwrap_or(1);
    uneven(sites.iter().map(|site| (*site, known.get(site).copied().unwrap_or(least))).collect())
}

fn uneven(weights: Weights) -> Weights {
    if weights.values().min() == weights.values().max() { Weights::new() } else { weights }
}

fn file_of(site: &Site, charter: &Signed<Charter>, opened: &Charter) -> VoFile {
    let people = |people: &[Person]| {
        let names: BTreeSet<_> =
            people.iter().map(|one| format!("{}@{}", one.user, site.name_of(one.site))).collect();
        names.into_iter().collect()
    };
    let named = |tally: Tally| (tally != Tally::UNLIMITED).then(|| format!("{tally:#}"));
    let entry = |group: &Group| {
        let Group { quota, floor, .. } = group;
        let usual = if quota.limit == Tally::UNLIMITED { Mode::None } else { Mode::Fixed };
        GroupEntry {
            path: group.path.clone(),
            quota: named(quota.limit),
            mode: (quota.mode != usual).then(|| quota.mode.name().into()),
            borrow: named(quota.borrow),
            lend: named(quota.lend),
            period: (quota.period != Quota::NONE.period).then(|| quota.period_in_words()),
            floor: named(floor.without_zeros()),
            share: (group.share != 1).then_some(group.share),
            managers: people(&group.managers),
            members: people(&group.members),
            split: weights_of(opened, group, &opened.vouchers)
                .into_iter()
                .map(|(id, weight)| (site.name_of(id), weight))
                .collect(),
        }
    };
    VoFile {
        name: charter.name.to_string(),
        id: Some(charter.vo().to_string()),
        sites: Some(charter.vouchers.iter().map(|id| site.name_of(*id)).collect()),
        lease: Some(charter.lease.to_string()),
        group: opened.groups.iter().map(entry).collect(),
    }
}

pub(in crate::api) async fn export(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<VoFile> {
    let export = move |site: &Site| {
        let (charter, _) = group_named(site, &typed)?;
        Ok(Json(file_of(site, charter, &opened_for(site, charter, &caller)?)))
    };
    daemon.engine.query(export).await
}

/// Reads one group of a file. `charter` has the vouching sites that the file names.
fn wanted_group(
    site: &Site,
    charter: &Charter,
    path: String,
    entry: &GroupEntry,
) -> Result<(Group, Weights), Failure> {
    let amounts =
        |typed: &Option<String>| typed.as_deref().map(Tally::parse).transpose().map_err(Failure::invalid);
    let limit = amounts(&entry.quota)?.unwrap_or(Tally::UNLIMITED);
    let period = entry.period.as_deref().map(Quota::parse_period).transpose().map_err(Failure::invalid)?;
    let asked = NewQuota {
        limit: limit.into(),
        mode: entry.mode.clone().or((limit == Tally::UNLIMITED).then(|| "none".into())),
        borrow: amounts(&entry.borrow)?.map(Into::into),
        lend: amounts(&entry.lend)?.map(Into::into),
        period_s: period.map(|period| period.0 / 1000),
        monthly: period == Some(Quota::MONTH),
        replaces: None,
    };
    let vouching = |id: SiteId| match charter.vouchers.contains(&id) {
        true => Ok(id),
        false => Err(Failure::invalid(format!(
            "{} does not vouch for the VO; add it to `sites`",
            site.name_of(id)
        ))),
    };
    let person =
        |text: &String| person_in(site, charter, text).and_then(|one| vouching(one.site).map(|_| one));
    let people =
        |typed: &[String]| typed.iter().map(person).collect::<Result<BTreeSet<_>, _>>().map(Vec::from_iter);
    let group = Group {
        members: people(&entry.members)?,
        managers: people(&entry.managers)?,
        share: Some(entry.share.unwrap_or(1))
            .filter(|share| *share > 0)
            .ok_or_else(|| Failure::invalid("a share is 1 or more"))?,
        quota: quota(&asked)?,
        floor: amounts(&entry.floor)?.map_or(Tally::ZERO, floor_of),
        ..Group::new(path)
    };
    let mut weights: Weights = charter.vouchers.iter().map(|id| (*id, 0)).collect();
    for (name, weight) in &entry.split {
        weights.insert(vouching(site_in(site, charter, name.trim())?)?, *weight);
    }
    if !entry.split.is_empty() && weights.values().all(|weight| *weight == 0) {
        return Err(Failure::invalid("a split must give some site a weight above 0"));
    }
    if !entry.split.is_empty() && !group.quota.limits() {
        return Err(Failure::invalid("only a quota can be split; give the group one, or leave out `split`"));
    }
    Ok((group, uneven(weights)))
}

/// Reads the groups of a file, and adds those that it leaves out above them.
fn wanted_groups(
    site: &Site,
    charter: &Charter,
    file: &VoFile,
) -> Result<BTreeMap<String, (Group, Weights)>, Failure> {
    if !(1..=Edit::MOST).contains(&file.group.len()) {
        return Err(Failure::invalid(format!(
            "the file must have 1 to {} of [[group]], such as one with path = \"/{}\"",
            Edit::MOST,
            charter.name
        )));
    }
    let (mut wanted, mut spellings) = (BTreeMap::new(), BTreeMap::new());
    for entry in &file.group {
        let at_entry = |failure: Failure| failure.at(&format!("the group {}", entry.path));
        let mut names = entry.path.trim().trim_start_matches('/').split('/');
        if !names.next().is_some_and(|first| charter.name.matches(first.trim())) {
            return Err(at_entry(Failure::invalid(format!("its path must begin with /{}", charter.name))));
        }
        // Paths that differ only in their letter case are one group, as the charter or the file first spells it.
        let typed = path_in(charter, names).map_err(at_entry)?;
        let spell = |parent: String, name: &str| {
            let path = format!("{parent}/{name}");
            spellings.entry(path.to_ascii_lowercase()).or_insert(path).clone()
        };
        let path = typed.split('/').skip(1).fold(String::new(), spell);
        if wanted.insert(path.clone(), wanted_group(site, charter, path, entry).map_err(at_entry)?).is_some()
        {
            return Err(at_entry(Failure::invalid("it is listed twice")));
        }
    }
    for path in spellings.into_values() {
        wanted.entry(path.clone()).or_insert_with(|| (Group::new(path), Weights::new()));
    }
    Ok(wanted)
}

/// What makes one group `new` of `old`. The people of a site that no longer vouches have gone with it.
fn changes_to(old: &Group, new: &Group, vouchers: &[SiteId]) -> Vec<Change> {
    let lacking = |all: &[Person], others: &[Person], change: fn(Person) -> Change| -> Vec<_> {
        let others: BTreeSet<_> = others.iter().collect();
        all.iter()
            .filter(|one| vouchers.contains(&one.site) && !others.contains(one))
            .cloned()
            .map(change)
            .collect()
    };
    let terms = [
        (old.quota != new.quota).then(|| Change::SetQuota(new.quota.into())),
        (old.floor != new.floor).then_some(Change::SetFloor(new.floor)),
        (old.share != new.share).then_some(Change::SetShare(new.share)),
    ];
    let people = [
        lacking(&new.managers, &old.managers, Change::AddManager),
        lacking(&old.managers, &new.managers, Change::RemoveManager),
        lacking(&new.members, &old.members, Change::AddMember),
        lacking(&old.members, &new.members, Change::RemoveMember),
    ];
    terms.into_iter().flatten().chain(people.concat()).collect()
}

/// The edits that make a charter, whose people's names are decrypted, match a file.
fn difference(site: &Site, old: &Charter, file: &VoFile) -> Result<Vec<Edit>, Failure> {
    let (root, mut edits) = (&old.groups[0].path, Vec::new());
    let mut add = |group: &str, change| edits.push(Edit { group: group.into(), change });
    let sites =
        file.sites.as_ref().map(|names| names.iter().map(|name| site_in(site, old, name.trim())).collect());
    let sites: Option<BTreeSet<_>> = sites.transpose()?;
    let vouchers = sites.map_or(old.vouchers.clone(), Vec::from_iter);
    if !vouchers.contains(&old.keeper) {
        return Err(Failure::invalid(format!(
            "`sites` must have {}, which keeps the VO",
            site.name_of(old.keeper)
        )));
    }
    vouchers.iter().filter(|id| !old.vouchers.contains(id)).for_each(|id| add(root, Change::AddSite(*id)));
    old.vouchers.iter().filter(|id| !vouchers.contains(id)).for_each(|id| add(root, Change::RemoveSite(*id)));
    let lease = file
        .lease
        .as_deref()
        .map(str::parse::<Span>)
        .transpose()
        .map_err(|error| Failure::invalid(error).at("`lease`"))?;
    lease
        .filter(|lease| *lease != old.lease)
        .into_iter()
        .for_each(|lease| add(root, Change::SetLease(lease)));

    let wanted = wanted_groups(site, &Charter { vouchers: vouchers.clone(), ..old.clone() }, file)?;
    let is_topmost =
        |group: &&Group| Group::lineage(&group.path).nth(1).is_some_and(|parent| wanted.contains_key(parent));
    let unwanted = old.groups.iter().filter(|group| !wanted.contains_key(&group.path));
    unwanted.filter(is_topmost).for_each(|group| add(&group.path, Change::RemoveGroup));
    let earlier = |path: &str| old.find(path).map(|index| &old.groups[index]);
    for (path, (group, _)) in &wanted {
        if earlier(path).is_none() {
            add(path, Change::AddGroup);
        }
        let changes = changes_to(earlier(path).unwrap_or(&Group::new(path.clone())), group, &vouchers);
        changes.into_iter().for_each(|change| add(path, change));
    }
    // A split also sets that of the groups beneath.
    let mut splits = BTreeMap::new();
    for (path, (_, weights)) in
        wanted.iter().filter(|(_, (group, _))| group.quota.limits() && vouchers.len() > 1)
    {
        let inherited = Group::lineage(path).find_map(|above| splits.get(above).cloned());
        if *weights
            != inherited.or(earlier(path).map(|group| weights_of(old, group, &vouchers))).unwrap_or_default()
        {
            add(path, Change::Split(weights.clone().into_iter().collect()));
            splits.insert(path.as_str(), weights.clone());
        }
    }
    // An edit may change another group's quota in passing, and the file has the last word on that.
    let amended =
        intertie_policy::amend(old, &edits, now()).map_err(|refusal| refused(site, site.id(), refusal))?;
    for group in amended.groups.iter().filter(|group| group.quota != wanted[&group.path].0.quota) {
        edits.push(Edit {
            group: group.path.clone(),
            change: Change::SetQuota(wanted[&group.path].0.quota.into()),
        });
    }
    Ok(edits)
}

/// The VO that a file is about. Without an id, that is the VO of its name that this site vouches for, if there is one.
fn subject<'a>(site: &'a Site, file: &VoFile) -> Result<Option<&'a Signed<Charter>>, Failure> {
    let name = name_in(file)?;
    let Some(id) = &file.id else {
        let is_vouched = site
            .charters()
            .any(|charter| charter.name.matches(name.as_str()) && charter.vouchers.contains(&site.id()));
        return is_vouched.then(|| group_named(site, name.as_str()).map(|(charter, _)| charter)).transpose();
    };
    let found = site.charters().find(|charter| {
        charter.name.matches(name.as_str()) && charter.vo().to_string().eq_ignore_ascii_case(id.trim())
    });
    found.map(Some).ok_or_else(|| {
        Failure::missing(format!(
            "this site knows no VO {name} with that id; to make a new VO of the file, leave out `id`"
        ))
    })
}

fn name_in(file: &VoFile) -> Result<Name, Failure> {
    file.name.trim().trim_start_matches('/').parse().map_err(|error| Failure::invalid(error).at("`name`"))
}

/// What the file would change, or what it would make of a new VO.
fn preview(site: &Site, caller: &Caller, file: &VoFile) -> Result<Applied, Failure> {
    if let Some(charter) = subject(site, file)? {
        let opened = opened_for(site, charter, caller)?;
        let edits = difference(site, &opened, file)?;
        let amended = intertie_policy::amend(&opened, &edits, now());
        if !charter.groups[0].managers.is_empty()
            && amended.is_ok_and(|new| new.groups[0].managers.is_empty())
        {
            return Err(Failure::invalid(format!(
                "the file would leave the VO with no manager; list one under `managers` of the group {}",
                charter.groups[0].path
            )));
        }
        return Ok(applied(site, charter.vo(), &edits));
    }
    let (mut fresh, founder) = (
        Charter::new(name_in(file)?, site.id(), now()),
        Person { site: site.id(), user: caller.user.clone() },
    );
    if !caller.is_admin {
        return Err(Failure::missing(format!(
            "this site vouches for no VO {}, and only its admins can make one",
            fresh.name
        )));
    }
    (fresh.groups[0].members, fresh.groups[0].managers) = (vec![founder.clone()], vec![founder]);
    let mut changes = applied(site, site.own_vo(), &difference(site, &fresh, file)?).changes;
    changes.insert(
        0,
        intertie_api_types::vos::Made { group: fresh.groups[0].path.clone(), change: "make the VO".into() },
    );
    Ok(Applied { vo: fresh.name.to_string(), version: 0, changes })
}

pub(in crate::api) async fn apply(
    daemon: State,
    caller: Who,
    Given(Applying { file, dry_run }): Given<Applying>,
) -> Answer<Applied> {
    let (asked, viewer) = (file.clone(), caller.0.clone());
    let mut planned = daemon.engine.query(move |site| preview(site, &viewer, &asked)).await?;
    if dry_run {
        return Ok(Json(planned));
    }
    check_token(&caller)?;
    let (is_new, viewer) = (planned.version == 0, caller.0.clone());
    if is_new {
        let (name, founder) = (name_in(&file)?, viewer.clone());
        let create = move |site: &mut Site| {
            found(site, name, founder.user.clone()).and_then(|vo| look(site, vo, &founder))
        };
        let _: Json<VoView> = audit::change(&daemon, (&caller, "vo.create"), in_words, create).await?;
    }
    let work_out = move |site: &Site| {
        let charter = subject(site, &file)?.ok_or_else(|| Failure::failed("the VO is gone"))?;
        Ok((charter.vo(), difference(site, &opened_for(site, charter, &viewer)?, &file)?))
    };
    let (vo, edits) = govern(&daemon, &caller, work_out).await?;
    let made = daemon.engine.query(move |site| applied(site, vo, &edits)).await;
    planned.changes.truncate(is_new.into());
    Ok(Json(Applied { changes: planned.changes.into_iter().chain(made.changes).collect(), ..made }))
}
