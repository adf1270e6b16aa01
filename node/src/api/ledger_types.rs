//! The JSON of balances, usage and comparisons. Sums of money are in millionths of a credit.

use intertie_protocol::{Credits, Settlement, SiteId, Totals};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct TotalsView {
    pub(crate) contracts: u64,
    pub(crate) cpu_hours: f64,
    pub(crate) gpu_hours: f64,
    pub(crate) cost: u64,
}

impl From<Totals> for TotalsView {
    fn from(Totals { contracts, cpu_ms, gpu_ms, cost, .. }: Totals) -> Self {
        Self { contracts, cpu_hours: cpu_ms as f64 / 3.6e6, gpu_hours: gpu_ms as f64 / 3.6e6, cost }
    }
}

/// Over settled contracts.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct BalanceView {
    pub(crate) partner: String,
    pub(crate) partner_id: String,
    pub(crate) lent: TotalsView,
    pub(crate) borrowed: TotalsView,
    /// By the partner, less what it has been paid.
    pub(crate) paid: i128,
    /// What the partner owes; below zero, it is owed.
    pub(crate) balance: i128,
    /// The last that both have signed.
    pub(crate) statement: Option<StatementView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct StatementView {
    pub(crate) id: String,
    pub(crate) issued: String,
    pub(crate) balance: i128,
}

impl BalanceView {
    pub(crate) fn in_words(&self) -> String {
        match self.balance {
            0 => "even".into(),
            1.. => format!("it owes {}", Credits(self.balance)),
            _ => format!("it is owed {}", Credits(-self.balance)),
        }
    }

    pub(crate) fn of(
        (name, partner): (String, SiteId),
        (lent, borrowed): (Totals, Totals),
        all: &[Settlement],
    ) -> Self {
        let sign = |one: &Settlement| if one.statement.partner == partner { 1 } else { -1 };
        let paid: i128 = all.iter().map(|one| sign(one) * i128::from(one.statement.paid)).sum();
        let statement = all.iter().max_by_key(|one| one.statement.issued).map(|last| StatementView {
            id: last.statement.id().to_string(),
            issued: last.statement.issued.to_string(),
            balance: last.statement.balance.saturating_mul(sign(last)),
        });
        Self {
            partner: name,
            partner_id: partner.to_string(),
            lent: lent.into(),
            borrowed: borrowed.into(),
            paid,
            balance: i128::from(lent.cost) - i128::from(borrowed.cost) - paid,
            statement,
        }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewStatement {
    pub(crate) partner: String,
    #[serde(default)]
    pub(crate) paid: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct ComparisonView {
    pub(crate) partner: String,
    pub(crate) agree: bool,
    /// In their sums, over the time that either site has archived.
    pub(crate) archives_differ: bool,
    pub(crate) same: u64,
    pub(crate) in_flight: u64,
    pub(crate) differing: u64,
    /// The first hundred.
    pub(crate) differences: Vec<Discrepancy>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Discrepancy {
    pub(crate) contract: String,
    /// `differs`, `missing-here` or `missing-there`.
    pub(crate) problem: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct UsageView {
    /// Null without `per`.
    pub(crate) period: Option<String>,
    pub(crate) partner: String,
    pub(crate) vo: String,
    /// `lent`, `borrowed` or `home`.
    pub(crate) direction: String,
    #[serde(flatten)]
    pub(crate) totals: TotalsView,
}

/// One contract that has run. The order of the fields is that of the CSV's columns, so new ones go last.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct JobRecord {
    pub(crate) contract: String,
    /// `job` or `reservation`.
    pub(crate) kind: String,
    pub(crate) job: String,
    /// Known only at its home.
    pub(crate) name: Option<String>,
    pub(crate) user: String,
    pub(crate) home: String,
    /// Where it ran.
    pub(crate) site: String,
    pub(crate) ran_here: bool,
    pub(crate) partner: String,
    /// `lent`, `borrowed` or `home`.
    pub(crate) direction: String,
    pub(crate) vo: String,
    pub(crate) group: String,
    pub(crate) pool: String,
    pub(crate) nodes: u32,
    pub(crate) cpus: u64,
    pub(crate) memory_bytes: u64,
    pub(crate) gpus: u64,
    pub(crate) started: String,
    pub(crate) ended: String,
    /// The time that it is charged for.
    pub(crate) held_ms: u64,
    /// The CPU time that it used.
    pub(crate) cpu_ms: u64,
    pub(crate) peak_memory_bytes: u64,
    pub(crate) ending: String,
    pub(crate) exit_code: Option<u8>,
    pub(crate) cost: u64,
}
