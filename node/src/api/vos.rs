//! VOs: what they are, and who may see what of them.

pub(super) mod changes;
pub(super) mod file;
pub(super) mod quotas;
pub(super) mod usage;
pub(super) mod warnings;

use axum::Json;
use axum::extract::Path;
use intertie_api_types::states::VoStatus;
use intertie_api_types::vos::{GroupView, HeirView, NewVo, VoView};
use intertie_core::{Site, command};
use intertie_host::clock::now;
use intertie_protocol::{Charter, Group, Heir, Name, Person, Refusal, Signed, SiteId, VoId};

use super::access::{Caller, Who};
use super::naming::{group_named, vo_label};
use super::{Answer, Failure, Given, State, audit};

fn refused(site: &Site, by: SiteId, refusal: Refusal) -> Failure {
    Failure::refusal(site.name_of(by), refusal)
}

/// A VO's people are shown to those of them who are here, and to this site's admins if the site vouches for it.
fn shows_people(site: &Site, opened: &Charter, caller: &Caller) -> bool {
    let me = Person { site: site.id(), user: caller.user.clone() };
    (opened.vouchers.contains(&site.id()) || opened.keeper == site.id())
        && (caller.is_admin || opened.groups.iter().any(|group| opened.admits(&me, &group.path)))
}

/// Returns the charter with its people's names, to a caller who may see them.
fn opened_for(site: &Site, charter: &Signed<Charter>, caller: &Caller) -> Result<Charter, Failure> {
    let reason =
        "that names the VO's people, and so is shown only to them and to the admins of its vouching sites";
    let refusal = || refused(site, site.id(), Refusal::never(intertie_protocol::RuleName::VoMember, reason));
    Some(site.opened(charter)).filter(|opened| shows_people(site, opened, caller)).ok_or_else(refusal)
}

fn view(site: &Site, charter: &Signed<Charter>, caller: &Caller) -> VoView {
    let opened = site.opened(charter);
    let shows_people = shows_people(site, &opened, caller);
    let heir = |heir: Heir| HeirView {
        site: site.name_of(heir.site),
        after_s: heir.after.0 / 1000,
        may_recover: site
            .recoverable_at(charter.vo())
            .filter(|_| !site.is_connected(charter.keeper))
            .map(|at| at.to_string()),
    };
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
        heir: charter.heir.filter(|heir| !heir.is_dismissed).map(heir),
        has_left: site.has_left(charter.vo()),
        warnings: warnings::of_government(site, charter),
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

fn found(site: &mut Site, name: Name, user: String) -> Result<VoId, Failure> {
    let secret = site.secret_for(&name);
    site.execute(now(), command::CreateVo { name, user, secret })
        .map_err(|refusal| refused(site, site.id(), refusal))
}

fn in_words(vo: &VoView) -> (String, String) {
    (vo.name.clone(), vo.id.clone())
}

pub(super) async fn create(daemon: State, caller: Who, Given(asked): Given<NewVo>) -> Answer<VoView> {
    let (name, viewer) =
        (asked.name.trim().trim_start_matches('/').parse().map_err(Failure::invalid)?, caller.0.clone());
    let create = move |site: &mut Site| {
        let vo = found(site, name, viewer.user.clone())?;
        look(site, vo, &viewer)
    };
    audit::change(&daemon, (&caller, "vo.create"), in_words, create).await
}

async fn set_left(daemon: State, caller: Who, typed: String, has_left: bool) -> Answer<VoView> {
    let viewer = caller.0.clone();
    let set = move |site: &mut Site| {
        let (charter, _) = group_named(site, &typed)?;
        let vo = charter.vo();
        if has_left && !charter.vouchers.contains(&site.id()) || !has_left && !site.has_left(vo) {
            let what = if has_left { "does not vouch for" } else { "has not left" };
            return Err(Failure::invalid(format!("this site {what} the VO {}", charter.name)));
        }
        site.execute(now(), command::SetLeft(vo, has_left))
            .map_err(|refusal| refused(site, site.id(), refusal))?;
        look(site, vo, &viewer)
    };
    audit::change(&daemon, (&caller, if has_left { "vo.leave" } else { "vo.rejoin" }), in_words, set).await
}

pub(super) async fn leave(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<VoView> {
    set_left(daemon, caller, typed, true).await
}

pub(super) async fn rejoin(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<VoView> {
    set_left(daemon, caller, typed, false).await
}
