//! How charters are stored, and how they spread.

use intertie_policy::Quotas;
use intertie_protocol::{Charter, Message, Proposal, Refusal, RootKey, RuleName, Signed, SiteId, Time, VoId};

use super::{MOST_VOS, Vo, Vos, secret_for};
use crate::agreements::Agreements;
use crate::context::Context;
use crate::facts::Fact;
use crate::ids::CharterId;
use crate::interface::{Dropped, authorise};
use crate::peers::Peers;
use crate::records::Record;
use crate::restore::Restore;
use crate::timers::Timer;

/// The most VOs that one partner keeps and this site vouches for.
const MOST_FROM_ONE: usize = 64;

/// Whether the site vouches for the VO, or still holds an allowance of it.
fn names(charter: &Charter, site: SiteId) -> bool {
    charter.vouchers.contains(&site) || charter.holders.iter().any(|holder| holder.site == site)
}

fn is_covered(agreements: &Agreements, vo: VoId, site: SiteId, now: Time) -> bool {
    agreements
        .active_with(site, now)
        .any(|offer| offer.give.vos.contains(&vo) || offer.take.vos.contains(&vo))
}

/// Whether the site is to be sent the charter. It is if the charter names the site, or an agreement with the site covers the
/// VO.
fn concerns(agreements: &Agreements, charter: &Signed<Charter>, site: SiteId, now: Time) -> bool {
    names(charter, site) || is_covered(agreements, charter.vo(), site, now)
}

impl Vos {
    /// Any version of a charter that a contract names.
    pub(crate) fn charter_version(&self, cx: &Context, vo: VoId, id: CharterId) -> Option<Signed<Charter>> {
        self.charter(vo).filter(|charter| charter.id() == id).cloned().or_else(|| cx.store.edition(id))
    }

    /// Puts a charter in force, and keeps what the VO's jobs hold and have spent.
    pub(crate) fn restore_charter(&mut self, cx: &mut Context, charter: Signed<Charter>) {
        let (id, earlier) = (charter.vo(), self.all.remove(&charter.vo()));
        let people_key = earlier.as_ref().and_then(|vo| vo.people_key);
        let (used, mut secret, releases, is_archived) = match earlier {
            Some(vo) => {
                let is_archived = vo.is_archived && *vo.charter() == charter;
                (vo.quotas.into_account(), vo.secret, vo.releases, is_archived)
            }
            None => Default::default(),
        };
        if secret.is_none() && charter.keeper == self.me {
            secret = Some(secret_for(cx, &charter.name))
                .filter(|secret| RootKey::from_secret(secret).public() == id.0);
        }
        let matters =
            charter.groups.iter().any(|group| group.quota.limits()) || !charter.vouchers.contains(&self.me);
        let is_watched = matters && !charter.holders.is_empty();
        let quotas = Quotas::new(charter, self.me, used, cx.config.half_life, cx.now);
        self.all.insert(
            id,
            Vo { quotas, secret, people_key, releases, last_report: Time(0), is_watched, is_archived },
        );
        cx.wake(Timer::Vo(id));
        cx.note(Fact::QuotaFreed(id));
    }

    /// Works out every VO's quotas anew, as after a change of the config.
    pub(crate) fn renew_charters(&mut self, cx: &mut Context) {
        for charter in self.charters().cloned().collect::<Vec<_>>() {
            self.restore_charter(cx, charter);
        }
    }

    /// Keeps the present version of the charter for good, since a contract is about to name it.
    pub(crate) fn archive_charter(&mut self, cx: &mut Context, vo: VoId) {
        if let Some(vo) = self.all.get_mut(&vo).filter(|vo| !vo.is_archived) {
            vo.is_archived = true;
            cx.write(Record::Edition(vo.charter().clone()));
        }
    }

    /// Stores a newer charter, and passes it on.
    pub(crate) fn adopt_charter(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        agreements: &Agreements,
        charter: Signed<Charter>,
        from: SiteId,
    ) {
        let (vo, earlier) = (charter.vo(), self.charter(charter.vo()).cloned());
        cx.write(Record::Charter(charter.clone()));
        self.restore_charter(cx, charter.clone());
        for site in agreements.connected_partners(cx).into_iter().filter(|site| *site != from) {
            if [&charter]
                .into_iter()
                .chain(&earlier)
                .any(|version| concerns(agreements, version, site, cx.now))
            {
                self.send_charter(cx, peers, site, vo);
            }
        }
        self.may_rebind |= earlier.is_none();
        let is_new_edition = earlier.is_none_or(|earlier| earlier.edition != charter.edition);
        cx.note(Fact::CharterAdopted { vo, is_new_edition });
    }

    /// Sends all the charters that concern the site.
    pub(crate) fn send_charters(
        &self,
        cx: &mut Context,
        peers: &Peers,
        agreements: &Agreements,
        site: SiteId,
    ) {
        let now = cx.now;
        for charter in self.charters().filter(|charter| concerns(agreements, charter, site, now)) {
            if charter.keeper == site {
                cx.wake(Timer::Vo(charter.vo()));
            }
            self.send_charter(cx, peers, site, charter.vo());
        }
    }

    pub(crate) fn send_charter(&self, cx: &mut Context, peers: &Peers, site: SiteId, vo: VoId) {
        if let Some(charter) = self.charter(vo) {
            cx.send(site, Message::Charter(charter.clone()));
            self.send_people_key(cx, peers, site, charter);
        }
    }

    pub(crate) fn on_charter(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        agreements: &Agreements,
        restore: &Restore,
        from: SiteId,
        charter: Signed<Charter>,
    ) -> Result<(), Dropped> {
        let (vo, is_restored) = (charter.vo(), restore.recovery().is_some());
        if self.charter(vo) == Some(&charter) {
            return Ok(());
        }
        charter.verify_root()?;
        match self.charter(vo) {
            Some(known) if known.version >= charter.version => {
                if known.version > charter.version && concerns(agreements, &charter, from, cx.now) {
                    self.send_charter(cx, peers, from, vo);
                }
                return Ok(());
            }
            Some(known) => {
                let is_same = (known.keeper, &known.name) == (charter.keeper, &charter.name);
                // A keeper that has been restored gets its own later versions back.
                let may_come = charter.keeper != self.me || is_restored;
                authorise(is_same && may_come, "a charter with another name or keeper")?;
            }
            None if charter.keeper == self.me && is_restored => {
                let is_own = RootKey::from_secret(&secret_for(cx, &charter.name)).public() == vo.0;
                authorise(is_own, "the charter of a VO whose key this site does not have")?;
            }
            None => {
                let kept_there = self.charters().filter(|known| known.keeper == from).count();
                let is_invited =
                    charter.keeper == from && names(&charter, self.me) && kept_there < MOST_FROM_ONE;
                // VOs whose jobs are passed on may take up half of the room.
                let is_passing = self.all.len() < MOST_VOS / 2
                    && !names(&charter, self.me)
                    && agreements.active_with(from, cx.now).any(|offer| offer.lent_by(self.me).transit);
                let is_wanted = is_invited || is_passing || is_covered(agreements, vo, from, cx.now);
                authorise(is_wanted, "the charter of a VO that does not concern this site")?;
                authorise(
                    charter.keeper != self.me && self.all.len() < MOST_VOS,
                    "one more charter than this site takes",
                )?;
            }
        }
        self.adopt_charter(cx, peers, agreements, charter, from);
        Ok(())
    }

    /// Checks a proposal's charter at the provider. Both the version that the proposal names and the newest version must let
    /// the job's home vouch, and the named version must have the job's group.
    pub(crate) fn check_charter(&self, cx: &Context, proposal: &Proposal) -> Result<(), Refusal> {
        let stale = || {
            Refusal::later(
                RuleName::VoCharter,
                "the site does not hold that version of the VO's charter",
                None,
            )
        };
        let named = self.charter_version(cx, proposal.vo, proposal.charter);
        let (named, newest) = named.zip(self.charter(proposal.vo)).ok_or_else(stale)?;
        let may_vouch = [&named, newest].iter().all(|charter| charter.vouchers.contains(&proposal.path[0]));
        if named.vo() != proposal.vo || !may_vouch {
            return Err(Refusal::never(RuleName::VoVoucher, "the home site may not vouch for that VO"));
        }
        named
            .find(&proposal.group)
            .map(drop)
            .ok_or_else(|| Refusal::never(RuleName::VoGroup, "the VO has no such group"))
    }
}
