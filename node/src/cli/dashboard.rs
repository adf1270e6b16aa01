//! `intertie dashboard`.

use anyhow::Result;
use intertie_api_types::tokens::{NewLink, SignInLink};

use super::client::Client;
use crate::screen::{Screen, plain, tell};

pub(super) fn link(client: &Client, local: bool, screen: Screen) -> Result<()> {
    let mut link: SignInLink = client.post(&["sign-in-links"], &NewLink { local })?;
    // This machine knows best how it reaches the site.
    if let Some((url, (_, code))) = client.url().zip(link.url.split_once("/#")) {
        link.url = format!("{url}/#{code}");
    }
    tell(&format!("This link signs in as {}, once, within ten minutes.", link.user));
    if let Some((port, _)) = link.url.strip_prefix("http://127.0.0.1:").and_then(|rest| rest.split_once('/'))
    {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        tell(&format!(
            "For a browser on another machine, first run there: ssh -N -L {port}:127.0.0.1:{port} {host}"
        ));
    }
    screen.show(&link, |link| plain(&link.url))
}
