//! Each VO's quotas against their usage, and the form with which a manager changes one.

use axum::Json;
use intertie_api_types::vos::{Amendment, ChangeView, NewQuota, QuotaView, Tallies};
use intertie_core::Governor;
use intertie_protocol::{Measure, Mode, Quota, Span, Tally, Time, VoId};
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::Value;

use super::parts::{Shown, done, frame, table, text, time};
use crate::api::access::{Caller, Who};
use crate::api::naming::group_named;
use crate::api::vos;
use crate::api::vos::quotas::Subtree;
use crate::api::{Answer, Failure, Given, Params, State};
use crate::charts::{Columns, Series};

/// Of the groups on the page of all VOs, and on that of one.
const MOST_GROUPS: usize = 1000;

/// A bar for each thing that the quota limits; without any, the CPUs in use.
fn usage(used: Tallies, limit: Tallies) -> Markup {
    let (used, limit) = (Tally::from(used), Tally::from(limit));
    html! {
        @for measure in Measure::ALL.into_iter().filter(|measure| limit[*measure] != u64::MAX) {
            @let words = format!("{} of {}", measure.words(used[measure]), measure.words(limit[measure]));
            div { meter value=(used[measure]) max=(limit[measure]) high=(limit[measure] as f64 * 0.9) aria-label=(words) {} (words) }
        }
        @if limit == Tally::UNLIMITED { (Measure::Cpus.words(used[Measure::Cpus])) span.faint { ", no limit" } }
    }
}

/// For each group, whether the caller may set its quota. Saving is judged again.
async fn may_edit(daemon: &State, caller: &Caller, quotas: &[QuotaView]) -> Vec<bool> {
    let groups: Vec<_> = quotas.iter().map(|quota| quota.group.clone()).collect();
    let who = Governor { user: caller.user.clone(), is_admin: caller.is_admin };
    let change = intertie_protocol::Change::SetQuota(intertie_protocol::Quota::NONE.into());
    let judge = move |site: &intertie_core::Site| {
        let may = |group: &String| {
            group_named(site, group)
                .is_ok_and(|(charter, path)| site.check_governor(&who, charter, &path, &change).is_ok())
        };
        groups.iter().map(may).collect()
    };
    daemon.engine.query(judge).await
}

fn period(quota: &QuotaView) -> String {
    if quota.monthly { "month".into() } else { Span::seconds(quota.period_s).to_string() }
}

/// The mode, with what the group may borrow and lend, its floor, and its period.
fn terms(quota: &QuotaView) -> Markup {
    let named = |amounts: Tallies| Some(Tally::from(amounts)).filter(|amounts| *amounts != Tally::UNLIMITED);
    html! {
        (quota.mode)
        @if ["extensible", "commitment"].contains(&quota.mode.as_str()) {
            div.faint { "may borrow " (named(quota.borrow).map_or("what is idle".into(), |most| most.to_string())) }
        }
        @if let Some(most) = named(quota.lend) { div.faint { "lends at most " (most) } }
        @if let Some(floor) = named(quota.floor) { div.faint { "each site keeps " (floor) } }
        @if let Some(renews) = &quota.renews { div.faint { "hours renew every " (period(quota)) ", next " (time(renews)) } }
    }
}

/// The CPU-hours that this site's jobs of a VO were charged on each of the last days, by the VO's largest groups.
fn history(site: &intertie_core::Site, vo: VoId) -> Option<Markup> {
    const DAYS: usize = 30;
    const CLASSES: [&str; 4] = ["home", "guests", "reserved", "other"];
    let (day, charter) = (Span::days(1).0, site.charter(vo)?);
    let first = (intertie_host::clock::now().0 / day + 1).saturating_sub(DAYS as u64);
    let mut groups = std::collections::BTreeMap::<_, Vec<f64>>::new();
    for (path, hour, spent) in site.quotas(vo)?.history().filter(|(_, hour, _)| hour.0 / day >= first) {
        let top = path.match_indices('/').nth(2).map_or(path, |(end, _)| &path[..end]);
        let days = groups.entry(top).or_insert_with(|| vec![0.0; DAYS]);
        days[((hour.0 / day - first) as usize).min(DAYS - 1)] +=
            spent[Measure::CpuTime] as f64 / Span::hours(1).0 as f64;
    }
    let mut groups: Vec<_> =
        groups.into_iter().filter(|(_, days)| days.iter().any(|hours| *hours > 0.0)).collect();
    groups.sort_by(|one, other| other.1.iter().sum::<f64>().total_cmp(&one.1.iter().sum()));
    if groups.len() > CLASSES.len() {
        let rest = groups.split_off(CLASSES.len() - 1);
        groups.push((
            "other groups",
            (0..DAYS).map(|day| rest.iter().map(|(_, days)| days[day]).sum()).collect(),
        ));
    }
    let series: Vec<_> = groups
        .into_iter()
        .zip(CLASSES)
        .map(|((meaning, values), class)| Series { class, meaning, values })
        .collect();
    let labels = (first..).take(DAYS).map(|number| Time(number * day).to_string()[5..10].into()).collect();
    let unit = "CPU-hours charged each day to the jobs that were submitted here";
    (!series.is_empty()).then(|| {
        html! { .card {
            (Columns { summary: unit, unit, labels, series, limit: None })
            @if charter.vouchers.len() > 1 { p.faint { code { "intertie vo usage " (charter.name) } " has the other sites' jobs too." } }
        } }
    })
}

fn rows((quota, may_edit): (&QuotaView, bool)) -> Vec<Markup> {
    let borrowed = Tally::from(quota.borrowed);
    let group = html! {
        td { (quota.group) }
        td { (usage(quota.used, quota.limit)) @if borrowed != Tally::UNLIMITED { div { "borrowing " (borrowed) } } }
        td { (terms(quota)) } td { (quota.waiting_cpus) }
        td { @if may_edit { a href={ "#/quotas/edit?group=" (quota.group) } aria-label={ "Edit " (quota.group) } { "Edit" } } }
    };
    let allowances = quota.allowances.iter().map(|part| {
        html! {
            td.faint { "↳ from " (part.site) }
            td { @if let Some(used) = part.used { (usage(used, part.allowance)) } @else { (Tally::from(part.allowance)) span.faint { "; its usage is in the sum above" } } }
            td.faint { "allowance" @if part.releasing { ", being moved" } }
            td { @if let Some(cpus) = part.waiting_cpus { (cpus) } } td {}
        }
    });
    [group].into_iter().chain(allowances).collect()
}

pub(super) async fn list(daemon: State, caller: Who, subtree: Params<Subtree>) -> Shown {
    let Json(mut quotas) = vos::quotas::list(daemon.clone(), subtree).await?;
    let hidden = quotas.split_off(MOST_GROUPS.min(quotas.len())).len();
    let rights = may_edit(&daemon, &caller, &quotas).await;
    let all: Vec<_> = quotas.iter().zip(rights).collect();
    let shown: std::collections::BTreeSet<_> = quotas.iter().map(|quota| quota.vo_id.clone()).collect();
    let draw = move |site: &intertie_core::Site| {
        let vos = site
            .charters()
            .map(|charter| (charter.vo().to_string(), charter.vo()))
            .filter(|(id, _)| shown.contains(id));
        vos.filter_map(|(id, vo)| Some((id, history(site, vo)?)))
            .collect::<std::collections::BTreeMap<_, _>>()
    };
    let charts = daemon.engine.query(draw).await;
    let body = html! {
        @for vo in all.chunk_by(|one, other| one.0.vo_id == other.0.vo_id) {
            h2 { "VO " (vo[0].0.group.split('/').nth(1).unwrap_or_default()) }
            @for warning in vo.iter().filter_map(|(quota, _)| quota.warning.as_ref()) { p.warning.waits { (text(warning)) } }
            @if !vo[0].0.missing.is_empty() {
                p.warning.waits { "The usage at " (text(vo[0].0.missing.join(", "))) " is old or lacking, since it cannot be reached." }
            }
            (table(&["Group", "Used at all sites", "Terms", "CPUs waiting", "Change"], vo.iter().copied().flat_map(rows), html! {}))
            @if let Some(chart) = charts.get(&vo[0].0.vo_id) { (chart) }
        }
        @if quotas.iter().all(|quota| Tally::from(quota.limit) == Tally::UNLIMITED) {
            p.empty {
                "No quota is set, so only pools and agreements limit jobs. A VO's managers set one with Edit, and an admin makes a further VO with "
                code { "intertie vo create NAME" } "."
            }
        }
        @if hidden > 0 { p.faint { (hidden) " more groups are not shown; " code { "intertie quota show" } " lists all." } }
    };
    frame(&daemon, &caller, "quotas", "Quotas", body)
}

pub(super) async fn edit(daemon: State, caller: Who, subtree: Params<Subtree>) -> Shown {
    let Json(quotas) = vos::quotas::list(daemon.clone(), subtree).await?;
    let quota = quotas.first().ok_or_else(|| Failure::missing("there is no such group"))?;
    let exact = |amounts: Tallies| format!("{:#}", Tally::from(amounts));
    let bound = |bound: Tallies| (Tally::from(bound) != Tally::UNLIMITED).then(|| exact(bound));
    let body = html! {
        .card { (usage(quota.used, quota.limit)) }
        form.card data-to="/dashboard/quotas" {
            input type="hidden" name="group" value=(quota.group);
            input type="hidden" name="revision" value=(quota.revision);
            label { "Quota" input name="limit" value=(exact(quota.limit)) required; }
            label { "Mode" select name="mode" {
                @let present = if bound(quota.limit).is_none() { "fixed" } else { &quota.mode };
                @for mode in Mode::ALL.map(Mode::name) { option selected[mode == present] { (mode) } }
            } }
            label { "May borrow" input name="borrow" value=[bound(quota.borrow)] placeholder="as its mode allows"; }
            label { "May lend" input name="lend" value=[bound(quota.lend)] placeholder="all"; }
            label { "Hours are counted over" input name="period" value=(period(quota)) required; }
            p.faint {
                "Write amounts like " code { "cpus=8,memory=32G,gpus=1,jobs=4,cpu-hours=1000" } ", or " code { "unlimited" }
                ". The period is " code { "month" } " or a duration. A quota holds over all sites, and cutting it ends no job."
            }
            button.first { "Save" }
            a href="#/quotas" { "Back" }
        }
    };
    frame(&daemon, &caller, "quotas", &format!("Quota of {}", quota.group), body)
}

#[derive(Deserialize)]
pub(super) struct Form {
    group: String,
    revision: String,
    limit: String,
    mode: String,
    borrow: String,
    lend: String,
    period: String,
}

pub(super) async fn set(daemon: State, caller: Who, Given(form): Given<Form>) -> Answer<Value> {
    let amounts = |typed: &str| Tally::parse(typed).map_err(Failure::invalid);
    let bound =
        |typed: &str| (!typed.trim().is_empty()).then(|| amounts(typed).map(Tallies::from)).transpose();
    let (limit, period) =
        (amounts(&form.limit)?, Quota::parse_period(&form.period).map_err(Failure::invalid)?);
    let quota = NewQuota {
        limit: limit.into(),
        mode: Some(form.mode),
        borrow: bound(&form.borrow)?,
        lend: bound(&form.lend)?,
        period_s: Some(period.0 / 1000),
        monthly: period == Quota::MONTH,
        replaces: Some(form.revision),
    };
    let message = format!("The quota of {} is now {limit:#}.", form.group);
    let amendment = Amendment { group: form.group, change: ChangeView::SetQuota(quota.into()) };
    vos::changes::amend(daemon, caller, Given(amendment)).await.and_then(|_| done(message, "#/quotas".into()))
}
