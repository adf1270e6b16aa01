//! The VOs that a site knows: their charters, what its jobs use of their quotas, and its admin's rules for them.

mod charters;
mod keeper;
mod people;
mod petitions;
mod reports;
mod rules;
mod succession;
mod usage;

use std::collections::{BTreeMap, VecDeque};

use intertie_policy::Quotas;
use intertie_protocol::{Charter, Hash, Name, Overview, Release, Signed, SiteId, Time, VoId, codec};

pub(crate) use self::keeper::Governing;
pub use self::petitions::Governor;
use self::petitions::Journal;
pub(crate) use self::reports::{Backlog, CLAIM_LASTS};
use self::reports::{Shortfalls, Told};
pub(crate) use self::rules::{check_all, check_outbound};
use self::usage::Holds;
pub(crate) use self::usage::{Hold, quota_needed, quota_needed_by};
use crate::config::SiteRule;
use crate::context::Context;
use crate::ids::CharterId;
use crate::records::Stance;

const MOST_VOS: usize = 4096;

struct Vo {
    quotas: Quotas,
    /// The version that this site's proposals name. It stays while only allowances move, so that hosts need not hear of that.
    cited: Signed<Charter>,
    /// Other versions of this edition that partners have shown, because their proposals name them.
    shown: VecDeque<Signed<Charter>>,
    /// The last versions that were put in the store for good, as every version that a contract names must be.
    archived: VecDeque<CharterId>,
    /// Whether the VO's key was derived from this site's own.
    is_founded_here: bool,
    /// The VO's key, if this site keeps the VO or is its heir, or ever was.
    secret: Option<[u8; 32]>,
    /// The key that decrypts the names of the VO's people. The keeper sends it to the other vouching sites.
    people_key: Option<[u8; 32]>,
    stance: Stance,
    journal: Journal,
    /// What each other home site has last said. Only the VO's keeper and its heir have these.
    releases: BTreeMap<SiteId, Signed<Release>>,
    reports: BTreeMap<SiteId, Told>,
    /// What a keeper has last said of the other home sites.
    overview: Option<(SiteId, Overview)>,
    last_report: Time,
    last_overview: Time,
    /// When the versions that the keeper has signed would be through, had it kept to its pace.
    paced_until: Time,
    /// When the charter or the key was last sent again, in case it had been lost.
    repeated: Time,
}

impl Vo {
    fn charter(&self) -> &Signed<Charter> {
        self.quotas.charter()
    }
}

pub(crate) struct Vos {
    me: SiteId,
    own: VoId,
    all: BTreeMap<VoId, Vo>,
    holds: Holds,
    shortfalls: Shortfalls,
    /// The config's rules, as they apply to the VOs that the site knows.
    rules: Vec<SiteRule>,
    /// Whether a new charter or agreement may have bound a name in the rules to a VO.
    may_rebind: bool,
}

impl Vos {
    /// Begins with the VO that holds the site's own users.
    pub(crate) fn new(cx: &mut Context) -> Self {
        let (own, rules) = (cx.own_vo(), cx.config.rules.clone());
        let mut vos = Self {
            me: cx.me,
            own,
            all: BTreeMap::new(),
            holds: Holds::default(),
            shortfalls: Shortfalls::new(),
            rules,
            may_rebind: false,
        };
        vos.restore_charter(cx, cx.identity.charter.clone());
        vos.restore_secret(own, cx.identity.vo_secret);
        vos
    }

    pub(crate) fn charter(&self, vo: VoId) -> Option<&Signed<Charter>> {
        self.all.get(&vo).map(Vo::charter)
    }

    /// The charter of a VO that the site is known to have, such as that of a job.
    pub(crate) fn known_charter(&self, vo: VoId) -> &Signed<Charter> {
        self.all[&vo].charter()
    }

    /// The version of a known VO's charter that a new proposal names.
    pub(crate) fn cited(&self, vo: VoId) -> CharterId {
        self.all[&vo].cited.id()
    }

    /// Whether this site made the VO. One that another site has handed over was not made here, whatever its name.
    pub(crate) fn is_founded_here(&self, charter: &Signed<Charter>) -> bool {
        charter.keeper == self.me && charter.handovers == 0
            || self.all.get(&charter.vo()).is_some_and(|vo| vo.is_founded_here)
    }

    pub(crate) fn charters(&self) -> impl Iterator<Item = &Signed<Charter>> {
        self.all.values().map(Vo::charter)
    }

    /// The quotas of a VO that the site is known to have.
    pub(crate) fn quotas(&self, vo: VoId) -> &Quotas {
        &self.all[&vo].quotas
    }

    fn vo_mut(&mut self, vo: VoId) -> &mut Vo {
        self.all.get_mut(&vo).expect("a VO is never forgotten")
    }

    pub(crate) fn restore_secret(&mut self, vo: VoId, secret: [u8; 32]) {
        self.vo_mut(vo).secret = Some(secret);
    }

    pub(crate) fn restore_people_key(&mut self, vo: VoId, key: [u8; 32]) {
        self.vo_mut(vo).people_key = Some(key);
    }

    pub(crate) fn restore_release(&mut self, release: Signed<Release>) {
        self.vo_mut(release.vo).releases.insert(release.signer(), release);
    }

    /// Returns what each other home site has last reported of its usage. Only the VO's keeper gets these reports.
    pub(crate) fn releases(&self, vo: VoId) -> impl Iterator<Item = (SiteId, &Release)> {
        let kept = self.all.get(&vo).filter(|vo| vo.charter().keeper == self.me);
        kept.into_iter().flat_map(|vo| &vo.releases).map(|(site, release)| (*site, &**release))
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.all.values().all(|vo| vo.quotas.is_idle())
    }
}

/// Returns the key for a new VO. It is derived from the key of the site's own VO, so that a site that has lost everything
/// but its keys can derive it again.
pub(crate) fn secret_for(cx: &Context, name: &Name) -> [u8; 32] {
    Hash::of(&codec::encode(&("intertie/vo-key/1", cx.identity.vo_secret, name))).0
}
