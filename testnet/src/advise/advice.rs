//! Which of the settings that were tried is recommended, and the words that say so.

use intertie::screen::table;
use intertie_protocol::Span;
use serde::Serialize;

use super::lending::{Lending, Terms};
use crate::replay::{FirstSite, duration};

/// A log with fewer jobs, or of a shorter time, may show neither a busy nor a quiet spell.
const ENOUGH: (u64, Span) = (1000, Span::days(14));
/// A longer time without a submission is more likely a hole in the log than a quiet spell.
const LONGEST_GAP: Span = Span::days(7);

/// One setting with its worst result.
#[derive(Serialize)]
pub(super) struct Tried {
    #[serde(flatten)]
    pub(super) setting: &'static Lending,
    #[serde(flatten)]
    pub(super) figures: FirstSite,
    /// How much longer the site's own jobs wait on average than they do alone. It is negative if they wait less.
    cost_s: f64,
    pub(super) tolerable: bool,
}

impl Tried {
    /// The CPU-hours that were lent to guests which then finished.
    fn useful_hours(&self) -> f64 {
        self.figures.cpu_hours_lent - self.figures.cpu_hours_wasted
    }
}

/// Judges each setting by the worst of its draws. If a stricter setting costs too much, then a kinder result was luck.
pub(super) fn judge<'a>(
    draws: impl Iterator<Item = (&'static Lending, &'a [FirstSite])>,
    alone: &FirstSite,
    tolerated_s: f64,
) -> Vec<Tried> {
    let by_harm = |one: &&FirstSite, other: &&FirstSite| {
        let loses_jobs = |draw: &FirstSite| draw.unfinished > alone.unfinished;
        loses_jobs(one).cmp(&loses_jobs(other)).then(one.mean_wait_s.total_cmp(&other.mean_wait_s))
    };
    let worst = |(setting, draws): (_, &[FirstSite])| {
        let figures = draws.iter().max_by(by_harm)?.clone();
        let cost_s = figures.mean_wait_s - alone.mean_wait_s;
        let tolerable = cost_s <= tolerated_s && figures.unfinished <= alone.unfinished;
        Some(Tried { setting, figures, cost_s, tolerable })
    };
    let mut tried: Vec<_> = draws.filter_map(worst).collect();
    let harmful: Vec<_> = tried.iter().filter(|one| !one.tolerable).map(|one| one.setting.terms).collect();
    for one in &mut tried {
        one.tolerable = !harmful.iter().any(|terms| one.setting.terms.include(*terms));
    }
    tried
}

/// The tolerable setting that lends most. If none is tolerable, it is the first, which lends nothing. If no guest finished under
/// any setting, the replay has shown nothing, and there is none.
pub(super) fn most_generous(tried: &[Tried]) -> Option<&Tried> {
    tried.iter().find(|one| one.useful_hours() > 0.0)?;
    let tolerable = tried.iter().filter(|one| one.tolerable);
    let best = tolerable.min_by(|one, other| {
        let by_hours = other.useful_hours().total_cmp(&one.useful_hours());
        by_hours.then(one.cost_s.total_cmp(&other.cost_s))
    });
    best.or(tried.first())
}

fn lines_of(setting: &Lending) -> String {
    let mut text = format!("\n\n    {}", setting.terms.lines().join("\n    "));
    if setting.terms == Terms::Opportunistic {
        text += "\n\nA pool of HTCondor cannot be opportunistic, and needs one of the other settings.";
    }
    text
}

#[derive(Serialize)]
pub(super) struct Advice<'a> {
    pub(super) recommended: Option<&'a Tried>,
    /// The result of the recommended setting if all the site's own jobs stay at home.
    pub(super) if_no_job_moves: Option<&'a Tried>,
    /// The setting to begin with, if the recommended one costs too much while no job moves.
    pub(super) until_jobs_move: Option<&'a Tried>,
    pub(super) alone: &'a FirstSite,
    pub(super) tolerated_s: f64,
    pub(super) movable: f64,
    #[serde(skip)]
    pub(super) has_made_up_partner: bool,
    pub(super) tried: &'a [Tried],
}

impl Advice<'_> {
    pub(super) fn in_words(&self) -> String {
        let advice = match self.recommended {
            Some(best) => [self.recommendation(best), self.cost(best)].join("\n\n"),
            None => "No guest finished under any setting, so this replay cannot tell what lending would cost. Try a busier \
                partner, such as the one that is made up without --partner."
                .into(),
        };
        let caution = self.until_jobs_move.map(|Tried { setting, .. }| {
            format!(
                "That may be too much. Until your users' jobs do run at partners, take the setting \"{}\" instead:{}",
                setting.name,
                lines_of(setting)
            )
        });
        let parts = [Some(self.comparison()), Some(advice), caution, Some(self.caveats())];
        parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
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
                _ if self.recommended.is_some_and(|best| best.setting.name == one.setting.name) => {
                    "recommended"
                }
                true => "tolerable",
                false if one.figures.unfinished > self.alone.unfinished => "leaves jobs unfinished",
                false if one.cost_s <= self.tolerated_s => "not to be relied on",
                false => "costs too much",
            };
            row(one.setting.name, &one.figures, verdict)
        });
        let headings = ["setting", "mean wait", "95th", "99th", "lent", "wasted", "borrowed", "verdict"];
        format!(
            "The waits are those of your own jobs (jobs: {}, CPUs: {}). Each row is the worst of {} replays. Lent, wasted and \
             borrowed are CPU-hours.\n{}",
            self.alone.jobs,
            self.alone.cpus,
            super::DRAWS,
            table(&headings, [row("(alone)", self.alone, "-")].into_iter().chain(rows))
        )
    }

    fn recommendation(&self, best: &Tried) -> String {
        let (Tried { setting, .. }, tolerated) = (best, duration(self.tolerated_s));
        let reason = if best.useful_hours() > 0.0 {
            format!(
                "It lends {:.0} useful CPU-hours, the most of the tolerable settings. Those add at most {tolerated} to your users' mean wait.",
                best.useful_hours()
            )
        } else {
            format!(
                "Every setting that lent anything may add more than {tolerated} to your users' mean wait."
            )
        };
        format!(
            "The recommended setting is \"{}\". {}\n{reason}\n\
             Under each [[pool]] in site.toml, write these lines in place of any that set {}:{}",
            setting.name,
            setting.meaning,
            Terms::KEYS,
            lines_of(setting)
        )
    }

    fn cost(&self, best: &Tried) -> String {
        let compared = |wait: f64, alone: f64| match wait - alone {
            ..=-0.05 => format!("{}, which is {} less than alone", duration(wait), duration(alone - wait)),
            0.05.. => format!("{}, which is {} more than alone", duration(wait), duration(wait - alone)),
            _ => format!("{}, the same as alone", duration(wait)),
        };
        let (with, alone) = (&best.figures, self.alone);
        let mut lines = vec![
            format!("On average your users would wait {}.", compared(with.mean_wait_s, alone.mean_wait_s)),
            format!(
                "One job in a hundred would wait at least {}.",
                compared(with.p99_wait_s, alone.p99_wait_s)
            ),
        ];
        if let Some(unmoved) = self.if_no_job_moves.filter(|_| self.movable > 0.0) {
            lines.push(format!(
                "That assumes that {:.0}% of your jobs can run at a partner. If none can, the mean wait is {}.",
                self.movable * 100.0,
                compared(unmoved.figures.mean_wait_s, alone.mean_wait_s)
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
        if self.alone.longest_gap > LONGEST_GAP {
            lines.push("Your log has no job for over a week, and the replay lends all that time. Cut the log to a stretch without a gap.");
        }
        lines.join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::advise::lending::SETTINGS;

    #[test]
    fn one_bad_draw_rules_out_a_setting_and_all_that_allow_more() {
        let waits = |mean_wait_s| FirstSite { mean_wait_s, ..FirstSite::default() };
        let (good, mixed) = ([waits(0.0), waits(1.0)], [waits(100.0), waits(0.0)]);
        let draws = SETTINGS.iter().map(|one| (one, &if one.name == "a half" { &mixed } else { &good }[..]));
        let tried = judge(draws, &waits(0.0), 60.0);
        let ruled_out: Vec<_> =
            tried.iter().filter(|one| !one.tolerable).map(|one| one.setting.name).collect();
        assert_eq!(ruled_out, ["a half", "all, a quarter for long", "the default", "all"]);
    }
}
