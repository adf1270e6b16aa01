//! `intertie quota`.

mod set;

use anyhow::Result;
use intertie_api_types::site::Problem;
use intertie_api_types::vos::{ChangeView, NewQuota, QuotaView, Tallies};
use intertie_protocol::{Measure, RuleName, Span, Tally};

use self::set::Set;
use super::client::Client;
use super::vo::amend;
use crate::screen::{Screen, or_dash, plain, table, tell, when};

/// A change is worked out from the present quota, and anew if another has come in between.
const MOST_ATTEMPTS: u32 = 20;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Change what is named of a group's quota, adding the group if need be
    Set(Box<Set>),
    /// Take away a group's quota
    #[command(visible_alias = "delete")]
    Remove { group: String },
    /// Show quotas and usage
    Show {
        /// Only this group and those beneath it
        group: Option<String>,
    },
    /// Set a group's weight beside its siblings when waiting jobs are ordered
    Share {
        group: String,
        #[arg(value_parser = clap::value_parser!(u32).range(1..))]
        weight: u32,
    },
    /// Set each vouching site's part of the quotas of a group and those beneath it, which it gets back whenever it needs it
    Split {
        group: String,
        /// Such as north=3 south=1; a site that is left out gets nothing [default: evenly]
        #[arg(value_name = "SITE=WEIGHT", value_delimiter = ',', value_parser = weight)]
        weights: Vec<(String, u32)>,
    },
    /// Make those parts even again; allowances follow each site's demand by themselves
    Rebalance { group: String },
    /// Set what each vouching site keeps of a group's quota even while it is idle
    Floor {
        group: String,
        /// Such as cpus=2,gpu-hours=10; what is not named is zero, and `none` removes the floor
        #[arg(value_parser = floor)]
        amounts: Tally,
    },
}

fn floor(text: &str) -> Result<Tally, intertie_protocol::ParseError> {
    if text.trim().eq_ignore_ascii_case("none") { Ok(Tally::ZERO) } else { Tally::parse(text) }
}

fn weight(text: &str) -> Result<(String, u32), &'static str> {
    let read = text
        .split_once('=')
        .and_then(|(site, weight)| Some((site.trim().into(), weight.trim().parse().ok()?)));
    read.ok_or("write a site and a whole number, such as north=3")
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let show = |group: Option<String>| {
            client.get::<Vec<QuotaView>>(&["quotas"], &Vec::from_iter(group.map(|group| ("group", group))))
        };
        let group = match &self {
            Self::Show { group } => return screen.show(&show(group.clone())?, |quotas| listing(quotas)),
            Self::Set(asked) => asked.group.clone(),
            Self::Remove { group }
            | Self::Share { group, .. }
            | Self::Floor { group, .. }
            | Self::Split { group, .. }
            | Self::Rebalance { group } => group.clone(),
        };
        let is_new = match show(Some(group.clone())) {
            Err(error) if !error.is::<Problem>() => return Err(error),
            found => found.is_err(),
        };
        let change = || {
            Ok(match &self {
                Self::Set(asked) => {
                    let old = if is_new { vec![] } else { show(Some(group.clone()))? };
                    ChangeView::SetQuota(asked.applied_to(old.first()).into())
                }
                Self::Remove { .. } => {
                    let replaces = show(Some(group.clone()))?.first().map(|old| old.revision.clone());
                    let (limit, mode) = (Tally::UNLIMITED.into(), Some("none".into()));
                    let none = NewQuota {
                        limit,
                        mode,
                        borrow: None,
                        lend: None,
                        period_s: None,
                        monthly: false,
                        replaces,
                    };
                    ChangeView::SetQuota(none.into())
                }
                Self::Floor { amounts, .. } => ChangeView::SetFloor((*amounts).into()),
                Self::Share { weight, .. } => ChangeView::SetShare(*weight),
                Self::Split { weights, .. } => {
                    let split: std::collections::BTreeMap<_, _> =
                        weights.iter().map(|(site, weight)| (site.to_lowercase(), *weight)).collect();
                    anyhow::ensure!(
                        split.len() == weights.len(),
                        "a site is named twice; give each one weight"
                    );
                    ChangeView::Split(split)
                }
                Self::Rebalance { .. } | Self::Show { .. } => ChangeView::Rebalance,
            })
        };
        let is_overtaken = |error: &anyhow::Error| {
            let mut refusals =
                error.downcast_ref::<Problem>().into_iter().flat_map(|problem| &problem.refusals);
            refusals.any(|refusal| refusal.rule == RuleName::QuotaChanged)
        };
        let mut attempts = 1;
        while let Err(error) = amend(client, &group, change()?) {
            if attempts == MOST_ATTEMPTS || !is_overtaken(&error) {
                return Err(error);
            }
            attempts += 1;
        }
        let releasing = |quotas: &[QuotaView]| {
            quotas.iter().flat_map(|quota| &quota.allowances).any(|allowance| allowance.releasing)
        };
        let mut quotas = show(Some(group.clone()))?;
        // Sites that can be reached have let go within moments.
        for _ in 0..10 {
            if releasing(&quotas) {
                std::thread::sleep(std::time::Duration::from_millis(50));
                quotas = show(Some(group.clone()))?;
            }
        }
        if releasing(&quotas) {
            tell(
                "some allowance has yet to move: its site must be reached and its jobs end, or its lease must run out",
            );
        }
        if is_new {
            tell(&format!("added the group {}", quotas[0].group));
        }
        screen.show(&quotas, |quotas| listing(quotas))
    }
}

/// CPUs and jobs, and whatever else the quota names.
fn usage(used: Tallies, quota: &QuotaView) -> String {
    let (used, limit) = (Tally::from(used), Tally::from(quota.limit));
    let committed = |measure| quota.mode == "commitment" && measure == Measure::CpuTime;
    let shown = |measure| {
        matches!(measure, Measure::Cpus | Measure::Jobs) || limit[measure] != u64::MAX || committed(measure)
    };
    Tally::from_fn(|measure| if shown(measure) { used[measure] } else { u64::MAX }).to_string()
}

fn listing(quotas: &[QuotaView]) -> String {
    let row = |quota: &QuotaView| {
        let limit = Tally::from(quota.limit);
        // A cap has no effect while its amount is unlimited, or while the mode does not borrow.
        let extra = |word, caps: Tallies, is_used: bool| {
            let caps = Tally::from(caps);
            [(true, ""), (false, " (not in effect)")].map(|(wanted, remark)| {
                let is_wanted = |measure| (is_used && limit[measure] != u64::MAX) == wanted;
                let caps =
                    Tally::from_fn(|measure| if is_wanted(measure) { caps[measure] } else { u64::MAX });
                (caps != Tally::UNLIMITED).then(|| format!("{word} {caps}{remark}"))
            })
        };
        let borrows = ["extensible", "commitment"].contains(&quota.mode.as_str());
        let every = if quota.monthly { "month".into() } else { Span::seconds(quota.period_s).to_string() };
        let period = quota.renews.as_deref().map(|renews| format!("every {every}; renews {}", when(renews)));
        let floor = Some(Tally::from(quota.floor))
            .filter(|floor| *floor != Tally::UNLIMITED)
            .map(|floor| format!("floor {floor}"));
        let caps = [extra("borrow", quota.borrow, borrows), extra("lend", quota.lend, true)].concat();
        let terms: Vec<_> =
            [Some(limit.to_string()), period].into_iter().chain(caps).chain([floor]).flatten().collect();
        vec![
            quota.group.clone(),
            quota.mode.clone(),
            terms.join("; "),
            usage(quota.used, quota),
            quota.waiting_cpus.to_string(),
            quota.share.to_string(),
        ]
    };
    let groups = table(&["group", "mode", "quota", "used", "waiting cpus", "share"], quotas.iter().map(row));
    let parts = quotas.iter().flat_map(|quota| {
        quota.allowances.iter().map(move |part| {
            let allowance = format!(
                "{}{}",
                Tally::from(part.allowance),
                if part.releasing { " (yet to release more)" } else { "" }
            );
            let (used, expires) =
                (part.used.map(|used| usage(used, quota)), part.expires.as_deref().map(when));
            vec![
                quota.group.clone(),
                part.site.clone(),
                allowance,
                or_dash(used),
                or_dash(part.waiting_cpus),
                or_dash(expires),
            ]
        })
    });
    let tables = match parts.collect::<Vec<_>>() {
        parts if parts.is_empty() => groups,
        parts => format!(
            "{groups}\n\n{}",
            table(&["group", "home site", "allowance", "used", "waiting cpus", "lease ends"], parts)
        ),
    };
    let lacking = quotas
        .chunk_by(|one, other| one.vo_id == other.vo_id)
        .map(|vo| &vo[0])
        .filter(|top| !top.missing.is_empty());
    let lacking = lacking.map(|top| {
        format!(
            "the usage of {} at {} is old or lacking, since it cannot be reached",
            top.group,
            top.missing.join(", ")
        )
    });
    let warnings = quotas.iter().filter_map(|quota| quota.warning.clone()).chain(lacking);
    tables + &warnings.map(|warning| format!("\n\nwarning: {}", plain(&warning))).collect::<String>()
}
