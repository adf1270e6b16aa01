//! The working keys of other sites, and those that have been replaced or revoked.

use std::borrow::Cow;

use intertie_protocol::{Certificate, Keyring, Message, Revocation, Signed, SiteId, Want};

use super::Peers;
use crate::context::Context;
use crate::interface::{Dropped, authorise};
use crate::records::Record;

/// The most certificates that are kept of sites that this site has met only in a chain of contracts.
const MOST_CERTIFICATES: usize = 65_536;

impl Peers {
    pub(crate) fn keys(&self) -> &Keyring {
        &self.keys
    }

    fn holds(&self, certificate: &Signed<Certificate>) -> bool {
        self.keys.certificates(certificate.signer()).any(|known| known == certificate)
    }

    /// The keys with which to check what a chain of `sites` has signed, given the certificates that came with it.
    pub(crate) fn keys_with(
        &self,
        sites: &[SiteId],
        certificates: &[Signed<Certificate>],
    ) -> Result<Cow<'_, Keyring>, Dropped> {
        if certificates.iter().all(|certificate| self.holds(certificate)) {
            return Ok(Cow::Borrowed(&self.keys));
        }
        if certificates.len() > 8 * Certificate::MOST || self.learned >= MOST_CERTIFICATES {
            return Err(Dropped::Oversized("more certificates than this site keeps"));
        }
        let concerned = certificates.iter().all(|certificate| sites.contains(&certificate.signer()));
        authorise(concerned, "the certificate of a site that has no part in the contract")?;
        let mut keys = Keyring::default();
        let known = sites.iter().flat_map(|site| self.keys.certificates(*site));
        known.chain(certificates).try_for_each(|certificate| keys.add(certificate))?;
        Ok(Cow::Owned(keys))
    }

    pub(crate) fn restore_certificate(&mut self, certificate: &Signed<Certificate>) {
        self.keys.add(certificate).expect("certificates are checked before they are stored");
        self.learned += 1;
    }

    /// Stores certificates that [`Self::keys_with`] has accepted.
    pub(crate) fn learn(&mut self, cx: &mut Context, certificates: &[Signed<Certificate>]) {
        for certificate in certificates {
            if !self.holds(certificate) {
                self.restore_certificate(certificate);
                cx.write(Record::Certificate(certificate.clone()));
            }
        }
    }

    /// Whether the holder of the certified key may have a link at all.
    pub(crate) fn may_link(&self, cx: &Context, certificate: &Signed<Certificate>) -> Result<(), Dropped> {
        authorise(certificate.signer() != self.me, "a link from this site to itself")?;
        let gossiped = self.member(cx, certificate.signer()).map(|listing| listing.certificate);
        let known = self.keys.certificates(certificate.signer()).next_back();
        let newest = known.into_iter().chain(&gossiped).max_by_key(|one| one.serial);
        let current = newest.is_none_or(|newest| newest == certificate || newest.serial < certificate.serial);
        authorise(current, "a key that has been replaced")
    }

    /// Sends all the certificates of a site that has had several keys. A partner that was away may have missed a key that
    /// has signed a receipt or a paper meanwhile.
    pub(crate) fn send_keys(&self, cx: &mut Context, to: SiteId, of: SiteId) {
        let certificates: Vec<_> = self.keys.certificates(of).cloned().collect();
        if certificates.last().is_some_and(|newest| newest.serial > 1) {
            let revocation = cx.identity.revocation.clone().filter(|_| of == self.me);
            cx.send(to, Message::Keys { certificates, revocation });
        }
    }

    /// Sends a want, and before it the keys that are needed to check its permit. A job's home may have signed the permit
    /// with a newer key than the proposal.
    pub(crate) fn send_want(&self, cx: &mut Context, to: SiteId, want: Want) {
        if let Some(home) = want.permit.as_ref().map(Signed::signer).filter(|home| *home != self.me) {
            self.send_keys(cx, to, home);
        }
        cx.send(to, want.into());
    }

    /// Takes in a site's certificates. Returns the serial number up to which the sender has revoked its keys, if it has.
    pub(crate) fn on_keys(
        &mut self,
        cx: &mut Context,
        from: SiteId,
        certificates: &[Signed<Certificate>],
        revocation: Option<Signed<Revocation>>,
    ) -> Result<Option<u32>, Dropped> {
        let is_known = |site: &SiteId| self.keys.name(*site).is_some();
        let site = certificates.first().map(Signed::signer);
        let Some(site) = site.filter(|site| *site == from || is_known(site)) else { return Ok(None) };
        if certificates.len().max(self.keys.certificates(site).count()) > Certificate::MOST {
            return Err(Dropped::Oversized("more certificates than a site can have"));
        }
        self.keys_with(&[site], certificates)?;
        if !is_known(&site) {
            self.shown.insert(site, certificates.into());
            return Ok(None);
        }
        if let Some(revocation) = &revocation {
            authorise(revocation.signer() == from, "another site's revocation")?;
            revocation.verify_root()?;
        }
        // The site's own earlier keys may be missing from a stale copy of `keys/`, although its agreements bear them.
        let present = cx.identity.key.certificate().serial;
        let past: Vec<_> =
            certificates.iter().filter(|one| site != self.me || one.serial < present).cloned().collect();
        self.learn(cx, &past);
        Ok(revocation.map(|revocation| revocation.serial))
    }
}
