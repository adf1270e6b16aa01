//! `intertie agreement`.

use anyhow::Result;
use intertie_api_types::agreements::{AgreementView, NewTerms, Parting, Version};
use intertie_api_types::states::AgreementStatus;
use intertie_protocol::Span;

use super::client::Client;
use super::terms::{Flags, side_by_side};
use crate::screen::{Screen, fields, or_dash, plain, short, table, when};

#[derive(clap::Args)]
pub(super) struct Which {
    /// The beginning of its id, or the partner's name
    #[arg(value_parser = word)]
    id: String,
}

fn word(text: &str) -> Result<String, &'static str> {
    let word = Some(text.trim()).filter(|text| text.starts_with(char::is_alphanumeric));
    word.map(Into::into).ok_or("that is neither an id nor a site's name")
}

#[derive(clap::Args)]
pub(super) struct Offer {
    /// A message for the other site's admin
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    #[command(flatten)]
    terms: Flags,
}

#[derive(clap::Args)]
pub(super) struct Further {
    #[command(flatten)]
    which: Which,
    #[command(flatten)]
    offer: Offer,
}

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the agreements, and the last offer of each negotiation
    List,
    /// Show the terms of an agreement or an offer, and how they have changed
    Show(Which),
    /// Offer an agreement to a member of the federation
    #[command(group = super::terms::amounts_are_needed())]
    Propose {
        /// From `intertie peers`
        site: String,
        #[command(flatten)]
        offer: Offer,
    },
    /// Answer an offer with other terms; those that you do not name stay
    Counter(Further),
    /// Offer to change an agreement, which holds until the other site accepts; terms that you do not name stay
    Amend(Further),
    /// Offer another term, as long as the last unless --for says otherwise
    Renew(Further),
    /// Sign another site's offer, or make an offer of a VO manager's request
    Accept(Which),
    /// Turn down another site's offer, or withdraw your own
    Reject {
        #[command(flatten)]
        which: Which,
        /// For the other site's admin
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// End an agreement, without the other site; jobs that have a contract finish
    End {
        #[command(flatten)]
        which: Which,
        /// End its guests here after the agreement's notice
        #[arg(long)]
        now: bool,
        /// For the other site's admin
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

impl From<Offer> for NewTerms {
    fn from(offer: Offer) -> Self {
        Self { note: offer.note, ..offer.terms.into() }
    }
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let further = |how, Further { which, offer }| {
            client.post(&["agreements", &which.id, how], &NewTerms::from(offer))
        };
        let part = |how, which: Which, reason: Option<String>, now| {
            client.post(&["agreements", &which.id, how], &Parting { reason: reason.unwrap_or_default(), now })
        };
        let agreement = match self {
            Self::List => {
                return screen.show(&client.get(&["agreements"], &[])?, |all: &Vec<_>| listing(all));
            }
            Self::Show(which) => client.get(&["agreements", &which.id], &[]),
            Self::Propose { site, offer } => {
                client.post(&["agreements"], &NewTerms { site: Some(site), ..offer.into() })
            }
            Self::Counter(asked) => further("counter", asked),
            Self::Amend(asked) => further("amend", asked),
            Self::Renew(asked) => further("renew", asked),
            Self::Accept(which) => client.post(&["agreements", &which.id, "accept"], &()),
            Self::Reject { which, reason } => part("reject", which, reason, false),
            Self::End { which, now, reason } => part("end", which, reason, now),
        };
        let agreement: AgreementView = agreement?;
        agreement.warnings.iter().for_each(|warning| crate::screen::tell(&format!("warning: {warning}")));
        screen.show(&agreement, details)
    }
}

fn state_word(state: AgreementStatus, is_countered: bool) -> &'static str {
    if is_countered { "countered" } else { state.as_str() }
}

fn listing(agreements: &[AgreementView]) -> String {
    if agreements.is_empty() {
        return "No agreements yet. Make one with `intertie invite` or `intertie join`.".into();
    }
    let row = |one: &AgreementView| {
        let (give, take) = (one.give.at_once().to_string(), one.take.at_once().to_string());
        let (expires, reason) =
            (or_dash(one.expires.as_deref().map(when)), one.reason.clone().unwrap_or_default());
        vec![
            short(&one.id),
            one.partner.clone(),
            state_word(one.state, one.countered).into(),
            give,
            take,
            expires,
            reason,
        ]
    };
    table(&["id", "partner", "state", "give", "take", "expires", "reason"], agreements.iter().map(row))
}

fn step(version: &Version) -> String {
    let Version { offered_by, state, .. } = version;
    let head = format!(
        "{}  offered by {offered_by} at {}, {}",
        short(&version.id),
        when(&version.offered),
        state_word(*state, version.countered)
    );
    let note = Some(format!("  note: {}", version.note)).filter(|_| !version.note.is_empty());
    let changes =
        version.changes.iter().map(|change| format!("  {}: {} -> {}", change.term, change.old, change.new));
    let last = version
        .reason
        .iter()
        .filter(|_| *state == AgreementStatus::Rejected)
        .map(|reason| format!("  {reason}"));
    [head]
        .into_iter()
        .chain(note)
        .chain(changes)
        .chain(last)
        .map(|line| plain(&line))
        .collect::<Vec<_>>()
        .join("\n")
}

pub(super) fn details(agreement: &AgreementView) -> String {
    let reason = agreement.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    let head = fields([
        (
            if agreement.signed.is_some() {
                "agreement"
            } else if agreement.is_request {
                "request"
            } else {
                "offer"
            },
            Some(agreement.id.clone()),
        ),
        ("partner", Some(format!("{} ({})", agreement.partner, short(&agreement.partner_id)))),
        ("state", Some(format!("{}{reason}", state_word(agreement.state, agreement.countered)))),
        ("note", Some(agreement.note.clone()).filter(|note| !note.is_empty())),
        ("signed", agreement.signed.as_deref().map(when)),
        ("expires", Some(agreement.expires.as_deref().map_or("never".into(), when))),
        ("notice", Some(Span::seconds(agreement.notice_s).to_string())),
    ]);
    let history = (agreement.history.len() > 1)
        .then(|| agreement.history.iter().map(step).collect::<Vec<_>>().join("\n"));
    let terms = side_by_side(agreement.give.in_words(), agreement.take.in_words());
    [head, terms].into_iter().chain(history).collect::<Vec<_>>().join("\n\n")
}
