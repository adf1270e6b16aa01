//! `intertie invite` and `intertie join`.

use std::io::{IsTerminal, Read};

use anyhow::{Result, anyhow};
use intertie_protocol::Span;

use super::agreement::details;
use super::client::Client;
use super::screen::{Screen, fields, short, tell, when};
use super::terms::{Flags, side_by_side};
use crate::api::agreement_types::{self as types, InvitationView, NewTerms};
use crate::api::{invitation_from_text, invitation_view};

#[derive(clap::Args)]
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
                "Whoever holds this line can join once, until {}. Send it privately.",
                when(&made.expires)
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

#[derive(clap::Args)]
pub(super) struct Join {
    /// The line that `intertie invite` printed, or - to read it from standard input
    invitation: String,
    /// Show the terms, and sign nothing
    #[arg(long)]
    dry_run: bool,
}

impl Join {
    pub(super) fn run(mut self, client: impl FnOnce() -> Result<Client>, screen: Screen) -> Result<()> {
        if self.invitation == "-" {
            self.invitation.clear();
            std::io::stdin().take(1 << 20).read_to_string(&mut self.invitation)?;
        }
        let invitation =
            invitation_view(&invitation_from_text(&self.invitation).map_err(|cause| anyhow!(cause))?);
        if self.dry_run {
            return screen.show(&invitation, terms_offered);
        }
        let agreement = client()?.post(&["join"], &types::Join { invitation: invitation.invitation })?;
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
