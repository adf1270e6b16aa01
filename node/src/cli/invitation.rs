//! `intertie invite`, `intertie invitation` and `intertie join`.

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Read};

use anyhow::{Result, anyhow, ensure};
use intertie_api_types::agreements as types;
use intertie_api_types::agreements::{InvitationView, NewTerms, OpenInvitation};
use intertie_protocol::Span;

use super::agreement::details;
use super::client::{Client, Id};
use super::terms::{Flags, side_by_side};
use crate::api::{invitation_from_text, invitation_view};
use crate::screen::{Screen, fields, short, table, tell, when};

#[derive(clap::Args)]
#[command(group = super::terms::amounts_are_needed())]
pub(super) struct Invite {
    /// How long the invitation can be used
    #[arg(long, value_name = "DURATION", default_value = "1d")]
    expires: Span,
    #[command(flatten)]
    terms: Flags,
}

impl Invite {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let asked = NewTerms { expires_in_s: Some(self.expires.0 / 1000), ..self.terms.into() };
        let made: InvitationView = client.post(&["invitations"], &asked)?;
        screen.show(&made, |made| made.invitation.clone())?;
        if std::io::stdout().is_terminal() {
            tell(&format!(
                "Whoever holds this line can join once, until {}. Send it privately; `intertie invitation revoke {}` takes it back.",
                when(&made.expires),
                short(&made.id)
            ));
            tell(&format!(
                "This site would lend {} and borrow {}.",
                made.give.at_once(),
                made.take.at_once()
            ));
        }
        Ok(())
    }
}

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the invitations that can still be used
    List,
    /// Make an invitation unusable
    Revoke { id: Id },
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let row = |one: &OpenInvitation| {
            vec![short(&one.id), when(&one.expires), one.give.at_once(), one.take.at_once()]
        };
        match self {
            Self::List => screen.show(&client.get(&["invitations"], &[])?, |all: &Vec<OpenInvitation>| {
                match all.len() {
                    0 => "No invitation is open.".into(),
                    _ => table(
                        &["invitation", "expires", "this site lends", "this site borrows"],
                        all.iter().map(row),
                    ),
                }
            }),
            Self::Revoke { id } => screen
                .show(&client.post(&["invitations", &id.0, "revoke"], &())?, |one: &OpenInvitation| {
                    format!("Invitation {} can no longer be used.", short(&one.id))
                }),
        }
    }
}

#[derive(clap::Args)]
pub(super) struct Join {
    /// The line that `intertie invite` printed, or - to read it from standard input
    invitation: String,
    /// Show the terms, and sign nothing
    #[arg(long)]
    dry_run: bool,
    /// On a terminal, sign without asking
    #[arg(long, short)]
    yes: bool,
}

impl Join {
    pub(super) fn run(mut self, client: impl FnOnce() -> Result<Client>, screen: Screen) -> Result<()> {
        // A script that has no standard input of its own is not asked, even if it was started from a terminal.
        let is_attended =
            std::io::stdin().is_terminal() || self.invitation == "-" && std::io::stderr().is_terminal();
        if self.invitation == "-" {
            self.invitation.clear();
            std::io::stdin().take(1 << 20).read_to_string(&mut self.invitation)?;
        }
        let invitation =
            invitation_view(&invitation_from_text(&self.invitation).map_err(|cause| anyhow!(cause))?);
        if self.dry_run {
            return screen.show(&invitation, terms_offered);
        }
        let client = client()?;
        if !self.yes
            && is_attended
            && let Ok(terminal) = File::open("/dev/tty")
        {
            eprint!("{}\n\nSign this agreement? [y/N] ", terms_offered(&invitation));
            let mut answer = String::new();
            BufReader::new(terminal).read_line(&mut answer)?;
            ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing has been signed");
        }
        let agreement = client.post(&["join"], &types::Join { invitation: invitation.invitation })?;
        screen.show(&agreement, details)
    }
}

fn terms_offered(invitation: &InvitationView) -> String {
    let lasts = invitation.lasts_s.map_or("without end".into(), |seconds| Span::seconds(seconds).to_string());
    let head = fields([
        ("from", Some(format!("{} at {}", invitation.site, invitation.addresses.join(", ")))),
        ("site id", Some(invitation.site_id.clone())),
        ("lasts", Some(lasts)),
        ("notice", Some(Span::seconds(invitation.notice_s).to_string())),
        ("join by", Some(when(&invitation.expires))),
    ]);
    let words = |terms: &types::TermsView| {
        let named = terms.vos.iter().map(|vo| short(vo)).collect::<Vec<_>>().join(", ");
        let vos = if invitation.covers_joiners_vo { "the two sites' own".into() } else { named };
        terms.in_words().map(|(term, words)| (term, if term == "VOs" { vos.clone() } else { words }))
    };
    format!("{head}\n\n{}", side_by_side(words(&invitation.take), words(&invitation.give)))
}
