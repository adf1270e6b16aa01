//! The guests and reservations on this site's nodes, as the calendar names them.

use intertie_core::{Entry, HostedReservation, Site, Stage};
use intertie_protocol::{Measure, Proposal, Time};
use maud::{Markup, html};

use super::parts::{state, table, text, time};
use crate::api::access::Caller;
use crate::api::naming::vo_label;
use crate::screen::{clipped, plain};

const MOST_LISTED: usize = 200;

/// A guest job, or a reservation of any site.
pub(super) struct Tenant {
    pub(super) is_reservation: bool,
    /// Whether it has its nodes from a reservation, which is listed too.
    pub(super) is_within: bool,
    pub(super) pool: String,
    pub(super) start: Time,
    /// It is `Time::NEVER` for a reservation whose nodes wait for an admin.
    pub(super) end: Time,
    state: &'static str,
    home: String,
    vo: String,
    /// These two are known only to admins, and to that user at this site.
    user: Option<String>,
    name: Option<String>,
    cpus: u64,
}

impl Tenant {
    fn new(site: &Site, caller: &Caller, proposal: &Proposal, start: Time, state: &'static str) -> Self {
        let is_home = proposal.path[0] == site.id();
        let may_know = caller.is_admin || is_home && caller.owns(&proposal.user);
        let job = if is_home && may_know { site.job(proposal.job) } else { None };
        Self {
            is_reservation: proposal.is_reservation(),
            is_within: proposal.within().is_some(),
            pool: proposal.pool.to_string(),
            start,
            end: start + proposal.duration,
            state,
            home: site.name_of(proposal.path[0]),
            vo: vo_label(site, proposal.vo),
            user: may_know.then(|| plain(&clipped(&proposal.user))),
            name: job.and_then(|part| site.job(part.part_of()?)?.request.name),
            cpus: proposal.shape.total().cpus,
        }
    }

    fn of_guest(site: &Site, caller: &Caller, entry: &Entry) -> Self {
        let ((started, planned, _), proposal) = (site.whereabouts(entry), &entry.contract.proposal);
        let start = started.or(planned).unwrap_or(proposal.not_before);
        Self::new(site, caller, proposal, start, if started.is_some() { "running" } else { "booked" })
    }

    fn of_reservation(site: &Site, caller: &Caller, one: &HostedReservation) -> Self {
        let (state, end) = match one.stage {
            Stage::Granted | Stage::Booked | Stage::SettingUp | Stage::Ready => ("booked", one.end()),
            Stage::Open => ("open", one.end()),
            Stage::Closing { .. } | Stage::Over => ("closing", one.end()),
            Stage::TearingDown(until) => ("closing", until),
            Stage::HeldBack(_) => ("held-back", Time::NEVER),
        };
        Self { end, ..Self::new(site, caller, &one.proposal, one.proposal.not_before, state) }
    }

    fn title(&self) -> String {
        let kind = if self.is_reservation { "Reservation" } else { "Guest job" };
        self.name.as_ref().map_or(kind.into(), |name| format!("{kind} {}", plain(&clipped(name))))
    }

    /// Such as `Guest job of ada at south, VO atlas, 4 CPUs`.
    pub(super) fn in_words(&self) -> String {
        let user = self.user.as_ref().map(|user| format!("{user} at ")).unwrap_or_default();
        format!("{} of {user}{}, VO {}, {}", self.title(), self.home, self.vo, Measure::Cpus.words(self.cpus))
    }
}

/// Reservations come first, so that many small guests cannot push one off the page.
pub(super) fn all(site: &Site, caller: &Caller) -> Vec<Tenant> {
    let jobs = site.guests().filter(|entry| !entry.contract.proposal.is_reservation());
    let reservations = site.reservations().map(|one| Tenant::of_reservation(site, caller, one));
    let mut all: Vec<_> =
        reservations.chain(jobs.map(|entry| Tenant::of_guest(site, caller, entry))).collect();
    all.sort_by_key(|one| (!one.is_reservation, one.start));
    all
}

pub(super) fn listing(all: &[Tenant]) -> Markup {
    let row = |one: &Tenant| {
        html! {
            td { (one.title()) @if one.is_within { span.faint { ", in a reservation" } } }
            td { (one.home) } td { (state(one.state)) } td { (text(&one.vo)) }
            td { @if let Some(user) = &one.user { (user) } @else { span.faint { "not shown" } } }
            td { (one.pool) } td { (one.cpus) } td { (time(one.start.to_string())) }
            td { @if one.end == Time::NEVER { "an admin releases it" } @else { (time(one.end.to_string())) } }
        }
    };
    let headings = ["What", "Home", "State", "VO", "User", "Pool", "CPUs", "From", "Until"];
    html! {
        (table(&headings, all.iter().take(MOST_LISTED).map(row), html! { "No guest or reservation is on this site's nodes." }))
        @if all.len() > MOST_LISTED { p.faint { "These are the first " (MOST_LISTED) " of " (all.len()) "." } }
    }
}
