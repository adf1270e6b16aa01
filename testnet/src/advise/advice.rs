//! Which of the settings that were tried is recommended, and the words that say so.

use intertie::screen::table;
use intertie_protocol::Span;
use serde::Serialize;

use super::lending::Lending;
use crate::replay::{FirstSite, duration};

/// A log with fewer jobs, or of a shorter time, may show neither a busy nor a quiet spell.
const ENOUGH: (u64, Span) = (1000, Span::days(14));

/// One setting with its result.
#[derive(Serialize)]
pub(super) struct Tried {
    #[serde(flatten)]
    pub(super) setting: &'static Lending,
    #[serde(flatten)]
    figures: FirstSite,
    /// How much longer the site's own jobs wait on average than they do alone. It is negative if they wait less.
    cost_s: f64,
    tolerable: bool,
}

impl Tried {
    pub(super) fn new(
        setting: &'static Lending,
        figures: FirstSite,
        alone: &FirstSite,
        tolerated_s: f64,
    ) -> Self {
        let cost_s = figures.mean_wait_s - alone.mean_wait_s;
        let tolerable = cost_s <= tolerated_s && figures.unfinished <= alone.unfinished;
        Self { setting, figures, cost_s, tolerable }
    }

    /// The CPU-hours that were lent to guests which then finished.
    fn useful_hours(&self) -> f64 {
        self.figures.cpu_hours_lent - self.figures.cpu_hours_wasted
    }
}

/// The tolerable setting that lends most. If none is tolerable, it is the first, which lends nothing.
pub(super) fn most_generous(tried: &[Tried]) -> &Tried {
    let tolerable = tried.iter().filter(|one| one.tolerable);
    let best = tolerable.min_by(|one, other| {
        let by_hours = other.useful_hours().total_cmp(&one.useful_hours());
        by_hours.then(one.cost_s.total_cmp(&other.cost_s))
    });
    best.unwrap_or(&tried[0])
}

#[derive(Serialize)]
pub(super) struct Advice<'a> {
    pub(super) recommended: &'a Tried,
    /// The result of the recommended setting if all the site's own jobs stay at home.
    pub(super) if_no_job_moves: FirstSite,
    pub(super) alone: &'a FirstSite,
    pub(super) tolerated_s: f64,
    pub(super) movable: f64,
    #[serde(skip)]
    pub(super) has_made_up_partner: bool,
    pub(super) tried: &'a [Tried],
}

impl Advice<'_> {
    pub(super) fn in_words(&self) -> String {
        [self.comparison(), self.recommendation(), self.cost(), self.caveats()].join("\n\n")
    }

    fn comparison(&self) -> String {
        let row = |name: &str, of: &FirstSite, verdict: &str| {
            let waits = [of.mean_wait_s, of.p95_wait_s, of.p99_wait_s].map(duration);
            let hours = [of.cpu_hours_lent, of.cpu_hours_wasted, of.cpu_hours_borrowed]
                .map(|hours| format!("{hours:.0}"));
            [&[name.to_owned()][..], &waits, &hours, &[verdict.to_owned()]].concat()
        };
        let rows = self.tried.iter().map(|one| {
            let verdict = match one.tolerable {
                _ if one.setting.name == self.recommended.setting.name => "recommended",
                true => "tolerable",
                false => "costs too much",
            };
            row(one.setting.name, &one.figures, verdict)
        });
        let headings = ["setting", "mean wait", "95th", "99th", "lent", "wasted", "borrowed", "verdict"];
        format!(
            "The waits are those of your {} jobs on {} CPUs. Lent, wasted and borrowed are CPU-hours.\n{}",
            self.alone.jobs,
            self.alone.cpus,
            table(&headings, [row("(alone)", self.alone, "-")].into_iter().chain(rows))
        )
    }

    fn recommendation(&self) -> String {
        let (Tried { setting, .. }, tolerated) = (self.recommended, duration(self.tolerated_s));
        let reason = if self.recommended.useful_hours() > 0.0 {
            format!(
                "It lends {:.0} useful CPU-hours, the most of all settings that add at most {tolerated} to your users' mean wait.",
                self.recommended.useful_hours()
            )
        } else if self.tried.iter().any(|one| one.useful_hours() > 0.0) {
            format!("Every setting that lent anything added more than {tolerated} to your users' mean wait.")
        } else {
            "No guest finished under any setting, so this replay cannot tell what lending would cost."
                .to_owned()
        };
        format!(
            "The recommended setting is \"{}\". {}\n{reason}\nWrite these lines under each [[pool]] in site.toml:\n\n    {}",
            setting.name,
            setting.meaning,
            setting.lines.join("\n    ")
        )
    }

    fn cost(&self) -> String {
        let compared = |wait: f64, alone: f64| match wait - alone {
            ..=-0.05 => format!("{}, which is {} less than alone", duration(wait), duration(alone - wait)),
            0.05.. => format!("{}, which is {} more than alone", duration(wait), duration(wait - alone)),
            _ => format!("{}, the same as alone", duration(wait)),
        };
        let (with, alone) = (&self.recommended.figures, self.alone);
        let mut lines = vec![
            format!("On average your users would wait {}.", compared(with.mean_wait_s, alone.mean_wait_s)),
            format!(
                "One job in a hundred would wait at least {}.",
                compared(with.p99_wait_s, alone.p99_wait_s)
            ),
        ];
        if self.movable > 0.0 {
            lines.push(format!(
                "That assumes that {:.0}% of your jobs can run at a partner. If none can, the mean wait is {}.",
                self.movable * 100.0,
                compared(self.if_no_job_moves.mean_wait_s, alone.mean_wait_s)
            ));
        }
        lines.join("\n")
    }

    fn caveats(&self) -> String {
        let (first, last) = self.alone.submissions;
        let mut lines = vec![
            "The replay knows nothing of your priorities, memory or GPUs. Compare the first row with your real waits.",
        ];
        if self.has_made_up_partner {
            lines.push("A partner's jobs were made up. For a better answer, give its log with --partner NAME=CPUS:LOG.");
        }
        if self.alone.jobs < ENOUGH.0 || last - first < ENOUGH.1 {
            lines.push(
                "Your log is too short to rely on. Use one with at least two weeks and a thousand jobs.",
            );
        }
        lines.join("\n")
    }
}
