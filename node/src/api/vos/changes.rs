//! Managers' changes to a VO, which are made here or sent to its keeper.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use intertie_api_types::vos::{Amendment, Applied, Batch, ChangeView, Made, NewQuota, VoView};
use intertie_core::{Governor, Site, command};
use intertie_host::clock::now;
use intertie_protocol::{
    Change, Charter, Edit, Measure, Mode, Person, Quota, Refusal, RuleName, SiteId, Span, Tally, VoId,
};
use tokio::time::sleep;

use super::quotas::revision;
use super::{look, refused};
use crate::api::access::{Caller, Who, token_refused};
use crate::api::naming::{group_named, partner_named, vo_label};
use crate::api::{Answer, Failure, Given, State};
use crate::config::UserAt;
use crate::daemon::{answers, change_in_words};

const KEEPER_ANSWERS_WITHIN: Duration = Duration::from_secs(10);
/// A change is worked out and tried anew while others come in between, while the VO's heir has yet to hear of the last,
/// or while word of a new agreement may be on its way.
const MOST_ATTEMPTS: u32 = 20;
const PAUSE: Duration = Duration::from_millis(125);

pub(super) fn quota(asked: &NewQuota) -> Result<Quota, Failure> {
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
    let period =
        if asked.monthly { Quota::MONTH } else { asked.period_s.map_or(Quota::NONE.period, Span::seconds) };
    Ok(Quota { mode, limit, borrow, lend, period })
}

/// A floor is zero for whatever is not named.
pub(super) fn floor_of(named: Tally) -> Tally {
    Tally::from_fn(|measure| if named[measure] == u64::MAX { 0 } else { named[measure] })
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

/// A site of the VO need not be this one's partner, and is then known by its id or by the name that is shown for it.
pub(super) fn site_in(site: &Site, charter: &Charter, name: &str) -> Result<SiteId, Failure> {
    let own = || charter.homes();
    let by_id = own().find(|id| name.len() >= 12 && id.to_string().starts_with(name));
    let shown = |failure| own().find(|id| site.name_of(*id).eq_ignore_ascii_case(name)).ok_or(failure);
    by_id.map_or_else(|| partner_named(site, name).or_else(shown), Ok)
}

pub(super) fn person_in(site: &Site, charter: &Charter, text: &str) -> Result<Person, Failure> {
    // The user of a token has a `#`, and may have an `@` that stands before no site.
    if let Some((user, at)) = text.trim().rsplit_once('@').filter(|(user, _)| user.contains('#'))
        && let Some(at) = site_in(site, charter, at).ok().filter(|at| charter.vouchers.contains(at))
    {
        return Ok(Person { site: at, user: user.into() });
    }
    let UserAt { user, site: at } = text.trim().parse().map_err(Failure::invalid)?;
    Ok(Person { site: at.map_or(Ok(site.id()), |at| site_in(site, charter, &at.to_string()))?, user })
}

fn change(site: &Site, charter: &Charter, asked: &ChangeView) -> Result<Change, Failure> {
    let place = |name: &str| site_in(site, charter, name);
    let person = |text: &str| person_in(site, charter, text);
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
        ChangeView::SetFloor(floor) => Change::SetFloor(floor_of((*floor).into())),
        ChangeView::HandOver(name) => Change::HandOver(place(name)?),
        ChangeView::NameHeir { site, after_s } => {
            let usual = Span::days(7).min(Span(charter.lease.0 / 2));
            Change::NameHeir(place(site)?, after_s.map_or(usual, Span::seconds))
        }
        ChangeView::DismissHeir => Change::DismissHeir,
        ChangeView::ForgetSite(name) => Change::Forget(place(name)?),
        ChangeView::Recover => Change::Recover,
    })
}

fn edit(site: &Site, asked: &Amendment) -> Result<(VoId, Edit), Failure> {
    let (charter, group) = group_named(site, &asked.group)?;
    if let ChangeView::SetQuota(quota) = &asked.change
        && let Some(seen) = &quota.replaces
    {
        check_unchanged(site, charter, &group, seen)?;
    }
    Ok((charter.vo(), Edit { group, change: change(site, charter, &asked.change)? }))
}

pub(in crate::api) fn check_token(caller: &Caller) -> Result<(), Failure> {
    match caller.token.as_ref().is_some_and(|token| token.groups.is_empty()) {
        true => {
            Err(token_refused(axum::http::StatusCode::FORBIDDEN, "its scopes do not reach to managing a VO"))
        }
        false => Ok(()),
    }
}

/// Makes the edits that `work_out` gives in one version of the VO's charter, and returns them.
pub(super) async fn govern(
    daemon: &State,
    caller: &Caller,
    work_out: impl Fn(&Site) -> Result<(VoId, Vec<Edit>), Failure> + Send + Sync + 'static,
) -> Result<(VoId, Vec<Edit>), Failure> {
    check_token(caller)?;
    let (work_out, mut attempts) = (Arc::new(work_out), 0);
    loop {
        attempts += 1;
        let (notices, own, work_out, caller) =
            (daemon.dispatcher.notices.subscribe(), daemon.0.clone(), work_out.clone(), caller.clone());
        let govern = move |site: &mut Site| {
            let (vo, edits) = work_out(site)?;
            let (actor, who) = (caller.actor(), Governor { user: caller.user, is_admin: caller.is_admin });
            let petition = site.execute(now(), command::Govern { who, vo, edits: edits.clone() });
            for Edit { group, change } in edits.iter().filter(|_| petition.is_ok()) {
                let action = if matches!(petition, Ok(Some(_))) { "vo.petition" } else { "vo.change" };
                own.audit.note(actor.clone().did(action, group, change_in_words(site, change)));
            }
            Ok::<_, Failure>((vo, edits, petition.map_err(|refusal| (site.id(), refusal))))
        };
        let (vo, edits, petition) = daemon.engine.call(govern).await?;
        let (by, refusal) = match petition {
            Ok(None) => return Ok((vo, edits)),
            Ok(Some(petition)) => {
                match answers(notices, &[petition], KEEPER_ANSWERS_WITHIN).await.pop().flatten() {
                    Some(Ok(_)) => return Ok((vo, edits)),
                    Some(Err(refusal)) => (petition.0, refusal),
                    None => {
                        return Err(Failure::unanswered(
                            "the VO's keeper did not answer in time; see whether the change was made",
                        ));
                    }
                }
            }
            Err(refused) => refused,
        };
        let will_pass = refusal.rule == RuleName::VoEdition
            || refusal.rule == RuleName::VoHeir && refusal.outlook == intertie_protocol::Outlook::Later(None);
        if !will_pass || attempts == MOST_ATTEMPTS {
            return Err(daemon.engine.query(move |site| refused(site, by, refusal)).await);
        }
        sleep(PAUSE).await;
    }
}

pub(in crate::api) async fn amend(
    daemon: State,
    caller: Who,
    Given(asked): Given<Amendment>,
) -> Answer<VoView> {
    let (vo, edits) =
        govern(&daemon, &caller, move |site| edit(site, &asked).map(|(vo, edit)| (vo, vec![edit]))).await?;
    // The next command may be given at the new keeper, or may name another heir.
    let is_settled = move |site: &Site, change: &Change| match *change {
        Change::HandOver(keeper) => !site.usage_elsewhere(vo).missing.contains(&keeper),
        Change::DismissHeir => site.charter(vo).is_none_or(|charter| charter.heir.is_none()),
        _ => true,
    };
    for _ in 0..2 * MOST_ATTEMPTS {
        let change = edits[0].change.clone();
        if daemon.engine.query(move |site| is_settled(site, &change)).await {
            break;
        }
        sleep(PAUSE).await;
    }
    daemon.engine.query(move |site| look(site, vo, &caller)).await
}

pub(super) fn applied(site: &Site, vo: VoId, edits: &[Edit]) -> Applied {
    let made = |edit: &Edit| Made { group: edit.group.clone(), change: change_in_words(site, &edit.change) };
    Applied {
        vo: vo_label(site, vo),
        version: site.charter(vo).map_or(0, |charter| charter.version),
        changes: edits.iter().map(made).collect(),
    }
}

pub(in crate::api) async fn amend_all(
    daemon: State,
    caller: Who,
    Given(asked): Given<Batch>,
) -> Answer<Applied> {
    if asked.amendments.len() > Edit::MOST {
        return Err(Failure::invalid(format!("at most {} changes are made at once", Edit::MOST)));
    }
    let viewer = caller.0.clone();
    let work_out = move |site: &Site| {
        let all: Vec<_> = asked.amendments.iter().map(|one| edit(site, one)).collect::<Result<_, _>>()?;
        let charter = all.first().and_then(|(vo, _)| site.charter(*vo));
        let charter = charter.filter(|charter| all.iter().all(|(vo, _)| *vo == charter.vo()));
        let charter =
            charter.ok_or_else(|| Failure::invalid("name one change or more, all to the same VO"))?;
        let opened = super::opened_for(site, charter, &viewer)?;
        let mut edits: Vec<_> = all.into_iter().map(|(_, edit)| edit).collect();
        // Whoever is listed already needs no change, unless another edit may remove them first.
        let is_listed = |edit: &Edit| match (&edit.change, opened.find(&edit.group)) {
            (Change::AddMember(person), Some(index)) => Some(opened.groups[index].members.contains(person)),
            (Change::AddManager(person), Some(index)) => Some(opened.groups[index].managers.contains(person)),
            _ => None,
        };
        if edits.iter().all(|edit| is_listed(edit).is_some()) {
            edits.retain(|edit| is_listed(edit) == Some(false));
        }
        Ok((charter.vo(), edits))
    };
    let (vo, edits) = govern(&daemon, &caller, work_out).await?;
    Ok(Json(daemon.engine.query(move |site| applied(site, vo, &edits)).await))
}
