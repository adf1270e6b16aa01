//! `intertie jobs`.

use anyhow::Result;
use intertie_api_types::jobs::JobView;

use super::client::Client;
use crate::screen::{Screen, clipped, or_dash, short, table, tell, terminal_width, when};

/// Of the finished jobs in a table. JSON has all, since a program would not notice that some are missing.
const RECENT: usize = 2000;
const STATES: [&str; 7] = ["waiting", "running", "done", "failed", "cancelled", "lost", "partial"];
const HEADINGS: [&str; 11] =
    ["id", "state", "user", "group", "site", "cpus", "exit", "submitted", "elapsed", "job", "reason"];
/// A narrow terminal loses these columns, in this order.
const DISPENSABLE: [&str; 6] = ["group", "submitted", "user", "cpus", "exit", "site"];
/// Columns are dropped until a job's name and its reason have so many characters together.
const ROOM_FOR_TEXT: usize = 40;

#[derive(clap::Args)]
pub(super) struct Listing {
    /// Also all that have finished earlier, as --json does
    #[arg(long)]
    all: bool,
    /// List each task of an array, as --json does, and not one row for the array
    #[arg(long, conflicts_with = "summary")]
    tasks: bool,
    /// With --json, give one entry for each array, and not one for each task
    #[arg(long)]
    summary: bool,
    /// Only jobs in these states, such as waiting,running
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = STATES)]
    state: Vec<String>,
    /// Only jobs of this name
    #[arg(long, short)]
    name: Option<String>,
    /// Only this user's jobs
    #[arg(long, short)]
    user: Option<String>,
}

/// As `squeue` writes it.
pub(super) fn elapsed(seconds: u64) -> String {
    match (seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60) {
        (0, 0, minutes, seconds) => format!("{minutes}:{seconds:02}"),
        (0, hours, minutes, seconds) => format!("{hours}:{minutes:02}:{seconds:02}"),
        (days, hours, minutes, seconds) => format!("{days}-{hours:02}:{minutes:02}:{seconds:02}"),
    }
}

fn row(job: &JobView) -> Vec<String> {
    vec![
        short(&job.id),
        if job.held { "held".into() } else { job.state.to_string() },
        clipped(&job.user),
        job.group.clone(),
        or_dash(job.sites()),
        job.cpus.to_string(),
        or_dash(job.exit_code),
        when(&job.submitted),
        or_dash(job.elapsed_s.map(elapsed)),
        clipped(&job.title()),
        clipped(&job.summary()),
    ]
}

/// The table within so many columns of a terminal. Its last two columns are text that can be cut.
fn fitted(mut rows: Vec<Vec<String>>, width: usize) -> String {
    let mut headings = HEADINGS.to_vec();
    let length = |cell: &String| console::measure_text_width(&crate::screen::plain(cell));
    let mut widths: Vec<_> = (0..headings.len())
        .map(|at| rows.iter().map(|row| length(&row[at])).fold(headings[at].len(), usize::max))
        .collect();
    let [name, reason] = [widths.remove(headings.len() - 2), widths.remove(headings.len() - 2)];
    let room =
        |widths: &[usize]| width.saturating_sub(widths.iter().map(|width| width + 2).sum::<usize>() + 2);
    for dropped in DISPENSABLE {
        if let Some(at) = headings
            .iter()
            .position(|heading| *heading == dropped)
            .filter(|_| room(&widths) < ROOM_FOR_TEXT.min(name + reason))
        {
            headings.remove(at);
            widths.remove(at);
            rows.iter_mut().for_each(|row| drop(row.remove(at)));
        }
    }
    let room = room(&widths).max(10);
    let for_name = name.min(room.saturating_sub(reason).max(room / 3));
    for row in &mut rows {
        for (cell, most) in row.iter_mut().rev().zip([room - for_name, for_name]) {
            *cell = console::truncate_str(&crate::screen::plain(cell), most, "…").into();
        }
    }
    table(&headings, rows)
}

impl Listing {
    fn admits(&self, job: &JobView) -> bool {
        (self.state.is_empty() || self.state.iter().any(|state| job.has_state(state)))
            && self.name.as_ref().is_none_or(|name| job.name.as_ref() == Some(name))
            && self.user.as_ref().is_none_or(|user| job.user == *user)
    }

    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let recent = (!self.all && !screen.json).then(|| ("recent", RECENT.to_string()));
        let (mut jobs, mut is_partial, mut has_others) = (Vec::new(), false, false);
        for page in client.pages(&["jobs"], recent.as_slice()) {
            let page = page?;
            (is_partial, has_others) = (is_partial || page.partial, has_others || !page.items.is_empty());
            for job in page.items.into_iter().filter(|job| self.admits(job)) {
                if self.tasks || screen.json && !self.summary {
                    let tasks = super::job::tasks_of(client, &job, false);
                    jobs.extend(
                        tasks
                            .filter(|task| !task.as_ref().is_ok_and(|task| !self.admits(task)))
                            .collect::<Result<Vec<_>>>()?,
                    );
                } else {
                    jobs.push(job);
                }
            }
        }
        if is_partial {
            tell(&format!(
                "of the finished jobs only the site's last {RECENT} or so are listed; --all lists all"
            ));
        }
        let guests = || {
            client
                .get::<intertie_api_types::site::Status>(&["status"], &[])
                .map_or(0, |status| status.running_guests)
        };
        screen.show(&jobs, |jobs| match terminal_width() {
            _ if !has_others
                && !is_partial
                && let count @ 1.. = guests() =>
            {
                format!(
                    "No jobs of this site's own users yet. {count} guests run here, \
                     which `intertie guests` lists for an admin."
                )
            }
            _ if !has_others && !is_partial => "No jobs yet. Try `intertie run -- hostname`.".into(),
            Some(width) => fitted(jobs.iter().map(row).collect(), width),
            None => table(&HEADINGS, jobs.iter().map(row)),
        })
    }
}
