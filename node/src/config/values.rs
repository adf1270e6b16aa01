//! Values that are typed the same way in a file and on the command line.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::str::FromStr;

use intertie_net::Transport;
use intertie_protocol::Amount;
use serde::de::{Deserialize, Deserializer, Error};

/// Reads a TOML string or number as the command line would.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Typed<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Typed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text,
            value @ (toml::Value::Integer(_) | toml::Value::Float(_)) => value.to_string(),
            other => {
                return Err(D::Error::custom(format!(
                    "expected one value in double quotes, not this {}",
                    other.type_str()
                )));
            }
        };
        text.trim().parse().map(Self).map_err(D::Error::custom)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Isolation {
    /// Guests run in a sandbox
    Sandbox,
    /// Guests run under an account that is leased to each; needs Slurm
    Account,
    /// Guests run with all the rights of the daemon's user, who can read the site's keys
    None,
}

impl Isolation {
    /// Returns the word for it in `site.toml` and in the API.
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Sandbox => "sandbox",
            Self::Account => "account",
            Self::None => "none",
        }
    }
}

impl FromStr for Isolation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        clap::ValueEnum::from_str(text, true)
            .map_err(|_| format!("{text:?} is no isolation: write \"sandbox\", \"account\" or \"none\""))
    }
}

/// In any letter case.
pub(super) fn one_of<T: Copy>(text: &str, all: &[(&str, T)]) -> Result<T, String> {
    let words = || all.iter().map(|(word, _)| format!("{word:?}")).collect::<Vec<_>>().join(", ");
    let found = all.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
    found
        .map(|(_, value)| *value)
        .ok_or_else(|| format!("{text:?} means nothing here: write one of {}", words()))
}

/// A value that `site.toml` names by one of a few words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word<T>(pub T);

impl FromStr for Word<Transport> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(text, &[("tcp", Transport::Tcp), ("quic", Transport::Quic)]).map(Self)
    }
}

/// A part of a pool: `25%` of everything, or amounts such as `cpus=8`.
#[derive(Clone, Debug, PartialEq)]
pub enum Portion {
    Percent(f64),
    Amounts(String),
}

impl Portion {
    pub(super) fn of(&self, total: Amount, unnamed: Amount) -> Amount {
        match self {
            Self::Percent(percent) => total.zip(total, |all, _| (all as f64 * percent / 100.0).ceil() as u64),
            Self::Amounts(text) => Amount::parse(text, unnamed).expect("it was read once before"),
        }
    }
}

impl FromStr for Portion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(number) = text.strip_suffix('%').or(Some(text).filter(|text| *text == "0")) else {
            let checked = Amount::parse(text, Amount::ZERO).map_err(|error| format!("{error}, or like 25%"));
            return checked.map(|_| Self::Amounts(text.into()));
        };
        let percent = number.trim().parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
        percent.map(Self::Percent).ok_or_else(|| format!("{text:?} is no percentage: write 0% to 100%"))
    }
}

/// Where the daemon listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listen(pub SocketAddr);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numeric = text.trim().to_ascii_lowercase().replace("localhost", "127.0.0.1");
        let hint = "write an IP address and a port, such as 0.0.0.0:7401; a host name goes in `advertise`";
        numeric.parse().map(Self).map_err(|_| format!("{text:?} is no address to listen on: {hint}"))
    }
}

/// `host:port`, with a DNS name or an IP address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(String);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = |(host, port): (&str, &str)| {
            let plain = host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
            plain
                && (1..=253).contains(&host.len())
                && port.len() <= 5
                && port.parse::<u16>().is_ok_and(|port| port > 0)
        };
        if text.parse::<SocketAddr>().is_ok() || text.rsplit_once(':').is_some_and(named) {
            return Ok(Self(text.into()));
        }
        Err(format!("{text:?} is no address: write a host and a port, such as grid.example.org:7401"))
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
