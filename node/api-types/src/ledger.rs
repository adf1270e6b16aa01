//! The JSON of balances, usage and comparisons. Sums of money are in millionths of a credit.

use intertie_protocol::{Credits, Settlement, SiteId, Totals};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TotalsView {
    pub contracts: u64,
    pub cpu_hours: f64,
    pub gpu_hours: f64,
    pub cost: u64,
}

impl From<Totals> for TotalsView {
    fn from(Totals { contracts, cpu_ms, gpu_ms, cost, .. }: Totals) -> Self {
        Self { contracts, cpu_hours: cpu_ms as f64 / 3.6e6, gpu_hours: gpu_ms as f64 / 3.6e6, cost }
    }
}

/// Over settled contracts.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct BalanceView {
    pub partner: String,
    pub partner_id: String,
    pub lent: TotalsView,
    pub borrowed: TotalsView,
    /// By the partner, less what it has been paid.
    pub paid: i128,
    /// What the partner owes; below zero, it is owed.
    pub balance: i128,
    /// The last that both have signed.
    pub statement: Option<StatementView>,
    /// Set while an admin takes the partner to be gone for good.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub written_off: Option<WriteOffView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct WriteOffView {
    pub since: String,
    /// The contracts that will never be settled. The balance leaves them out.
    pub contracts: usize,
    /// What this site's receipts among them charge.
    pub cost: u64,
    /// The contracts that could not be written off yet, since their jobs may still run or only pass through.
    pub still_open: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewWriteOff {
    pub partner: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StatementView {
    pub id: String,
    pub issued: String,
    pub balance: i128,
}

impl BalanceView {
    pub fn in_words(&self) -> String {
        let words = match self.balance {
            0 => "even".into(),
            1.. => format!("it owes {}", Credits(self.balance)),
            _ => format!("it is owed {}", Credits(-self.balance)),
        };
        words + if self.written_off.is_some() { "; written off" } else { "" }
    }

    pub fn of(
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
            written_off: None,
        }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewStatement {
    pub partner: String,
    #[serde(default)]
    pub paid: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ComparisonView {
    pub partner: String,
    pub agree: bool,
    /// In their sums, over the time that either site has archived.
    pub archives_differ: bool,
    pub same: u64,
    pub in_flight: u64,
    pub differing: u64,
    /// The first hundred.
    pub differences: Vec<Discrepancy>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Discrepancy {
    pub contract: String,
    /// `differs`, `missing-here` or `missing-there`.
    pub problem: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct UsageView {
    /// Null without `per`.
    pub period: Option<String>,
    pub partner: String,
    pub vo: String,
    /// `lent`, `borrowed` or `home`.
    pub direction: String,
    #[serde(flatten)]
    pub totals: TotalsView,
}

/// One contract that has run. The order of the fields is that of the CSV's columns, so new ones go last.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct JobRecord {
    pub contract: String,
    /// `job` or `reservation`.
    pub kind: String,
    pub job: String,
    /// Known only at its home.
    pub name: Option<String>,
    pub user: String,
    pub home: String,
    /// Where it ran.
    pub site: String,
    pub ran_here: bool,
    pub partner: String,
    /// `lent`, `borrowed` or `home`.
    pub direction: String,
    pub vo: String,
    pub group: String,
    pub pool: String,
    pub nodes: u32,
    pub cpus: u64,
    pub memory_bytes: u64,
    pub gpus: u64,
    pub started: String,
    pub ended: String,
    /// The time that it is charged for.
    pub held_ms: u64,
    /// The CPU time that it used.
    pub cpu_ms: u64,
    pub peak_memory_bytes: u64,
    pub ending: String,
    pub exit_code: Option<u8>,
    pub cost: u64,
}
