//! How a standing rule answers an offer. An answer only ever narrows the terms, apart from the first, which may
//! ask for another price or for more. So two rules agree, or know that they cannot, within three offers.

use intertie_protocol::{Amount, Budget, Offer, Rates, Refusal, RuleName, Span, Terms, Time};

/// Stops a partner that does not narrow.
const MOST_ROUNDS: u8 = 4;
/// So that an agreement of just the longest term is not countered for the two clocks' difference.
const LEEWAY: Span = Span::minutes(5);

/// The terms of an agreement, from one site's side.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deal {
    pub give: Terms,
    pub take: Terms,
    pub expires: Time,
    pub notice: Span,
}

/// What a site would sign with one other.
#[derive(Clone, Debug)]
pub struct Bounds {
    /// The most in each direction, the latest end and the shortest notice. An open range ends at `u64::MAX`.
    pub most: Deal,
    pub least_take: Amount,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Accept,
    /// With what was changed.
    Counter(Box<Deal>, String),
    Decline(Refusal),
    /// It is for an admin to decide, for this reason.
    Refer(String),
}

fn narrow_budget(offered: Budget, bound: Budget) -> Budget {
    let periods = bound.period.0.div_ceil(offered.period.0);
    let part = |hours| if hours == u64::MAX { hours } else { hours / periods };
    Budget {
        period: offered.period,
        cpu_hours: offered.cpu_hours.min(part(bound.cpu_hours)),
        gpu_hours: offered.gpu_hours.min(part(bound.gpu_hours)),
    }
}

/// What both allow. The range of prices may come out empty.
pub fn narrow(one: &Terms, other: &Terms) -> Terms {
    let both = one.budget.zip(other.budget).map(|(one, other)| narrow_budget(one, other));
    Terms {
        vos: one.vos.iter().filter(|vo| other.vos.contains(vo)).copied().collect(),
        at_once: one.at_once.zip(other.at_once, u64::min),
        longest: one.longest.min(other.longest),
        open_contracts: one.open_contracts.min(other.open_contracts),
        budget: both.or(one.budget).or(other.budget),
        credit: one.credit.into_iter().chain(other.credit).min(),
        rates: one.rates.zip(other.rates, u64::max),
        top_rates: one.top_rates.zip(other.top_rates, u64::min),
        preemptible: one.preemptible && other.preemptible,
        transit: one.transit && other.transit,
    }
}

/// An offer never leaves its price open at the top.
fn closed(terms: &Terms) -> Terms {
    let top_rates = terms.top_rates.zip(terms.rates, |top, least| if top == u64::MAX { least } else { top });
    Terms { top_rates, ..terms.clone() }
}

/// A range of prices in words.
pub fn prices(least: Rates, top: Rates) -> String {
    match top {
        _ if top == Rates::default() => "nothing".into(),
        _ if top == least => least.to_string(),
        Rates { cpu_hour: u64::MAX, .. } => format!("{least} or more"),
        _ => format!("{least} to {top}"),
    }
}

impl Deal {
    /// As the site that it is made to sees it.
    pub fn offered(offer: &Offer) -> Self {
        Self {
            give: offer.take.clone(),
            take: offer.give.clone(),
            expires: offer.expires,
            notice: offer.notice,
        }
    }
}

impl Bounds {
    /// What the site asks for when it makes the first offer.
    pub fn opening(&self) -> Deal {
        Deal { give: closed(&self.most.give), take: closed(&self.most.take), ..self.most.clone() }
    }

    /// `name` is the answering site's.
    pub fn answer(&self, offer: &Offer, name: &str) -> Reply {
        let (offered, most) = (Deal::offered(offer), &self.most);
        let (give, take) = (narrow(&offered.give, &most.give), narrow(&offered.take, &most.take));
        if give.vos.is_empty() && take.vos.is_empty() && !give.transit && !take.transit {
            return Reply::Refer("the standing rule covers none of its VOs".into());
        }
        let preemptible = give.preemptible || take.preemptible;
        let mut deal = Deal {
            give,
            take,
            expires: if offered.expires <= most.expires + LEEWAY { offered.expires } else { most.expires },
            notice: if preemptible { offered.notice.max(most.notice) } else { offered.notice },
        };
        let mut demands = Vec::new();
        for (terms, offered, bound, verb) in [
            (&mut deal.give, &offered.give, &most.give, "lends for"),
            (&mut deal.take, &offered.take, &most.take, "pays"),
        ] {
            // The price of nothing is no reason to disagree.
            let is_moot = terms.at_once.cpus == 0;
            if !terms.rates.within(terms.top_rates) {
                let own = if is_moot { offered.clone() } else { closed(bound) };
                (terms.rates, terms.top_rates) = (own.rates, own.top_rates);
                let (own, theirs) =
                    (prices(bound.rates, bound.top_rates), prices(offered.rates, offered.top_rates));
                let reason =
                    format!("the prices do not overlap: {name} {verb} {own}, and was offered {theirs}");
                demands.extend((!is_moot).then(|| Refusal::never(RuleName::BargainPrice, reason)));
            }
        }
        if !self.least_take.within(deal.take.at_once) {
            let (least, offered) = (self.least_take, offered.take.at_once);
            let reason = format!("{name} wants to borrow at least {least}, and was offered {offered}");
            demands.push(Refusal::never(RuleName::BargainAmount, reason));
            deal.take.at_once = deal.take.at_once.zip(least, u64::max);
        }
        match demands.into_iter().next() {
            None if deal == offered && offer.skew <= Offer::DEFAULT_SKEW => Reply::Accept,
            Some(refusal) if offer.round > 0 => Reply::Decline(refusal),
            None if offer.round >= MOST_ROUNDS => Reply::Decline(Refusal::never(
                RuleName::BargainRounds,
                format!("{MOST_ROUNDS} counter-offers have not come within the standing rule of {name}"),
            )),
            demand => {
                let narrowed = || format!("narrowed to the standing rule of {name}");
                Reply::Counter(Box::new(deal), demand.map_or_else(narrowed, |refusal| refusal.reason))
            }
        }
    }
}
