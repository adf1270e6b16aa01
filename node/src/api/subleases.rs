//! The parts of a reservation that its holder offers to other sites.

use axum::Json;
use axum::extract::Path;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use intertie_api_types::reservations::{NewSublease, ReservationView, Revoking, SubleaseView};
use intertie_core::{Site, Sublet, command};
use intertie_host::clock::now;
use intertie_protocol::{JobId, Signed, Span, Sublease};

use super::access::Who;
use super::naming::{partner_named, site_named};
use super::reservations::{find_own, instant, look};
use super::{Answer, Failure, Given, State, complete, pasted};
use crate::tokens::Right;

const PREFIX: &str = "sublease1-";

pub(super) fn from_text(text: &str) -> Result<Signed<Sublease>, Failure> {
    let line = pasted(text);
    let bytes = line.strip_prefix(PREFIX).and_then(|encoded| URL_SAFE_NO_PAD.decode(encoded).ok());
    let wrong =
        || Failure::invalid(format!("that is no whole sublease: one is a line that begins with {PREFIX}"));
    bytes.and_then(|bytes| Signed::from_bytes(bytes).ok()).ok_or_else(wrong)
}

fn view(site: &Site, sublease: &Signed<Sublease>, is_revoked: bool, is_taken: bool) -> SubleaseView {
    SubleaseView {
        id: sublease.id().to_string(),
        sublease: format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(sublease.bytes())),
        to: site.name_of(sublease.to),
        size: sublease.shape.into(),
        start: sublease.start.to_string(),
        end: (sublease.start + sublease.duration).to_string(),
        revoked: is_revoked,
        taken_up: is_taken,
    }
}

pub(super) fn of(site: &Site, reservation: JobId) -> Vec<SubleaseView> {
    let own = site.subleases_of(reservation);
    own.map(|(one, is_taken)| view(site, &one.sublease, one.is_revoked, is_taken)).collect()
}

pub(super) async fn sign(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Given(asked): Given<NewSublease>,
) -> Answer<SubleaseView> {
    let id = find_own(&daemon, &caller, Right::Create, &typed)?;
    if asked.size.all_cpus() == 0 || asked.size.least_nodes() == 0 {
        return Err(Failure::invalid("a sublet needs at least one CPU and one node"));
    }
    let sign = move |site: &mut Site| {
        let sublet = Sublet {
            to: partner_named(site, &asked.to)?,
            demand: asked.size.demand(),
            at: asked.size.at.as_deref().map(|name| site_named(site, name)).transpose()?,
            start: asked.start.map(instant),
            duration: asked.time_s.map(Span::seconds),
        };
        let sublease = site
            .execute(now(), command::SignSublease(id, sublet))
            .map_err(|refusal| Failure::refusal(site.name_of(site.id()), refusal))?;
        Ok(Json(view(site, &sublease, false, false)))
    };
    daemon.engine.call(sign).await
}

/// The subleases that the holder means by an id, by a partner's name, by a sublease's own line, or without any word all.
fn meant(site: &Site, reservation: JobId, typed: Option<&str>) -> Result<Vec<Signed<Sublease>>, Failure> {
    let mut all: Vec<_> = site.subleases_of(reservation).map(|(one, _)| one.sublease.clone()).collect();
    match typed.map(str::trim) {
        None => {}
        // The line is all that is left of a sublease which the site has no record of, as after a restore.
        Some(line) if line.starts_with(PREFIX) => {
            all = vec![from_text(line)?];
            all.retain(|sublease| site.is_sublease_of(reservation, sublease));
        }
        Some(name) if let Some(partner) = site.site_named(name) => {
            all.retain(|sublease| sublease.to == partner)
        }
        Some(digits) => {
            let ids = |digits: &str| {
                all.iter().map(Signed::id).filter(|id| id.to_string().starts_with(digits)).collect()
            };
            let id = complete("sublease", digits, ids)?;
            all.retain(|sublease| sublease.id() == id);
        }
    }
    if all.is_empty() {
        return Err(Failure::missing(
            "the reservation has no such sublease; see `intertie reservation show`",
        ));
    }
    Ok(all)
}

pub(super) async fn revoke(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Given(asked): Given<Revoking>,
) -> Answer<ReservationView> {
    let reservation = find_own(&daemon, &caller, Right::Cancel, &typed)?;
    let revoke = move |site: &mut Site| {
        for sublease in meant(site, reservation, asked.sublease.as_deref())? {
            site.execute(now(), command::RevokeSublease { reservation, sublease, ends_sublet: asked.now });
        }
        Ok::<_, Failure>(())
    };
    daemon.engine.call(revoke).await?;
    look(&daemon, reservation).await
}
