//! `intertie token`.

use anyhow::Result;
use intertie_api_types::tokens::{NewToken, TokenView};
use intertie_protocol::Span;

use super::client::{Client, Id};
use crate::screen::{Screen, or_dash, short, table, tell, when};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print a new token, with which you act as yourself from another machine
    Create {
        /// A label for listings
        #[arg(long)]
        name: Option<String>,
        /// How long it lasts
        #[arg(long = "for", value_name = "DURATION", default_value = "30d")]
        lasts: Span,
        /// For another Unix user, if you are an admin
        #[arg(long)]
        user: Option<String>,
        /// It can only read /metrics, as Prometheus does
        #[arg(long)]
        metrics_only: bool,
    },
    /// List your tokens, or as an admin everyone's
    List,
    /// Revoke a token, and the dashboard sessions that came from it
    Revoke { id: Id },
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        match self {
            Self::Create { name, lasts, user, metrics_only } => {
                let asked = NewToken { name, user, lasts_s: Some(lasts.0 / 1000), metrics_only };
                let made: TokenView = client.post(&["tokens"], &asked)?;
                let (id, until) = (short(&made.id), when(&made.expires));
                tell(&format!("token {id} is for {} until {until}; it is shown only now", made.user));
                screen.show(&made, |made| made.token.clone().unwrap_or_default())
            }
            Self::List => screen.show(&client.get(&["tokens"], &[])?, |all: &Vec<_>| listing(all)),
            Self::Revoke { id } => screen
                .show(&client.post(&["tokens", &id.0, "revoke"], &())?, |gone: &TokenView| {
                    format!("Token {} is revoked.", short(&gone.id))
                }),
        }
    }
}

fn listing(tokens: &[TokenView]) -> String {
    if tokens.is_empty() {
        return "No tokens. Make one with `intertie token create`.".into();
    }
    let row = |one: &TokenView| {
        let scope = if one.metrics_only { "metrics" } else { "all" }.into();
        vec![
            short(&one.id),
            one.user.clone(),
            or_dash(one.name.as_ref()),
            scope,
            when(&one.created),
            when(&one.expires),
        ]
    };
    table(&["id", "user", "name", "for", "created", "expires"], tokens.iter().map(row))
}
