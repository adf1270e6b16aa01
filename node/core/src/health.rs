//! What keeps a site from new business for a while: a disk that is nearly full, or a clock that is off.

use intertie_protocol::{Refusal, SiteId, Span};

use super::{Contact, Site};

impl Site {
    pub(super) fn on_disk(&mut self, is_low: bool) {
        if std::mem::replace(&mut self.is_disk_low, is_low) != is_low {
            self.adverts.stale = true;
            self.reroute_waiting_jobs(None);
        }
    }

    pub fn check_disk(&self) -> Result<(), Refusal> {
        let reason = "its disk is nearly full, so it takes nothing new until its admin has made room";
        if self.is_disk_low { Err(Refusal::later("site.disk", reason, None)) } else { Ok(()) }
    }

    pub(super) fn on_measured(&mut self, site: SiteId, round_trip: u64, offset: i64) {
        let was_off = self.check_skew(site).is_err();
        if let Some(contact) = self.note_contact(site) {
            (contact.round_trip, contact.offset) = (Some(round_trip), Some(offset));
        }
        self.queue.worth_offering |= was_off;
        self.note_round_trip(site, round_trip);
    }

    /// A measurement may be wrong by half of its round trip.
    pub fn check_skew(&self, site: SiteId) -> Result<(), Refusal> {
        let Some(&Contact { round_trip: Some(round_trip), offset: Some(offset), .. }) =
            self.peers.contacts.get(&site)
        else {
            return Ok(());
        };
        let apart = Span(offset.unsigned_abs().saturating_sub(round_trip / 2000));
        let skews = self.peers.active_with(site, self.now).map(|offer| offer.skew);
        let Some(skew) = skews.take_while(|_| apart > Span::ZERO).filter(|skew| apart > *skew).min() else {
            return Ok(());
        };
        let reason = format!(
            "the clock of {} is {} {} that of {}, and their agreement allows {skew}; set both clocks",
            self.name_of(site),
            Span::seconds(offset.unsigned_abs().div_ceil(1000)),
            if offset > 0 { "ahead of" } else { "behind" },
            self.name_of(self.me),
        );
        Err(Refusal::later("site.clock", reason, None))
    }

    /// Whether a new contract can be made with a partner, in either role.
    pub(super) fn check_footing(&self, site: SiteId) -> Result<(), Refusal> {
        self.check_heard(site).and_then(|()| self.check_skew(site))
    }
}
