//! The flags that set the terms of an invitation or an offer.

use std::str::FromStr;

use intertie_api_types::agreements::{Lent, NewTerms, TermsChange};
use intertie_protocol::{Budget, Credits, Span};

use crate::config::Prices;
use crate::screen::table;

/// A value, or `unlimited`.
#[derive(Clone, Copy)]
struct Bound<T>(Option<T>);

impl<T: FromStr> FromStr for Bound<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        let is_open = ["unlimited", "none", "ever"].iter().any(|word| word.eq_ignore_ascii_case(text.trim()));
        (!is_open).then(|| text.parse()).transpose().map(Self)
    }
}

macro_rules! direction {
    ($name:ident, $prefix:literal, $hide:literal) => {
        #[derive(Clone, clap::Args)]
        struct $name {
            /// Cover only this VO's jobs; may be repeated [default: the two sites' own VOs]
            #[arg(id = concat!($prefix, "vo"), long = concat!($prefix, "vo"), hide = $hide, value_name = "VO")]
            vo: Vec<String>,
            /// Credits for a CPU-hour, such as 0.05; a range such as 0.02..0.08, within which the price rises with the
            /// load; or cpu-hour=0.05,gpu-hour=2 [default: 0]
            #[arg(id = concat!($prefix, "price"), long = concat!($prefix, "price"), hide = $hide, value_name = "PRICE")]
            price: Option<Prices>,
            /// The longest job
            #[arg(id = concat!($prefix, "longest"), long = concat!($prefix, "longest"), hide = $hide, value_name = "DURATION")]
            longest: Option<Bound<Span>>,
            /// The most in each period, such as cpu-hours=5000,period=30d
            #[arg(id = concat!($prefix, "budget"), long = concat!($prefix, "budget"), hide = $hide, value_name = "BUDGET")]
            budget: Option<Bound<Budget>>,
            /// The most credits that the borrower may owe
            #[arg(id = concat!($prefix, "credit"), long = concat!($prefix, "credit"), hide = $hide, value_name = "CREDITS")]
            credit: Option<Bound<Credits>>,
            /// Let the lender pass jobs on, and cover those that the borrower passes on
            #[arg(id = concat!($prefix, "transit"), long = concat!($prefix, "transit"), hide = $hide, value_name = "BOOL")]
            #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
            transit: Option<bool>,
            /// Let guests that run on borrowed quota be ended after the notice
            #[arg(id = concat!($prefix, "preemptible"), long = concat!($prefix, "preemptible"), hide = $hide, value_name = "BOOL")]
            #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
            preemptible: Option<bool>,
        }

        impl $name {
            /// Overwrites what these flags name.
            fn over(&self, rest: TermsChange) -> TermsChange {
                let prices = self.price.map(Prices::range);
                TermsChange {
                    vos: Some(self.vo.clone()).filter(|vos| !vos.is_empty()).or(rest.vos),
                    price: prices.map(|prices| prices.0.into()).or(rest.price),
                    top_price: prices.map(|prices| prices.1.into()).or(rest.top_price),
                    longest_s: self.longest.map(|longest| longest.0.map(|span| span.0 / 1000)).or(rest.longest_s),
                    budget: self.budget.map(|budget| budget.0.map(Into::into)).or(rest.budget),
                    credit: self.credit.map(|credit| credit.0.map(|sum| sum.0 as u64)).or(rest.credit),
                    transit: self.transit.or(rest.transit),
                    preemptible: self.preemptible.or(rest.preemptible),
                    ..rest
                }
            }
        }
    };
}

direction!(Both, "", false);
direction!(Give, "give-", true);
direction!(Take, "take-", true);

#[derive(clap::Args)]
#[command(
    after_help = "From --vo to --preemptible, a flag sets both directions; with give- or take- before its name, \
    as in --give-price, it sets one. `unlimited` lifts a limit."
)]
pub(super) struct Flags {
    /// The most that this site lends at once, such as cpus=8,gpus=1 or unlimited; unless named, memory is in proportion to the CPUs, and there are no GPUs
    #[arg(long, value_name = "AMOUNTS")]
    give: Option<Lent>,
    /// The most that this site may borrow at once
    #[arg(long, value_name = "AMOUNTS")]
    take: Option<Lent>,
    /// How long the agreement lasts [default: without end]
    #[arg(long = "for", value_name = "DURATION")]
    lasts: Option<Bound<Span>>,
    /// What a guest gets before it is preempted, or ended by `agreement end --now` [default: 5m]
    #[arg(long, value_name = "DURATION")]
    notice: Option<Span>,
    #[command(flatten)]
    both: Both,
    #[command(flatten)]
    given: Give,
    #[command(flatten)]
    taken: Take,
}

/// For the commands that make new terms.
pub(super) fn amounts_are_needed() -> clap::ArgGroup {
    clap::ArgGroup::new("amounts").args(["give", "take"]).required(true).multiple(true)
}

impl From<Flags> for NewTerms {
    fn from(flags: Flags) -> Self {
        let shared = |limit: Option<Lent>| {
            flags.both.over(limit.map_or_else(TermsChange::default, TermsChange::at_once))
        };
        Self {
            give: flags.given.over(shared(flags.give)),
            take: flags.taken.over(shared(flags.take)),
            lasts_s: flags.lasts.map(|lasts| lasts.0.map(|span| span.0 / 1000)),
            notice_s: flags.notice.map(|notice| notice.0 / 1000),
            ..Self::default()
        }
    }
}

pub(super) fn side_by_side<const N: usize>(give: [(&str, String); N], take: [(&str, String); N]) -> String {
    let rows = give.into_iter().zip(take).map(|((term, give), (_, take))| vec![term.into(), give, take]);
    table(&["term", "this site lends", "this site borrows"], rows)
}
