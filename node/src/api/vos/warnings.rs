//! What a site's admin and a VO's managers should hear before it stops their jobs.

use intertie_core::Site;
use intertie_host::clock::now;
use intertie_protocol::{Charter, Signed, SiteId};

use super::quotas::{has_budget, quota_views};
use crate::api::naming::vo_label;

/// The most warnings about budgets in the site's status.
const MOST_BUDGETS: usize = 20;

/// A VO's keeper and a vouching site lose touch some time after their last agreement has ended.
fn of_parting(site: &Site, charter: &Signed<Charter>, partner: SiteId) -> Option<String> {
    let is_in_force = |(other, versions): (SiteId, &intertie_core::AgreementVersions)| {
        other == partner && versions.in_force(now()).is_some()
    };
    let are_homes =
        [site.id(), partner].iter().all(|one| charter.vouchers.contains(one)) && partner != site.id();
    if !are_homes
        || ![site.id(), partner].contains(&charter.keeper)
        || site.has_left(charter.vo())
        || site.all_versions().any(is_in_force)
    {
        return None;
    }
    let (vo, name) = (vo_label(site, charter.vo()), site.name_of(partner));
    Some(match charter.keeper == site.id() {
        true => format!(
            "this site keeps the VO {vo}, but has no agreement with {name}, which vouches for it; that site's users will lose the VO \
             unless you run `intertie vo handover {vo} SITE` within 30 days of the agreement's end"
        ),
        false => format!(
            "this site vouches for the VO {vo}, but has no agreement with its keeper, {name}; see `intertie vo leave {vo}`"
        ),
    })
}

/// What ending the last agreement with a partner means for the VOs that the two sites share.
pub(in crate::api) fn of_partner(site: &Site, partner: SiteId) -> Vec<String> {
    site.charters().filter_map(|charter| of_parting(site, charter, partner)).collect()
}

pub(super) fn of_government(site: &Site, charter: &Signed<Charter>) -> Vec<String> {
    let heir = charter.heir.filter(|heir| charter.keeper == site.id() && !site.is_connected(heir.site));
    let heir = heir.map(|heir| {
        format!(
            "{}, the heir of the VO {}, cannot be reached; after {} of that the VO cannot be changed here, and no lease is renewed",
            site.name_of(heir.site),
            vo_label(site, charter.vo()),
            heir.after
        )
    });
    charter.vouchers.iter().filter_map(|partner| of_parting(site, charter, *partner)).chain(heir).collect()
}

pub(in crate::api) fn of_site(site: &Site) -> Vec<String> {
    let vouched = || site.charters().filter(|charter| charter.vouchers.contains(&site.id()));
    let budgeted = vouched().filter(|charter| charter.groups.iter().any(|group| has_budget(&group.quota)));
    let quotas = budgeted.flat_map(|charter| quota_views(site, charter, &charter.groups[0].path));
    let budgets = quotas.filter_map(|quota| quota.warning).take(MOST_BUDGETS);
    vouched().flat_map(|charter| of_government(site, charter)).chain(budgets).collect()
}
