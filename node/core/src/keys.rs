//! Working keys that have been replaced or revoked, this site's and its partners'.

use intertie_protocol::{Certificate, Message, Refusal, Revocation, Signed, SiteId, Want};

use super::interface::authorise;
use super::{Dropped, Site};

const REVOKED: &str = "it was signed with a key that has been revoked";

impl Site {
    /// The highest of this site's keys that is, or 0.
    pub fn revoked(&self) -> u32 {
        self.identity.revocation.as_ref().map_or(0, |revocation| revocation.serial)
    }

    pub fn key_serial(&self) -> u32 {
        self.identity.key.certificate().serial
    }

    /// A partner that was away may have missed a key that has signed a receipt or a paper meanwhile.
    pub(super) fn send_keys(&mut self, to: SiteId, of: SiteId) {
        let certificates: Vec<_> = self.peers.keys.certificates(of).cloned().collect();
        if certificates.last().is_some_and(|newest| newest.serial > 1) {
            let revocation = self.identity.revocation.clone().filter(|_| of == self.me);
            self.send(to, Message::Keys { certificates, revocation });
        }
    }

    /// A job's home may have signed the permit with a newer key than the proposal.
    pub(super) fn send_wish(&mut self, to: SiteId, want: Want) {
        let home = want.permit.as_ref().map(Signed::signer).filter(|home| *home != self.me);
        home.into_iter().for_each(|home| self.send_keys(to, home));
        self.send(to, want.into());
    }

    pub(super) fn on_keys(
        &mut self,
        from: SiteId,
        certificates: &[Signed<Certificate>],
        revocation: Option<Signed<Revocation>>,
    ) -> Result<(), Dropped> {
        let is_known = |site: &SiteId| self.peers.keys.name(*site).is_some();
        let site = certificates.first().map(Signed::signer);
        let Some(site) = site.filter(|site| *site == from || is_known(site)) else { return Ok(()) };
        if certificates.len() > Certificate::MOST
            || self.peers.keys.certificates(site).count() > Certificate::MOST
        {
            return Err(Dropped::Oversized("more certificates than a site can have"));
        }
        self.peers.keys_with(&[site], certificates)?;
        if !is_known(&site) {
            self.peers.shown.insert(site, certificates.into());
            return Ok(());
        }
        if let Some(revocation) = &revocation {
            authorise(revocation.signer() == from, "another site's revocation")?;
            revocation.verify_root()?;
        }
        // Its own may be keys that a stale copy of `keys/` lacks, and that its agreements bear.
        let is_past = |one: &&Signed<Certificate>| site != self.me || one.serial < self.key_serial();
        self.learn(&certificates.iter().filter(is_past).cloned().collect::<Vec<_>>());
        revocation.into_iter().for_each(|revocation| self.void(from, revocation.serial));
        Ok(())
    }

    /// Ends what a partner's revoked keys have asked for and has not begun. The partner itself cancels what runs.
    fn void(&mut self, site: SiteId, revoked: u32) {
        let waits = |entry: &&super::Entry| {
            let proposal = &entry.contract.proposal;
            (proposal.signer(), proposal.provider) == (site, self.me)
                && proposal.key_serial() <= revoked
                && proposal.onward.is_empty()
                && proposal.appointment.is_none()
                && entry.slot.is_none()
                && entry.contract.receipt.is_none()
        };
        for id in self.live_entries().filter(waits).map(|entry| entry.contract.id()).collect::<Vec<_>>() {
            self.close_unstarted(id, REVOKED);
        }
        let open = self.peers.series_with(site).filter_map(|series| series.open_offer(self.now));
        let void = open.filter(|offer| offer.signer() == site && offer.key_serial() <= revoked);
        for offer in void.map(Signed::id).collect::<Vec<_>>() {
            self.emit(super::Output::DeclinedByRule(site, offer, REVOKED.into()));
            self.decline(site, offer, Refusal::never("key.revoked", REVOKED));
        }
    }
}
