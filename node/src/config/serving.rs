//! `[api]` and `[log]`: how the daemon is reached and watched.

use std::net::SocketAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::str::FromStr;

use reqwest::Url;
use serde::Deserialize;
use toml::Spanned;

use super::values::one_of;
use super::{Config, Listen, Typed};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ApiConfig {
    listen: Option<Spanned<Typed<Listen>>>,
    url: Option<Spanned<Typed<SiteUrl>>>,
    pub(crate) certificate: Option<Spanned<PathBuf>>,
    pub(crate) key: Option<Spanned<PathBuf>>,
    pub(crate) dashboard: bool,
}

impl Default for ApiConfig {
    fn default() -> Self {
        Self { listen: None, url: None, certificate: None, key: None, dashboard: true }
    }
}

/// Where the API is reached over TCP: `https://host:port`, or only the host and the port.
#[derive(Clone, Debug)]
pub(crate) struct SiteUrl(pub(crate) Url);

impl FromStr for SiteUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let url = Url::parse(&if text.contains("://") { text.into() } else { format!("https://{text}") });
        let is_bare = |url: &Url| format!("{}/", url.origin().ascii_serialization()) == url.as_str();
        let hint = "write https, a host and a port and nothing else, such as https://north.example.org:7443";
        let url = url.ok().filter(|url| url.scheme() == "https" && is_bare(url));
        url.map(Self).ok_or_else(|| format!("{text:?} is no site's URL: {hint}"))
    }
}

impl std::fmt::Display for SiteUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.origin().ascii_serialization())
    }
}

impl ApiConfig {
    pub(crate) fn listen(&self) -> Option<SocketAddr> {
        self.listen.as_ref().map(|listen| listen.get_ref().0.0)
    }
}

impl Config {
    pub(super) fn check_api(&self) -> Result<(), (Range<usize>, String)> {
        let ApiConfig { listen, url, certificate, key, .. } = &self.api;
        let [certificate, key] = [certificate, key].map(|path| path.as_ref().map(Spanned::span));
        let port = self.api.listen().map(|address| address.port());
        let (listen, url) = (listen.as_ref().map(Spanned::span), url.as_ref().map(Spanned::span));
        let mistakes = [
            (url.or(certificate.clone()).filter(|_| port.is_none()), "this needs `listen` under [api]"),
            (certificate.xor(key), "name both `certificate` and `key`, or neither"),
            (listen.clone().filter(|_| port == Some(0)), "name a port, such as 7443"),
            (
                listen.filter(|_| port == Some(self.network.listen.0.0.port())),
                "partners use this port; name another, such as 7443",
            ),
        ];
        mistakes.into_iter().find_map(|(place, cause)| Some((place?, cause.into()))).map_or(Ok(()), Err)
    }

    /// The hosts at which the API may be reached, the likeliest first, as a URL has them.
    fn api_hosts(&self) -> Vec<String> {
        let host = |address: String| Some(address.rsplit_once(':')?.0.to_owned());
        let named = self.api.url.iter().filter_map(|url| url.get_ref().0.0.host_str().map(str::to_owned));
        let bound = self.api.listen().filter(|address| !address.ip().is_unspecified());
        let advertised = self.network.advertise.iter().map(|address| address.get_ref().0.to_string());
        let own = [rustix::system::uname().nodename().to_string_lossy().into(), "localhost".into()];
        let addresses = bound.map(|address| address.to_string()).into_iter().chain(advertised);
        named.chain(addresses.filter_map(host)).chain(own).collect()
    }

    /// `None` if it does not listen on TCP.
    pub(crate) fn api_url(&self) -> Option<String> {
        let (port, named) = (self.api.listen()?.port(), self.api.url.as_ref());
        Some(named.map_or_else(
            || format!("https://{}:{port}", self.api_hosts()[0]),
            |url| url.get_ref().0.to_string(),
        ))
    }

    /// For a certificate that the site signs itself.
    pub(crate) fn api_names(&self) -> Vec<String> {
        let interfaces =
            if_addrs::get_if_addrs().unwrap_or_default().into_iter().map(|one| one.ip().to_string());
        let hosts = self.api_hosts().into_iter().map(|host| host.trim_matches(['[', ']']).to_owned());
        hosts.chain(interfaces).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LogConfig {
    pub(crate) format: Typed<LogFormat>,
    pub(crate) level: Typed<LogLevel>,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self { format: Typed(LogFormat::Text), level: Typed(LogLevel(tracing::Level::INFO)) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(text, &[("text", Self::Text), ("json", Self::Json)])
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LogLevel(pub(crate) tracing::Level);

impl FromStr for LogLevel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        use tracing::Level;
        one_of(text, &[("info", Level::INFO), ("warning", Level::WARN), ("error", Level::ERROR)]).map(Self)
    }
}
