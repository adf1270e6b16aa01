//! Governing a VO. Its keeper signs what managers ask for, and moves allowances as home sites release them.

use intertie_policy::{amend, check_manager, reallocate};
use intertie_protocol::{
    Change, Charter, Document, Message, Name, Person, Petition, Refusal, Release, RootKey, RuleName, Signed,
    SiteId, Span, Time, VoId,
};

use super::people::LONGEST_NAME;
use super::usage::WaitingCpus;
use super::{MOST_VOS, Vos};
use crate::agreements::Agreements;
use crate::context::Context;
use crate::interface::{Dropped, Output, authorise};
use crate::peers::Peers;
use crate::records::Record;
use crate::restore::Restore;
use crate::timers::Timer;

/// How often leases are looked at and renewed.
const REVIEW_EVERY: Span = Span::minutes(5);
/// A user of this site who asks for a change.
#[derive(Clone, Debug)]
pub struct Governor {
    pub user: String,
    /// Whether the user is an admin of this site. The keeper's admins may make any change, since they can read the VO's key
    /// anyway.
    pub is_admin: bool,
}

/// What governing a VO needs from the rest of the site.
pub(crate) struct Governing<'a> {
    pub(crate) cx: &'a mut Context,
    pub(crate) peers: &'a Peers,
    pub(crate) agreements: &'a Agreements,
    pub(crate) restore: &'a Restore,
    pub(crate) waiting: &'a WaitingCpus,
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

    pub(crate) fn check_governor(
        &self,
        who: &Governor,
        charter: &Signed<Charter>,
        group: &str,
        change: &Change,
    ) -> Result<(), Refusal> {
        if who.is_admin && charter.keeper == self.me {
            return Ok(());
        }
        self.check_person(charter, (self.me, &who.user), group, change)
    }

    fn check_person(
        &self,
        charter: &Signed<Charter>,
        (site, user): (SiteId, &str),
        group: &str,
        change: &Change,
    ) -> Result<(), Refusal> {
        let spellings = self.spellings(charter.vo(), site, user).into_iter();
        let verdict =
            spellings.map(|person| check_manager(charter, &person, group, change)).reduce(Result::or);
        verdict.unwrap_or_else(|| Err(Refusal::never(RuleName::VoManager, "that is no user's name")))
    }

    /// Changes a VO, and returns `None`, if this site keeps it. Otherwise asks the keeper, and returns the site and the
    /// number that [`Output::Answered`] will carry.
    pub(crate) fn govern(
        &mut self,
        with: &mut Governing,
        who: Governor,
        vo: VoId,
        group: String,
        change: Change,
    ) -> Result<Option<(SiteId, u64)>, Refusal> {
        let charter = self
            .charter(vo)
            .ok_or_else(|| Refusal::never(RuleName::VoUnknown, "this site does not know the VO"))?;
        let (keeper, edition) = (charter.keeper, charter.edition);
        self.check_governor(&who, charter, &group, &change)?;
        if keeper == self.me {
            return self.enact(with, vo, &group, &change).map(|()| None);
        }
        if !with.cx.is_connected(keeper) {
            let reason = format!("{}, which keeps the VO, cannot be reached", with.peers.name_of(keeper));
            return Err(Refusal::later(RuleName::SiteUnreachable, reason, None));
        }
        let id = with.cx.rng.u64(..);
        with.cx.send(keeper, Message::Petition(Petition { id, vo, edition, user: who.user, group, change }));
        Ok(Some((keeper, id)))
    }

    pub(crate) fn on_petition(
        &mut self,
        with: &mut Governing,
        from: SiteId,
        petition: Petition,
    ) -> Result<(), Dropped> {
        let Petition { id, vo, edition, user, group, change } = petition.clone();
        let charter =
            self.charter(vo).filter(|charter| charter.keeper == self.me && charter.vouchers.contains(&from));
        let charter =
            charter.ok_or(Dropped::Unauthorised("a petition from a site that does not vouch for the VO"))?;
        if user.len().max(group.len()) > 255 {
            return Err(Dropped::Oversized("a petition's user or group"));
        }
        let result = if charter.edition == edition {
            self.check_person(charter, (from, &user), &group, &change)
                .and_then(|()| self.enact(with, vo, &group, &change))
        } else {
            self.send_charter(with.cx, with.peers, from, vo);
            Err(Refusal::later(
                RuleName::VoEdition,
                "the VO was changed meanwhile; look at it, and try again",
                None,
            ))
        };
        if result.is_ok() {
            with.cx.emit(Output::Petitioned(from, petition.into()));
        }
        with.cx.send(from, Message::Answer { id, refusal: result.err() });
        Ok(())
    }

    fn enact(&mut self, with: &mut Governing, vo: VoId, group: &str, change: &Change) -> Result<(), Refusal> {
        match change {
            Change::Dissolve if vo == self.own => {
                return Err(Refusal::never(RuleName::VoOwn, "a site's own VO cannot be dissolved"));
            }
            Change::AddSite(site) if *site != self.me && !with.agreements.is_partner(*site) => {
                let keeper = with.peers.name_of(self.me);
                let reason = format!("a vouching site must be a partner of {keeper}, which keeps the VO");
                return Err(Refusal::never(RuleName::VoVoucher, reason));
            }
            Change::AddMember(person) | Change::AddManager(person) if person.user.len() > LONGEST_NAME => {
                return Err(Refusal::never(
                    RuleName::VoPerson,
                    format!("a person's name may have {LONGEST_NAME} bytes"),
                ));
            }
            _ => {}
        }
        let own = self.release_of(vo, with.waiting, with.cx.now);
        let releases: Vec<_> = self.releases(vo).chain([(self.me, &own)]).collect();
        let amended = amend(&self.opened(self.known_charter(vo)), group, change, &releases)?;
        self.issue(with, vo, amended, &own)
    }

    /// Moves the charter's allowances and signs it as a new version, unless it is then the same as the charter in force.
    fn issue(
        &mut self,
        with: &mut Governing,
        vo: VoId,
        mut charter: Charter,
        own: &Release,
    ) -> Result<(), Refusal> {
        let (known, now) = (&self.all[&vo], with.cx.now);
        let secret =
            known.secret.ok_or_else(|| Refusal::never(RuleName::VoKey, "this site has lost the VO's key"))?;
        let before = known.charter();
        // After a restore, a holder may have a later version than this site has kept. A holder that is away must still not
        // cost the others their lease.
        let since = with.restore.recovery().map_or(Time(0), |recovery| recovery.since);
        if now < since + Span(before.lease.0 / 4) {
            before.holders.iter().try_for_each(|holder| with.restore.check_heard(with.peers, holder.site))?;
        }
        let current = known.releases.iter().filter(|(_, release)| release.version == before.version);
        let releases: Vec<_> =
            current.clone().map(|(site, release)| (*site, &**release)).chain([(self.me, own)]).collect();
        self.seal_people(with.peers, &mut charter, secret);
        reallocate(&mut charter, before, &releases, now);
        if charter != **before {
            charter.check().map_err(|invalid| Refusal::never(RuleName::VoCharter, invalid.to_string()))?;
            for (_, release) in current {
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

    /// At every home site of a VO, begins new periods of its quotas and tells its keeper what the site holds.
    pub(crate) fn review(&mut self, with: &mut Governing, vo: VoId) {
        let (charter, now) = (self.known_charter(vo).clone(), with.cx.now);
        if self.quotas(vo).stale_at() <= now {
            self.restore_charter(with.cx, charter.clone());
        }
        let is_holder = charter.holders.iter().any(|holder| holder.site == self.me);
        let again = if is_holder { now + REVIEW_EVERY } else { Time::NEVER };
        let stale_at = if is_holder || charter.vouchers.contains(&self.me) {
            self.quotas(vo).stale_at()
        } else {
            Time::NEVER
        };
        with.cx.timers.set(Timer::Vo(vo), stale_at.min(again));
        if !is_holder {
            return;
        }
        let release = self.release_of(vo, with.waiting, now);
        let was_quiet = std::mem::replace(&mut self.vo_mut(vo).last_report, now) + REVIEW_EVERY <= now;
        if charter.keeper != self.me {
            return with.cx.send(charter.keeper, Message::Release(with.cx.sign(release)));
        }
        self.issue(with, vo, Charter::clone(&charter), &release).ok();
        // A new version has gone to every holder already, and has cleared the time of the last report.
        let known = &self.all[&vo];
        for holder in charter.holders.iter().filter(|_| was_quiet && known.last_report == now) {
            if known.releases.get(&holder.site).is_none_or(|release| release.version < charter.version) {
                self.send_charter(with.cx, with.peers, holder.site, vo);
            }
        }
    }

    pub(crate) fn on_release(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        from: SiteId,
        release: Signed<Release>,
    ) -> Result<(), Dropped> {
        let charter = self.charter(release.vo).filter(|charter| charter.keeper == self.me);
        let charter = charter.ok_or(Dropped::Unauthorised("a release for a VO that is not kept here"))?;
        let (vo, is_holder) = (release.vo, charter.holders.iter().any(|holder| holder.site == from));
        authorise(release.version <= charter.version, "a release for a version that was never signed")?;
        peers.keys().verify(&release, from)?;
        if is_holder && release.version < charter.version {
            self.send_charter(cx, peers, from, vo);
        }
        let is_older =
            |known: &Signed<Release>| (known.version, known.issued) <= (release.version, release.issued);
        if is_holder && self.all[&vo].releases.get(&from).is_none_or(is_older) {
            self.vo_mut(vo).releases.insert(from, release);
            cx.wake(Timer::Vo(vo));
        }
        Ok(())
    }
}
