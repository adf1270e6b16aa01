//! `intertie-testnet advise`: how much can a site lend before its own users suffer?

mod advice;
mod lending;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use intertie::screen::{Screen, tell};
use intertie_protocol::Span;
use toml::{Table, Value};

use self::advice::{Advice, Tried, judge, most_generous};
use self::lending::{Lending, SETTINGS};
use crate::replay::{FirstSite, Movable, SiteFlag, play_trials};
use crate::workload::Log;

/// The made-up partner is busy, because an idle one would send no guests and make every setting look harmless.
const PARTNER_LOAD: f64 = 0.9;
/// Unless the admin says otherwise, the mean wait may grow by this part of itself, or by so many seconds if that is more.
const TOLERATED: (f64, f64) = (0.1, 60.0);
/// Each setting is played with so many seeds, and judged by the worst. One draw of a partner's jobs can be far too kind.
const DRAWS: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Advise {
    /// Your site's job log, in the Standard Workload Format or from `sacct --parsable2`
    log: PathBuf,
    /// How many CPUs your site has [default: the log's MaxProcs]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// A partner of so many CPUs, with its log or with a made-up workload; may be repeated [default: a busy one of your size]
    #[arg(long, value_name = "NAME=CPUS[:LOG]")]
    partner: Vec<SiteFlag>,
    /// The part of your own jobs that could run at a partner
    #[arg(long, value_name = "PART", default_value = "0.3")]
    movable: Movable,
    /// How much longer your users may wait on average, such as 5m [default: a tenth of their wait alone, and at least 1m]
    #[arg(long, value_name = "DURATION")]
    tolerate: Option<Span>,
}

fn table_of<const N: usize>(keys: [(&str, Value); N]) -> Table {
    keys.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

/// A scenario whose first site is the admin's. Every job may be run again, so that no pool refuses a guest for lack of that.
fn scenario(own: Table, partners: &[Table], seed: usize) -> Table {
    let sites: Vec<_> = [own].into_iter().chain(partners.iter().cloned()).collect();
    table_of([("site", sites.into()), ("rerun", true.into()), ("seed", (seed as i64).into())])
}

impl Advise {
    /// The admin's site, as a scenario describes it.
    fn own_site(&self) -> Result<Table> {
        let cpus = match self.cpus {
            Some(cpus) => cpus,
            None => Log::read(&self.log)?
                .cpus
                .and_then(|cpus| cpus.try_into().ok())
                .context("the log does not say how many CPUs the site has; give them with --cpus")?,
        };
        let log = self.log.to_str().context("the log's path is not UTF-8; rename it")?;
        Ok(table_of([("name", "your-site".into()), ("cpus", cpus.into()), ("log", log.into())]))
    }

    /// The partners, as a scenario describes them. A made-up workload covers the same time as the admin's log.
    fn partners(&self, alone: &FirstSite) -> Vec<Table> {
        let mut partners: Vec<_> = self.partner.iter().map(|partner| partner.0.clone()).collect();
        if partners.is_empty() {
            partners.push(table_of([("name", "partner".into()), ("cpus", (alone.cpus as i64).into())]));
        }
        let (first, last) = alone.submissions;
        let [after, lasts] =
            [first, (last - first).max(Span::days(1))].map(|span| Value::from(format!("{}s", span.0 / 1000)));
        for partner in partners.iter_mut().filter(|partner| !partner.contains_key("log")) {
            partner.extend(table_of([
                ("load", PARTNER_LOAD.into()),
                ("after", after.clone()),
                ("for", lasts.clone()),
            ]));
        }
        partners
    }

    pub(crate) fn run(self, screen: Screen) -> Result<()> {
        let own = self.own_site()?;
        let alone = play_trials([scenario(own.clone(), &[], 0)])?.remove(0);
        for note in &alone.notes {
            tell(note);
        }
        ensure!(alone.jobs > 0, "no job is left to replay");

        let partners = self.partners(&alone);
        let usual = (alone.mean_wait_s * TOLERATED.0).max(TOLERATED.1);
        let tolerated_s = self.tolerate.map_or(usual, Span::as_seconds);
        let try_all = |movable: f64| -> Result<Vec<Tried>> {
            let trial = |setting: &Lending, seed| {
                let pool: Table = setting.terms.lines().join("\n").parse().expect("the settings are TOML");
                let mut own = own.clone();
                own.extend(table_of([("pool", pool.into()), ("movable", movable.into())]));
                scenario(own, &partners, seed)
            };
            let trial = &trial;
            let draws = SETTINGS.iter().flat_map(|setting| (0..DRAWS).map(move |seed| trial(setting, seed)));
            let played = play_trials(draws)?;
            Ok(judge(SETTINGS.iter().zip(played.chunks(DRAWS)), &alone, tolerated_s))
        };
        let tried = try_all(self.movable.0)?;
        for note in tried[0].figures.notes.iter().filter(|note| !alone.notes.contains(note)) {
            tell(note);
        }
        let recommended = most_generous(&tried);
        let unmoved = if self.movable.0 > 0.0 && recommended.is_some() { &try_all(0.0)? } else { &tried };
        let is_recommended = |one: &&Tried| recommended.is_some_and(|it| it.setting.name == one.setting.name);
        let if_no_job_moves = unmoved.iter().find(is_recommended);
        let advice = Advice {
            recommended,
            if_no_job_moves,
            until_jobs_move: most_generous(unmoved)
                .filter(|_| if_no_job_moves.is_some_and(|one| !one.tolerable)),
            alone: &alone,
            tolerated_s,
            movable: self.movable.0,
            has_made_up_partner: partners.iter().any(|partner| !partner.contains_key("log")),
            tried: &tried,
        };
        screen.show(&advice, Advice::in_words)
    }
}
