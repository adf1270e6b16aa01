//! Where a request could ever run, at home or elsewhere.

mod away;
mod drafts;
mod home;

use std::borrow::Cow;

use intertie_policy::{Bug, Fit, check_welcome, is_planted, notice_in};
use intertie_protocol::{
    Amount, Feature, Modules, Name, Pool, Queue, Refusal, Rule, RuleName, Shape, SiteId, Terms, VoId,
};

use self::away::pools_by_host;
pub(crate) use self::drafts::{draft_at_home, is_left_to_queue};
use self::home::fits_at_home;
pub(crate) use self::home::{check_sandbox, is_unbound, open_questions};
use crate::base::Base;
use crate::capacity::check_disk_limit;
use crate::ids::{OfferId, PathEnds, Refusals};
use crate::paths::Path;
use crate::records::Request;

/// Another site's pool that could serve a job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RemotePool {
    /// The partner that the path to the pool begins with, and the agreement with that partner.
    pub(crate) site: SiteId,
    pub(crate) agreement: OfferId,
    pub(crate) host: SiteId,
    /// An index into the pools on the host's card.
    pub(crate) pool: usize,
    /// The shape that the job would have there.
    pub(crate) shape: Shape,
}

impl RemotePool {
    pub(crate) fn ends(&self) -> PathEnds {
        (self.site, self.host)
    }

    /// Returns the path to the pool. It always exists, since a waiting job's pools are worked out anew whenever a path
    /// changes.
    pub(crate) fn path<'a>(&self, base: &'a Base) -> Path<'a> {
        let agreement = base.agreements.get(self.agreement).expect("agreements are kept for good");
        base.paths_under(&agreement.offer)
            .find(|path| path.host == self.host)
            .expect("a remote pool has a path")
    }

    pub(crate) fn is_opportunistic(&self, base: &Base) -> bool {
        notice_in(&self.path(base).card.pools[self.pool]).is_some()
    }

    pub(crate) fn name<'a>(&self, base: &'a Base) -> &'a Name {
        &self.path(base).card.pools[self.pool].name
    }
}

#[derive(Default)]
pub(crate) struct Eligibility {
    pub(crate) home: Vec<Fit>,
    /// Set if a pool at home could serve the job but takes no new work for now, as when it is drained or its batch system is
    /// down. It holds the refusal, and the shape that the job would have there.
    pub(crate) paused: Option<(Refusal, Shape)>,
    /// The pools at other sites that could serve the request, sorted by their hosts.
    pub(crate) away: Vec<RemotePool>,
    /// Why each other site or pool could not serve the request.
    pub(crate) refusals: Refusals,
}

impl Eligibility {
    pub(crate) fn of(base: &Base, request: &Request) -> Self {
        let (mut found, me) = (Self::default(), base.cx.me);
        // A VO that may not run here may still be sent elsewhere, but a banned user or group may not.
        let rule = base.vos.own_rule(&base.peers, request.vo, me);
        let is_unbanned =
            || check_welcome(&Rule { welcome: true, ..rule.clone() }, &request.group, &request.user);
        if let Err(refusal) = base.vos.check_member(request).and_then(|()| is_unbanned()) {
            found.refusals.push((me, refusal));
            return found;
        }
        if request.at.is_none_or(|at| at == me) {
            match fits_at_home(base, request, &rule) {
                Ok(fits) => {
                    for fit in fits {
                        match base.capacity.check_serving(Some(&base.cx.config.pools[fit.pool].name), false) {
                            Ok(()) => found.home.push(fit),
                            Err(refusal) => found.paused = Some((refusal, fit.shape)),
                        }
                    }
                }
                Err(refusals) => found.refusals.extend(refusals.into_iter().map(|refusal| (me, refusal))),
            }
        }
        for (host, pools) in pools_by_host(base, request) {
            match any_of(pools.into_iter()) {
                Ok(pools) => found.away.extend(pools),
                Err(refusals) => found.refusals.extend(refusals.into_iter().map(|refusal| (host, refusal))),
            }
        }
        found
    }

    pub(crate) fn is_hopeless(&self) -> bool {
        self.home.is_empty() && self.paused.is_none() && self.away.is_empty()
    }

    /// The least that the job would hold anywhere.
    pub(crate) fn size(&self) -> Amount {
        let shapes = self.home.iter().map(|fit| fit.shape).chain(self.away.iter().map(|pool| pool.shape));
        shapes
            .chain(self.paused.as_ref().map(|(_, shape)| *shape))
            .map(Shape::total)
            .min()
            .unwrap_or_default()
    }
}

/// The most that quotas and a site's rule let one job hold.
pub(crate) fn share_under(base: &Base, request: &Request, rule: &Rule) -> Amount {
    base.vos.quotas(request.vo).ceiling(&request.group).amount().zip(rule.cap, u64::min)
}

/// Whether the host at the end of a path, which may be this site itself, has all that the request needs.
pub(crate) fn check_features(
    base: &Base,
    request: &Request,
    (partner, host): PathEnds,
    pool: &Pool,
    shape: Shape,
) -> Result<(), Refusal> {
    let is_home = host == base.cx.me;
    let has = |feature: &Feature| {
        if is_home {
            base.cx.config.features.contains(feature)
        } else {
            base.peers.has_feature((partner, host), *feature)
        }
    };
    // A sandbox would keep the job from its other nodes, so a job on several nodes of a batch system gets no sandbox.
    let spans_a_cluster = shape.nodes > 1 && pool.queue.is_some();
    let is_lacking = |feature: &&Feature| !has(feature) || spans_a_cluster && **feature == Feature::SamePath;
    let books_disk = request.disk.map(|_| &Feature::Disk);
    let names_gpus = request.gpu_kind(pool, shape).map(|_| &Feature::GpuKind);
    let has_tree = request.input_tree.map(|_| &Feature::Trees);
    let connects = request.has_outbound.then_some(&Feature::Outbound);
    let is_governed =
        (!is_home && base.vos.known_charter(request.vo).needs_governance()).then_some(&Feature::Governance);
    let yields = notice_in(pool).filter(|_| !is_home).map(|_| &Feature::Eviction);
    let further = [books_disk, names_gpus, has_tree, connects, is_governed, yields].into_iter().flatten();
    let lacking = request.features.iter().chain(further).find(is_lacking);
    let Some(feature) = lacking.filter(|_| !is_planted(Bug::FeaturesUnchecked)) else {
        let most = if is_home { base.cx.config.disk_limit } else { base.peers.disk_limit_of(host) };
        let modules = if is_home { &base.cx.config.modules } else { base.peers.modules_of(host) };
        return check_disk_limit(request.disk, most).and_then(|()| check_modules(request, modules, pool));
    };
    let reason = if *feature == Feature::SamePath {
        "the job has --with or --image, or spells out its folder's path, which needs the feature `same-path`: a sandbox, \
         which it would not have there; use --input, and relative paths or $SLURM_SUBMIT_DIR"
            .into()
    } else if *feature == Feature::Images {
        "the job has --image, which needs the feature `images`; the admin has turned that off, or has a version before 0.2.0".into()
    } else if *feature == Feature::Terminal {
        "the job has --pty, which needs the feature `terminal`; the admin must allow that with `terminals = true` under [sandbox]".into()
    } else {
        format!(
            "the job needs the feature `{}`, which {}{} lacks; Intertie has it from version {} on",
            feature.name(),
            base.peers.name_of(host),
            if partner == host { "" } else { " or a site on the way" },
            feature.since()
        )
    };
    Err(Refusal::never(RuleName::SiteFeature, reason))
}

fn check_modules(request: &Request, lists: &[Modules], pool: &Pool) -> Result<(), Refusal> {
    let lacking = Modules::first_lacking(lists, &pool.name, &request.modules);
    let Some(name) = lacking.filter(|_| !is_planted(Bug::FeaturesUnchecked)) else { return Ok(()) };
    let reason = format!(
        "the job loads the module {name}, which pool {} does not share; see `intertie modules`",
        pool.name
    );
    Err(Refusal::never(RuleName::PoolModules, reason))
}

pub(crate) fn check_covered(terms: &Terms, vo: VoId, forwarded: bool) -> Result<(), Refusal> {
    let refusal = || Refusal::never(RuleName::AgreementVo, "the agreement does not cover the job's VO");
    terms.covers(vo, forwarded).then_some(()).ok_or_else(refusal)
}

/// Returns the pool as it counts for a reservation or for a job. A reservation may span several nodes even where a confined
/// job could not, for lack of an account to lease.
pub(crate) fn as_booked(pool: &Pool, is_reservation: bool) -> Cow<'_, Pool> {
    match pool.queue.filter(|queue| is_reservation && !queue.spans_confined) {
        Some(queue) => {
            Cow::Owned(Pool { queue: Some(Queue { spans_confined: queue.spans, ..queue }), ..pool.clone() })
        }
        None => Cow::Borrowed(pool),
    }
}

/// Returns the choices that work. If no choice works, returns the distinct refusals.
pub(crate) fn any_of<T>(ways: impl Iterator<Item = Result<T, Refusal>>) -> Result<Vec<T>, Vec<Refusal>> {
    let (mut found, mut refusals) = (Vec::new(), Vec::new());
    for way in ways {
        match way {
            Ok(way) => found.push(way),
            Err(refusal) if !refusals.contains(&refusal) => refusals.push(refusal),
            Err(_) => {}
        }
    }
    // A refusal that an agreement is over, or is for other VOs, is left out if there is a more telling refusal.
    for rule in [RuleName::AgreementEnded, RuleName::AgreementVo] {
        if refusals.iter().any(|refusal| refusal.rule != rule) {
            refusals.retain(|refusal| refusal.rule != rule);
        }
    }
    if found.is_empty() && refusals.is_empty() {
        refusals.push(Refusal::never(RuleName::PoolNone, "the site has no pool"));
    }
    if found.is_empty() { Err(refusals) } else { Ok(found) }
}
