//! Other sites' jobs and reservations at this site, for its admins.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Path;
use intertie_api_types::guests::{Dismissal, GuestView};
use intertie_api_types::states::GuestStatus;
use intertie_core::{Entry, Site, command};
use intertie_host::clock::now;
use intertie_protocol::{Hash, Outcome};
use intertie_slurm_syntax::hostlist;

use super::access::Who;
use super::naming::vo_label;
use super::{Answer, Failure, Given, State, audit, complete};

/// Leaves room in the receipt's note for the site's own words.
const LONGEST_REASON: usize = Outcome::LONGEST_NOTE / 2;

fn view(site: &Site, entry: &Entry) -> GuestView {
    let (contract, proposal) = (&entry.contract, &entry.contract.proposal);
    let ((started, planned, nodes), total) = (site.whereabouts(entry), proposal.shape.total());
    // The nodes of what runs in a reservation are counted within that.
    let names = site.config().hosts.get(&proposal.pool).filter(|_| proposal.within().is_none());
    let hosts = hostlist::compress(nodes.iter().filter_map(|node| names?.get(*node as usize)));
    let is_ending = entry.dismissal.is_some() || entry.wish == intertie_protocol::Wish::Cancel;
    GuestView {
        contract: contract.id().to_string(),
        kind: if proposal.is_reservation() { "reservation" } else { "job" }.into(),
        user: proposal.user.clone(),
        site: site.name_of(proposal.path[0]),
        via: proposal.is_forwarded().then(|| site.name_of(contract.consumer())),
        vo: vo_label(site, proposal.vo),
        group: proposal.group.clone(),
        state: if is_ending {
            GuestStatus::Ending
        } else if started.is_some() {
            GuestStatus::Running
        } else {
            GuestStatus::Booked
        },
        pool: proposal.pool.to_string(),
        nodes: proposal.shape.nodes,
        hosts: Some(hosts).filter(|hosts| !hosts.is_empty()),
        cpus: total.cpus,
        memory_bytes: total.memory,
        gpus: total.gpus,
        disk_bytes: proposal.disk,
        batch_job: None,
        start: started.or(planned).map(|time| time.to_string()),
        time_s: proposal.duration.0 / 1000,
        agreement: proposal.agreement.map(|id| id.to_string()),
        banned: site.is_banned(proposal),
    }
}

fn views(site: &Site) -> Vec<(Hash, GuestView)> {
    let present = site.guests().map(|entry| (entry.contract.id(), view(site, entry)));
    let ended = site.uncollected().map(|(entry, bytes)| {
        (
            entry.contract.id(),
            GuestView { state: GuestStatus::Ended, disk_bytes: Some(bytes), ..view(site, entry) },
        )
    });
    present.chain(ended).collect()
}

pub(super) async fn list(daemon: State) -> Json<Vec<GuestView>> {
    let with_id = |(contract, guest)| GuestView { batch_job: daemon.backend.batch_id(contract), ..guest };
    let mut guests: Vec<_> = daemon.engine.query(views).await.into_iter().map(with_id).collect();
    guests.sort_by(|one, other| one.start.cmp(&other.start));
    Json(guests)
}

pub(super) async fn cancel(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Given(asked): Given<Dismissal>,
) -> Answer<GuestView> {
    let reason = asked.reason.unwrap_or_default().trim().to_owned();
    if reason.len() > LONGEST_REASON {
        return Err(Failure::invalid(format!("a reason may have {LONGEST_REASON} bytes")));
    }
    let detail = reason.clone();
    let end = move |site: &mut Site| {
        let mut guests: BTreeMap<_, _> = views(site).into_iter().collect();
        let matching = |digits: &str| {
            guests.keys().filter(|id| id.to_string().starts_with(digits)).map(|id| id.0).collect()
        };
        let id = Hash(complete("guest", &typed, matching)?);
        let guest = guests.remove(&id).ok_or_else(|| Failure::missing("the guest has gone"))?;
        site.execute(now(), command::TurnOut(id, reason.clone()));
        Ok(Json(match guest.state {
            GuestStatus::Ended => GuestView { disk_bytes: Some(0), ..guest },
            _ => GuestView { state: GuestStatus::Ending, ..guest },
        }))
    };
    let words = |guest: &GuestView| {
        (format!("contract {} of {}@{}", &guest.contract[..12], guest.user, guest.site), detail)
    };
    audit::change(&daemon, (&caller, "guest.cancel"), words, end).await
}
