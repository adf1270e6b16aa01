//! The VOs that a site knows: their charters, what its jobs use of their quotas, and its admin's rules for them.

mod charters;
mod keeper;
mod people;
mod rules;
mod usage;

use std::collections::BTreeMap;

use intertie_policy::Quotas;
use intertie_protocol::{Charter, Hash, Name, Release, Signed, SiteId, Time, VoId, codec};

pub(crate) use self::keeper::Governing;
pub use self::keeper::Governor;
pub(crate) use self::rules::{check_all, check_outbound};
use self::usage::Holds;
pub use self::usage::REPORT_GAP;
pub(crate) use self::usage::{Hold, WaitingCpus, quota_needed};
use crate::config::SiteRule;
use crate::context::Context;

const MOST_VOS: usize = 4096;

struct Vo {
    quotas: Quotas,
    /// The VO's key, if this site keeps the VO.
    secret: Option<[u8; 32]>,
    /// The key that decrypts the names of the VO's people. The keeper sends it to the other vouching sites.
    people_key: Option<[u8; 32]>,
    /// What each other home site has last said of its usage. Only the VO's keeper has these reports.
    releases: BTreeMap<SiteId, Signed<Release>>,
    last_report: Time,
    /// Whether the VO's keeper needs to hear of each change in usage.
    is_watched: bool,
    /// Whether this version of the charter is in the store for good, as every version that a contract names must be.
    is_archived: bool,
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
    /// The config's rules, as they apply to the VOs that the site knows.
    rules: Vec<SiteRule>,
    /// Whether a new charter or agreement may have bound a name in the rules to a VO.
    may_rebind: bool,
}

impl Vos {
    /// Begins with the VO that holds the site's own users.
    pub(crate) fn new(cx: &mut Context) -> Self {
        let (own, rules) = (cx.own_vo(), cx.config.rules.clone());
        let mut vos =
            Self { me: cx.me, own, all: BTreeMap::new(), holds: Holds::default(), rules, may_rebind: false };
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
        self.all.get(&vo).into_iter().flat_map(|vo| &vo.releases).map(|(site, release)| (*site, &**release))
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
