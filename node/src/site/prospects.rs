//! Where a request could ever run.

use intertie_policy::{Fit, check_guest, check_inputs, check_pool, check_welcome, guest_share, rates};
use intertie_protocol::{Amount, Hash, Rates, Refusal, Rule, Shape, SiteId, Time};

use super::rules::check_all;
use super::{Request, Site};

/// A partner's pool that could serve a job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub(super) site: SiteId,
    pub(super) agreement: Hash,
    /// An index into the partner's card.
    pub(super) pool: usize,
    pub(super) shape: Shape,
    pub(super) rates: Rates,
}

#[derive(Default)]
pub(super) struct Prospects {
    pub(super) home: Vec<Fit>,
    pub(super) routes: Vec<Route>,
    /// Why not elsewhere.
    pub(super) refusals: Vec<(SiteId, Refusal)>,
}

impl Prospects {
    pub(super) fn is_hopeless(&self) -> bool {
        self.home.is_empty() && self.routes.is_empty()
    }

    /// The least that it would hold anywhere.
    pub(super) fn size(&self) -> Amount {
        let shapes = self.home.iter().map(|fit| fit.shape).chain(self.routes.iter().map(|route| route.shape));
        shapes.map(Shape::total).min().unwrap_or_default()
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
        if let Some(at) = request.at.filter(|at| *at != self.me && !self.is_partner(*at)) {
            prospects.refusals.push((at, Refusal::never("agreement.none", "there is no agreement with it")));
        }
        let sites = [&self.me].into_iter().chain(self.peers.known.keys());
        for &site in sites.filter(|site| request.at.is_none_or(|at| at == **site)) {
            let found = if site == self.me {
                self.fits_at_home(request, &rule).map(|fits| prospects.home = fits)
            } else {
                self.routes_to(site, request).map(|routes| prospects.routes.extend(routes))
            };
            prospects.refusals.extend(found.err().into_iter().flatten().map(|refusal| (site, refusal)));
        }
        prospects
    }

    /// The most that quotas and a site's rule let one job hold.
    fn share_under(&self, request: &Request, rule: &Rule) -> Amount {
        self.vos[&request.vo].quotas.ceiling(&request.group).amount().zip(rule.cap, u64::min)
    }

    fn fits_at_home(&self, request: &Request, rule: &Rule) -> Result<Vec<Fit>, Vec<Refusal>> {
        any_of(self.policy.pools.iter().enumerate().map(|(index, pool)| {
            let shape = request.demand.shape(pool, self.share_under(request, rule));
            self.check_quota_ever(request, shape.total())?;
            check_pool(pool, shape, request.duration)?;
            check_all(rule, (&request.group, &request.user), pool, shape, request.duration)?;
            if let Some(cause) = self.policy.unsafe_pools.get(&pool.name).filter(|_| request.confined) {
                return Err(Refusal::never(
                    "pool.sandbox",
                    format!("pool {} runs only the jobs of admins: {cause}", pool.name),
                ));
            }
            Ok(self.fit_for(request.vo, index, shape))
        }))
    }

    fn routes_to(&self, site: SiteId, request: &Request) -> Result<Vec<Route>, Vec<Refusal>> {
        let (card, rule) = (&self.peers.known[&site].about.card, self.rule_at(site, request.vo));
        let input = request.inputs.map_or(0, |inputs| inputs.size);
        self.check_forward(request.vo, site)
            .and(check_inputs(input, card.input_limit))
            .map_err(|refusal| vec![refusal])?;
        let offers = self.peers.agreements_with(site).map(|agreement| &agreement.offer);
        let pairs = offers.flat_map(|offer| card.pools.iter().enumerate().map(move |pool| (offer, pool)));
        any_of(pairs.map(|(offer, (index, pool))| {
            let terms = offer.lent_by(site);
            let share =
                guest_share(pool, terms, request.duration).zip(self.share_under(request, rule), u64::min);
            let shape = request.demand.shape(pool, share);
            self.check_quota_ever(request, shape.total())?;
            check_term(offer.expires, self.now + request.duration)?;
            check_guest(pool, terms, request.vo, shape, request.duration)?;
            check_all(rule, (&request.group, &request.user), pool, shape, request.duration)?;
            Ok(Route { site, agreement: offer.id(), pool: index, shape, rates: rates(rule, terms)? })
        }))
    }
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
    // That another agreement is for other VOs is no news.
    if refusals.iter().any(|refusal| refusal.rule != "agreement.vo") {
        refusals.retain(|refusal| refusal.rule != "agreement.vo");
    }
    if found.is_empty() && refusals.is_empty() {
        refusals.push(Refusal::never("pool.none", "the site has no pool"));
    }
    if found.is_empty() { Err(refusals) } else { Ok(found) }
}
