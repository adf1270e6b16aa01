//! VOs and their quotas.

use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use intertie_api_types::states::VoStatus;
use intertie_api_types::vos::{
    AllowanceView, Amendment, ChangeView, GroupView, NewQuota, NewVo, QuotaView, VoView,
};
use intertie_core::{Governor, REPORT_GAP, Site, command};
use intertie_host::clock::now;
use intertie_protocol::{
    Allowance, Change, Charter, Group, Measure, Mode, Person, Quota, Refusal, Release, RuleName, Signed,
    SiteId, Span, Tally, Time, VoId,
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::access::{Caller, Who, token_refused};
use super::naming::{group_named, partner_named, vo_label};
use super::{Answer, Failure, Given, Params, State, audit};
use crate::config::UserAt;
use crate::daemon::{answers, change_in_words};

const KEEPER_ANSWERS_WITHIN: Duration = Duration::from_secs(10);

fn refused(site: &Site, by: SiteId, refusal: Refusal) -> Failure {
    Failure::refusal(site.name_of(by), refusal)
}

/// Its people are shown to those of them who are here, and to this site's admins if the site vouches for it.
fn view(site: &Site, charter: &Signed<Charter>, caller: &Caller) -> VoView {
    let opened = site.opened(charter);
    let me = Person { site: site.id(), user: caller.user.clone() };
    let is_one_of_them = opened.groups.iter().any(|group| opened.admits(&me, &group.path));
    let shows_people = (charter.vouchers.contains(&site.id()) || charter.keeper == site.id())
        && (caller.is_admin || is_one_of_them);
    let named = |person: &Person| {
        if person.user.contains('#') && person.site == site.id() {
            person.user.clone()
        } else {
            format!("{}@{}", person.user, site.name_of(person.site))
        }
    };
    let people = |people: &[Person]| people.iter().filter(|_| shows_people).map(named).collect();
    let group = |group: &Group| GroupView {
        group: group.path.clone(),
        members: people(&group.members),
        managers: people(&group.managers),
    };
    VoView {
        id: charter.vo().to_string(),
        name: charter.name.to_string(),
        label: vo_label(site, charter.vo()),
        state: if charter.is_dissolved() { VoStatus::Dissolved } else { VoStatus::Active },
        version: charter.version,
        keeper: site.name_of(charter.keeper),
        sites: charter.vouchers.iter().map(|voucher| site.name_of(*voucher)).collect(),
        lease_s: charter.lease.0 / 1000,
        groups: opened.groups.iter().map(group).collect(),
        shows_people,
    }
}

fn look(site: &Site, vo: VoId, caller: &Caller) -> Answer<VoView> {
    site.charter(vo)
        .map(|charter| Json(view(site, charter, caller)))
        .ok_or_else(|| Failure::failed("the VO is gone"))
}

pub(super) async fn list(daemon: State, caller: Who) -> Json<Vec<VoView>> {
    let mut vos = daemon
        .engine
        .query(move |site| site.charters().map(|charter| view(site, charter, &caller)).collect::<Vec<_>>())
        .await;
    vos.sort_by(|one, other| one.label.cmp(&other.label));
    Json(vos)
}

pub(super) async fn show(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<VoView> {
    daemon
        .engine
        .query(move |site| group_named(site, &typed).map(|(charter, _)| Json(view(site, charter, &caller))))
        .await
}

pub(super) async fn create(daemon: State, caller: Who, Given(asked): Given<NewVo>) -> Answer<VoView> {
    let name = asked.name.trim().trim_start_matches('/').parse().map_err(Failure::invalid)?;
    let (user, viewer) = (caller.user.clone(), caller.0.clone());
    let create = move |site: &mut Site| {
        let secret = site.secret_for(&name);
        let vo = site
            .execute(now(), command::CreateVo { name, user, secret })
            .map_err(|refusal| refused(site, site.id(), refusal))?;
        look(site, vo, &viewer)
    };
    audit::change(&daemon, (&caller, "vo.create"), |vo: &VoView| (vo.name.clone(), vo.id.clone()), create)
        .await
}

fn quota(asked: &NewQuota) -> Result<Quota, Failure> {
    let typed = asked.mode.as_deref().unwrap_or("fixed").trim();
    let mode = Mode::ALL.into_iter().find(|mode| mode.name().eq_ignore_ascii_case(typed));
    let mode = mode.ok_or_else(|| {
        Failure::invalid(format!("{typed:?} is no mode: write none, fixed, extensible or commitment"))
    })?;
    let limit = Tally::from(asked.limit);
    let [borrow, lend] = [asked.borrow, asked.lend].map(|limit| limit.map_or(Tally::UNLIMITED, Tally::from));
    // A burst without end would be no commitment.
    let burst =
        |measure: Measure| mode == Mode::Commitment && borrow[measure] == u64::MAX && !measure.is_spent();
    let borrow = Tally::from_fn(|measure| if burst(measure) { limit[measure] } else { borrow[measure] });
    Ok(Quota { mode, limit, borrow, lend, period: asked.period_s.map_or(Quota::NONE.period, Span::seconds) })
}

fn revision(quota: &Quota) -> String {
    intertie_protocol::Hash::of(&intertie_protocol::codec::encode(quota)).short()
}

/// Keeps a change that was worked out from an earlier look at a quota from undoing what has been done since.
fn check_unchanged(site: &Site, charter: &Charter, group: &str, seen: &str) -> Result<(), Failure> {
    let reason = match charter.find(group).map(|index| revision(&charter.groups[index].quota)) {
        Some(present) if present == seen => return Ok(()),
        Some(_) => format!("the quota of {group} has been changed meanwhile; look at it again"),
        None => format!("the group {group} has been removed meanwhile"),
    };
    Err(refused(site, site.id(), Refusal::later(RuleName::QuotaChanged, reason, None)))
}

fn change(site: &Site, charter: &Charter, asked: &ChangeView) -> Result<Change, Failure> {
    // A vouching site need not be this one's partner, and is then known by its id.
    let place = |name: &str| {
        let by_id = charter.vouchers.iter().find(|id| name.len() >= 12 && id.to_string().starts_with(name));
        by_id.map_or_else(|| partner_named(site, name), |id| Ok(*id))
    };
    let person = |text: &str| {
        let UserAt { user, site: at } = text.trim().parse().map_err(Failure::invalid)?;
        Ok::<_, Failure>(Person { site: at.map_or(Ok(site.id()), |at| place(&at.to_string()))?, user })
    };
    Ok(match asked {
        ChangeView::AddGroup => Change::AddGroup,
        ChangeView::RemoveGroup => Change::RemoveGroup,
        ChangeView::AddMember(user) => Change::AddMember(person(user)?),
        ChangeView::RemoveMember(user) => Change::RemoveMember(person(user)?),
        ChangeView::AddManager(user) => Change::AddManager(person(user)?),
        ChangeView::RemoveManager(user) => Change::RemoveManager(person(user)?),
        ChangeView::AddSite(name) => Change::AddSite(place(name)?),
        ChangeView::RemoveSite(name) => Change::RemoveSite(place(name)?),
        ChangeView::SetQuota(asked) => Change::SetQuota(Box::new(quota(asked)?)),
        ChangeView::SetShare(share) => Change::SetShare(*share),
        ChangeView::Split(weights) => Change::Split(
            weights
                .iter()
                .map(|(name, weight)| Ok((place(name)?, *weight)))
                .collect::<Result<_, Failure>>()?,
        ),
        ChangeView::Rebalance => Change::Rebalance,
        ChangeView::SetLeaseS(seconds) => Change::SetLease(Span::seconds(*seconds)),
        ChangeView::Dissolve => Change::Dissolve,
    })
}

pub(super) async fn amend(daemon: State, caller: Who, Given(asked): Given<Amendment>) -> Answer<VoView> {
    if caller.token.as_ref().is_some_and(|token| token.groups.is_empty()) {
        return Err(token_refused(
            axum::http::StatusCode::FORBIDDEN,
            "its scopes do not reach to managing a VO",
        ));
    }
    if matches!(asked.change, ChangeView::Rebalance) {
        // By then every site has reported the jobs that were submitted before this call.
        tokio::time::sleep(Duration::from(REPORT_GAP).mul_f32(1.2)).await;
    }
    let viewer = caller.0.clone();
    let (notices, own) = (daemon.dispatcher.notices.subscribe(), daemon.0.clone());
    let govern = move |site: &mut Site| {
        let (charter, group) = group_named(site, &asked.group)?;
        if let ChangeView::SetQuota(quota) = &asked.change
            && let Some(seen) = &quota.replaces
        {
            check_unchanged(site, charter, &group, seen)?;
        }
        let (vo, change) = (charter.vo(), change(site, charter, &asked.change)?);
        let (actor, words) = (caller.actor(), change_in_words(site, &change));
        let who = Governor { user: caller.0.user, is_admin: caller.0.is_admin };
        let petition = site.execute(now(), command::Govern { who, vo, group: group.clone(), change });
        let petition = petition.map_err(|refusal| refused(site, site.id(), refusal))?;
        own.audit.note(actor.did(if petition.is_some() { "vo.petition" } else { "vo.change" }, group, words));
        Ok((vo, petition))
    };
    let (vo, petition) = daemon.engine.call(govern).await?;
    let answer = answers(notices, petition.as_slice(), KEEPER_ANSWERS_WITHIN).await.pop();
    let read = move |site: &Site| match (petition, answer) {
        (Some((keeper, _)), Some(Some(Err(refusal)))) => Err(refused(site, keeper, refusal)),
        (_, Some(None)) => Err(Failure::unanswered(
            "the VO's keeper did not answer in time; see whether the change was made",
        )),
        _ => look(site, vo, &viewer),
    };
    daemon.engine.query(read).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Subtree {
    /// Only this one, and those beneath it.
    pub(super) group: Option<String>,
}

pub(super) async fn quotas(daemon: State, Params(subtree): Params<Subtree>) -> Answer<Vec<QuotaView>> {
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

fn quota_views(site: &Site, charter: &Signed<Charter>, top: &str) -> Vec<QuotaView> {
    let (vo, own) = (charter.vo(), site.release_of(charter.vo()));
    let is_holder = |id: &SiteId| charter.holders.iter().any(|holder| holder.site == *id);
    let reports: Vec<(SiteId, &Release)> =
        site.releases(vo).filter(|(id, _)| is_holder(id)).chain([(site.id(), &own)]).collect();
    let view = |(index, group): (usize, &Group)| {
        let usage = |id: SiteId| {
            let usage = reports.iter().find(|report| report.0 == id)?.1.usage(&group.path);
            let exact = site.quotas(vo).filter(|_| id == site.id()).map(|quotas| quotas.used(index));
            Some(usage.map_or((Tally::ZERO, 0), |usage| (exact.unwrap_or(usage.used), usage.waiting)))
        };
        let allowance = |(holder, allowance): (&intertie_protocol::Holder, &Allowance)| AllowanceView {
            site: site.name_of(holder.site),
            allowance: allowance.cap.into(),
            releasing: allowance.held != allowance.cap,
            expires: (holder.expires != Time::NEVER).then(|| holder.expires.to_string()),
            used: usage(holder.site).map(|usage| usage.0.into()),
            waiting_cpus: usage(holder.site).map(|usage| usage.1),
        };
        let known = reports.iter().filter_map(|report| usage(report.0));
        let (used, waiting_cpus) =
            known.fold((Tally::ZERO, 0u64), |sum, one| (sum.0 + one.0, sum.1.saturating_add(one.1)));
        QuotaView {
            group: format!("/{}{}", vo_label(site, vo), &group.path[charter.groups[0].path.len()..]),
            vo_id: vo.to_string(),
            mode: group.quota.mode.name().into(),
            limit: group.quota.limit.into(),
            borrow: group.quota.borrow.into(),
            lend: group.quota.lend.into(),
            period_s: group.quota.period.0 / 1000,
            revision: revision(&group.quota),
            share: group.share,
            used: used.into(),
            waiting_cpus,
            allowances: charter.holders.iter().zip(&group.allowances).map(allowance).collect(),
        }
    };
    let beneath = |(_, group): &(usize, &Group)| Group::lineage(&group.path).any(|path| path == top);
    let mut groups: Vec<_> = charter.groups.iter().enumerate().filter(beneath).collect();
    groups.sort_by(|one, other| one.1.path.split('/').cmp(other.1.path.split('/')));
    groups.into_iter().map(view).collect()
}
