//! The JSON of invitations, offers and agreements. Sums of money are in millionths of a credit.

use intertie_protocol::{Budget, Credits, Rates, Span, Terms};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::types::Amounts;
use crate::config::Lent;

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Price {
    cpu_hour: u64,
    gpu_hour: u64,
}

impl From<Rates> for Price {
    fn from(Rates { cpu_hour, gpu_hour }: Rates) -> Self {
        Self { cpu_hour, gpu_hour }
    }
}

impl From<Price> for Rates {
    fn from(Price { cpu_hour, gpu_hour }: Price) -> Self {
        Self { cpu_hour, gpu_hour }
    }
}

/// A part that is null is unlimited.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct BudgetView {
    cpu_hours: Option<u64>,
    gpu_hours: Option<u64>,
    period_s: u64,
}

impl From<Budget> for BudgetView {
    fn from(budget: Budget) -> Self {
        let limited = |hours| (hours != u64::MAX).then_some(hours);
        Self {
            cpu_hours: limited(budget.cpu_hours),
            gpu_hours: limited(budget.gpu_hours),
            period_s: budget.period.0 / 1000,
        }
    }
}

impl From<BudgetView> for Budget {
    fn from(view: BudgetView) -> Self {
        let [cpu_hours, gpu_hours] = [view.cpu_hours, view.gpu_hours].map(|hours| hours.unwrap_or(u64::MAX));
        Self { cpu_hours, gpu_hours, period: Span::seconds(view.period_s) }
    }
}

/// One direction. What is null is unlimited.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct TermsView {
    pub(crate) cpus: Option<u64>,
    pub(crate) memory_bytes: Option<u64>,
    /// In an invitation: the joining site lends memory in proportion to the CPUs, and `memory_bytes` is null.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) memory_in_proportion: bool,
    pub(crate) gpus: Option<u64>,
    pub(crate) vos: Vec<String>,
    pub(crate) longest_s: Option<u64>,
    pub(crate) budget: Option<BudgetView>,
    pub(crate) credit: Option<u64>,
    pub(crate) price: Price,
    pub(crate) top_price: Price,
    pub(crate) preemptible: bool,
    pub(crate) transit: bool,
}

impl TermsView {
    pub(crate) fn at_once(&self) -> String {
        let memory_bytes =
            self.memory_bytes.or(self.memory_in_proportion.then_some(Terms::MEMORY_IN_PROPORTION));
        let lent = Lent(Amounts { cpus: self.cpus, memory_bytes, gpus: self.gpus }.into());
        format!("{lent}{}", if self.memory_in_proportion { " with memory in proportion" } else { "" })
    }

    /// Each term with its name.
    pub(crate) fn in_words(&self) -> [(&'static str, String); 8] {
        let limit = |limit: Option<String>| limit.unwrap_or("unlimited".into());
        let yes = |yes| if yes { "yes" } else { "no" }.to_owned();
        [
            ("at once", self.at_once()),
            ("VOs", if self.vos.is_empty() { "none".into() } else { self.vos.join(", ") }),
            ("longest job", limit(self.longest_s.map(|seconds| Span::seconds(seconds).to_string()))),
            ("budget", limit(self.budget.map(|budget| Budget::from(budget).to_string()))),
            ("price", intertie_policy::prices(self.price.into(), self.top_price.into())),
            ("credit limit", limit(self.credit.map(|credit| Credits(credit.into()).to_string()))),
            ("preemptible", yes(self.preemptible)),
            ("transit", yes(self.transit)),
        ]
    }
}

fn given<'de, T: Deserialize<'de>, D: Deserializer<'de>>(value: D) -> Result<Option<T>, D::Error> {
    T::deserialize(value).map(Some)
}

/// As [`TermsView`]. What is left out stays as it is, but `cpus` alone brings memory in proportion. New terms lend nothing.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TermsChange {
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub(crate) cpus: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub(crate) memory_bytes: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub(crate) gpus: Option<Option<u64>>,
    pub(crate) vos: Option<Vec<String>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub(crate) longest_s: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub(crate) budget: Option<Option<BudgetView>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub(crate) credit: Option<Option<u64>>,
    pub(crate) price: Option<Price>,
    pub(crate) top_price: Option<Price>,
    pub(crate) preemptible: Option<bool>,
    pub(crate) transit: Option<bool>,
}

impl TermsChange {
    pub(crate) fn at_once(Lent(amount): Lent) -> Self {
        let Amounts { cpus, memory_bytes, gpus } = amount.into();
        let memory_bytes = (amount.memory != Terms::MEMORY_IN_PROPORTION).then_some(memory_bytes);
        Self { cpus: Some(cpus), memory_bytes, gpus: Some(gpus), ..Self::default() }
    }
}

/// For an invitation, a first offer, or an answer to one. What is left out stays as it is.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NewTerms {
    /// Of a first offer.
    pub(crate) site: Option<String>,
    /// Of an invitation.
    pub(crate) expires_in_s: Option<u64>,
    /// Of an offer.
    pub(crate) note: Option<String>,
    pub(crate) give: TermsChange,
    pub(crate) take: TermsChange,
    /// From now; null is without end.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub(crate) lasts_s: Option<Option<u64>>,
    pub(crate) notice_s: Option<u64>,
}

/// For a rejection or an end.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Parting {
    pub(crate) reason: String,
    /// Whether guests get the agreement's notice instead of their full time.
    pub(crate) now: bool,
}

/// `give` and `take` are the inviter's, with VOs by their ids.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct InvitationView {
    pub(crate) invitation: String,
    /// By which it can be revoked.
    pub(crate) id: String,
    pub(crate) site: String,
    pub(crate) site_id: String,
    pub(crate) addresses: Vec<String>,
    pub(crate) give: TermsView,
    pub(crate) take: TermsView,
    pub(crate) covers_joiners_vo: bool,
    pub(crate) notice_s: u64,
    pub(crate) expires: String,
    pub(crate) lasts_s: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Join {
    pub(crate) invitation: String,
}

/// An offer, signed by both sites or not. `give` and `take` are this site's.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct AgreementView {
    pub(crate) id: String,
    pub(crate) partner: String,
    pub(crate) partner_id: String,
    /// `proposed`, `active`, `ended` or `rejected`.
    pub(crate) state: String,
    /// Whom it waits for, or how it came to an end.
    pub(crate) reason: Option<String>,
    pub(crate) version: u32,
    pub(crate) offered_by: String,
    pub(crate) offered: String,
    pub(crate) note: String,
    pub(crate) give: TermsView,
    pub(crate) take: TermsView,
    pub(crate) notice_s: u64,
    pub(crate) signed: Option<String>,
    pub(crate) expires: Option<String>,
    /// Every version, oldest first. A listing has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) history: Vec<Version>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Version {
    pub(crate) id: String,
    pub(crate) version: u32,
    pub(crate) offered_by: String,
    pub(crate) offered: String,
    pub(crate) state: String,
    pub(crate) reason: Option<String>,
    pub(crate) note: String,
    /// Since the last that both had signed, or else the one before.
    pub(crate) changes: Vec<Changed>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Changed {
    pub(crate) term: String,
    pub(crate) old: String,
    pub(crate) new: String,
}

/// An invitation that can still be used. Its line is not shown again, and its `id` admits nobody.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct OpenInvitation {
    pub(crate) id: String,
    pub(crate) expires: String,
    pub(crate) give: TermsView,
    pub(crate) take: TermsView,
}
