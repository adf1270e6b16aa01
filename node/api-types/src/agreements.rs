//! The JSON of invitations, offers and agreements. Sums of money are in millionths of a credit.

use std::str::FromStr;

use intertie_protocol::{Amount, Budget, Credits, Rates, Span, Terms};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::site::Amounts;
use crate::states::AgreementStatus;

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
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
pub struct BudgetView {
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
pub struct TermsView {
    pub cpus: Option<u64>,
    pub memory_bytes: Option<u64>,
    /// In an invitation: the joining site lends memory in proportion to the CPUs, and `memory_bytes` is null.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub memory_in_proportion: bool,
    pub gpus: Option<u64>,
    pub vos: Vec<String>,
    pub longest_s: Option<u64>,
    pub budget: Option<BudgetView>,
    pub credit: Option<u64>,
    pub price: Price,
    pub top_price: Price,
    pub preemptible: bool,
    pub transit: bool,
}

impl TermsView {
    pub fn at_once(&self) -> String {
        let memory_bytes =
            self.memory_bytes.or(self.memory_in_proportion.then_some(Terms::MEMORY_IN_PROPORTION));
        let lent = Lent(Amounts { cpus: self.cpus, memory_bytes, gpus: self.gpus }.into());
        format!("{lent}{}", if self.memory_in_proportion { " with memory in proportion" } else { "" })
    }

    /// Each term with its name.
    pub fn in_words(&self) -> [(&'static str, String); 8] {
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
pub struct TermsChange {
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Option<u64>>,
    pub vos: Option<Vec<String>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub longest_s: Option<Option<u64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub budget: Option<Option<BudgetView>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub credit: Option<Option<u64>>,
    pub price: Option<Price>,
    pub top_price: Option<Price>,
    pub preemptible: Option<bool>,
    pub transit: Option<bool>,
}

impl TermsChange {
    pub fn at_once(Lent(amount): Lent) -> Self {
        let Amounts { cpus, memory_bytes, gpus } = amount.into();
        let memory_bytes = (amount.memory != Terms::MEMORY_IN_PROPORTION).then_some(memory_bytes);
        Self { cpus: Some(cpus), memory_bytes, gpus: Some(gpus), ..Self::default() }
    }
}

/// For an invitation, a first offer, or an answer to one. What is left out stays as it is.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewTerms {
    /// Of a first offer.
    pub site: Option<String>,
    /// Of an invitation.
    pub expires_in_s: Option<u64>,
    /// Of an offer.
    pub note: Option<String>,
    pub give: TermsChange,
    pub take: TermsChange,
    /// From now; null is without end.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub lasts_s: Option<Option<u64>>,
    pub notice_s: Option<u64>,
}

/// For a rejection or an end.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Parting {
    pub reason: String,
    /// Whether guests get the agreement's notice instead of their full time.
    pub now: bool,
}

/// `give` and `take` are the inviter's, with VOs by their ids.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct InvitationView {
    pub invitation: String,
    /// By which it can be revoked.
    pub id: String,
    pub site: String,
    pub site_id: String,
    pub addresses: Vec<String>,
    pub give: TermsView,
    pub take: TermsView,
    pub covers_joiners_vo: bool,
    pub notice_s: u64,
    pub expires: String,
    pub lasts_s: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Join {
    pub invitation: String,
}

/// An offer, signed by both sites or not. `give` and `take` are this site's.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AgreementView {
    pub id: String,
    pub partner: String,
    pub partner_id: String,
    /// `proposed`, `active`, `ended` or `rejected`.
    #[schemars(with = "String")]
    pub state: AgreementStatus,
    /// Whether it is `rejected` only because another offer has followed it.
    #[serde(default)]
    pub countered: bool,
    /// Whom it waits for, or how it came to an end.
    pub reason: Option<String>,
    pub version: u32,
    pub offered_by: String,
    pub offered: String,
    pub note: String,
    pub give: TermsView,
    pub take: TermsView,
    pub notice_s: u64,
    pub signed: Option<String>,
    pub expires: Option<String>,
    /// Every version, oldest first. A listing has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Version>,
    /// Whether it is only a VO manager's request, which becomes an offer when an admin of either site accepts it.
    #[serde(default)]
    pub is_request: bool,
    /// What its end means for the VOs that the two sites share.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Version {
    pub id: String,
    pub version: u32,
    pub offered_by: String,
    pub offered: String,
    #[schemars(with = "String")]
    pub state: AgreementStatus,
    /// Whether it is `rejected` only because another offer has followed it.
    #[serde(default)]
    pub countered: bool,
    pub reason: Option<String>,
    pub note: String,
    /// Since the last that both had signed, or else the one before.
    pub changes: Vec<Changed>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Changed {
    pub term: String,
    pub old: String,
    pub new: String,
}

/// An invitation that can still be used. Its line is not shown again, and its `id` admits nobody.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct OpenInvitation {
    pub id: String,
    pub expires: String,
    pub give: TermsView,
    pub take: TermsView,
}

/// What is lent. It has no GPUs unless they are named, and memory in proportion to its CPUs unless that is named.
#[derive(Clone, Copy, Debug)]
pub struct Lent(pub Amount);

impl FromStr for Lent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const UNNAMED: u64 = Terms::MEMORY_IN_PROPORTION;
        match Amount::parse(text, Amount { cpus: UNNAMED, memory: UNNAMED, gpus: 0 }) {
            Ok(Amount { cpus: UNNAMED, .. }) => Err(format!(
                "{text:?} lends no CPU, and no job runs without one; write it like cpus=8,gpus=1"
            )),
            amount => amount.map(Self).map_err(|error| error.to_string()),
        }
    }
}

/// As it must be typed to mean the same.
impl std::fmt::Display for Lent {
    fn fmt(&self, to: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Amount { cpus, memory, gpus } = self.0;
        let word = |value: u64, text: String| if value == u64::MAX { "unlimited".into() } else { text };
        let size = format!("{:#}", intertie_protocol::Size(memory));
        match self.0 {
            Amount::UNLIMITED => to.write_str("unlimited"),
            _ if memory == Terms::MEMORY_IN_PROPORTION => {
                write!(to, "cpus={},gpus={}", word(cpus, cpus.to_string()), word(gpus, gpus.to_string()))
            }
            _ => write!(
                to,
                "cpus={},memory={},gpus={}",
                word(cpus, cpus.to_string()),
                word(memory, size),
                word(gpus, gpus.to_string())
            ),
        }
    }
}
