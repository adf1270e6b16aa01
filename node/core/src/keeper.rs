//! Governing a VO: its keeper signs what managers ask for, and moves allowances as home sites release them.

use intertie_policy::{amend, check_manager, reallocate};
use intertie_protocol::{
    Change, Charter, Document, Hash, Message, Name, Person, Petition, Refusal, Release, RootKey, Signed,
    SiteId, Span, Time, VoId, codec,
};

use super::charters::MOST_VOS;
use super::interface::authorise;
use super::timers::Timer;
use super::{Dropped, Output, Record, Site};

/// How often leases are looked at and renewed.
const REVIEW_EVERY: Span = Span::minutes(5);

/// Sealed, such a name takes the 255 bytes that a charter allows.
pub(super) const LONGEST_NAME: usize = 158;

/// A user of this site who asks for a change.
pub struct Governor {
    pub user: String,
    /// The keeper's admins can read its key anyway.
    pub is_admin: bool,
}

impl Site {
    /// The key for a new VO follows from the site's own VO's, so that a site with nothing but its keys has it again.
    pub fn secret_for(&self, name: &Name) -> [u8; 32] {
        Hash::of(&codec::encode(&("intertie/vo-key/1", self.identity.vo_secret, name))).0
    }

    /// Makes the user its manager and member, and this site its keeper.
    pub fn create_vo(
        &mut self,
        now: Time,
        name: Name,
        user: String,
        secret: [u8; 32],
    ) -> Result<VoId, Refusal> {
        self.set_time(now);
        let taken = |charter: &Signed<Charter>| {
            charter.vouchers.contains(&self.me) && charter.name.matches(name.as_str())
        };
        if self.charters().any(taken) {
            return Err(Refusal::never(
                "vo.name",
                format!("this site already vouches for a VO named {name}; choose another name"),
            ));
        }
        if self.vos.contains_key(&VoId(RootKey::from_secret(&secret).public())) {
            return Err(Refusal::never(
                "vo.name",
                format!("this site has had a VO named {name}; choose another name"),
            ));
        }
        if self.vos.len() >= MOST_VOS {
            return Err(Refusal::never(
                "vo.count",
                format!("this site knows {MOST_VOS} VOs, the most that it can"),
            ));
        }
        let (mut charter, person) = (Charter::new(name, self.me, self.now), Person { site: self.me, user });
        (charter.groups[0].members, charter.groups[0].managers) = (vec![person.clone()], vec![person]);
        self.seal_people(&mut charter, secret);
        let charter = RootKey::from_secret(&secret).sign(charter);
        let vo = charter.vo();
        self.effects.records.push(Record::Secret(vo, secret));
        self.adopt_charter(charter, self.me);
        self.vo_mut(vo).secret = Some(secret);
        Ok(vo)
    }

    pub fn check_governor(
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
        let verdicts = self
            .spellings(charter.vo(), site, user)
            .into_iter()
            .map(|person| check_manager(charter, &person, group, change));
        verdicts
            .reduce(Result::or)
            .unwrap_or_else(|| Err(Refusal::never("vo.manager", "that is no user's name")))
    }

    /// `None` if the change is made. Otherwise the keeper has been asked, and [`Output::Answered`] will bear
    /// that site and number.
    pub fn govern(
        &mut self,
        now: Time,
        who: Governor,
        vo: VoId,
        group: String,
        change: Change,
    ) -> Result<Option<(SiteId, u64)>, Refusal> {
        self.set_time(now);
        let charter =
            self.charter(vo).ok_or_else(|| Refusal::never("vo.unknown", "this site does not know the VO"))?;
        let (keeper, edition) = (charter.keeper, charter.edition);
        self.check_governor(&who, charter, &group, &change)?;
        if keeper == self.me {
            return self.enact(vo, &group, &change).map(|()| None);
        }
        if !self.peers.is_connected(keeper) {
            return Err(Refusal::later(
                "site.unreachable",
                format!("{}, which keeps the VO, cannot be reached", self.name_of(keeper)),
                None,
            ));
        }
        let id = self.rng.u64(..);
        self.send(keeper, Message::Petition(Petition { id, vo, edition, user: who.user, group, change }));
        Ok(Some((keeper, id)))
    }

    pub(super) fn on_petition(&mut self, from: SiteId, petition: Petition) -> Result<(), Dropped> {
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
                .and_then(|()| self.enact(vo, &group, &change))
        } else {
            self.send_charter(from, vo);
            Err(Refusal::later("vo.edition", "the VO was changed meanwhile; look at it, and try again", None))
        };
        if result.is_ok() {
            self.emit(Output::Petitioned(from, petition.into()));
        }
        self.send(from, Message::Answer { id, refusal: result.err() });
        Ok(())
    }

    fn enact(&mut self, vo: VoId, group: &str, change: &Change) -> Result<(), Refusal> {
        match change {
            Change::Dissolve if vo == self.card.vo => {
                return Err(Refusal::never("vo.own", "a site's own VO cannot be dissolved"));
            }
            Change::AddSite(site) if *site != self.me && !self.is_partner(*site) => {
                let reason = format!(
                    "a vouching site must be a partner of {}, which keeps the VO",
                    self.name_of(self.me)
                );
                return Err(Refusal::never("vo.voucher", reason));
            }
            Change::AddMember(person) | Change::AddManager(person) if person.user.len() > LONGEST_NAME => {
                return Err(Refusal::never(
                    "vo.person",
                    format!("a person's name may have {LONGEST_NAME} bytes"),
                ));
            }
            _ => {}
        }
        let (own, known) = (self.release_of(vo), &self.vos[&vo]);
        let others = known.releases.iter().map(|(site, release)| (*site, &**release));
        let amended = amend(
            &self.opened(known.charter()),
            group,
            change,
            &others.chain([(self.me, &own)]).collect::<Vec<_>>(),
        )?;
        self.issue(vo, amended, &own)
    }

    /// Signs the charter with its allowances moved, unless that is the one in force.
    fn issue(&mut self, vo: VoId, mut charter: Charter, own: &Release) -> Result<(), Refusal> {
        let known = &self.vos[&vo];
        let (before, secret) = (
            known.charter(),
            known.secret.ok_or_else(|| Refusal::never("vo.key", "this site has lost the VO's key"))?,
        );
        // A holder may have a later version than this site has kept. One that is away must not cost the others their lease.
        let since = self.recovery().map_or(Time(0), |recovery| recovery.since);
        let mut holders = before.holders.iter().filter(|_| self.now < since + Span(before.lease.0 / 4));
        holders.try_for_each(|holder| self.check_heard(holder.site))?;
        let current = known.releases.iter().filter(|(_, release)| release.version == before.version);
        let releases: Vec<_> =
            current.clone().map(|(site, release)| (*site, &**release)).chain([(self.me, own)]).collect();
        self.seal_people(&mut charter, secret);
        reallocate(&mut charter, before, &releases, self.now);
        if charter != **before {
            charter.check().map_err(|invalid| Refusal::never("vo.charter", invalid.to_string()))?;
            self.effects.records.extend(current.map(|(_, release)| Record::Release(release.clone())));
            let charter = Charter { version: before.version + 1, issued: self.now, ..charter };
            self.adopt_charter(RootKey::from_secret(&secret).sign(charter), self.me);
        }
        Ok(())
    }

    /// At every home site of a VO: begins new periods, and says what it holds.
    pub(super) fn review_vo(&mut self, vo: VoId) {
        let charter = self.vos[&vo].charter().clone();
        if self.vos[&vo].quotas.stale_at() <= self.now {
            self.restore_charter(charter.clone());
        }
        let shared = charter.holders.iter().any(|holder| holder.site == self.me);
        let again = if shared { self.now + REVIEW_EVERY } else { Time::NEVER };
        let stale_at = if charter.vouchers.contains(&self.me) || shared {
            self.vos[&vo].quotas.stale_at()
        } else {
            Time::NEVER
        };
        self.timers.set(Timer::Vo(vo), stale_at.min(again));
        if !shared {
            return;
        }
        let (release, now) = (self.release_of(vo), self.now);
        let idle = std::mem::replace(&mut self.vo_mut(vo).last_report, now) + REVIEW_EVERY <= now;
        if charter.keeper != self.me {
            return self.send(charter.keeper, Message::Release(self.identity.key.sign(release)));
        }
        self.issue(vo, Charter::clone(&charter), &release).ok();
        let known = &self.vos[&vo];
        let behind = |site: &SiteId| {
            idle && known.last_report == now
                && known.releases.get(site).is_none_or(|release| release.version < charter.version)
        };
        let behind: Vec<_> = charter.holders.iter().map(|holder| holder.site).filter(behind).collect();
        behind.into_iter().for_each(|site| self.send_charter(site, vo));
    }

    pub(super) fn on_release(&mut self, from: SiteId, release: Signed<Release>) -> Result<(), Dropped> {
        let charter = self.charter(release.vo).filter(|charter| charter.keeper == self.me);
        let charter = charter.ok_or(Dropped::Unauthorised("a release for a VO that is not kept here"))?;
        let (vo, is_holder) = (release.vo, charter.holders.iter().any(|holder| holder.site == from));
        authorise(release.version <= charter.version, "a release for a version that was never signed")?;
        let is_stale = release.version < charter.version;
        self.peers.keys.verify(&release, from)?;
        if is_stale && is_holder {
            self.send_charter(from, vo);
        }
        let newer =
            |known: &Signed<Release>| (known.version, known.issued) <= (release.version, release.issued);
        if is_holder && self.vos[&vo].releases.get(&from).is_none_or(newer) {
            self.vo_mut(vo).releases.insert(from, release);
            self.timers.set(Timer::Vo(vo), self.now);
        }
        Ok(())
    }
}
