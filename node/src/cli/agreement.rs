//! `intertie invite`, `join` and `agreement`.

use std::io::{IsTerminal, Read};

use anyhow::{Result, anyhow, bail};
use intertie_protocol::{Amount, Rates, Span};

use super::client::{Client, Id};
use super::screen::{Screen, fields, or_dash, short, table, tell, when};
use crate::api::types::{self, AgreementView, InvitationView, NewInvitation, TermsView};
use crate::api::{invitation_from_text, invitation_view};
use crate::config::Limit;

#[derive(clap::Args)]
pub(super) struct Invite {
    /// The most that this site lends at once, such as cpus=8,memory=32G; what is not named is unlimited
    #[arg(long, value_name = "AMOUNTS", default_value = "unlimited")]
    give: Limit,
    /// The most that this site may borrow at once
    #[arg(long, value_name = "AMOUNTS", default_value = "unlimited")]
    take: Limit,
    /// Cover only this VO's jobs; may be repeated [default: the two sites' own VOs]
    #[arg(long, value_name = "VO")]
    vo: Vec<String>,
    /// How long the invitation can be used
    #[arg(long, value_name = "DURATION", default_value = "1d")]
    expires: Span,
    /// How long the agreement lasts [default: without end]
    #[arg(long = "for", value_name = "DURATION")]
    lasts: Option<Span>,
    /// Let guests that run on borrowed quota be ended after a notice
    #[arg(long)]
    preemptible: bool,
    /// That notice
    #[arg(long, value_name = "DURATION", default_value = "5m", requires = "preemptible")]
    notice: Span,
    /// The most that either site's rules may charge, such as 0.05 or cpu-hour=0.05,gpu-hour=2 [default: nothing]
    #[arg(long, value_name = "PRICE")]
    top_price: Option<Rates>,
}

impl Invite {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let asked = NewInvitation {
            give: self.give.0.into(),
            take: self.take.0.into(),
            vos: self.vo,
            notice_s: self.preemptible.then_some(self.notice.0 / 1000),
            top_price: self.top_price.map(Into::into),
            expires_in_s: Some(self.expires.0 / 1000),
            lasts_s: self.lasts.map(|lasts| lasts.0 / 1000),
        };
        let made: InvitationView = client.post(&["invitations"], &asked)?;
        screen.show(&made, |made| made.invitation.clone())?;
        if std::io::stdout().is_terminal() {
            tell(&format!(
                "Whoever holds this line can join once, until {}. Send it privately.",
                when(&made.expires)
            ));
            tell(&format!("This site would lend {} and borrow {}.", self.give.0, self.take.0));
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

/// What is out of the ordinary.
fn small_print(notice_s: Option<u64>, top_price: types::Price) -> String {
    let notice = notice_s.map(|seconds| format!("; preemptible after {}", Span::seconds(seconds)));
    let price = Some(Rates::from(top_price))
        .filter(|price| *price != Rates::default())
        .map(|price| format!("; for up to {price}"));
    [notice, price].into_iter().flatten().collect()
}

fn terms_offered(invitation: &InvitationView) -> String {
    let more = small_print(invitation.notice_s, invitation.top_price);
    let named = || invitation.vos.iter().map(|vo| short(vo)).collect::<Vec<_>>().join(", ");
    fields([
        ("from", Some(format!("{} at {}", invitation.site, invitation.addresses.join(", ")))),
        ("site id", Some(invitation.site_id.clone())),
        ("this site lends", Some(format!("{}{more}", Amount::from(invitation.take)))),
        ("this site borrows", Some(format!("{}{more}", Amount::from(invitation.give)))),
        ("for the VOs", Some(if invitation.covers_joiners_vo { "of the two sites".into() } else { named() })),
        (
            "lasts",
            Some(
                invitation.lasts_s.map_or("without end".into(), |seconds| Span::seconds(seconds).to_string()),
            ),
        ),
        ("join by", Some(when(&invitation.expires))),
    ])
}

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the agreements
    List,
    /// Show one agreement's terms
    Show {
        /// The beginning of its id, or the partner's name
        id: String,
    },
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let all: Vec<AgreementView> = client.get(&["agreements"], &[])?;
        let Self::Show { id } = self else { return screen.show(&all, |all| listing(all)) };
        match all.iter().filter(|agreement| agreement.partner.eq_ignore_ascii_case(&id)).collect::<Vec<_>>()[..]
        {
            [] => screen.show(
                &client.get(
                    &[
                        "agreements",
                        &id.parse::<Id>().map_err(|_| anyhow!("{id:?} is neither a partner nor an id"))?.0,
                    ],
                    &[],
                )?,
                details,
            ),
            [only] => screen.show(only, details),
            _ => bail!(
                "there are several agreements with {id}; name one by its id from `intertie agreement list`"
            ),
        }
    }
}

fn listing(agreements: &[AgreementView]) -> String {
    if agreements.is_empty() {
        return "No agreements yet. Make one with `intertie invite` or `intertie join`.".into();
    }
    let row = |one: &AgreementView| {
        let (give, take) = (one.give.at_once().to_string(), one.take.at_once().to_string());
        vec![
            short(&one.id),
            one.partner.clone(),
            one.state.clone(),
            give,
            take,
            or_dash(one.expires.as_deref().map(when)),
        ]
    };
    table(&["id", "partner", "state", "give", "take", "expires"], agreements.iter().map(row))
}

fn details(agreement: &AgreementView) -> String {
    let terms = |terms: &TermsView| {
        Some(format!(
            "{} at once, for the VOs {}{}",
            terms.at_once(),
            terms.vos.join(", "),
            small_print(terms.notice_s, terms.top_price)
        ))
    };
    fields([
        ("agreement", Some(agreement.id.clone())),
        ("partner", Some(format!("{} ({})", agreement.partner, short(&agreement.partner_id)))),
        ("state", Some(agreement.state.clone())),
        ("this site lends", terms(&agreement.give)),
        ("this site borrows", terms(&agreement.take)),
        ("signed", Some(when(&agreement.signed))),
        ("expires", Some(agreement.expires.as_deref().map_or("never".into(), when))),
    ])
}
