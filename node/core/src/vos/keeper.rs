//! Keeping a VO. Its keeper signs each version of the charter, and moves allowances as home sites need and release them.

use intertie_policy::{Heard, may_sign, reallocate};
use intertie_protocol::{
    Change, Charter, Document, Edit, Name, Person, Refusal, RootKey, RuleName, Signed, SiteId, Span, Time,
    VoId,
};

use super::reports::Backlog;
use super::{MOST_VOS, Vos};
use crate::agreements::Agreements;
use crate::context::Context;
use crate::contracts::OpenContracts;
use crate::peers::Peers;
use crate::records::Record;
use crate::restore::Restore;
use crate::timers::Timer;

/// Once it has signed `BURST` versions in quick succession without a manager's word, the keeper signs one in this time. Every
/// holder has to store each of them.
const PACE: Span = Span::seconds(3);
const BURST: u64 = 64;

/// What governing a VO needs from the rest of the site.
pub(crate) struct Governing<'a> {
    pub(crate) cx: &'a mut Context,
    pub(crate) peers: &'a Peers,
    pub(crate) agreements: &'a Agreements,
    pub(crate) contracts: &'a OpenContracts,
    pub(crate) restore: &'a Restore,
    pub(crate) backlog: &'a dyn Backlog,
}

impl Vos {
    /// Makes the user the new VO's manager and member, and this site its keeper.
    pub(crate) fn create(
        &mut self,
        with: &mut Governing,
        name: Name,
        user: String,
        secret: [u8; 32],
    ) -> Result<VoId, Refusal> {
        let is_taken = |charter: &Signed<Charter>| {
            charter.vouchers.contains(&self.me) && charter.name.matches(name.as_str())
        };
        if self.charters().any(is_taken) {
            let reason = format!("this site already vouches for a VO named {name}; choose another name");
            return Err(Refusal::never(RuleName::VoName, reason));
        }
        if self.all.contains_key(&VoId(RootKey::from_secret(&secret).public())) {
            return Err(Refusal::never(
                RuleName::VoName,
                format!("this site has had a VO named {name}; choose another name"),
            ));
        }
        if self.all.len() >= MOST_VOS {
            return Err(Refusal::never(
                RuleName::VoCount,
                format!("this site knows {MOST_VOS} VOs, the most that it can"),
            ));
        }
        let (mut charter, person) =
            (Charter::new(name, self.me, with.cx.now), Person { site: self.me, user });
        (charter.groups[0].members, charter.groups[0].managers) = (vec![person.clone()], vec![person]);
        self.seal_people(with.peers, &mut charter, secret);
        let charter = RootKey::from_secret(&secret).sign(charter);
        let vo = charter.vo();
        with.cx.write(Record::Secret(vo, secret));
        self.adopt_charter(with.cx, with.peers, with.agreements, charter, self.me);
        self.restore_secret(vo, secret);
        Ok(vo)
    }

    /// Whether the VO's heir lets this site sign another version now.
    pub(super) fn check_fence(&self, peers: &Peers, vo: VoId, now: Time) -> Result<(), Refusal> {
        let (known, charter) = (&self.all[&vo], self.known_charter(vo));
        let Some(heir) = charter.heir else { return Ok(()) };
        if may_sign(charter, known.releases.get(&heir.site).map(|release| &**release), now) {
            return Ok(());
        }
        let reason = format!(
            "the VO cannot be changed until its keeper hears from its heir, {0}, which might otherwise take it over; only if {0} is gone for good and will never run `vo recover`, run `intertie vo site remove {1} {0} --gone`",
            peers.name_of(heir.site),
            charter.name
        );
        Err(Refusal::later(RuleName::VoHeir, reason, None))
    }

    /// Moves the charter's allowances and signs it as a new version, unless it is then the same as the charter in force.
    pub(super) fn issue(
        &mut self,
        with: &mut Governing,
        vo: VoId,
        mut charter: Charter,
    ) -> Result<(), Refusal> {
        let (known, now) = (&self.all[&vo], with.cx.now);
        let secret = known
            .secret
            .ok_or_else(|| Refusal::never(RuleName::VoKey, "this site does not have the VO's key"))?;
        let before = known.charter();
        // After a restore, a holder may have a later version than this site has kept. A holder that is away must still not
        // cost the others their lease.
        let since = with.restore.recovery().map_or(Time(0), |recovery| recovery.since);
        if now < since + Span(before.lease.0 / 4) {
            before.holders.iter().try_for_each(|holder| with.restore.check_heard(with.peers, holder.site))?;
        }
        let (own, lines) = (self.release_of(vo, with.backlog, now), self.lines_of(vo, with.backlog, now));
        let others = known.releases.iter().filter_map(|(site, release)| {
            let (lines, is_reachable) = match known.reports.get(site) {
                Some(report) => (report.lines.as_deref(), with.cx.is_connected(*site)),
                None => (None, false),
            };
            (*site != self.me).then_some(Heard { site: *site, release, lines, is_reachable })
        });
        let own = Heard { site: self.me, release: &own, lines: Some(&lines), is_reachable: true };
        let heard: Vec<_> = others.chain([own]).collect();
        // Only a keeper that is about to get a lease of its own needs to know this.
        let gets_lease = !known.quotas.is_leased() && (charter.heir.is_some() || charter.keeper != self.me);
        let permits = with.contracts.unended().map(|entry| &entry.contract.proposal);
        let permits = permits.take_while(|_| gets_lease).filter(|one| one.vo == vo && one.path[0] == self.me);
        let busy_until = permits.map(|proposal| proposal.end_by()).max().unwrap_or(now);
        self.seal_people(with.peers, &mut charter, secret);
        reallocate(&mut charter, before, &heard, busy_until, now);
        if charter != **before {
            charter.check().map_err(|invalid| Refusal::never(RuleName::VoCharter, invalid.to_string()))?;
            for release in known.releases.values().filter(|release| release.version == before.version) {
                with.cx.write(Record::Release(release.clone()));
            }
            let charter = RootKey::from_secret(&secret).sign(Charter {
                version: before.version + 1,
                issued: now,
                ..charter
            });
            self.adopt_charter(with.cx, with.peers, with.agreements, charter, self.me);
        }
        Ok(())
    }

    /// Signs whatever is due without a manager's word: leases, allowances, and the going of a site or an heir.
    pub(super) fn keep(&mut self, with: &mut Governing, vo: VoId) {
        if self.check_fence(with.peers, vo, with.cx.now).is_err() {
            return;
        }
        let due = self.all[&vo].paced_until - PACE * BURST;
        if with.cx.now < due {
            return with.cx.timers.no_later_than(Timer::Vo(vo), due);
        }
        let version = self.known_charter(vo).version;
        self.sign_what_is_due(with, vo);
        let known = self.vo_mut(vo);
        if known.charter().version != version {
            known.paced_until = known.paced_until.max(with.cx.now) + PACE;
        }
    }

    fn sign_what_is_due(&mut self, with: &mut Governing, vo: VoId) {
        let mut charter = Charter::clone(self.known_charter(vo));
        let is_leaving =
            |site: &&SiteId| self.all[&vo].reports.get(site).is_some_and(|report| report.is_leaving);
        let leaving = charter.vouchers.iter().find(is_leaving).copied();
        // The fence has shown that a dismissed heir has heard of its dismissal.
        let change = match (charter.heir.take_if(|heir| heir.is_dismissed), leaving) {
            (None, Some(site)) if charter.heir.is_some_and(|heir| heir.site == site) => Change::DismissHeir,
            (None, Some(site)) => Change::RemoveSite(site),
            _ => return self.issue(with, vo, charter).unwrap_or_default(),
        };
        self.enact(with, vo, vec![Edit { group: charter.groups[0].path.clone(), change }]).ok();
    }
}
