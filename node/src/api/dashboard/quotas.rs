//! Each VO's quotas against their usage, and the form with which a manager changes one.

use axum::Json;
use intertie_api_types::vos::{Amendment, ChangeView, NewQuota, QuotaView, Tallies};
use intertie_core::Governor;
use intertie_protocol::{Measure, Mode, Span, Tally};
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::Value;

use super::parts::{Shown, done, frame, table};
use crate::api::access::{Caller, Who};
use crate::api::naming::group_named;
use crate::api::vos::{self, Subtree};
use crate::api::{Answer, Failure, Given, Params, State};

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

fn rows((quota, may_edit): (&QuotaView, bool)) -> Vec<Markup> {
    let group = html! {
        td { (quota.group) } td { (quota.mode) } td { (usage(quota.used, quota.limit)) } td { (quota.waiting_cpus) }
        td { @if may_edit { a href={ "#/quotas/edit?group=" (quota.group) } aria-label={ "Edit " (quota.group) } { "Edit" } } }
    };
    let allowances = quota.allowances.iter().map(|part| {
        html! {
            td.faint { "↳ from " (part.site) } td.faint { "allowance" @if part.releasing { ", being moved" } }
            td { @if let Some(used) = part.used { (usage(used, part.allowance)) } @else { (Tally::from(part.allowance)) span.faint { "; its usage is not known here" } } }
            td { @if let Some(cpus) = part.waiting_cpus { (cpus) } } td {}
        }
    });
    [group].into_iter().chain(allowances).collect()
}

pub(super) async fn list(daemon: State, caller: Who, subtree: Params<Subtree>) -> Shown {
    let Json(mut quotas) = vos::quotas(daemon.clone(), subtree).await?;
    let hidden = quotas.split_off(MOST_GROUPS.min(quotas.len())).len();
    let rights = may_edit(&daemon, &caller, &quotas).await;
    let all: Vec<_> = quotas.iter().zip(rights).collect();
    let body = html! {
        @for vo in all.chunk_by(|one, other| one.0.vo_id == other.0.vo_id) {
            h2 { "VO " (vo[0].0.group.split('/').nth(1).unwrap_or_default()) }
            (table(&["Group", "Mode", "Used of its quota", "CPUs waiting", "Change"], vo.iter().copied().flat_map(rows), html! {}))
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
    let Json(quotas) = vos::quotas(daemon.clone(), subtree).await?;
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
            label { "Hours are counted over" input name="period" value=(Span::seconds(quota.period_s)) required; }
            p.faint {
                "Write amounts like " code { "cpus=8,memory=32G,gpus=1,jobs=4,cpu-hours=1000" } ", or " code { "unlimited" }
                ". A quota holds over all sites, and cutting it ends no job."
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
    let limit = amounts(&form.limit)?;
    let quota = NewQuota {
        limit: limit.into(),
        mode: Some(form.mode),
        borrow: bound(&form.borrow)?,
        lend: bound(&form.lend)?,
        period_s: Some(form.period.parse::<Span>().map_err(Failure::invalid)?.0 / 1000),
        replaces: Some(form.revision),
    };
    let message = format!("The quota of {} is now {limit:#}.", form.group);
    let amendment = Amendment { group: form.group, change: ChangeView::SetQuota(quota.into()) };
    vos::amend(daemon, caller, Given(amendment)).await.and_then(|_| done(message, "#/quotas".into()))
}
