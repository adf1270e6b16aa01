//! How charters are stored, and how they spread.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::Quotas;
use intertie_protocol::{
    Charter, Feature, Message, Proposal, Refusal, RootKey, RuleName, Signed, SiteId, Span, Time, VoId,
};

use super::{MOST_VOS, Vo, Vos, secret_for};
use crate::agreements::Agreements;
use crate::context::Context;
use crate::facts::Fact;
use crate::ids::{CharterId, PathEnds};
use crate::interface::{Dropped, authorise};
use crate::peers::Peers;
use crate::records::{Record, Stance};
use crate::restore::Restore;
use crate::timers::Timer;

/// The most VOs that one partner keeps and this site vouches for.
const MOST_FROM_ONE: usize = 64;
/// The most versions of one charter that are remembered because a partner has shown them, or because they are in the store.
const MOST_REMEMBERED: usize = 8;
/// The most former homes that are remembered of one VO. Those that went first are forgotten first.
const MOST_FORMER_HOMES: usize = 4096;

/// Whether the site vouches for the VO, or still holds an allowance of it.
fn names(charter: &Charter, site: SiteId) -> bool {
    charter.homes().any(|home| home == site)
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

fn remember<T: PartialEq>(list: &mut std::collections::VecDeque<T>, one: T) {
    if !list.contains(&one) {
        list.truncate(MOST_REMEMBERED - 1);
        list.push_front(one);
    }
}

impl Vo {
    fn version(&self, id: CharterId) -> Option<&Signed<Charter>> {
        [&self.cited, self.charter()].into_iter().chain(&self.shown).find(|charter| charter.id() == id)
    }
}

impl Vos {
    /// Any version of a charter that a contract names.
    pub(crate) fn charter_version(&self, cx: &Context, vo: VoId, id: CharterId) -> Option<Signed<Charter>> {
        self.all.get(&vo).and_then(|vo| vo.version(id)).cloned().or_else(|| cx.store.edition(id))
    }

    /// Puts a charter in force, and keeps what the VO's jobs hold and have spent.
    pub(crate) fn restore_charter(&mut self, cx: &mut Context, charter: Signed<Charter>) {
        let (id, me) = (charter.vo(), self.me);
        let quotas = |account| Quotas::new(charter.clone(), me, account, cx.config.half_life, cx.now);
        let vo = match self.all.remove(&id) {
            Some(mut vo) => {
                if vo.charter().edition != charter.edition {
                    (vo.cited, vo.shown) = (charter.clone(), Default::default());
                }
                if vo.charter().keeper != charter.keeper {
                    (vo.journal, vo.reports) = Default::default();
                }
                Vo { quotas: quotas(vo.quotas.into_account()), last_report: Time(0), ..vo }
            }
            None => {
                let secret = Some(secret_for(cx, &charter.name))
                    .filter(|secret| RootKey::from_secret(secret).public() == id.0);
                Vo {
                    quotas: quotas(Default::default()),
                    cited: charter.clone(),
                    shown: Default::default(),
                    archived: Default::default(),
                    is_founded_here: secret.is_some(),
                    secret,
                    people_key: None,
                    stance: Stance { vo: id, promised: Time(0), has_left: false, former_homes: vec![] },
                    journal: Default::default(),
                    releases: Default::default(),
                    reports: Default::default(),
                    overview: None,
                    last_report: Time(0),
                    last_overview: Time(0),
                    paced_until: Time(0),
                    repeated: cx.now,
                }
            }
        };
        self.all.insert(id, vo);
        cx.wake(Timer::Vo(id));
        cx.note(Fact::QuotaFreed(id));
    }

    /// Works out every VO's quotas anew, as after a change of the config.
    pub(crate) fn renew_charters(&mut self, cx: &mut Context) {
        for charter in self.charters().cloned().collect::<Vec<_>>() {
            self.restore_charter(cx, charter);
        }
    }

    /// Keeps the version of the charter that a proposal names for good, since a contract may be made of it.
    pub(crate) fn archive_charter(&mut self, cx: &mut Context, proposal: &Proposal) {
        if let Some(vo) = self.all.get_mut(&proposal.vo).filter(|vo| !vo.archived.contains(&proposal.charter))
            && let Some(charter) = vo.version(proposal.charter)
        {
            cx.write(Record::Edition(charter.clone()));
            remember(&mut vo.archived, proposal.charter);
        }
    }

    /// Sends the version that proposals name to a site that has refused one for lack of it. A site of the first release takes
    /// no version that is older than its own, so proposals then go on to name the newest.
    pub(crate) fn show_cited(&mut self, cx: &mut Context, peers: &Peers, ends: PathEnds, vo: VoId) {
        let Some(known) = self.all.get_mut(&vo) else { return };
        if ![(ends.0, ends.0), ends].iter().all(|ends| peers.has_feature(*ends, Feature::Governance)) {
            known.cited = known.charter().clone();
        }
        if known.cited != *known.charter() {
            cx.send(ends.0, Message::Charter(known.cited.clone()));
        } else {
            self.send_charter(cx, peers, ends.0, vo);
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
        if let Some(earlier) = earlier.as_ref().filter(|earlier| names(earlier, self.me)) {
            self.note_former_homes(cx, earlier, &charter);
        }
        let is_new_edition = earlier.as_ref().is_none_or(|earlier| earlier.edition != charter.edition);
        for site in agreements.connected_partners(cx).into_iter().filter(|site| *site != from) {
            // A version that only moves allowances matters to their holders alone, who get it from the keeper.
            let is_due = |version: &Signed<Charter>| match is_new_edition {
                true => concerns(agreements, version, site, cx.now),
                false => from == self.me && names(version, site),
            };
            if [&charter].into_iter().chain(&earlier).any(is_due) {
                self.send_charter(cx, peers, site, vo);
            }
        }
        self.may_rebind |= earlier.is_none();
        cx.note(Fact::CharterAdopted { vo, is_new_edition });
    }

    /// Remembers the homes that a new version has dropped, since their jobs still count as the VO's usage.
    fn note_former_homes(&mut self, cx: &mut Context, earlier: &Charter, charter: &Signed<Charter>) {
        let dropped: BTreeSet<_> = earlier.homes().filter(|home| !names(charter, *home)).collect();
        if !dropped.is_empty() {
            let mut stance = self.all[&charter.vo()].stance.clone();
            let former = &mut stance.former_homes;
            former.retain(|(home, _)| !dropped.contains(home));
            former.extend(dropped.into_iter().map(|home| (home, cx.now)));
            former.drain(..former.len().saturating_sub(MOST_FORMER_HOMES));
            self.set_stance(cx, stance);
        }
    }

    /// The sites that are homes of the VO's jobs now, or that this site has seen to be homes at any time from `since` on.
    pub(crate) fn homes_since(&self, vo: VoId, since: Time) -> BTreeSet<SiteId> {
        let Some(known) = self.all.get(&vo) else { return BTreeSet::new() };
        // Release 0.1 noted no former homes, but its keeper has kept the last report of each. A lease is renewed only after
        // a report, and no later than a lease after it. The lease may have been shortened since, from its usual 30 days.
        let lease = known.charter().lease.max(Span::days(30));
        let reported = known.releases.iter().map(|(home, last)| (*home, last.issued + lease + lease));
        let dropped: BTreeMap<_, _> = reported.chain(known.stance.former_homes.iter().copied()).collect();
        let former = dropped.into_iter().filter(|(_, dropped)| *dropped >= since);
        known.charter().homes().chain(former.map(|(home, _)| home)).collect()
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
            if charter.keeper == site || charter.heir.is_some_and(|heir| heir.site == site) {
                cx.wake(Timer::Vo(charter.vo()));
            }
            self.send_charter(cx, peers, site, charter.vo());
        }
    }

    pub(crate) fn send_charter(&self, cx: &mut Context, peers: &Peers, site: SiteId, vo: VoId) {
        let can_read = |charter: &&Signed<Charter>| {
            !charter.needs_governance() || self.check_governance(peers, site).is_ok()
        };
        if let Some(charter) = self.charter(vo).filter(can_read) {
            cx.send(site, Message::Charter(charter.clone()));
            self.send_vo_key(cx, site, vo);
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
                let is_same_edition = known.edition == charter.edition;
                if known.version > charter.version && concerns(agreements, &charter, from, cx.now) {
                    self.send_charter(cx, peers, from, vo);
                }
                if is_same_edition {
                    remember(&mut self.vo_mut(vo).shown, charter);
                }
                return Ok(());
            }
            Some(known) => {
                let is_handed_over = charter.handovers > known.handovers;
                let is_same =
                    known.name == charter.name && (known.keeper == charter.keeper || charter.handovers > 0);
                // A keeper that has been restored gets its own later versions back.
                let may_come = charter.keeper != self.me || is_restored || is_handed_over;
                authorise(is_same && may_come, "a charter with another name or keeper")?;
                // A partner's proposals may still name the version that it has shown.
                if known.edition == charter.edition && !names(known, self.me) {
                    let known = known.clone();
                    remember(&mut self.vo_mut(vo).shown, known);
                }
            }
            None if charter.keeper == self.me && is_restored => {
                let is_own = RootKey::from_secret(&secret_for(cx, &charter.name)).public() == vo.0;
                // The key of a VO that was handed over comes back from its former keeper.
                authorise(
                    is_own || charter.handovers > 0 && self.all.len() < MOST_VOS,
                    "the charter of a VO whose key this site does not have",
                )?;
            }
            None => {
                let kept_there = self
                    .charters()
                    .filter(|known| {
                        known.keeper == from || known.keeper == self.me && !self.is_founded_here(known)
                    })
                    .count();
                let is_handed_here = charter.keeper == self.me && charter.handovers > 0;
                let is_invited = (charter.keeper == from || is_handed_here)
                    && names(&charter, self.me)
                    && kept_there < MOST_FROM_ONE;
                // VOs whose jobs are passed on may take up half of the room.
                let is_passing = self.all.len() < MOST_VOS / 2
                    && !names(&charter, self.me)
                    && agreements.active_with(from, cx.now).any(|offer| offer.lent_by(self.me).transit);
                let is_wanted = is_invited || is_passing || is_covered(agreements, vo, from, cx.now);
                authorise(is_wanted, "the charter of a VO that does not concern this site")?;
                authorise(
                    (charter.keeper != self.me || is_handed_here) && self.all.len() < MOST_VOS,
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
