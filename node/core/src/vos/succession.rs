//! How sites come and go in a VO's government: its key passes to a new keeper or an heir, and a site stops vouching.

use intertie_policy::{recover, recoverable_at};
use intertie_protocol::{Charter, Message, Refusal, RootKey, RuleName, SiteId, Span, Time, VoId};

use super::{Governing, Vos};
use crate::context::Context;
use crate::facts::Fact;
use crate::interface::{Dropped, authorise};
use crate::records::{Record, Stance};
use crate::timers::Timer;

/// An heir stores its promise this far ahead, so that it need not write with every report.
const PROMISE_AHEAD: Span = Span::minutes(10);

impl Vos {
    /// A new keeper and an heir must be able to reach every vouching site. They must also be connected when they have to hear
    /// of a change, since the VO could otherwise not be changed again until they are.
    pub(super) fn check_successors(
        &self,
        with: &Governing,
        before: &Charter,
        amended: &Charter,
    ) -> Result<(), Refusal> {
        let new_keeper = Some(amended.keeper).filter(|keeper| *keeper != before.keeper);
        let heir = amended.heir.filter(|heir| Some(*heir) != before.heir);
        for site in new_keeper.into_iter().chain(heir.map(|heir| heir.site)) {
            let name = with.peers.name_of(site);
            if !with.cx.is_connected(site) {
                let reason = format!("{name} cannot be reached, and must hear of this change");
                return Err(Refusal::later(RuleName::SiteUnreachable, reason, None));
            }
            let card = with.peers.card_of(with.cx, site);
            let is_stranger = |other: &&SiteId| {
                ![site, self.me].contains(other)
                    && card.as_ref().is_none_or(|card| !card.partners.contains(other))
            };
            let is_going = heir.is_some_and(|heir| heir.site == site && heir.is_dismissed);
            if let Some(other) = amended.vouchers.iter().find(is_stranger).filter(|_| !is_going) {
                let reason = format!(
                    "{name} is no partner of {}; the VO's keeper and its heir need an agreement with every vouching site",
                    with.peers.name_of(*other)
                );
                return Err(Refusal::later(RuleName::VoHeir, reason, None));
            }
        }
        Ok(())
    }

    /// Sends the VO's key to a site if the charter makes it the keeper, or if this site keeps the VO and that is its heir.
    pub(super) fn send_vo_key(&self, cx: &mut Context, to: SiteId, vo: VoId) {
        let (known, charter) = (&self.all[&vo], self.known_charter(vo));
        let is_heir = charter.keeper == self.me
            && charter.heir.is_some_and(|heir| heir.site == to && !heir.is_dismissed);
        if let Some(secret) =
            known.secret.filter(|_| is_heir || charter.keeper == to && charter.handovers > 0)
        {
            cx.send(to, Message::VoKey(vo, secret));
        }
    }

    pub(crate) fn on_vo_key(&mut self, cx: &mut Context, vo: VoId, secret: [u8; 32]) -> Result<(), Dropped> {
        // The charter that came before the key may have been lost.
        if self.all.get(&vo).is_none_or(|known| known.secret.is_some()) {
            return Ok(());
        }
        authorise(RootKey::from_secret(&secret).public() == vo.0, "a key that is not the VO's")?;
        cx.write(Record::Secret(vo, secret));
        self.restore_secret(vo, secret);
        cx.wake(Timer::Vo(vo));
        Ok(())
    }

    pub(crate) fn restore_stance(&mut self, stance: Stance) {
        let vo = stance.vo;
        self.vo_mut(vo).stance = stance;
    }

    pub(super) fn set_stance(&mut self, cx: &mut Context, stance: Stance) {
        cx.write(Record::Stance(stance.clone()));
        self.restore_stance(stance);
    }

    /// Notes that this site, as the heir, is about to report to the keeper.
    pub(super) fn promise(&mut self, cx: &mut Context, vo: VoId) {
        let stance = &self.all[&vo].stance;
        if stance.promised < cx.now {
            self.set_stance(cx, Stance { promised: cx.now + PROMISE_AHEAD, ..stance.clone() });
        }
    }

    /// When this site may take the VO over unless it hears from the keeper, if it is the heir. A site that has been restored
    /// at `restored` may have made promises until then that it no longer knows of.
    pub(crate) fn recoverable_at(&self, vo: VoId, restored: Time) -> Option<Time> {
        let (known, charter) = (self.all.get(&vo)?, self.charter(vo)?);
        charter.heir.filter(|heir| heir.site == self.me)?;
        recoverable_at(charter, known.stance.promised.max(restored).max(charter.issued))
    }

    /// Makes this site, the VO's heir, its keeper.
    pub(super) fn take_over(&mut self, with: &mut Governing, vo: VoId) -> Result<(), Refusal> {
        let (known, now) = (&self.all[&vo], with.cx.now);
        let restored = with.restore.recovery().map_or(Time(0), |recovery| recovery.since);
        let (Some(due), Some(secret)) = (self.recoverable_at(vo, restored), known.secret) else {
            return Err(Refusal::never(
                RuleName::VoHeir,
                "this site is not the VO's heir; `intertie vo show` names it",
            ));
        };
        let keeper = known.charter().keeper;
        let name = with.peers.name_of(keeper);
        if with.cx.is_connected(keeper) {
            let reason = format!("{name} keeps the VO and is connected; use `intertie vo handover`");
            return Err(Refusal::never(RuleName::VoHeir, reason));
        }
        if now < due {
            let reason =
                format!("{name} may only be cut off, and could still change the VO; try again at {due:.0}");
            return Err(Refusal::later(RuleName::VoHeir, reason, Some(due)));
        }
        let releases: Vec<_> = known.releases.iter().map(|(site, release)| (*site, &**release)).collect();
        let charter = RootKey::from_secret(&secret).sign(recover(known.charter(), self.me, &releases, now));
        self.adopt_charter(with.cx, with.peers, with.agreements, charter, self.me);
        Ok(())
    }

    pub(crate) fn has_left(&self, vo: VoId) -> bool {
        self.all.get(&vo).is_some_and(|known| known.stance.has_left)
    }

    /// Stops vouching for the VO, whatever its charter says, or lets the charter decide again.
    pub(crate) fn set_left(&mut self, cx: &mut Context, vo: VoId, has_left: bool) -> Result<(), Refusal> {
        let known = self
            .all
            .get(&vo)
            .ok_or_else(|| Refusal::never(RuleName::VoUnknown, "this site does not know the VO"))?;
        let charter = known.charter();
        if has_left && charter.keeper == self.me && !charter.is_dissolved() {
            let reason = format!(
                "this site keeps the VO, and nobody could change it or renew its leases; first run `intertie vo handover {0} SITE`, or `intertie vo dissolve {0}`",
                charter.name
            );
            return Err(Refusal::never(RuleName::VoVoucher, reason));
        }
        self.set_stance(cx, Stance { has_left, ..known.stance.clone() });
        cx.wake(Timer::Vo(vo));
        cx.note(Fact::CharterAdopted { vo, is_new_edition: true });
        Ok(())
    }
}
