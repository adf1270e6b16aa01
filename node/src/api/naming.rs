//! VOs, groups and sites as users name them, and as they are shown.

use std::collections::BTreeMap;

use intertie_protocol::{Charter, Label, Name, Signed, SiteId, VoId};

use super::Failure;
use intertie_core::Site;

/// With the beginning of its id if the site knows another of that name.
pub(super) fn vo_label(site: &Site, vo: VoId) -> String {
    let Some(charter) = site.charter(vo) else {
        let owner = site.peers().find(|(id, _)| site.card_of(*id).is_some_and(|card| card.vo == vo));
        let name = owner
            .map(|(owner, _)| site.name_of(owner))
            .or_else(|| site.name_in_pleas(vo).map(ToString::to_string));
        return name.map_or(vo.short(), |name| format!("{name}@{}", vo.short()));
    };
    let twin = site
        .charters()
        .any(|other| other.vo() != vo && !other.is_dissolved() && other.name.matches(charter.name.as_str()));
    if twin { format!("{}@{}", charter.name, vo.short()) } else { charter.name.to_string() }
}

/// Of several with one name, one that was made here is meant before one that is vouched for, and that before the rest.
/// So a partner cannot take a name from a VO of this site.
pub(super) fn vo_named<'a>(site: &'a Site, label: &Label) -> Result<&'a Signed<Charter>, Failure> {
    let living = || site.charters().filter(|charter| !charter.is_dissolved());
    let mut found: Vec<_> =
        living().filter(|charter| label.matches(&charter.name, &charter.vo().0)).collect();
    let nearness =
        |charter: &Signed<Charter>| (site.is_founded_here(charter), charter.vouchers.contains(&site.id()));
    let nearest = found.iter().map(|charter| nearness(charter)).max();
    found.retain(|charter| Some(nearness(charter)) == nearest);
    let labels = |charters: &[&Signed<Charter>]| {
        charters.iter().take(20).map(|charter| vo_label(site, charter.vo())).collect::<Vec<_>>().join(", ")
    };
    match found[..] {
        [one] => Ok(one),
        [] => Err(Failure::missing(format!(
            "this site knows no VO {label}; it knows {}",
            labels(&living().collect::<Vec<_>>())
        ))),
        _ => Err(Failure::invalid(format!("several VOs are named {label}; write one of {}", labels(&found)))),
    }
}

/// A path beneath a VO, in the charter's letter case as far as its groups exist.
pub(super) fn path_in<'a>(
    charter: &Charter,
    names: impl Iterator<Item = &'a str>,
) -> Result<String, Failure> {
    names.filter(|name| !name.is_empty()).take(64).try_fold(format!("/{}", charter.name), |parent, name| {
        let path = format!("{parent}/{}", name.trim().parse::<Name>().map_err(Failure::invalid)?);
        let known = charter
            .find(&path)
            .or_else(|| charter.groups.iter().position(|group| group.path.eq_ignore_ascii_case(&path)));
        Ok(known.map_or(path, |index| charter.groups[index].path.clone()))
    })
}

/// Reads `atlas`, `/atlas/production` or `atlas@1f2e/production`.
pub(super) fn group_named<'a>(site: &'a Site, typed: &str) -> Result<(&'a Signed<Charter>, String), Failure> {
    let mut names = typed.trim().trim_start_matches('/').split('/');
    let label = names.next().unwrap_or_default().parse().map_err(Failure::invalid)?;
    let charter = vo_named(site, &label)?;
    Ok((charter, path_in(charter, names)?))
}

/// This site or a partner.
pub(super) fn partner_named(site: &Site, name: &str) -> Result<SiteId, Failure> {
    site.site_named(name).ok_or_else(|| {
        Failure::missing(format!(
            "this site has no agreement with a site named {name:?}; see `intertie peers`"
        ))
    })
}

/// The same, or else a member, or a site beyond a partner. Those may share a name.
pub(super) fn site_named(site: &Site, typed: &str) -> Result<SiteId, Failure> {
    if let Some(partner) = site.site_named(typed.trim()) {
        return Ok(partner);
    }
    let label: Label = typed.parse().map_err(Failure::invalid)?;
    let members = site.member_names().map(|(id, name)| (id, name.clone()));
    let all = members.chain(site.sites_beyond().cloned());
    let found: BTreeMap<_, _> =
        all.filter(|(id, name)| label.precision() > 0 && label.matches(name, &id.0)).collect();
    let labels: Vec<_> = found.iter().take(20).map(|(id, name)| format!("{name}@{}", id.short())).collect();
    match found.first_key_value() {
        Some((id, _)) if found.len() == 1 => Ok(*id),
        Some(_) => Err(Failure::invalid(format!(
            "several sites are named {label}; write one of {}",
            labels.join(", ")
        ))),
        None => {
            Err(Failure::missing(format!("this site knows no site named {typed:?}; see `intertie peers`")))
        }
    }
}
