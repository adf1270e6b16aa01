//! What a VO's jobs have used, over all its home sites.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Path;
use intertie_api_types::vos::{VoUsage, VoUsageRow};
use intertie_core::Site;
use intertie_protocol::{Consumption, Span, Time};
use schemars::JsonSchema;
use serde::Deserialize;

use super::opened_for;
use crate::api::access::Who;
use crate::api::naming::group_named;
use crate::api::usage::instant;
use crate::api::{Answer, Failure, Params, State};

const COLUMNS: [&str; 4] = VoUsageRow::COLUMNS;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::api) struct Selection {
    /// Some of `group`, `user`, `site` and `host`, with commas between them. It is `group` if left out.
    by: Option<String>,
    /// `2026-12-01`, `2026-12-01T08:00+01:00`, or `30d` for 30 days ago.
    since: Option<String>,
    until: Option<String>,
}

pub(in crate::api) async fn sums(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Params(asked): Params<Selection>,
) -> Answer<VoUsage> {
    let by = asked.by.unwrap_or("group".into()).to_ascii_lowercase();
    let by: Vec<_> = by.split(',').map(str::trim).filter(|word| !word.is_empty()).collect();
    if let Some(stray) = by.iter().find(|word| !COLUMNS.contains(word)) {
        return Err(Failure::invalid(format!(
            "usage is not summed by {stray:?}: write group, user, site or host"
        )));
    }
    let [by_group, by_user, by_site, by_host] = COLUMNS.map(|column| by.contains(&column));
    let [since, until] = [asked.since, asked.until].map(|typed| typed.as_deref().map(instant).transpose());
    let during = since?.unwrap_or_default()..until?.unwrap_or(Time::NEVER);
    if during.is_empty() {
        return Err(Failure::invalid("`since` must lie before `until`"));
    }
    let find = move |site: &Site| {
        let (charter, _) = group_named(site, &typed)?;
        opened_for(site, charter, &caller).map(|_| charter.vo())
    };
    let census = daemon.census(daemon.engine.query(find).await?, during, None).await;
    let sum = move |site: &Site| {
        let mut sums = BTreeMap::<_, [u64; 3]>::new();
        for Consumption { group, user, home, host, jobs, cpu_ms, gpu_ms } in census.rows {
            // Users of one name at two sites are two people.
            let user = by_user.then(|| format!("{user}@{}", site.name_of(home)));
            let key = (
                by_group.then_some(group),
                user,
                by_site.then(|| site.name_of(home)),
                by_host.then(|| site.name_of(host)),
            );
            let sum = sums.entry(key).or_default();
            *sum =
                [sum[0].saturating_add(jobs), sum[1].saturating_add(cpu_ms), sum[2].saturating_add(gpu_ms)];
        }
        let hours = |ms: u64| ms as f64 / Span::hours(1).0 as f64;
        let row = |((group, user, site, host), [jobs, cpu, gpu]): (_, [u64; 3])| VoUsageRow {
            group,
            user,
            site,
            host,
            jobs,
            cpu_hours: hours(cpu),
            gpu_hours: hours(gpu),
        };
        VoUsage {
            rows: sums.into_iter().map(row).collect(),
            missing: census.missing.iter().map(|id| site.name_of(*id)).collect(),
        }
    };
    Ok(Json(daemon.engine.query(sum).await))
}
