//! Where a request could ever run.

use std::borrow::Cow;
use std::collections::BTreeMap;

use intertie_policy::{
    Cap, Fit, check_confinement, check_guest, check_inputs, check_pool, check_welcome, guest_share,
};
use intertie_protocol::{Amount, Credits, Hash, Pool, Queue, Rates, Refusal, Rule, Shape, SiteId, Time};

use super::admission::check_covered;
use super::batch::is_unbound;
use super::dossier::Fate;
use super::rules::check_all;
use super::ways::Way;
use super::{Binding, Request, Site};

/// A partner, and the site that would run the job: itself, or one beyond it.
pub(super) type Lead = (SiteId, SiteId);

/// Another site's pool that could serve a job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub(super) site: SiteId,
    pub(super) agreement: Hash,
    pub(super) host: SiteId,
    /// An index into the host's card.
    pub(super) pool: usize,
    pub(super) shape: Shape,
}

impl Route {
    pub(super) fn lead(&self) -> Lead {
        (self.site, self.host)
    }
}

#[derive(Default)]
pub(super) struct Prospects {
    pub(super) home: Vec<Fit>,
    /// A pool at home that is drained or whose batch system is down, with the job's shape there.
    pub(super) paused: Option<(Refusal, Shape)>,
    /// In the order of their hosts.
    pub(super) routes: Vec<Route>,
    /// Why not elsewhere.
    pub(super) refusals: Vec<(SiteId, Refusal)>,
}

impl Prospects {
    pub(super) fn is_hopeless(&self) -> bool {
        self.home.is_empty() && self.paused.is_none() && self.routes.is_empty()
    }

    /// The least that it would hold anywhere.
    pub(super) fn size(&self) -> Amount {
        let shapes = self.home.iter().map(|fit| fit.shape).chain(self.routes.iter().map(|route| route.shape));
        shapes
            .chain(self.paused.as_ref().map(|(_, shape)| *shape))
            .map(Shape::total)
            .min()
            .unwrap_or_default()
    }
}

impl Site {
    pub(super) fn prospects(&self, request: &Request) -> Prospects {
        let mut prospects = Prospects::default();
        // A VO that may not run here may still be sent elsewhere, but a banned user or group may not.
        let rule = self.own_rule(request.vo, self.me);
        let unbanned =
            || check_welcome(&Rule { welcome: true, ..rule.clone() }, &request.group, &request.user);
        if let Err(refusal) = self.check_member(request).and_then(|()| unbanned()) {
            prospects.refusals.push((self.me, refusal));
            return prospects;
        }
        if request.at.is_none_or(|at| at == self.me) {
            match self.fits_at_home(request, &rule) {
                Ok(fits) => fits.into_iter().for_each(|fit| {
                    match self.check_drain(Some(&self.policy.pools[fit.pool].name), false) {
                        Ok(()) => prospects.home.push(fit),
                        Err(refusal) => prospects.paused = Some((refusal, fit.shape)),
                    }
                }),
                Err(refusals) => {
                    prospects.refusals.extend(refusals.into_iter().map(|refusal| (self.me, refusal)))
                }
            }
        }
        for (host, routes) in self.routes_by_host(request) {
            match any_of(routes.into_iter()) {
                Ok(routes) => prospects.routes.extend(routes),
                Err(refusals) => {
                    prospects.refusals.extend(refusals.into_iter().map(|refusal| (host, refusal)))
                }
            }
        }
        prospects
    }

    fn routes_by_host(&self, request: &Request) -> BTreeMap<SiteId, Vec<Result<Route, Refusal>>> {
        let mut hosts: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let is_wanted = |host| request.at.is_none_or(|at| at == host);
        for (site, series) in self.all_series() {
            let Some(offer) = series.current().map(|agreement| &agreement.offer) else { continue };
            match series.fate(offer, self.now) {
                Fate::Active => {
                    for way in self.ways_under(offer).filter(|way| is_wanted(way.host)) {
                        let routes = (0..way.card.pools.len()).map(|pool| self.route(request, way, pool));
                        hosts.entry(way.host).or_default().extend(routes);
                    }
                }
                fate if is_wanted(site) => {
                    let reason = format!("the agreement is over: {}", self.fate_in_words(fate));
                    hosts.entry(site).or_default().push(Err(Refusal::never("agreement.ended", reason)));
                }
                _ => {}
            }
        }
        if let Some(at) = request.at.filter(|at| *at != self.me) {
            let reason = "there is no agreement with it, and no partner passes jobs on to it";
            hosts.entry(at).or_insert_with(|| vec![Err(Refusal::never("agreement.none", reason))]);
        }
        hosts
    }

    /// The most that quotas and a site's rule let one job hold.
    pub(super) fn share_under(&self, request: &Request, rule: &Rule) -> Amount {
        self.vos[&request.vo].quotas.ceiling(&request.group).amount().zip(rule.cap, u64::min)
    }

    /// For a home job of a user who is no admin.
    pub(super) fn check_sandbox(&self, pool: &Pool) -> Result<(), Refusal> {
        let reason = |cause| format!("pool {} runs only the jobs of admins: {cause}", pool.name);
        self.policy
            .unsafe_pools
            .get(&pool.name)
            .map_or(Ok(()), |cause| Err(Refusal::never("pool.sandbox", reason(cause))))
    }

    /// Whether the job has its user's own account at home, and so needs none leased. A VO's `account` comes first.
    pub(super) fn has_own_account(&self, request: &Request) -> bool {
        let has_vos = || self.site_rule(request.vo).is_some_and(|rule| rule.account.is_some());
        request.uid().is_some() && (request.binding() != Binding::Portable || !has_vos())
    }

    fn fits_at_home(&self, request: &Request, rule: &Rule) -> Result<Vec<Fit>, Vec<Refusal>> {
        let pools = || 0..self.policy.pools.len();
        any_of(pools().map(|index| self.fit_at_home(request, rule, index, false))).or_else(|refusals| {
            // A script may name any partition, and span nodes of several pools. Slurm judges one that no pool holds.
            let is_slurms = request.binding() == Binding::Slurm && request.joint.is_none();
            let nominal =
                pools().filter(|_| is_slurms).flat_map(|index| self.fit_at_home(request, rule, index, true));
            let fits: Vec<_> = nominal.filter(|fit| is_unbound(request, fit)).take(1).collect();
            if fits.is_empty() { Err(refusals) } else { Ok(fits) }
        })
    }

    /// With `is_nominal` the job need not fit the pool's nodes, since it will have no place in the calendar.
    fn fit_at_home(
        &self,
        request: &Request,
        rule: &Rule,
        index: usize,
        is_nominal: bool,
    ) -> Result<Fit, Refusal> {
        let pool = &*request.traits.narrow(&self.policy.pools[index]);
        let pool = &*as_booked(pool, request.reserve().is_some());
        let shape = request.demand.shape(pool, self.share_under(request, rule));
        self.check_quota_ever(request, shape.total())?;
        if !is_nominal || !shape.each.within(Pool::LARGEST_NODE) || shape.nodes > Pool::MOST_NODES {
            // A script that Slurm gets as it is may name a partition with another time limit, which Slurm judges.
            let is_slurms = request.binding() == Binding::Slurm;
            check_pool(
                pool,
                shape,
                if is_slurms { request.duration.min(pool.longest) } else { request.duration },
            )?;
            request.traits.check(pool)?;
        }
        check_all(rule, (&request.group, &request.user), pool, shape, request.duration)?;
        self.check_features(request, (self.me, self.me), pool, shape)?;
        let mut fit = self.fit_for(request.vo, index, shape);
        fit.caps.extend(request.gpu_kind(pool, shape).and_then(|kind| Cap::of_gpus(index, pool, &kind)));
        if request.confined && request.binding() == Binding::Portable {
            self.check_sandbox(pool)?;
        }
        if request.confined && !self.has_own_account(request) {
            check_confinement(pool, shape)?;
            fit.caps.extend(self.needs_lease(&pool.name, shape).then_some(Cap::Accounts));
        }
        self.check_verdict_at_home(request, pool, shape).map(|()| fit)
    }

    fn route(&self, request: &Request, way: Way, index: usize) -> Result<Route, Refusal> {
        let (pool, terms, rule) =
            (&way.card.pools[index], way.terms(), way.rule(self.vos[&request.vo].charter()));
        let pool = &*request.traits.narrow(pool);
        let pool = &*as_booked(pool, request.reserve().is_some());
        check_covered(way.first_terms(), request.vo, false)?;
        if way.hops() > 1 && !request.transit {
            let reason =
                format!("it is reached only through {}, which --transit allows", self.name_of(way.site));
            return Err(Refusal::never("job.transit", reason));
        }
        [way.site]
            .into_iter()
            .chain(way.onward())
            .try_for_each(|site| self.check_forward(request.vo, site))?;
        check_inputs(request.inputs.map_or(0, |inputs| inputs.size), way.card.input_limit)?;
        let share =
            guest_share(pool, &terms, request.duration).zip(self.share_under(request, rule), u64::min);
        let shape = request.demand.shape(pool, share);
        self.check_quota_ever(request, shape.total())?;
        check_term(way.expires(), self.now + request.duration)?;
        check_guest(pool, &terms, shape, request.duration)?;
        request.traits.check(pool)?;
        check_all(rule, (&request.group, &request.user), pool, shape, request.duration)?;
        self.check_features(request, (way.site, way.host), pool, shape)?;
        check_price(request, shape, way.price(rule, 0)?)?;
        Ok(Route { site: way.site, agreement: way.offer.id(), host: way.host, pool: index, shape })
    }

    /// The rates on a route at the load that its host last advertised; without an advert, at no load.
    pub(super) fn present_rates(&self, request: &Request, route: &Route) -> Result<Rates, Refusal> {
        let way = self.way(route);
        let vacancy = self.adverts.vacancy(route.lead(), &way.card.pools[route.pool].name, self.now);
        let rates =
            way.price(way.rule(self.vos[&request.vo].charter()), vacancy.map_or(0, |vacancy| vacancy.load));
        let affordable = rates.and_then(|rates| check_price(request, route.shape, rates).map(|()| rates));
        affordable.map_err(|refusal| {
            Refusal::later(&refusal.rule, format!("at its present load {}", refusal.reason), None)
        })
    }
}

/// A reservation may have several nodes even where a job in it could not, for lack of an account to lease.
pub(super) fn as_booked(pool: &Pool, is_reservation: bool) -> Cow<'_, Pool> {
    match pool.queue.filter(|queue| is_reservation && !queue.spans_confined) {
        Some(queue) => {
            Cow::Owned(Pool { queue: Some(Queue { spans_confined: queue.spans, ..queue }), ..pool.clone() })
        }
        None => Cow::Borrowed(pool),
    }
}

fn check_price(request: &Request, shape: Shape, rates: Rates) -> Result<(), Refusal> {
    let price = rates.price(shape.total(), request.duration);
    let Some(top) = request.top_price.filter(|top| price > *top) else { return Ok(()) };
    let [price, top] = [price, top].map(|sum| Credits(sum.into()));
    Err(Refusal::never("job.price", format!("the job could cost {price} credits; --max-price allows {top}")))
}

pub(super) fn check_term(expires: Time, end: Time) -> Result<(), Refusal> {
    if end <= expires {
        return Ok(());
    }
    Err(Refusal::never(
        "agreement.expires",
        format!("the agreement ends at {expires:.0}, before the job would"),
    ))
}

/// The ways that work, or else why each does not.
fn any_of<T>(ways: impl Iterator<Item = Result<T, Refusal>>) -> Result<Vec<T>, Vec<Refusal>> {
    let (mut found, mut refusals) = (Vec::new(), Vec::new());
    for way in ways {
        match way {
            Ok(way) => found.push(way),
            Err(refusal) if !refusals.contains(&refusal) => refusals.push(refusal),
            Err(_) => {}
        }
    }
    // That another agreement is over, or is for other VOs, is no news.
    for rule in ["agreement.ended", "agreement.vo"] {
        if refusals.iter().any(|refusal| refusal.rule != rule) {
            refusals.retain(|refusal| refusal.rule != rule);
        }
    }
    if found.is_empty() && refusals.is_empty() {
        refusals.push(Refusal::never("pool.none", "the site has no pool"));
    }
    if found.is_empty() { Err(refusals) } else { Ok(found) }
}
