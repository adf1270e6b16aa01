//! Searching and filtering the list of jobs. What is asked for is kept in the page's address.

use intertie_api_types::jobs::JobView;
use maud::{Markup, html};
use serde::Deserialize;

const STATES: [&str; 8] = ["all", "waiting", "running", "done", "failed", "cancelled", "lost", "partial"];

/// A field that is empty selects every job.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Search {
    pub(super) words: String,
    user: String,
    site: String,
    state: String,
    /// The cursor at which older jobs go on.
    pub(super) after: Option<String>,
}

/// Leaves only letters and digits as they are, so that the text can be a value in an address.
fn escaped(text: &str) -> String {
    let escape = |byte: u8| {
        if byte.is_ascii_alphanumeric() { char::from(byte).into() } else { format!("%{byte:02X}") }
    };
    text.bytes().map(escape).collect()
}

impl Search {
    fn state(&self) -> &str {
        if self.state.is_empty() { "all" } else { &self.state }
    }

    pub(super) fn is_for_all(&self) -> bool {
        self.state() == "all" && [&self.words, &self.user, &self.site].iter().all(|one| one.trim().is_empty())
    }

    /// Whether the job has the chosen state, user and site.
    pub(super) fn lets_through(&self, job: &JobView) -> bool {
        let (user, site) = (self.user.trim(), self.site.trim());
        let mut sites = job.site.iter().chain(job.parts.iter().map(|part| &part.site));
        (self.state() == "all" || job.has_state(&self.state))
            && (user.is_empty() || job.user.eq_ignore_ascii_case(user))
            && (site.is_empty() || sites.any(|one| one.eq_ignore_ascii_case(site)))
    }

    /// Whether each word begins the job's id, or is part of its name, its command or its user.
    pub(super) fn finds(&self, job: &JobView) -> bool {
        let name = job.name.as_deref().unwrap_or_default();
        let command = job.command_line();
        let text = format!("{name} {command} {}", job.user).to_lowercase();
        self.words
            .to_lowercase()
            .split_whitespace()
            .all(|word| job.id.starts_with(word) || text.contains(word))
    }

    fn address(&self, state: &str) -> String {
        let fields = [("words", &self.words), ("user", &self.user), ("site", &self.site)];
        let fields = fields.iter().filter(|(_, value)| !value.is_empty());
        let rest: String = fields.map(|(name, value)| format!("&{name}={}", escaped(value))).collect();
        format!("#/jobs?state={}{rest}", escaped(state))
    }

    /// The address of the same search among the jobs after this cursor.
    pub(super) fn older(&self, cursor: &str) -> String {
        format!("{}&after={cursor}", self.address(self.state()))
    }

    /// Only an admin sees several users' jobs, so nobody else is asked for a user.
    pub(super) fn form(&self, is_admin: bool) -> Markup {
        html! {
            form.card role="search" data-find="#/jobs" {
                input type="hidden" name="state" value=(self.state);
                label { "Id, name, command or user" input type="search" name="words" value=(self.words); }
                @if is_admin { label.narrow { "User" input name="user" value=(self.user) autocapitalize="none"; } }
                label.narrow { "Site" input name="site" value=(self.site) autocapitalize="none"; }
                button.first { "Search" }
                @if !self.is_for_all() { a href="#/jobs" { "Show all" } }
            }
            nav aria-label="State" {
                @for state in STATES { a href=(self.address(state)) aria-current=[(state == self.state()).then_some("true")] { (state) } }
            }
        }
    }
}
