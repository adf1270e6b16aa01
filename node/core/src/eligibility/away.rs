//! Which of other sites' pools could serve a request, and at what price.

use std::collections::BTreeMap;

use intertie_policy::{Bug, check_guest, check_inputs, check_yields, guest_share, is_planted};
use intertie_protocol::{Credits, Outlook, Rates, Refusal, RuleName, Shape, SiteId};

use super::{RemotePool, as_booked, check_covered, check_features, share_under};
use crate::agreements::{OfferStatus, status_in_words};
use crate::base::Base;
use crate::deadlines::check_term;
use crate::paths::Path;
use crate::records::Request;
use crate::vos::{check_all, check_outbound};

pub(super) fn pools_by_host(
    base: &Base,
    request: &Request,
) -> BTreeMap<SiteId, Vec<Result<RemotePool, Refusal>>> {
    let mut hosts: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let is_wanted =
        |host| request.at.is_none_or(|at| at == host || at == base.cx.me && is_planted(Bug::HomeLeft));
    for (site, versions) in base.agreements.all_versions() {
        let Some(offer) = versions.current().map(|agreement| &agreement.offer) else { continue };
        match versions.status(offer, base.cx.now) {
            OfferStatus::Active => {
                for path in base.paths_under(offer).filter(|path| is_wanted(path.host)) {
                    let pools = (0..path.card.pools.len()).map(|pool| remote_pool(base, request, path, pool));
                    hosts.entry(path.host).or_default().extend(pools);
                }
            }
            status if is_wanted(site) => {
                let reason = format!("the agreement is over: {}", status_in_words(&base.peers, status));
                hosts.entry(site).or_default().push(Err(Refusal::never(RuleName::AgreementEnded, reason)));
            }
            _ => {}
        }
    }
    if let Some(at) = request.at.filter(|at| *at != base.cx.me) {
        let reason = "there is no agreement with it, and no partner passes jobs on to it";
        hosts.entry(at).or_insert_with(|| vec![Err(Refusal::never(RuleName::AgreementNone, reason))]);
    }
    hosts
}

fn remote_pool(base: &Base, request: &Request, path: Path, index: usize) -> Result<RemotePool, Refusal> {
    let (terms, rule) = (path.terms(), path.rule(base.vos.known_charter(request.vo)));
    let pool = &*request.traits.narrow(&path.card.pools[index]);
    let pool = &*as_booked(pool, request.reserve().is_some());
    check_covered(path.first_terms(), request.vo, false)?;
    if path.hops() > 1 && !request.transit && !is_planted(Bug::TransitUnasked) {
        let reason =
            format!("it is reached only through {}, which --transit allows", base.peers.name_of(path.site));
        return Err(Refusal::never(RuleName::JobTransit, reason));
    }
    [path.site].into_iter().chain(path.onward()).try_for_each(|site| base.check_forward(request.vo, site))?;
    check_inputs(request.input_bytes(), path.card.input_limit)?;
    let share = guest_share(pool, &terms, request.duration).zip(share_under(base, request, rule), u64::min);
    let shape = request.demand.shape(pool, share);
    base.vos.check_quota_ever(request, shape.total(), base.cx.now)?;
    check_term(path.expires(), base.cx.now + request.duration)?;
    check_guest(pool, &terms, shape, request.duration)?;
    check_yields(pool, request.may_yield())?;
    request.traits.check(pool)?;
    check_all(rule, (&request.group, &request.user), pool, shape, request.duration)?;
    check_features(base, request, (path.site, path.host), pool, shape)?;
    // A host beyond a partner says only when it is asked.
    check_outbound(request.has_outbound && path.hops() == 1 && !is_planted(Bug::OutboundUnchecked), || {
        let label = path.outbound_label(base.vos.known_charter(request.vo));
        label.is_some_and(|label| base.peers.allows_outbound(path.site, label))
    })?;
    check_price(request, shape, path.price(rule, 0)?)?;
    Ok(RemotePool { site: path.site, agreement: path.offer.id(), host: path.host, pool: index, shape })
}

impl RemotePool {
    /// The pool's rates at the load that its host has last advertised, or without an advert at no load.
    pub(crate) fn present_rates(&self, base: &Base, request: &Request) -> Result<Rates, Refusal> {
        let path = self.path(base);
        let vacancy = base.routes.vacancy(self.ends(), &path.card.pools[self.pool].name, base.cx.now);
        let rates = path
            .price(path.rule(base.vos.known_charter(request.vo)), vacancy.map_or(0, |vacancy| vacancy.load));
        let affordable = rates.and_then(|rates| check_price(request, self.shape, rates).map(|()| rates));
        affordable.map_err(|refusal| Refusal {
            reason: format!("at its present load {}", refusal.reason),
            outlook: Outlook::Later(None),
            ..refusal
        })
    }
}

fn check_price(request: &Request, shape: Shape, rates: Rates) -> Result<(), Refusal> {
    let price = rates.price(shape.total(), request.duration);
    let Some(top) = request.top_price.filter(|top| price > *top) else { return Ok(()) };
    let [price, top] = [price, top].map(|sum| Credits(sum.into()));
    Err(Refusal::never(
        RuleName::JobPrice,
        format!("the job could cost {price} credits; --max-price allows {top}"),
    ))
}
