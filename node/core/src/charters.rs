//! The VOs that a site knows, and how their charters spread.

use std::collections::BTreeMap;

use intertie_policy::{Account, Cap, Quotas};
use intertie_protocol::{
    Charter, Hash, Message, Proposal, Refusal, Release, RootKey, Signed, SiteId, Time, VoId,
};

use super::interface::authorise;
use super::timers::Timer;
use super::{Dropped, Record, Site};

pub(super) const MOST_VOS: usize = 4096;
/// That one partner keeps and this site vouches for.
const MOST_FROM_ONE: usize = 64;

pub(super) struct Vo {
    pub(super) quotas: Quotas,
    /// At its keeper.
    pub(super) secret: Option<[u8; 32]>,
    /// At its other vouching sites: what opens the names of its people.
    pub(super) people_key: Option<[u8; 32]>,
    pub(super) releases: BTreeMap<SiteId, Signed<Release>>,
    pub(super) last_report: Time,
    /// Whether its keeper needs to hear of each change in usage.
    pub(super) is_watched: bool,
    /// Whether this version is in the store for good, as one that a contract names must be.
    archived: bool,
}

impl Vo {
    pub(super) fn charter(&self) -> &Signed<Charter> {
        self.quotas.charter()
    }
}

fn names(charter: &Charter, site: SiteId) -> bool {
    charter.vouchers.contains(&site) || charter.holders.iter().any(|holder| holder.site == site)
}

impl Site {
    pub fn charter(&self, vo: VoId) -> Option<&Signed<Charter>> {
        self.vos.get(&vo).map(Vo::charter)
    }

    pub fn charters(&self) -> impl Iterator<Item = &Signed<Charter>> {
        self.vos.values().map(Vo::charter)
    }

    /// Any version that a contract names.
    pub(super) fn charter_version(&self, vo: VoId, id: Hash) -> Option<Signed<Charter>> {
        self.charter(vo).filter(|charter| charter.id() == id).cloned().or_else(|| self.archive.edition(id))
    }

    pub(super) fn vo_mut(&mut self, vo: VoId) -> &mut Vo {
        self.vos.get_mut(&vo).expect("a VO is never forgotten")
    }

    pub(super) fn restore_charter(&mut self, charter: Signed<Charter>) {
        let (id, earlier) = (charter.vo(), self.vos.remove(&charter.vo()));
        let people_key = earlier.as_ref().and_then(|vo| vo.people_key);
        let (account, mut secret, releases, archived) = match earlier {
            Some(vo) => {
                let archived = vo.archived && *vo.charter() == charter;
                (vo.quotas.into_account(), vo.secret, vo.releases, archived)
            }
            None => (Account::default(), None, BTreeMap::new(), false),
        };
        if secret.is_none() && charter.keeper == self.me {
            let derived = Some(self.secret_for(&charter.name));
            secret = derived.filter(|secret| RootKey::from_secret(secret).public() == id.0);
        }
        let matters =
            charter.groups.iter().any(|group| group.quota.limits()) || !charter.vouchers.contains(&self.me);
        let is_watched = matters && !charter.holders.is_empty();
        let quotas = Quotas::new(charter, self.me, account, self.policy.half_life, self.now);
        self.vos.insert(
            id,
            Vo { quotas, secret, people_key, releases, last_report: Time(0), is_watched, archived },
        );
        self.cap_of(id).into_iter().for_each(|cap| self.planner.set_cap(Cap::Vo(id), cap));
        self.timers.set(Timer::Vo(id), self.now);
        self.queue.gates.insert(id);
    }

    pub(super) fn archive_charter(&mut self, vo: VoId) {
        let vo = self.vos.get_mut(&vo).filter(|vo| !vo.archived);
        if let Some(vo) = vo {
            vo.archived = true;
            self.effects.records.push(Record::Edition(vo.charter().clone()));
        }
    }

    /// Stores a newer charter, and passes it on.
    pub(super) fn adopt_charter(&mut self, charter: Signed<Charter>, from: SiteId) {
        let earlier = self.charter(charter.vo()).cloned();
        self.effects.records.push(Record::Charter(charter.clone()));
        self.restore_charter(charter.clone());
        for site in self.connected_partners().into_iter().filter(|site| *site != from) {
            if [Some(&charter), earlier.as_ref()]
                .into_iter()
                .flatten()
                .any(|version| self.concerns(version, site))
            {
                self.send_charter(site, charter.vo());
            }
        }
        self.adverts.stale = true;
        self.are_names_stale |= earlier.is_none();
        if earlier.is_none_or(|earlier| earlier.edition != charter.edition) {
            self.reroute_waiting_jobs(Some(charter.vo()));
        }
    }

    fn is_covered(&self, vo: VoId, site: SiteId) -> bool {
        self.peers
            .active_with(site, self.now)
            .any(|offer| offer.give.vos.contains(&vo) || offer.take.vos.contains(&vo))
    }

    /// A charter goes only to its own sites and to those whose agreement covers it.
    fn concerns(&self, charter: &Signed<Charter>, site: SiteId) -> bool {
        names(charter, site) || self.is_covered(charter.vo(), site)
    }

    pub(super) fn send_charters(&mut self, site: SiteId) {
        for charter in
            self.charters().filter(|charter| self.concerns(charter, site)).cloned().collect::<Vec<_>>()
        {
            if charter.keeper == site {
                self.timers.set(Timer::Vo(charter.vo()), self.now);
            }
            self.send_charter(site, charter.vo());
        }
    }

    pub(super) fn send_charter(&mut self, site: SiteId, vo: VoId) {
        if let Some(charter) = self.charter(vo).cloned() {
            self.send(site, Message::Charter(charter.clone()));
            self.send_people_key(site, &charter);
        }
    }

    pub(super) fn on_charter(&mut self, from: SiteId, charter: Signed<Charter>) -> Result<(), Dropped> {
        let (vo, known) = (charter.vo(), self.charter(charter.vo()).cloned());
        if known.as_ref() == Some(&charter) {
            return Ok(());
        }
        charter.verify_root()?;
        match known {
            Some(known) if known.version >= charter.version => {
                if known.version > charter.version && self.concerns(&charter, from) {
                    self.send_charter(from, vo);
                }
                return Ok(());
            }
            Some(known) => {
                let same = (known.keeper, &known.name) == (charter.keeper, &charter.name);
                // A keeper that has been restored gets its own later versions back.
                authorise(
                    same && (charter.keeper != self.me || self.recovery().is_some()),
                    "a charter with another name or keeper",
                )?;
            }
            None if charter.keeper == self.me && self.recovery().is_some() => {
                let is_own = RootKey::from_secret(&self.secret_for(&charter.name)).public() == vo.0;
                authorise(is_own, "the charter of a VO whose key this site does not have")?;
            }
            None => {
                let kept_there = self.charters().filter(|known| known.keeper == from).count();
                let invited =
                    charter.keeper == from && names(&charter, self.me) && kept_there < MOST_FROM_ONE;
                // VOs whose jobs are passed on may take up half of the room.
                let passing = self.vos.len() < MOST_VOS / 2
                    && !names(&charter, self.me)
                    && self.peers.active_with(from, self.now).any(|offer| offer.lent_by(self.me).transit);
                authorise(
                    invited || passing || self.is_covered(vo, from),
                    "the charter of a VO that does not concern this site",
                )?;
                authorise(
                    charter.keeper != self.me && self.vos.len() < MOST_VOS,
                    "one more charter than this site takes",
                )?;
            }
        }
        self.adopt_charter(charter, from);
        Ok(())
    }

    /// At the provider: the charter that a proposal names, and the newest, must both let its home vouch.
    pub(super) fn check_charter(&self, proposal: &Proposal) -> Result<(), Refusal> {
        let stale =
            || Refusal::later("vo.charter", "the site does not hold that version of the VO's charter", None);
        let (named, newest) = self
            .charter_version(proposal.vo, proposal.charter)
            .zip(self.charter(proposal.vo))
            .ok_or_else(stale)?;
        if named.vo() != proposal.vo
            || ![&named, newest].iter().all(|charter| charter.vouchers.contains(&proposal.path[0]))
        {
            return Err(Refusal::never("vo.voucher", "the home site may not vouch for that VO"));
        }
        named
            .find(&proposal.group)
            .map(drop)
            .ok_or_else(|| Refusal::never("vo.group", "the VO has no such group"))
    }
}
