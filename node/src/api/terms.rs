//! Terms from their JSON, and back.

use intertie_api_types::agreements::{NewTerms, TermsChange, TermsView};
use intertie_api_types::site::Amounts;
use intertie_core::Site;
use intertie_policy::Deal;
use intertie_protocol::{Amount, Label, SiteId, Span, Terms, Time, VoId};

use super::Failure;
use super::naming::vo_named;
use crate::config::DEFAULT_NOTICE;

pub(super) fn view(terms: &Terms, vo_label: impl Fn(VoId) -> String) -> TermsView {
    let Amounts { cpus, memory_bytes, gpus } = terms.at_once.into();
    let mut vos: Vec<_> = terms.vos.iter().copied().map(vo_label).collect();
    vos.sort();
    let memory_in_proportion = terms.at_once.memory == Terms::MEMORY_IN_PROPORTION;
    TermsView {
        cpus,
        memory_bytes: memory_bytes.filter(|_| !memory_in_proportion),
        memory_in_proportion,
        gpus,
        vos,
        longest_s: (terms.longest < Span::LONGEST).then_some(terms.longest.0 / 1000),
        budget: terms.budget.map(Into::into),
        credit: terms.credit,
        price: terms.rates.into(),
        top_price: terms.top_rates.into(),
        preemptible: terms.preemptible,
        transit: terms.transit,
    }
}

/// A VO that this site has not heard of is named by its whole id.
fn vo_typed(site: &Site, typed: &str) -> Result<VoId, Failure> {
    let label: Label = typed.parse().map_err(Failure::invalid)?;
    label.whole_id().map_or_else(|| vo_named(site, &label).map(|charter| charter.vo()), Ok)
}

pub(super) fn span(seconds: u64, what: &str) -> Result<Span, Failure> {
    let span = Some(Span::seconds(seconds)).filter(|span| *span > Span::ZERO && *span <= Span::LONGEST);
    span.ok_or_else(|| Failure::invalid(format!("{what} is from 1s to 3650d")))
}

fn changed(site: &Site, old: Terms, change: &TermsChange) -> Result<Terms, Failure> {
    if change.vos.as_ref().is_some_and(|vos| vos.len() > Terms::MOST_VOS) {
        return Err(Failure::invalid("terms cover at most 256 VOs"));
    }
    let vos = change
        .vos
        .as_ref()
        .map(|names| names.iter().map(|name| vo_typed(site, name)).collect::<Result<_, _>>());
    let part = |new: Option<Option<u64>>, old| new.map_or(old, |new| new.unwrap_or(u64::MAX));
    let longest =
        change.longest_s.map(|new| new.map_or(Ok(Span::LONGEST), |seconds| span(seconds, "the longest job")));
    let terms = Terms {
        vos: vos.transpose()?.unwrap_or(old.vos),
        at_once: Amount {
            cpus: part(change.cpus, old.at_once.cpus),
            memory: part(
                change.memory_bytes,
                change.cpus.map_or(old.at_once.memory, |_| Terms::MEMORY_IN_PROPORTION),
            ),
            gpus: part(change.gpus, old.at_once.gpus),
        },
        longest: longest.transpose()?.unwrap_or(old.longest),
        open_contracts: old.open_contracts,
        budget: change.budget.map_or(old.budget, |new| new.map(Into::into)),
        credit: change.credit.unwrap_or(old.credit),
        rates: change.price.map_or(old.rates, Into::into),
        top_rates: change.top_price.or(change.price).map_or(old.top_rates, Into::into),
        preemptible: change.preemptible.unwrap_or(old.preemptible),
        transit: change.transit.unwrap_or(old.transit),
    };
    terms.check().map_err(Failure::invalid)?;
    Ok(terms)
}

/// The terms from which a new offer or invitation starts. They lend nothing, free of charge and without end.
pub(super) fn plain_deal(vos: Vec<VoId>, asked: &NewTerms) -> Result<Deal, Failure> {
    if asked.give.cpus.is_none() && asked.take.cpus.is_none() {
        return Err(Failure::invalid(
            "name the `cpus` of `give` or of `take`; nothing is lent that is not named",
        ));
    }
    let terms = Terms::lending(Amount::ZERO, vos);
    Ok(Deal { give: terms.clone(), take: terms, expires: Time::NEVER, notice: DEFAULT_NOTICE })
}

/// An invitation has no `partner` yet.
pub(super) fn deal(
    site: &Site,
    partner: Option<SiteId>,
    old: Deal,
    asked: &NewTerms,
    now: Time,
) -> Result<Deal, Failure> {
    let lent_by = |lender: Option<SiteId>, terms: Terms| Terms {
        at_once: lender.map_or(terms.at_once, |lender| site.lent_at(lender, terms.at_once)),
        ..terms
    };
    let until = |seconds| span(seconds, "an agreement's term").map(|lasts| now + lasts);
    Ok(Deal {
        give: lent_by(Some(site.id()), changed(site, old.give, &asked.give)?),
        take: lent_by(partner, changed(site, old.take, &asked.take)?),
        expires: asked.lasts_s.map_or(Ok(old.expires), |lasts| lasts.map_or(Ok(Time::NEVER), until))?,
        notice: asked.notice_s.map_or(old.notice, |seconds| Span::seconds(seconds).min(Span::LONGEST)),
    })
}

/// Refuses a field that the route would ignore.
pub(super) fn only(asked: &NewTerms, allowed: &[&str]) -> Result<(), Failure> {
    let fields = [
        ("site", asked.site.is_some()),
        ("expires_in_s", asked.expires_in_s.is_some()),
        ("note", asked.note.is_some()),
    ];
    let stray = fields.into_iter().find(|(name, is_given)| *is_given && !allowed.contains(name));
    stray.map_or(Ok(()), |(name, _)| {
        Err(Failure::invalid(format!("`{name}` has no meaning here; leave it out")))
    })
}
