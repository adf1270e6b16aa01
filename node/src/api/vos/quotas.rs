//! Each group's quota, with what is used of it here and at the VO's other home sites.

use axum::Json;
use intertie_api_types::vos::{AllowanceView, QuotaView};
use intertie_core::Site;
use intertie_host::clock::now;
use intertie_protocol::{Allowance, Charter, Group, Holder, Measure, Quota, Signed, SiteId, Tally, Time};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::naming::{group_named, vo_label};
use crate::api::{Answer, Failure, Params, State};

/// A warning is given once this many hundredths of a budget are spent.
const NEARLY_SPENT: u128 = 80;

pub(super) fn revision(quota: &Quota) -> String {
    intertie_protocol::Hash::of(&intertie_protocol::codec::encode(quota)).short()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::api) struct Subtree {
    /// Only this one, and those beneath it.
    pub(in crate::api) group: Option<String>,
}

pub(in crate::api) async fn list(daemon: State, Params(subtree): Params<Subtree>) -> Answer<Vec<QuotaView>> {
    let read = move |site: &Site| {
        let Some(typed) = subtree.group else {
            let mut vouched: Vec<_> =
                site.charters().filter(|charter| charter.vouchers.contains(&site.id())).collect();
            vouched.sort_by_key(|charter| &charter.name);
            return Ok(Json(
                vouched
                    .into_iter()
                    .flat_map(|charter| quota_views(site, charter, &charter.groups[0].path))
                    .collect(),
            ));
        };
        let (charter, path) = group_named(site, &typed)?;
        charter
            .find(&path)
            .ok_or_else(|| Failure::missing(format!("there is no group {path}; see `intertie vo show`")))?;
        Ok(Json(quota_views(site, charter, &path)))
    };
    daemon.engine.query(read).await
}

pub(super) fn has_budget(quota: &Quota) -> bool {
    Measure::ALL.iter().any(|measure| measure.is_spent() && quota.cap()[*measure] != u64::MAX)
}

fn budget_warning(label: &str, quota: &Quota, used: Tally) -> Option<String> {
    let is_low = |measure: &Measure| {
        measure.is_spent()
            && used[*measure] > 0
            && u128::from(used[*measure]) * 100 >= u128::from(quota.cap()[*measure]) * NEARLY_SPENT
    };
    let measure = Measure::ALL.into_iter().find(is_low)?;
    let (left, whole) = (measure.words((quota.cap() - used)[measure]), measure.words(quota.cap()[measure]));
    Some(format!(
        "the budget of {label} is running out: {left} of {whole} are left until it renews at {:.0}",
        quota.period_around(now()).end
    ))
}

pub(super) fn quota_views(site: &Site, charter: &Signed<Charter>, top: &str) -> Vec<QuotaView> {
    let (vo, own, elsewhere) =
        (charter.vo(), site.release_of(charter.vo()), site.usage_elsewhere(charter.vo()));
    let missing: Vec<_> = elsewhere.missing.iter().map(|id| site.name_of(*id)).collect();
    let view = |(index, group): (usize, &Group)| {
        let (quota, period) = (&group.quota, group.quota.period_around(now()));
        let here = (
            site.quotas(vo).map_or(Tally::ZERO, |quotas| quotas.used(index)),
            own.usage(&group.path).map_or(0, |usage| usage.waiting),
        );
        let usage = |id: SiteId| {
            let release =
                site.releases(vo).find(|release| release.0 == id).map(|release| release.1.usage(&group.path));
            let told =
                release.map(|usage| usage.map_or((Tally::ZERO, 0), |usage| (usage.used, usage.waiting)));
            if id == site.id() { Some(here) } else { told }
        };
        let allowance = |(holder, allowance): (&Holder, &Allowance)| AllowanceView {
            site: site.name_of(holder.site),
            weight: allowance.weight,
            allowance: allowance.cap.into(),
            releasing: allowance.held != allowance.cap,
            expires: (holder.expires != Time::NEVER).then(|| holder.expires.to_string()),
            used: usage(holder.site).map(|usage| usage.0.into()),
            waiting_cpus: usage(holder.site).map(|usage| usage.1),
        };
        let others = elsewhere.groups.iter().find(|usage| usage.path == group.path);
        let spent = |used: Tally| if elsewhere.issued < period.start { used.held() } else { used };
        let used = here.0 + others.map_or(Tally::ZERO, |usage| spent(usage.used));
        let named = |tally: Tally| tally.without_zeros().into();
        let label = format!("/{}{}", vo_label(site, vo), &group.path[charter.groups[0].path.len()..]);
        QuotaView {
            warning: budget_warning(&label, quota, used),
            group: label,
            vo_id: vo.to_string(),
            mode: quota.mode.name().into(),
            limit: quota.limit.into(),
            borrow: quota.borrow.into(),
            lend: quota.lend.into(),
            period_s: (period.end - period.start).0 / 1000,
            monthly: quota.is_monthly(),
            renews: has_budget(quota).then(|| period.end.to_string()),
            revision: revision(quota),
            share: group.share,
            floor: named(group.floor),
            used: used.into(),
            borrowed: named(if quota.borrows() { used - quota.nominal() } else { Tally::ZERO }),
            waiting_cpus: here.1.saturating_add(others.map_or(0, |usage| usage.waiting)),
            missing: missing.clone(),
            allowances: charter.holders.iter().zip(&group.allowances).map(allowance).collect(),
        }
    };
    let beneath = |(_, group): &(usize, &Group)| Group::lineage(&group.path).any(|path| path == top);
    let mut groups: Vec<_> = charter.groups.iter().enumerate().filter(beneath).collect();
    groups.sort_by(|one, other| one.1.path.split('/').cmp(other.1.path.split('/')));
    groups.into_iter().map(view).collect()
}
